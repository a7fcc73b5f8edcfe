"""Look-ups over tree nodes: the base of the store's tree and of each gateway's replica."""

# Compiled by mypyc.

from collections import defaultdict
from collections.abc import Iterator
from typing import TypeVar, cast

from keepwhile.actors.model.records import Node, Path, Record

R = TypeVar("R", bound=Record)


class Nodes:
    def __init__(self) -> None:
        self.by_id: dict[int, Node] = {}
        self.by_path: dict[Path, Node] = {}
        self._by_kind: defaultdict[type, dict[int, Node]] = defaultdict(dict)

    def add(self, node: Node) -> None:
        """Adds a node, or replaces the one with its id."""
        record = node.record
        self.by_id[node.id] = self.by_path[record.path] = node
        self._by_kind[type(record)][node.id] = node

    def discard(self, node: Node) -> None:
        record = node.record
        del self.by_id[node.id], self.by_path[record.path], self._by_kind[type(record)][node.id]

    def id_at(self, *path: str | int) -> int:
        """The id of the node at a path, or 0."""
        node = self.by_path.get(path)
        return node.id if node else 0

    def at(self, kind: type[R], *path: str | int) -> R | None:
        node = self.by_path.get(path)
        return node.record if node and isinstance(node.record, kind) else None

    def get(self, kind: type[R], node_id: int) -> R | None:
        node = self.by_id.get(node_id)
        return node.record if node and isinstance(node.record, kind) else None

    def all(self, kind: type[R]) -> Iterator[tuple[int, R]]:
        """Ids and records of one kind, oldest first. Safe against changes meanwhile."""
        for node in list(self._by_kind[kind].values()):
            yield node.id, cast(R, node.record)

    def count(self, kind: type[Record]) -> int:
        return len(self._by_kind[kind])
