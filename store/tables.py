"""The keyed tables that protocols keep beside a node, such as retained messages."""

import hashlib
from itertools import takewhile

from keepwhile.actors.model.matchers import next_candidate
from keepwhile.actors.model.records import CellWrite
from keepwhile.store.disk import Disk, Key

# An index holds keys of limited size, so a longer one is shortened and kept whole in its value.
_INDEXED_BYTES_MAX = 1024
_Value = tuple[bytes, bytes]  # The rest of the key, and the value.

# One step of a search ends when it has read this much, where a row and a read count as some bytes.
_SEARCH_BYTES_MAX = 1024 * 1024
_ROW_BYTES, _READ_BYTES = 500, 5000
_SEARCH_ROWS_MIN, _SEARCH_ROWS_MAX = 2, 500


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


def search(
    disk: Disk, owner: int, prefix: bytes, after: bytes | None, levels: list[bytes]
) -> list[tuple[bytes, bytes]]:
    """One step of `ReadCells` with a filter. It leaps over the keys that cannot match."""
    found: list[tuple[bytes, bytes]] = []
    start = b"" if after is None else _indexed(after)
    literal = b"/".join(takewhile(lambda level: level not in (b"+", b"#"), levels))
    within = _indexed((prefix + literal)[:_INDEXED_BYTES_MAX])
    budget, limit = _SEARCH_BYTES_MAX, _SEARCH_ROWS_MIN
    while rows := disk.page(owner, within, _Value, limit, start):
        budget -= _READ_BYTES
        examined = 0
        for indexed, (rest, value) in rows:
            budget -= _ROW_BYTES + len(rest) + len(value)
            if indexed <= start:
                continue
            examined += 1
            start, key = indexed, indexed[1 : _INDEXED_BYTES_MAX + 1] + rest
            name = key[len(prefix) :]
            candidate = next_candidate(levels, name)
            if candidate == name:
                found.append((key, value))
            elif not rest:  # Keys that were shortened are not in order.
                if candidate is None:
                    return found
                leap = (prefix + candidate)[:_INDEXED_BYTES_MAX]
                # No name has the byte 0xFF, so this comes just before the candidate.
                start = max(start, b"%b%b%c\xff" % (Key.PROTOCOL, leap[:-1], leap[-1] - 1))
        if budget <= 0:
            indexed, (rest, _) = rows[-1]
            key = indexed[1 : _INDEXED_BYTES_MAX + 1] + rest
            return [*found, (key, b"")]
        # Where the leaps are short, reading on is cheaper than starting another read.
        limit = min(max(4 * examined, _SEARCH_ROWS_MIN), _SEARCH_ROWS_MAX)
    return found
