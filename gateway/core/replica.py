"""The gateway's copy of the part of the tree that routing and access need."""

# Compiled by mypyc.

from keepwhile.actors.host.settings import Settings
from keepwhile.actors.link.frames import Delta
from keepwhile.actors.model import records
from keepwhile.actors.model.nodes import Nodes
from keepwhile.actors.model.policy import Policies
from keepwhile.actors.model.records import Node, Removal
from keepwhile.actors.model.routing import Router
from keepwhile.actors.model.vocabulary import not_found

_ACCESS = (records.User, records.Permission, records.TopicPermission, records.Vhost)
_POLICY = (records.Policy, records.Parameter)


class Replica(Nodes):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.policies = Policies(self, settings.default_policy)
        self.router = Router(self, self.policies)
        self.revision = 0
        self._memberships: dict[int, dict[int, records.Membership]] = {}
        # Caches compare these, to know that they are stale.
        self.routing_version = 0
        self.access_version = 0

    def apply(self, delta: Delta) -> list[Removal]:
        removed = delta.removed
        if delta.whole:
            present = {node.id for node in delta.put}
            removed = [(gone, "it was deleted") for gone in self.by_id if gone not in present]
        removals = [Removal(self.by_id[gone], why) for gone, why in removed if gone in self.by_id]
        changed: list[Node] = [removal.node for removal in removals]
        for node in changed:
            self.discard(node)
            self.router.removed(node)
            if isinstance(node.record, records.Membership):
                del self._memberships[node.record.member][node.id]
                if not self._memberships[node.record.member]:
                    del self._memberships[node.record.member]
        for node in delta.put:
            self.add(node)
            self.router.added(node)
            if isinstance(node.record, records.Membership):
                self._memberships.setdefault(node.record.member, {})[node.id] = node.record
        kinds = {type(node.record) for node in changed + delta.put}
        if not kinds.isdisjoint(_POLICY):
            self.policies.refresh()
        if not kinds.isdisjoint(_ACCESS):
            self.access_version += 1
        if any(kind.routing for kind in kinds):
            self.routing_version += 1
        self.revision = delta.revision
        return removals

    def memberships_of(self, queue_id: int) -> list[records.Membership]:
        return list(self._memberships.get(queue_id, {}).values())

    def topic(self, vhost: str, name: str) -> tuple[int, records.Topic]:
        node = self.by_path.get(("topic", vhost, name))
        if node is None or not isinstance(node.record, records.Topic):
            raise not_found("queue", name, vhost)
        return node.id, node.record

    def exchange(self, vhost: str, name: str) -> tuple[int, records.Exchange]:
        node = self.by_path.get(("exchange", vhost, name))
        if node is None or not isinstance(node.record, records.Exchange):
            raise not_found("exchange", name, vhost)
        return node.id, node.record
