"""What follows from a change to the tree, for gateways, topics, delayed messages and wills."""

# Compiled by mypyc.

from mypy_extensions import mypyc_attr

from keepwhile.actors.model import records
from keepwhile.actors.model.records import Removal
from keepwhile.actors.model.reports import Event
from keepwhile.store.forwarding.delays import Delays
from keepwhile.store.forwarding.wills import Wills
from keepwhile.store.peers import Peers
from keepwhile.store.placement import Placement
from keepwhile.store.topic.contents import TOPICS_READ_MAX
from keepwhile.store.topic.lifecycle import Use
from keepwhile.store.topic.topic import Topic
from keepwhile.store.topics import Topics
from keepwhile.store.tree.metadata import Change, Metadata
from keepwhile.store.turn import Turn


@mypyc_attr(allow_interpreted_subclasses=True)
class Cascade:
    """`follow` runs after every command and every piece of work, before anything is answered."""

    def __init__(
        self,
        turn: Turn,
        placement: Placement,
        metadata: Metadata,
        topics: Topics,
        peers: Peers,
        delays: Delays,
        wills: Wills,
    ) -> None:
        self.turn = turn
        self.placement = placement
        self.metadata = metadata
        self.topics = topics
        self.peers = peers
        self._delays = delays
        self._wills = wills
        self.topics_deleted_in_turn = 0

    def follow(self) -> None:
        while self.metadata.changes:
            self._follow(self.metadata.changes.popleft())

    def _follow(self, change: Change) -> None:
        if change.delta is not None:
            self.placement.tree_changed(self.turn.disk, change.delta)
            self.peers.announce(change.delta, _changes_routing(change))
        # There may be very many bindings, and nothing here follows from them.
        removals = [
            each for each in change.removals if type(each.node.record) is not records.Binding
        ]
        # Topics go first: what a connection gives back to a queue that goes with it is wasted work.
        doomed = [each for each in removals if each.node.id in self.topics.by_id]
        self.topics_deleted_in_turn += len(doomed)
        for removal in doomed:
            self.drop_topic(removal.node.id, removal.why)
        for removal in removals:
            self._removed(removal, asked_for=removal is change.removals[0])
        for node in change.puts:
            record = node.record
            if isinstance(record, records.Topic) and self.placement.serves(node.id):
                self.topics.put(node.id, record)
            elif isinstance(record, records.Gateway):
                self.peers.add("gateway", record.name, record.incarnation, node.id)
        if change.affects_policies:
            self.topics.policies_changed()
            self.turn.follow_traces(self.metadata.tree)

    def _removed(self, removal: Removal, asked_for: bool) -> None:
        node, record = removal.node, removal.node.record
        if isinstance(record, records.Topic):
            self.note_deleted("queue", record.vhost, record.name, removal.why)
        elif isinstance(record, records.Exchange):
            self._delays.drop_all(node.id, record, removal.why)
            self.note_deleted("exchange", record.vhost, record.name, removal.why)
        elif isinstance(record, records.Connection):
            if peer := self.peers.by_incarnation.get(record.gateway):
                self.peers.end_connection(peer, record.number, removal.taken_over)
        elif isinstance(record, records.Gateway):
            self.remove_gateway(record.incarnation)
        elif isinstance(record, records.Will) and not asked_for:
            self._wills.orphaned(record)
        # Any store may have written a vhost's cells, for a will.
        has_cells = node.id in self.turn.disk.owners or isinstance(record, records.Vhost)
        if has_cells and self.placement.owns(node.id):
            self.topics.reclaim_later(node.id)

    def drop_topic(self, topic_id: int, why: str) -> None:
        may_read = self.topics_deleted_in_turn <= TOPICS_READ_MAX
        self.peers.forget_consumers(self.topics.delete(topic_id, why, may_read))

    def note_deleted(self, kind: str, vhost: str, name: str, why: str) -> None:
        self.turn.record(Event(0, vhost, kind, name, "deleted", why))

    def remove_gateway(self, incarnation: str) -> None:
        self.peers.remove(incarnation, final=True)

    # Deletes that the store itself decides on.

    def delete(self, node_id: int, why: str) -> None:
        self.metadata.delete(node_id, why)
        self.follow()

    def delete_if_expired(self, topic: Topic) -> bool:
        """No answer is wrong for the scheduler being late."""
        info = topic.info
        if topic.expires_ms() > self.turn.now_ms or not info.admits(Use.JOB) or self.turn.resyncing:
            return False
        self.delete(info.id, f"it was unused for {info.policy.expires} ms")
        return True

    def use(self, topic_id: int, use: Use) -> Topic:
        """The lifecycle's gate, which a queue whose `x-expires` ran out does not pass."""
        topic = self.topics.use(topic_id, use)
        return self.topics.use(topic_id, use) if self.delete_if_expired(topic) else topic


def _changes_routing(change: Change) -> bool:
    """Whether gateways must have applied it before it is answered."""
    for removal in change.removals:
        if removal.taken_over or (removal.node.record.replicated and removal.node.record.routing):
            return True
    return any(node.record.replicated and node.record.routing for node in change.puts)
