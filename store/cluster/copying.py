"""Copies a stopped broker's SQLite file into PostgreSQL, in one transaction, and verifies it."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import apsw

from keepwhile.actors.cluster.directory import Connection
from keepwhile.actors.cluster.map import EPOCHS_PER_TERM
from keepwhile.actors.host.settings import MIB, StartupError
from keepwhile.actors.model.checksums import unseal
from keepwhile.actors.model.ranges import ENDLESS
from keepwhile.store.disk import STORE_OWNER, Disk, Key, cell_place, read_entry
from keepwhile.store.storage import Damaged, EntryRow, Storage
from keepwhile.store.storage.postgres import PostgresStorage
from keepwhile.store.storage.postgres_schema import create_tables
from keepwhile.store.storage.sqlite import SqliteStorage

# Gets a step's name, the rows that it has done, and the rows that it has in all.
Progress = Callable[[str, int, int], None]

_PAGE = (1000, 8 * MIB)
# The answers to gateways stay behind: a gateway does not outlive a change of engine.
_ANSWERS = b"a"
_PAST_ALL_KEYS = b"\xff"  # A key starts with a letter.


class _Table(NamedTuple):
    name: str
    types: str
    query: str


_TABLES = (
    _Table("nodes", "int8 bytea", "SELECT id, node FROM nodes"),
    _Table(
        "cells",
        "int8 bytea bytea",
        "SELECT owner, key, coalesce(large.value, cells.value) FROM cells "
        "LEFT JOIN large_cells large USING (owner, key) "
        f"WHERE owner != {STORE_OWNER} OR substr(key, 1, 1) != x'{_ANSWERS.hex()}'",
    ),
    _Table(
        "entries",
        "int8 int8 int8 int8 int8 int8 int8 bytea bytea",
        "SELECT topic, end, first, size, time_ms, checksum, payload, head, bodies FROM entries",
    ),
    # Their ids stay, being below those of any term.
    _Table(
        "payloads",
        "int8 int4 bytea bytea",
        "SELECT id, users, head, bodies FROM (SELECT payload, count(*) AS users FROM entries "
        "WHERE payload IS NOT NULL GROUP BY payload) JOIN payloads ON id = payload",
    ),
)


class Copied(NamedTuple):
    nodes: int
    cells: int
    messages: int
    body_bytes: int


def copy_to_postgres(path: Path, url: str, progress: Progress) -> Copied:
    """Whatever it raises, except in the very commit, the database is left as it was."""
    target = PostgresStorage(url, term=0)
    database = target.database
    with (
        contextlib.closing(SqliteStorage(path)) as source,
        contextlib.closing(apsw.Connection(str(path), apsw.SQLITE_OPEN_READONLY)) as file,
        contextlib.closing(database),
        database.trying() as connection,
    ):
        epoch = Disk(source).get(STORE_OWNER, Key.EPOCH, int) or 0
        if not create_tables(connection, last_term=epoch // EPOCHS_PER_TERM):
            raise StartupError("that database already has Keepwhile's tables; use an empty one")
        connection.execute("SET LOCAL idle_in_transaction_session_timeout = 0")
        try:
            rows = {table.name: _copy(table, file, connection, progress) for table in _TABLES}
            topics = [topic for (topic,) in file.execute("SELECT DISTINCT topic FROM entries")]
        except apsw.Error as error:
            raise Damaged(f"SQLite cannot read it: {error}") from error
        total = rows["nodes"] + rows["cells"] + rows["entries"]
        messages = body_bytes = 0
        copies = _contents(target, topics)
        for done, (row, copy) in enumerate(
            itertools.zip_longest(_contents(source, topics), copies)
        ):
            if row != copy:
                raise Damaged(f"the copy differs from the original at {(row or copy)[:2]}")
            if isinstance(row, EntryRow):
                messages += read_entry(row).count
                body_bytes += row.size
            else:
                place = cell_place(*row[:2]) if row[2:] else b""
                unseal(row[-1], f"a record of node {row[0]}", place)
            progress("verifying", done + 1, total)
        database.commit()
    return Copied(rows["nodes"], rows["cells"], messages, body_bytes)


def _copy(table: _Table, file: apsw.Connection, connection: Connection, progress: Progress) -> int:
    total: int = file.execute(f"SELECT count(*) FROM ({table.query})").get
    step = f"copying {table.name}"
    with connection.cursor().copy(
        f"COPY keepwhile_{table.name} FROM STDIN BINARY".encode()
    ) as copy:
        copy.set_types(table.types.split())
        for done, row in enumerate(file.execute(table.query), 1):
            copy.write_row(row)
            progress(step, done, total)
    return total


def _contents(storage: Storage, topics: list[int]) -> Iterator[Any]:
    """Everything, read the way a store reads it."""
    yield from storage.nodes()
    for owner in storage.owners():
        low = b""
        while cells := storage.cells(owner, low, _PAST_ALL_KEYS, *_PAGE):
            for key, value in cells:
                if owner != STORE_OWNER or not key.startswith(_ANSWERS):
                    yield owner, key, value
            low = cells[-1][0] + b"\0"
    for topic in topics:
        first = 0
        while entries := storage.entries(topic, first, ENDLESS, *_PAGE):
            yield from entries
            first = entries[-1].end
