"""Topics and exchanges in order of name, so that a page of 100,000 costs no sort each time."""

import asyncio
from operator import attrgetter
from typing import TypeVar, cast

from keepwhile.actors.model.records import Exchange, Topic
from keepwhile.gateway.core.replica import Replica
from keepwhile.gateway.http import pacing

Named = TypeVar("Named", Topic, Exchange)


class Catalogue:
    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._sorted: dict[type, tuple[int, dict[str, list[Topic | Exchange]]]] = {}
        self._sorting = asyncio.Lock()

    async def of(self, kind: type[Named], vhosts: list[str]) -> list[Named]:
        wanted_version = self._replica.routing_version
        async with self._sorting:
            if kind not in self._sorted or self._sorted[kind][0] < wanted_version:
                version = self._replica.routing_version
                records = (record for _, record in self._replica.all(kind))
                by_vhost: dict[str, list[Topic | Exchange]] = {}
                async for part in pacing.slices(await pacing.sort(records, attrgetter("name"))):
                    for record in part:
                        by_vhost.setdefault(record.vhost, []).append(record)
                self._sorted[kind] = (version, by_vhost)
        found: list[Topic | Exchange] = []
        for vhost in vhosts:
            found += self._sorted[kind][1].get(vhost, ())
        return cast(list[Named], found)
