"""How a store differs in a cluster: one has the tree, and the others follow it."""

import math
import time
from collections.abc import Callable
from typing import Any

from keepwhile.actors.cluster.map import bundle_of
from keepwhile.actors.link import commands, frames
from keepwhile.actors.model import records
from keepwhile.actors.model.records import Removal
from keepwhile.actors.model.vocabulary import Outcome
from keepwhile.store.admission import Admission
from keepwhile.store.cascade import Cascade
from keepwhile.store.cluster.placement import ClusterPlacement
from keepwhile.store.disk import StoredTree
from keepwhile.store.peers import Address, Peer
from keepwhile.store.storage import OutcomeUnknown
from keepwhile.store.store import Store
from keepwhile.store.topic.lifecycle import Transition, Use
from keepwhile.store.tree.metadata import Change

# Topics are CLOSING for this long before they move, so that acks on their way still arrive here.
_CLOSING_SECONDS = 0.15


class ClusterStore(Store):
    """It serves a fixed share of the bundles for one term. As it is, it has the tree too."""

    def recover(self, first_start: bool) -> None:
        assert isinstance(self.placement, ClusterPlacement)
        self.cluster = self.placement
        self._hand_over_at = math.inf
        self._read_cells: Callable[[Peer, Any], Any] = self.handlers[commands.ReadCells]
        self.handlers[commands.ReadCells] = self._read_shared_cells
        self.handlers[commands.Transfer] = self._transfer
        self.cluster.condemned_here = set(self.cluster.condemned(self.disk))
        super().recover(first_start)

    def greet(self, address: Address, hello: frames.Hello) -> None:
        # A peer whose map is out of date says hello until it has read the new one.
        if hello.term == self.cluster.term:
            self.catch_up()
            super().greet(address, hello)

    def must_end(self, now: float) -> bool:
        """Between turns. Returns whether this term is over."""
        if self.disk.dirty:  # That is so only before the first turn.
            return False
        if now < self._hand_over_at and self.cluster.membership.watch(now):
            self.turn.read_clock()
            self._read_notes()
            self._follow_map(now)
        # What the notes set off, such as a will, needs a whole turn.
        return now >= self._hand_over_at and not self.disk.dirty and not self.turn.forwards

    def _read_notes(self) -> None:
        arrivals = self.cluster.take_arrivals(self.disk)
        self.catch_up()  # Now every node that the notes name is known, or deleted.
        for node_id in arrivals:
            self.disk.owners.add(node_id)
            if topic := self.topics.get(node_id):
                if topic.data is not None:
                    topic.data.parked = True
                topic.info.dispatch_later()
            elif self.metadata.tree.get(records.Exchange, node_id):
                self.delays.look_again(node_id)
            else:
                self.topics.reclaim_later(node_id)
        self._delete_condemned()

    def _delete_condemned(self) -> None:
        for topic_id, why in self.cluster.condemned(self.disk).items():
            self.cluster.forget_condemned(self.disk, topic_id)
            if topic_id in self.metadata.tree.by_id:
                self.cascade.delete(topic_id, why)

    def _follow_map(self, now: float) -> None:
        due, bundles = self.cluster.membership.bundles_due(), self.cluster.share.bundles
        if due == bundles:
            return
        leaving = bundles - due
        self._hand_over_at = min(self._hand_over_at, now + _CLOSING_SECONDS if leaving else now)
        for info in (topic.info for topic in self.topics.by_id.values()) if leaving else ():
            if info.active and bundle_of(info.id) in leaving:
                # It stays CLOSING until this term ends.
                info.move(Transition.CLOSE, "it is moving to another store")

    def _transfer(self, peer: Peer, command: commands.Transfer) -> str:
        self.cascade.use(command.topic, Use.CHANGE)
        name = self.cluster.membership.transfer(command.topic, command.to)
        self._follow_map(time.monotonic())
        return name

    def _read_shared_cells(self, peer: Peer, command: commands.ReadCells) -> Any:
        if command.owner in self.metadata.tree.by_id:
            self.disk.owners.add(command.owner)  # Another store may have written the first cell.
        return self._read_cells(peer, command)


class _FollowerCascade(Cascade):
    def delete(self, node_id: int, why: str) -> None:
        """From this commit on the topic does not exist. The tree's store then frees its name."""
        assert isinstance(self.placement, ClusterPlacement)
        self.placement.condemn(self.turn.disk, node_id, why)
        self.drop_topic(node_id, why)
        self.topics.reclaim_later(node_id)

    def note_deleted(self, kind: str, vhost: str, name: str, why: str) -> None:
        """The tree's store does that."""

    def remove_gateway(self, incarnation: str) -> None:
        self.peers.remove(incarnation, final=False)


class _FollowerAdmission(Admission):
    """Only the tree's store admits and evicts gateways, and decides on a restart."""

    def _admit(self, address: Address, hello: frames.Hello, peer: Peer | None) -> None:
        if hello.role != "gateway":
            super()._admit(address, hello, peer)
        elif peer is not None:
            self._peers.link(peer, address)
            self._welcome(peer, hello)

    def _evict(self, peer: Peer, why: str) -> None:
        if not peer.node:
            super()._evict(peer, why)
            return
        if peer.address is not None:
            self._peers.reset(peer.address, why)
        self._peers.end_consumers(list(peer.consumers.by_number.values()), Outcome.REQUEUE)

    def _decide_boot(self) -> None:
        pass


class FollowerStore(ClusterStore):
    """It has a replica of the tree, and follows the changes that the tree's store has committed."""

    def kinds(self) -> tuple[type[Cascade], type[Admission]]:
        return _FollowerCascade, _FollowerAdmission

    def read_tree(self) -> StoredTree:
        stored = super().read_tree()
        return stored._replace(nodes=[node for node in stored.nodes if node.record.replicated])

    def start_tree(self, fresh: bool) -> None:
        self.flags.changing.clear()

    def _delete_condemned(self) -> None:
        """The tree's store does that. This one only forgets those that have left the tree."""
        by_id = self.metadata.tree.by_id
        self.cluster.condemned_here = {
            each for each in self.cluster.condemned_here if each in by_id
        }

    def catch_up(self) -> None:
        metadata, tree = self.metadata, self.metadata.tree
        while deltas := self.cluster.changes_after(self.disk, metadata.revision):
            for delta in deltas:
                if delta.revision != metadata.revision + 1:
                    raise OutcomeUnknown("this store has fallen too far behind the tree")
                metadata.revision = delta.revision
                removals = [
                    Removal(tree.by_id[node_id], why, node_id in delta.taken_over)
                    for node_id, why in delta.removed
                ]
                for removal in removals:
                    tree.discard(removal.node)
                    metadata.router.removed(removal.node)
                for node in delta.put:
                    if old := tree.by_id.get(node.id):
                        tree.discard(old)
                    tree.add(node)
                    metadata.router.added(node)
                metadata.note_change(Change(delta.put, removals, None))
                self.cascade.follow()
