"""Keeps a gateway's replicators in step with the policies and clusters in its replica."""

import asyncio
from typing import Any

from keepwhile.actors.model.records import Parameter, Policy, Topic
from keepwhile.gateway.bridges.runners import Runners, follow
from keepwhile.gateway.core.core import Core
from keepwhile.gateway.replication.remote import MakeClient
from keepwhile.gateway.replication.replicator import Replicator

_TOPICS_PER_TURN = 2000


class Replicators:
    def __init__(self, core: Core, make_client: MakeClient) -> None:
        self._core = core
        self._make_client = make_client
        # By topic and cluster. A cluster's parameter is the definition.
        self._running: dict[int, Runners[str, Any, Replicator]] = {}
        self._examined: dict[int, Topic] = {}
        self._rules: object = None  # The policies and clusters under which they were examined.
        following = follow("replicators", lambda: core.replica.routing_version, self._reconcile)
        self._task = core.spawn(following)
        core.methods["replicators"] = self._report

    async def stop(self) -> None:
        self._task.cancel()
        for topic_id in list(self._running):
            self._want(topic_id, None, {})

    def _report(self, wanted: dict[str, int]) -> list[dict[str, Any]]:
        runners = self._running.get(wanted["topic"])
        return [each.runner.report() for each in runners.running.values()] if runners else []

    async def _reconcile(self) -> None:
        replica = self._core.replica
        clusters = {
            each.name: each.value
            for _, each in replica.all(Parameter)
            if (each.vhost, each.component) == ("", "cluster")
        }
        if not clusters and not self._running:
            self._examined = {}
            return
        rules = (clusters, replica.policies.defaults, list(replica.all(Policy)))
        examined = self._examined if rules == self._rules else {}
        self._rules, self._examined = rules, {}
        for count, (topic_id, topic) in enumerate(replica.all(Topic), 1):
            self._examined[topic_id] = topic
            if examined.get(topic_id) is not topic:
                names = replica.policies.of(topic).replicate_to if topic.portable else ()
                self._want(topic_id, topic, {n: clusters[n] for n in names if n in clusters})
            if count % _TOPICS_PER_TURN == 0:
                await asyncio.sleep(0)
        for topic_id in self._running.keys() - self._examined.keys():
            self._want(topic_id, None, {})

    def _want(self, topic_id: int, topic: Topic | None, clusters: dict[str, Any]) -> None:
        def start(cluster: str, access: Any) -> Replicator:
            assert topic is not None
            return Replicator(self._core, self._make_client, topic_id, topic, cluster, access)

        runners = self._running.pop(topic_id, None) or Runners()
        runners.cancel_outdated(clusters)  # A successor waits for the exclusive cursor.
        runners.start_missing(clusters, start)
        if runners.running:
            self._running[topic_id] = runners
