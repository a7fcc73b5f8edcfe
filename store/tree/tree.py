"""The tree and its keep_while cascade.

A node is kept while all that it `needs` exists and, if it is `while_used`, until the last node
that `uses` it goes. Nothing happens to a node that was never used, so no arming is stored.
"""

# Compiled by mypyc.

from keepwhile.actors.model import records
from keepwhile.actors.model.nodes import Nodes
from keepwhile.actors.model.records import Node, Record, Removal
from keepwhile.actors.model.vocabulary import Code, Refused

# The ids that a delete would remove, in order, each with the reason.
Doomed = dict[int, str]

_NEED_LOST: dict[type, str] = {
    records.Boot: "the broker restarted, and it was not durable",
    records.Gateway: "its gateway went away",
    records.Connection: "its connection closed",
    records.Vhost: "its vhost was deleted",
    records.User: "its user was deleted",
    records.Exchange: "its exchange was deleted",
    records.Topic: "its queue was deleted",
}
_USE_ENDED: dict[type, str] = {
    records.Binding: "its last binding went",
    records.Consumer: "its last consumer left",
    records.Membership: "its last member left",
}


def why_need_lost(needed: Record) -> str:
    return _NEED_LOST.get(type(needed), "something that it needs went")


def why_use_ended(user: Record) -> str:
    return _USE_ENDED.get(type(user), "its last user went")


class Tree(Nodes):
    def __init__(self) -> None:
        super().__init__()
        # The reverse indexes, which make a delete cost only what it removes.
        self.dependants: dict[int, set[int]] = {}
        self.user_counts: dict[int, int] = {}
        self._queues: dict[str, set[int]] = {}  # By vhost.

    def queue_count(self, vhost: str) -> int:
        queues = self._queues.get(vhost)
        return 0 if queues is None else len(queues)

    def put(self, node: Node) -> Node | None:
        """Adds a node, or replaces and returns the one with its id."""
        for needed in node.needs:
            if needed not in self.by_id:
                kind = node.record.path[0]
                raise Refused(Code.NOT_FOUND, f"something that this {kind} needs does not exist")
        old = self.by_id.get(node.id)
        if old is not None:
            self._unindex(old)
        self.add(node)
        return old

    def add(self, node: Node) -> None:
        super().add(node)
        if isinstance(node.record, records.Topic):
            self._queues.setdefault(node.record.vhost, set()).add(node.id)
        for needed in node.needs:
            dependants = self.dependants.get(needed)
            if dependants is None:
                self.dependants[needed] = {node.id}
            else:
                dependants.add(node.id)
        if node.uses:
            self.user_counts[node.uses] = self.user_counts.get(node.uses, 0) + 1

    def discard(self, node: Node) -> None:
        super().discard(node)
        self._unindex(node)

    def _unindex(self, node: Node) -> None:
        if isinstance(node.record, records.Topic):
            queues = self._queues[node.record.vhost]
            queues.discard(node.id)
            if not queues:
                del self._queues[node.record.vhost]
        for needed in node.needs:
            dependants = self.dependants.get(needed)
            if dependants is not None:
                dependants.discard(node.id)
                if not dependants:
                    del self.dependants[needed]
        if node.uses:
            remaining = self.user_counts.pop(node.uses) - 1
            if remaining:
                self.user_counts[node.uses] = remaining

    def doomed(self, node_id: int, why: str) -> Doomed:
        """What deleting a node would remove. Changes nothing."""
        doomed = {node_id: why}
        users_lost: dict[int, int] = {}
        order = [node_id]
        for going in order:  # Grows until nothing changes.
            node = self.by_id[going]
            for dependant in self.dependants.get(going, ()):
                if dependant not in doomed:
                    doomed[dependant] = why_need_lost(node.record)
                    order.append(dependant)
            used = node.uses
            if used and used not in doomed and self.by_id[used].while_used:
                users_lost[used] = lost = users_lost.get(used, 0) + 1
                if lost == self.user_counts[used]:
                    doomed[used] = why_use_ended(node.record)
                    order.append(used)
        return doomed

    def removals(self, doomed: Doomed) -> list[Removal]:
        return [Removal(self.by_id[node_id], why) for node_id, why in doomed.items()]

    # Feature flags are nodes too.

    def begun_flags(self) -> list[str]:
        return [flag.name for _, flag in self.all(records.Flag)]

    def has_begun(self, flag: str) -> bool:
        """Whether new records must have the new form."""
        return ("flag", flag) in self.by_path

    def is_enabled(self, flag: str) -> bool:
        """Whether all records have the new form."""
        record = self.at(records.Flag, "flag", flag)
        return record is not None and record.enabled
