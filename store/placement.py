"""Where a store's data lies among other stores': the seam behind which the cluster stands."""

# Compiled by mypyc.

from mypy_extensions import mypyc_attr

from keepwhile.actors.cluster.map import BUNDLES
from keepwhile.actors.link.frames import Delta
from keepwhile.store.disk import STORE_OWNER, Disk, Key


@mypyc_attr(allow_interpreted_subclasses=True)
class Placement:
    """This one is for a store that is alone with its storage, and so has everything."""

    def return_seconds(self) -> float:
        """How long gateways get to find a store that has just recovered, beyond their grace."""
        return 0.0

    def owns(self, node_id: int) -> bool:
        """Whether the node's cells and entries are this store's."""
        return True

    def serves(self, topic_id: int) -> bool:
        """Whether this store has a topic for the topic's node."""
        return True

    def shards(self) -> list[int]:
        """The parts of the journal that this store replays and writes."""
        return [0]

    def shard_of(self, topic_id: int) -> int:
        return 0

    def stored_epoch(self, disk: Disk) -> int:
        """An epoch that none of this store's topics has passed."""
        return disk.get(STORE_OWNER, Key.EPOCH, int) or 0

    def save_epoch(self, disk: Disk, epoch: int) -> None:
        disk.put(STORE_OWNER, Key.EPOCH, epoch)

    def tree_changed(self, disk: Disk, delta: Delta) -> None:
        """Passes a change on to the stores that follow the tree."""

    def cells_written(self, disk: Disk, node_id: int) -> None:
        """Tells a node's owner, if that is another store, that messages wait among its cells."""

    def flags_of_stores(self) -> dict[str, list[str]]:
        """The feature flags that each of the other stores knows."""
        return {}

    def gauges(self) -> dict[str, int]:
        return {"term": 0, "bundles": BUNDLES, "tree": True}
