"""Notes between stores. They are rows, so each commits with its cause and needs no link."""

import itertools
import struct
from typing import TYPE_CHECKING

from keepwhile.actors.model.records import Exchange
from keepwhile.store.disk import STORE_OWNER, Key

if TYPE_CHECKING:
    from keepwhile.store.store import Store

_ARRIVAL = struct.Struct(">cqqq")
_CONDEMNED = struct.Struct(">cq")


class Mail:
    def __init__(self, store: "Store") -> None:
        self._store = store
        self._numbers = itertools.count()

    def announce_rows(self, node_id: int) -> None:
        """Tells a node's owner that this store has written messages among its cells."""
        key = _ARRIVAL.pack(Key.ARRIVAL, node_id, self._store.topics.epoch, next(self._numbers))
        self._store.disk.put(STORE_OWNER, key, None)

    def condemn(self, topic_id: int, why: str) -> None:
        """Asks the tree's owner to delete a topic, which from this commit on does not exist."""
        self._store.disk.put(STORE_OWNER, _CONDEMNED.pack(Key.CONDEMNED, topic_id), why)

    def condemned(self) -> dict[int, str]:
        rows = self._store.disk.scan(STORE_OWNER, Key.CONDEMNED, str)
        return {_CONDEMNED.unpack(key)[1]: why for key, why in rows}

    def collect(self) -> None:
        store, metadata = self._store, self._store.metadata
        arrivals = list(store.disk.scan(STORE_OWNER, Key.ARRIVAL, None))
        # After the notes were read, so that every node they name is known, or deleted.
        metadata.catch_up()
        for key, _ in arrivals:
            node_id = _ARRIVAL.unpack(key)[1]
            if store.share.owns(node_id):
                store.disk.delete(STORE_OWNER, key)
                self._rows_arrived(node_id)
        for topic_id, why in self.condemned().items() if store.share.has_tree else ():
            store.disk.delete(STORE_OWNER, _CONDEMNED.pack(Key.CONDEMNED, topic_id))
            if topic_id in metadata.tree.by_id:
                metadata.delete(topic_id, why)

    def _rows_arrived(self, node_id: int) -> None:
        store = self._store
        store.disk.owners.add(node_id)
        if topic := store.topics.by_id.get(node_id):
            if topic.data is not None:
                topic.data.parked = True
            topic.postpone()
        elif store.metadata.tree.get(Exchange, node_id):
            store.delays.look_again(node_id)
        else:
            store.topics.graves[node_id] = None
