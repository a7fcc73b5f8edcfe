"""Copies one topic to one cluster. Every gateway has one of these, and the store admits one."""

import math
from typing import Any

from keepwhile.actors.model.policy import known_arguments
from keepwhile.actors.model.records import Topic
from keepwhile.actors.model.vocabulary import Code, Refused
from keepwhile.gateway.bridges.runner import Runner
from keepwhile.gateway.core.core import Core
from keepwhile.gateway.replication import copies
from keepwhile.gateway.replication.reading import Reading
from keepwhile.gateway.replication.remote import MakeClient, RemoteClient, dial

# With nothing to copy, it asks this often whether the other side is still there.
_PROBE_SECONDS = 5.0
_RENEW_SECONDS_MIN = 0.1


class Replicator(Runner):
    def __init__(
        self,
        core: Core,
        make_client: MakeClient,
        topic_id: int,
        topic: Topic,
        cluster: str,
        access: dict[str, Any],
    ) -> None:
        where = f"in vhost '{topic.vhost}' to cluster '{cluster}'"
        super().__init__(core, f"copy queue '{topic.name}' {where}")
        self._access = access
        self._make_client = make_client
        self._topic_id = topic_id
        self._topic = topic
        self._cluster = cluster
        self._copied = 0

    def report(self) -> dict[str, Any]:
        return self.health() | {"cluster": self._cluster, "copied": self._copied}

    async def _attempt(self) -> None:
        reading = Reading(self._core, self._topic_id, self._topic, self._cluster)
        try:
            if await self._attached(reading):
                await self._until(reading.ended, self._copy(reading))
        finally:
            reading.close()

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

    async def _copy(self, reading: Reading) -> None:
        """One request at a time: a second could be stored although the first was refused."""
        core, topic = self._core, self._topic
        origin, identity = core.settings.cluster_name or "keepwhile", await reading.identity()
        name = f"replicator of '{topic.name}' from cluster '{origin}'"
        client = dial(self._make_client, self._access, topic, name)
        try:
            await self._make_queue(client)
            self._connected()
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
        await self._held_up(f"the remote {fates[refused].rejections[0].description}", stored > 0)
