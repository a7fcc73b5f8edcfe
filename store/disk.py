"""The store's view of storage: one turn's writes, checksums, and reads that see those writes."""

# Compiled by mypyc.

import struct
from collections.abc import Iterator
from typing import Any, Final

import msgspec

from keepwhile.actors.model.checksums import crc32, seal, unseal
from keepwhile.actors.model.messages import Batch, decoder, pack
from keepwhile.actors.model.records import Node
from keepwhile.actors.model.vocabulary import Encoding
from keepwhile.store.storage import Damaged, EntryRow, Payload, Storage, Writes

# The owner of the cells that belong to no node.
STORE_OWNER = 0


class Key:
    """The first byte of a cell's key, by the kind of its owner."""

    EPOCH: Final = b"e"  # Store. The SQLite engine uses b"a" there too.
    CHANGE: Final = b"l"
    ARRIVAL: Final = b"m"
    CONDEMNED: Final = b"g"
    DELAYED: Final = b"d"  # Exchange.
    STATE: Final = b"t"  # Topic.
    RELEASED_PAGE: Final = b"f"
    CURSOR: Final = b"s"
    CURSOR_PAGE: Final = b"c"
    CARRIED: Final = b"j"
    DEADLINE: Final = b"x"
    PARKED: Final = b"p"
    PRODUCER_SNAPSHOT: Final = b"q"
    PRODUCER_JOURNAL: Final = b"r"
    COMPACTED_KEY: Final = b"k"
    PROTOCOL: Final = b"u"  # Any node: what `WriteCells` wrote.


_READ_BYTES_MAX = 1024 * 1024
_BATCH = struct.Struct("<B??")
_PLACE = struct.Struct("<qqqqq")
_decode_node = decoder(Node).decode


def _past(prefix: bytes) -> bytes:
    """The least key above all that start with `prefix`, whose first byte is a letter."""
    prefix = prefix.rstrip(b"\xff")
    return prefix[:-1] + bytes([prefix[-1] + 1])


def _checksum(payload_checksum: int, *place: int) -> int:
    # The place counts too, so that a sound payload under a damaged position is not believed.
    return crc32(_PLACE.pack(*place), payload_checksum)


def cell_place(owner: int, key: bytes) -> bytes:
    return owner.to_bytes(8, signed=True) + key


def read_entry(row: EntryRow) -> Batch:
    head, bodies = row.payload
    try:
        sound = row.checksum == _checksum(crc32(bodies, crc32(head)), *row[:5])
    except (TypeError, struct.error):
        sound = False
    if not sound:
        raise Damaged(f"the entry at position {row.first} fails its checksum")
    encoding, persistent, has_facts = _BATCH.unpack_from(head)
    count = row.end - row.first
    head = head[_BATCH.size :]
    return Batch(Encoding(encoding), persistent, count, row.size, has_facts, head, bytes(bodies))


