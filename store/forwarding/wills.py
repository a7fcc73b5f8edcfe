"""Wills: messages that are published when keep_while removes their node, perhaps after a delay."""

import heapq
from typing import TYPE_CHECKING

from msgspec.structs import replace

from keepwhile.actors.model.messages import split_route
from keepwhile.actors.model.ranges import ENDLESS
from keepwhile.actors.model.records import Will

if TYPE_CHECKING:
    from keepwhile.store.store import Store


class Wills:
    def __init__(self, store: "Store") -> None:
        self._store = store
        wills = store.metadata.tree.all(Will)
        self._due = sorted((will.due_ms, node_id) for node_id, will in wills if will.due_ms)

    def orphaned(self, will: Will) -> None:
        """Its connection or its session has gone."""
        metadata = self._store.metadata
        if will.delay_ms and will.connection and will.session in metadata.tree.by_id:
            due_ms = self._store.now_ms + will.delay_ms
            node_id = metadata.write(replace(will, connection=None, due_ms=due_ms))
            heapq.heappush(self._due, (due_ms, node_id))
        else:
            self._publish(will)

    def work(self) -> int:
        """Publishes some that are due. Returns when the next is."""
        metadata = self._store.metadata
        for _ in range(200):
            if not self._due or self._due[0][0] > self._store.now_ms:
                break
            due_ms, node_id = heapq.heappop(self._due)
            will = metadata.tree.get(Will, node_id)
            if will is not None and will.due_ms == due_ms:
                metadata.delete(node_id, "its delay ran out")
                self._publish(will)
        return self._due[0][0] if self._due else ENDLESS

    def _publish(self, will: Will) -> None:
        messages = will.batch.unpack()
        exchange = split_route(messages.routes[0])[0].decode()
        self._store.forwarder.publish(will.vhost, exchange, messages)
        if will.cell is not None:
            self._store.write_cell(will.cell)
