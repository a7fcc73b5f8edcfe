"""A store's place in a cluster for one term, and the notes that it leaves for other stores.

Notes are rows, so each commits with its cause and needs no link.
"""

import itertools
import struct

from keepwhile.actors.cluster.map import BUNDLES, EPOCHS_PER_TERM, Share, bundle_of
from keepwhile.actors.link.frames import Delta
from keepwhile.store.cluster.membership import Membership
from keepwhile.store.disk import STORE_OWNER, Disk, Key
from keepwhile.store.placement import Placement

_ARRIVAL = struct.Struct(">cqqq")
_NUMBERED = struct.Struct(">cq")
_CHANGES_KEPT = 50_000


class ClusterPlacement(Placement):
    def __init__(self, share: Share, membership: Membership) -> None:
        self.share = share
        self.membership = membership
        self.term = share.term
        self.condemned_here: set[int] = set()
        self._numbers = itertools.count()

    def return_seconds(self) -> float:
        return 10.0  # Gateways may be finding their way to a new database as well.

    def owns(self, node_id: int) -> bool:
        return bundle_of(node_id) in self.share.bundles

    def serves(self, topic_id: int) -> bool:
        return self.owns(topic_id) and topic_id not in self.condemned_here

    def shards(self) -> list[int]:
        return sorted(bundle for bundle in self.share.bundles if bundle < BUNDLES)

    def shard_of(self, topic_id: int) -> int:
        return bundle_of(topic_id)

    def stored_epoch(self, disk: Disk) -> int:
        return max(super().stored_epoch(disk), self.term * EPOCHS_PER_TERM)

    def save_epoch(self, disk: Disk, epoch: int) -> None:
        """Terms keep epochs rising."""

    def flags_of_stores(self) -> dict[str, list[str]]:
        return self.membership.flags_of_stores()

    def gauges(self) -> dict[str, int]:
        return {"term": self.term, "bundles": len(self.shards()), "tree": self.share.has_tree}

    # Changes to the tree.

    def tree_changed(self, disk: Disk, delta: Delta) -> None:
        disk.put(STORE_OWNER, _NUMBERED.pack(Key.CHANGE, delta.revision), delta)
        disk.delete(STORE_OWNER, _NUMBERED.pack(Key.CHANGE, max(delta.revision - _CHANGES_KEPT, 0)))

    def changes_after(self, disk: Disk, revision: int) -> list[Delta]:
        after = _NUMBERED.pack(Key.CHANGE, revision)
        return [delta for _, delta in disk.page(STORE_OWNER, Key.CHANGE, Delta, 1000, after)]

    # Messages for another store's node.

    def cells_written(self, disk: Disk, node_id: int) -> None:
        if not self.owns(node_id):
            unique = (self.term * EPOCHS_PER_TERM, next(self._numbers))
            disk.put(STORE_OWNER, _ARRIVAL.pack(Key.ARRIVAL, node_id, *unique), None)

    def take_arrivals(self, disk: Disk) -> list[int]:
        """This store's nodes among whose cells other stores have written messages."""
        notes = {
            key: _ARRIVAL.unpack(key)[1] for key, _ in disk.scan(STORE_OWNER, Key.ARRIVAL, None)
        }
        own = {key: node_id for key, node_id in notes.items() if self.owns(node_id)}
        for key in own:
            disk.delete(STORE_OWNER, key)
        return list(own.values())

    # Topics that their own store has deleted, and the tree's store has yet to.

    def condemn(self, disk: Disk, topic_id: int, why: str) -> None:
        self.condemned_here.add(topic_id)
        disk.put(STORE_OWNER, _NUMBERED.pack(Key.CONDEMNED, topic_id), why)

    def condemned(self, disk: Disk) -> dict[int, str]:
        notes = disk.scan(STORE_OWNER, Key.CONDEMNED, str)
        return {_NUMBERED.unpack(key)[1]: why for key, why in notes}

    def forget_condemned(self, disk: Disk, topic_id: int) -> None:
        disk.delete(STORE_OWNER, _NUMBERED.pack(Key.CONDEMNED, topic_id))