class Disk:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._writes = Writes()
        # By the batch's identity, so that one sent to many topics is checksummed and stored once.
        self._payloads: dict[int, tuple[Batch, Payload, int]] = {}
        self._staged = False
        self.owners = {STORE_OWNER, *storage.owners()}
        self.topics_written: set[int] = set()

    @property
    def dirty(self) -> bool:
        """Whether this turn must commit before anything is answered."""
        return self._staged or bool(self._writes)

    @property
    def storage(self) -> Storage:
        """The engine, once it has all that was written so far."""
        if self._writes:
            writes, self._writes = self._writes, Writes()
            self._staged = True
            self._storage.stage(writes)
        return self._storage

    def commit(self) -> None:
        self.storage.commit()
        self._staged = False
        self._payloads.clear()
        self.topics_written.clear()

    def read_tree(self) -> tuple[tuple[int, int] | None, list[Node]]:
        """The last id and the revision, which are row 0 so that one read has all, and the nodes."""
        counters, nodes = None, []
        for node_id, sealed in self._storage.nodes():
            value = unseal(sealed, f"node {node_id} of the tree")
            try:
                if node_id:
                    nodes.append(_decode_node(value))
                else:
                    counters = decoder(tuple[int, int]).decode(value)
            except msgspec.DecodeError as error:
                raise Damaged(f"node {node_id} of the tree is unreadable: {error}") from None
        return counters, nodes

    def put_counters(self, last_id: int, revision: int) -> None:
        self._writes.nodes[0] = seal(pack((last_id, revision)))

    def put_answers(self, gateway: str, answers: bytes | None) -> None:
        self._writes.answers[gateway] = answers

    def put_node(self, node: Node) -> None:
        self._writes.nodes[node.id] = seal(pack(node))

    def delete_node(self, node_id: int) -> None:
        self._writes.nodes[node_id] = None

    def put(self, owner: int, key: bytes, value: Any) -> None:
        self.owners.add(owner)
        self._writes.cells[owner, key] = seal(pack(value), cell_place(owner, key))

    def delete(self, owner: int, key: bytes) -> None:
        self._writes.cells[owner, key] = None

    def get(self, owner: int, key: bytes, kind: Any) -> Any:
        return self.get_many(owner, [key], kind).get(key)

    def get_many(self, owner: int, keys: list[bytes], kind: Any) -> dict[bytes, Any]:
        if owner not in self.owners or not keys:
            return {}
        found = self.storage.cells_at(owner, keys)
        return {key: self._open(owner, key, sealed, kind) for key, sealed in found.items()}

    def page(
        self, owner: int, prefix: bytes, kind: Any, limit: int, after: bytes | None = None
    ) -> list[tuple[bytes, Any]]:
        """Cells in order of key. Only an empty page means that there are no more."""
        if owner not in self.owners:
            return []
        low = prefix if after is None else max(prefix, after + b"\0")
        rows = self.storage.cells(owner, low, _past(prefix), limit, _READ_BYTES_MAX)
        return [(key, self._open(owner, key, sealed, kind)) for key, sealed in rows]

    def scan(self, owner: int, prefix: bytes, kind: Any) -> Iterator[tuple[bytes, Any]]:
        after = None
        while rows := self.page(owner, prefix, kind, 1000, after):
            yield from rows
            after = rows[-1][0]

    def count(self, owner: int, prefix: bytes) -> int:
        return self.storage.count_cells(owner, prefix, _past(prefix)) if owner in self.owners else 0

    @staticmethod
    def _open(owner: int, key: bytes, sealed: bytes, kind: Any) -> Any:
        value = unseal(sealed, f"the record {key[:40]!r}", cell_place(owner, key))
        return decoder(kind).decode(value)

    def add_entry(self, topic: int, first: int, time_ms: int, batch: Batch) -> None:
        known = self._payloads.get(id(batch))
        if known is None:
            head = _BATCH.pack(batch.encoding, batch.persistent, batch.has_facts) + batch.head
            bodies = batch.bodies
            known = (batch, Payload(head, bodies), crc32(bodies, crc32(head)))
            self._payloads[id(batch)] = known
        end, size = first + batch.count, batch.size
        checksum = _checksum(known[2], topic, first, end, size, time_ms)
        self._writes.entries.append(EntryRow(topic, first, end, size, time_ms, checksum, known[1]))
        self.topics_written.add(topic)

    def drop_entry(self, topic: int, end: int) -> None:
        self._writes.dropped_entries.append((topic, end))

    def delete_entries(self, topic: int, first: int, end: int) -> tuple[int, int, bool]:
        """One bounded step. See `Storage.delete_entries`."""
        count, size, finished = self.storage.delete_entries(
            topic, first, end, 2000, 16 * 1024 * 1024
        )
        self._staged = self._staged or count > 0
        return count, size, finished

    def delete_cells(self, owner: int) -> bool:
        self._staged = True
        finished = self.storage.delete_cells(owner, 2000)
        if finished:
            self.owners.discard(owner)
        return finished
