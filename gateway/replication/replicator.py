"""Copies one topic to one cluster. Every gateway has one of these, and the store admits one."""

import asyncio
import logging
import math
import random
from typing import Any

from keepwhile.actors.model.policy import known_arguments
from keepwhile.actors.model.records import Topic
from keepwhile.actors.model.vocabulary import Code, Refused
from keepwhile.gateway.core.core import Core
from keepwhile.gateway.core.turns import quietly
from keepwhile.gateway.replication import copies
from keepwhile.gateway.replication.reading import Reading
from keepwhile.gateway.replication.remote import MakeClient, RemoteClient, dial

log = logging.getLogger(__name__)

_BACKOFF_SECONDS_MIN, _BACKOFF_SECONDS_MAX = 0.05, 5.0
_STANDBY_SECONDS_MAX = 1.0
# With nothing to copy, it asks this often whether the other side is still there.
_PROBE_SECONDS = 5.0
_RENEW_SECONDS_MIN = 0.1


class Replicator:
    def __init__(
        self,
        core: Core,
        make_client: MakeClient,
        topic_id: int,
        topic: Topic,
        cluster: str,
        access: dict[str, Any],
    ) -> None:
        self.access = access
        self._core = core
        self._make_client = make_client
        self._topic_id = topic_id
        self._topic = topic
        self._cluster = cluster
        self._state = "waiting"
        self._copied = 0
        self._error: str | None = None
        self._error_ms: int | None = None
        self._backoff = _BACKOFF_SECONDS_MIN
        self.task = core.spawn(self._run())

    def report(self) -> dict[str, Any]:
        return {
            "cluster": self._cluster,
            "state": self._state,
            "gateway": self._core.name,
            "copied": self._copied,
            "last_error": self._error,
            "last_error_ms": self._error_ms,
        }

    async def _run(self) -> None:
        while True:
            reading = Reading(self._core, self._topic_id, self._topic, self._cluster)
            longest = _BACKOFF_SECONDS_MAX
            try:
                if await self._attached(reading):
                    await self._copy_until_ended(reading)
                else:
                    self._state, longest = "waiting", _STANDBY_SECONDS_MAX
            except Exception as error:
                self._failed(str(error) or type(error).__name__)
            finally:
                reading.close()
            await self._back_off(longest)

    @staticmethod
    async def _attached(reading: Reading) -> bool:
        """Not if the job has yet to make the cursor, another gateway has it, or it is FENCED."""
        try:
            await reading.attach()
        except Refused as refused:
            if refused.code not in (Code.NOT_FOUND, Code.EXCLUSIVE, Code.UNAVAILABLE):
                raise
            return False
        return True

    async def _back_off(self, longest_seconds: float) -> None:
        await asyncio.sleep(min(self._backoff, longest_seconds) * random.uniform(0.5, 1))
        self._backoff = min(2 * self._backoff, longest_seconds)

    def _failed(self, text: str) -> None:
        if (self._state, self._error) != ("retrying", text):
            where = (self._topic.name, self._topic.vhost, self._cluster)
            log.warning("cannot copy queue '%s' in vhost '%s' to cluster '%s': %s", *where, text)
        self._state, self._error, self._error_ms = "retrying", text, self._core.clock.now_ms()

    def _succeeded(self) -> None:
        self._state, self._backoff = "running", _BACKOFF_SECONDS_MIN

    async def _copy_until_ended(self, reading: Reading) -> None:
        copying = self._core.spawn(self._copy(reading))
        ends: list[asyncio.Future[Any]] = [quietly(copying), reading.ended]
        try:
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            if copying.done():
                copying.result()
            self._state = "waiting"
        finally:
            copying.cancel()

    async def _copy(self, reading: Reading) -> None:
        """One request at a time: a second could be stored although the first was refused."""
        core, topic = self._core, self._topic
        origin, identity = core.settings.cluster_name or "keepwhile", await reading.identity()
        name = f"replicator of '{topic.name}' from cluster '{origin}'"
        client = dial(self._make_client, self.access, topic, name)
        try:
            await self._make_queue(client)
            if self._state != "retrying":
                self._succeeded()
            renew_seconds, renewed_at = self._renew_seconds(), core.loop.time()
            while True:
                if core.loop.time() - renewed_at >= renew_seconds / 2:
                    renewed_at = core.loop.time()
                    await self._make_queue(client)
                patience = _PROBE_SECONDS if self._state == "running" else 0.25
                if not await reading.wait(min(patience, renew_seconds)):
                    await client.ping()
                    self._succeeded()
                    continue
                topic = core.replica.get(Topic, self._topic_id) or topic
                policy = core.replica.policies.of(topic)
                source = copies.Source(origin, identity, policy, topic.type == "stream")
                request = copies.next_request(reading.held, source, core.clock.now_ms())
                await self._send(client, reading, origin, request)
        finally:
            core.spawn(client.close())

    def _renew_seconds(self) -> float:
        """The remote queue has our `x-expires` and no consumer. A declare renews it."""
        expires_ms: int | None = known_arguments(self._topic.arguments).get("expires")
        if expires_ms is None:
            return math.inf
        return min(max(expires_ms / 1000 / 4, _RENEW_SECONDS_MIN), _PROBE_SECONDS)

    async def _make_queue(self, client: RemoteClient) -> None:
        """With the same arguments, so that clients which declare it there find it equivalent."""
        topic = self._topic
        try:
            await client.inspect_queue(topic.name)
        except Refused as refused:
            if refused.code is not Code.NOT_FOUND:
                raise
            await client.declare_queue(
                topic.name,
                type=topic.type,
                durable=topic.durable,
                auto_delete=topic.auto_delete,
                arguments=topic.arguments,
            )

    async def _send(
        self, client: RemoteClient, reading: Reading, origin: str, request: copies.Request
    ) -> None:
        if not request.positions:
            reading.acknowledge(request.first, request.end)
            return
        answered = await client._replicate(self._topic.name, origin, request.messages)
        fates = (await answered).problems
        refused = min((index for index, fate in fates.items() if not fate), default=None)
        stored = len(request.positions) if refused is None else refused
        reading.acknowledge(
            request.first, request.end if refused is None else request.positions[refused]
        )
        self._copied += stored
        if refused is None:
            self._succeeded()
            return
        if not fates[refused].rejections:
            fates[refused].check()
        if stored:
            self._backoff = _BACKOFF_SECONDS_MIN
        self._failed(f"the remote {fates[refused].rejections[0].description}")
        await self._back_off(_STANDBY_SECONDS_MAX)
