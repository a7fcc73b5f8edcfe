"""The keyed tables that protocols keep beside a node, such as retained messages."""

import hashlib

from keepwhile.actors.model.records import CellWrite
from keepwhile.store.disk import Disk, Key

# An index holds keys of limited size, so a longer one is shortened and kept whole in its value.
_INDEXED_BYTES_MAX = 1024
_Value = tuple[bytes, bytes]  # The rest of the key, and the value.


def _indexed(key: bytes) -> bytes:
    if len(key) > _INDEXED_BYTES_MAX:
        key = key[:_INDEXED_BYTES_MAX] + hashlib.sha256(key).digest()
    return Key.PROTOCOL + key


def write(disk: Disk, cell: CellWrite) -> None:
    if cell.if_prefix:
        present: _Value | None = disk.get(cell.owner, _indexed(cell.key), _Value)
        if present is None or not present[1].startswith(cell.if_prefix):
            return
    if cell.value is None:
        disk.delete(cell.owner, _indexed(cell.key))
    else:
        disk.put(cell.owner, _indexed(cell.key), (cell.key[_INDEXED_BYTES_MAX:], cell.value))


def page(
    disk: Disk, owner: int, prefix: bytes, after: bytes | None, limit: int
) -> list[tuple[bytes, bytes]]:
    start = None if after is None else _indexed(after)
    while rows := disk.page(owner, _indexed(prefix[:_INDEXED_BYTES_MAX]), _Value, limit, start):
        whole = [(key[1 : _INDEXED_BYTES_MAX + 1] + rest, value) for key, (rest, value) in rows]
        if found := [row for row in whole if row[0].startswith(prefix)]:
            return found
        start = rows[-1][0]
    return []
