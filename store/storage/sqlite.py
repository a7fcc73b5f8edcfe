"""SQLite as the storage engine: one connection does every write and every checkpoint."""

import contextlib
import functools
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import apsw

from keepwhile.actors.host.settings import StartupError
from keepwhile.store.storage import (
    FORMAT_VERSION,
    INLINE_BYTES_MAX,
    Damaged,
    EntryRow,
    IndexRow,
    OutcomeUnknown,
    Payload,
    WriteFailed,
    Writes,
)
from keepwhile.store.storage.sqlite_upkeep import BUSY_TIMEOUT_MS, Space, Upkeep

FILE_NAME = "keepwhile.sqlite"

_APPLICATION_ID = 0x4B57484C
_PAGE_BYTES = 8192

_SCHEMA = """
CREATE TABLE nodes (id INTEGER PRIMARY KEY, node BLOB NOT NULL);
CREATE TABLE cells (
    owner INTEGER, key BLOB, value BLOB NOT NULL, PRIMARY KEY (owner, key)
) WITHOUT ROWID;
CREATE TABLE entries (
    topic INTEGER, end INTEGER, first INTEGER NOT NULL, size INTEGER NOT NULL,
    time_ms INTEGER NOT NULL, checksum INTEGER NOT NULL,
    payload INTEGER, shared INTEGER, head BLOB, bodies BLOB,
    PRIMARY KEY (topic, end)
) WITHOUT ROWID;
CREATE INDEX entries_by_shared_payload ON entries (payload) WHERE shared;
CREATE TABLE payloads (id INTEGER PRIMARY KEY, head BLOB NOT NULL, bodies BLOB NOT NULL);
"""
# Answers are cells here: a table of their own would add a page to every commit.
_ANSWERS = b"a"
_IN_KEYS = "owner = ? AND key >= ? AND key < ?"
_IN_RANGE = "topic = ? AND end > ? AND end <= ?"
# One damaged bit can change a value's type. Reads cast it back, and then checksums judge it.
_PLACE = ", ".join(f"CAST({name} AS INTEGER)" for name in ("first", "end", "size", "time_ms"))

P = ParamSpec("P")
T = TypeVar("T")


def _reading(method: Callable[P, T]) -> Callable[P, T]:
    @functools.wraps(method)
    def read(*arguments: P.args, **keywords: P.kwargs) -> T:
        try:
            return method(*arguments, **keywords)
        except (apsw.CorruptError, apsw.IOError) as error:
            raise Damaged(f"SQLite cannot read it: {error}") from error

    return read


class SqliteStorage:
    name = "sqlite"

    @classmethod
    def in_folder(cls, folder: str | Path) -> "SqliteStorage":
        return cls(Path(folder) / FILE_NAME)

    def __init__(self, path: Path | None) -> None:
        """Without a path it lives in memory, for tests."""
        self._path = path
        self._space = Space(path)
        try:
            self._db = apsw.Connection(str(path) if path else ":memory:")
            self._run: Callable[..., Any] = self._db.cursor().execute
            self._prepare()
        except apsw.Error as error:
            raise StartupError(f"cannot open {path}: {error}") from None
        self._next_payload = self._value("SELECT coalesce(max(id), 0) + 1 FROM payloads")

    def _value(self, sql: str, *values: Any) -> Any:
        return self._run(sql, values).fetchall()[0][0]

    def _prepare(self) -> None:
        db = self._db
        db.set_busy_timeout(BUSY_TIMEOUT_MS)
        version = db.pragma("user_version")
        fresh = not self._value("SELECT count(*) FROM sqlite_schema")
        if not fresh and db.pragma("application_id") != _APPLICATION_ID:
            raise StartupError(f"{self._path} is not a Keepwhile database")
        if version > FORMAT_VERSION:
            raise StartupError(
                f"{self._path} has storage format {version}, "
                f"and this version of Keepwhile reads up to format {FORMAT_VERSION}"
            )
        if fresh:
            # Both are ignored once the file has a table or a write-ahead log.
            db.pragma("page_size", _PAGE_BYTES)
            db.pragma("auto_vacuum", "INCREMENTAL")
        if db.pragma("journal_mode", "WAL") != "wal" and self._path:
            raise StartupError(f"{self._path} is on a file system without write-ahead logging")
        for pragma, value in (("synchronous", 2), ("fullfsync", 1), ("secure_delete", 0)):
            db.pragma(pragma, value)
            if db.pragma(pragma) != value:
                raise StartupError(f"SQLite ignored the pragma {pragma}={value}")
        db.pragma("cache_size", -16 * 1024)
        # What a failed fsync left in the log can be read, yet may never reach the disk from there.
        with contextlib.suppress(apsw.FullError):
            db.wal_checkpoint(mode=apsw.SQLITE_CHECKPOINT_PASSIVE)
        self._upkeep = Upkeep(db, self._space)
        if fresh:
            marks = f"PRAGMA application_id={_APPLICATION_ID}; PRAGMA user_version={FORMAT_VERSION}"
            self._run(f"BEGIN; {_SCHEMA} {marks}; COMMIT").fetchall()

    # Reading.

    @_reading
    def nodes(self) -> Iterable[tuple[int, bytes]]:
        rows: list[tuple[int, bytes]] = self._run(
            "SELECT id, CAST(node AS BLOB) FROM nodes ORDER BY id"
        ).fetchall()
        return rows

    @_reading
    def owners(self) -> list[int]:
        # Jumps from owner to owner, as one of them may have millions of cells.
        rows = self._run(
            """WITH RECURSIVE next(owner) AS (
                SELECT min(owner) FROM cells UNION ALL
                SELECT (SELECT min(owner) FROM cells WHERE owner > next.owner)
                FROM next WHERE owner IS NOT NULL
            ) SELECT owner FROM next WHERE owner IS NOT NULL"""
        )
        return [owner for (owner,) in rows]

    @_reading
    def cells(
        self, owner: int, low: bytes, high: bytes, rows_max: int, bytes_max: int
    ) -> list[tuple[bytes, bytes]]:
        sql = f"SELECT key, CAST(value AS BLOB) FROM cells WHERE {_IN_KEYS} ORDER BY key LIMIT ?"
        found = []
        # Closed in any case: a half-read cursor would block checkpoints.
        with contextlib.closing(self._db.execute(sql, (owner, low, high, rows_max))) as rows:
            for key, value in rows:
                found.append((key, value))
                bytes_max -= len(value)
                if bytes_max <= 0:
                    break
        return found

    @_reading
    def cells_at(self, owner: int, keys: list[bytes]) -> dict[bytes, bytes]:
        sql = "SELECT key, CAST(value AS BLOB) FROM cells WHERE owner = ? AND key = ?"
        rows: list[Any] = self._db.executemany(sql, [(owner, key) for key in keys]).fetchall()
        return dict(rows)

    @_reading
    def count_cells(self, owner: int, low: bytes, high: bytes) -> int:
        sql = f"SELECT count(*) FROM cells WHERE {_IN_KEYS}"
        return int(self._value(sql, owner, low, high))

    @_reading
    def entries(
        self, topic: int, first: int, end: int, rows_max: int, bytes_max: int
    ) -> list[EntryRow]:
        sql = (
            f"SELECT {_PLACE}, checksum, CAST(e.head AS BLOB), CAST(e.bodies AS BLOB), "
            "CAST(p.head AS BLOB), CAST(p.bodies AS BLOB) "
            f"FROM entries e LEFT JOIN payloads p ON p.id = payload WHERE {_IN_RANGE} "
            "ORDER BY end LIMIT ?"
        )
        found = []
        with contextlib.closing(self._db.execute(sql, (topic, first, end, rows_max))) as rows:
            for row in rows:
                payload = Payload(row[5] or row[7] or b"", row[6] or row[8] or b"")
                found.append(EntryRow(topic, row[0], row[1], row[2], row[3], row[4], payload))
                bytes_max -= len(payload.head) + len(payload.bodies)
                if bytes_max <= 0:
                    break
        return found

    @_reading
    def index(self, topic: int, first: int, end: int, rows_max: int) -> list[IndexRow]:
        sql = f"SELECT {_PLACE} FROM entries WHERE {_IN_RANGE} ORDER BY end LIMIT ?"
        return [IndexRow(*row) for row in self._run(sql, (topic, first, end, rows_max))]

    @_reading
    def last_end(self, topic: int, first: int, end: int) -> int | None:
        last: int | None = self._value(
            f"SELECT max(end) FROM entries WHERE {_IN_RANGE}", topic, first, end
        )
        return last

    @_reading
    def measure(self, topic: int, first: int, end: int) -> tuple[int, int]:
        sql = f"SELECT sum(end - first), sum(size) FROM entries WHERE {_IN_RANGE} AND first >= ?"
        ((count, size),) = self._run(sql, (topic, first, end, first)).fetchall()
        if isinstance(count, float) or isinstance(size, float):
            raise Damaged("an entry's position or size is no whole number")
        return count or 0, size or 0

    def answers(self, gateway: str) -> bytes | None:
        key = _ANSWERS + gateway.encode()
        return self.cells_at(0, [key]).get(key)

    # Writing.

    def _failure(self, error: apsw.Error) -> Exception:
        if getattr(error, "extendedresult", 0) in (
            apsw.SQLITE_IOERR_FSYNC,
            apsw.SQLITE_IOERR_DIR_FSYNC,
        ):
            return OutcomeUnknown(f"fsync failed: {error}")
        if isinstance(error, apsw.FullError):
            self._space.give_up_reserve()
        return WriteFailed(str(error))

    def _begin(self) -> None:
        if not self._db.in_transaction:
            self._run("BEGIN IMMEDIATE")

    def stage(self, writes: Writes) -> None:
        try:
            self._begin()
            if writes.dropped_entries:
                sql = "DELETE FROM entries WHERE topic = ? AND end = ? RETURNING payload, shared"
                self._free_payloads(self._db.executemany(sql, writes.dropped_entries).fetchall())
            if writes.entries:
                self._insert_entries(writes.entries)
            for gateway, answers in writes.answers.items():
                writes.cells[0, _ANSWERS + gateway.encode()] = answers
            if cells := writes.cells.items():
                self._many(
                    "INSERT INTO cells VALUES (?, ?, ?) "
                    "ON CONFLICT DO UPDATE SET value = excluded.value",
                    [(owner, key, value) for (owner, key), value in cells if value is not None],
                )
                self._many(
                    "DELETE FROM cells WHERE owner = ? AND key = ?",
                    [place for place, value in cells if value is None],
                )
            if nodes := writes.nodes.items():
                self._many("REPLACE INTO nodes VALUES (?, ?)", [row for row in nodes if row[1]])
                if gone := [node_id for node_id, node in nodes if not node]:
                    sql = "DELETE FROM nodes WHERE id IN (SELECT value FROM json_each(?))"
                    self._run(sql, (json.dumps(gone),))
        except apsw.Error as error:
            raise self._failure(error) from error

    def _many(self, sql: str, rows: list[Any]) -> None:
        if rows:
            self._db.executemany(sql, rows)

    def _insert_entries(self, entries: list[EntryRow]) -> None:
        rows: list[list[Any]] = []
        payloads: list[tuple[Any, ...]] = []
        first_rows: dict[int, list[Any]] = {}
        for topic, first, end, size, time_ms, checksum, payload in entries:
            head, bodies = payload
            row: list[Any] = [topic, end, first, size, time_ms, checksum, None, 0, None, None]
            if len(head) + len(bodies) <= INLINE_BYTES_MAX:
                row[8], row[9] = head, bodies
            elif (earlier := first_rows.get(id(payload))) is not None:
                row[6] = earlier[6]
                row[7] = earlier[7] = 1
            else:
                row[6] = self._next_payload
                self._upkeep.payload_written(self._next_payload)
                self._next_payload += 1
                payloads.append((row[6], head, bodies))
                first_rows[id(payload)] = row
            rows.append(row)
        self._many("INSERT INTO payloads VALUES (?, ?, ?)", payloads)
        self._many("INSERT INTO entries VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", rows)

    def _free_payloads(self, references: list[Any]) -> None:
        self._many(
            "DELETE FROM payloads WHERE id = ?",
            [(payload,) for payload, shared in references if payload and not shared],
        )
        self._many(
            "DELETE FROM payloads WHERE id = ?1 "
            "AND NOT EXISTS (SELECT 1 FROM entries WHERE shared AND payload = ?1)",
            [(payload,) for payload, shared in references if shared],
        )

    def delete_entries(
        self, topic: int, first: int, end: int, rows_max: int, bytes_max: int
    ) -> tuple[int, int, bool]:
        sql = (
            f"SELECT first, end, size, payload, shared FROM entries WHERE {_IN_RANGE} "
            "AND first >= ?2 ORDER BY end LIMIT ?4"
        )
        try:
            rows = self._run(sql, (topic, first, end, rows_max)).fetchall()
            count = size = taken = 0
            while taken < len(rows) and size < bytes_max:
                count += rows[taken][1] - rows[taken][0]
                size += rows[taken][2]
                taken += 1
            if rows:
                self._begin()
                span = (topic, rows[0][0], rows[taken - 1][1])
                self._run(f"DELETE FROM entries WHERE {_IN_RANGE}", span)
                self._free_payloads([row[3:] for row in rows[:taken] if row[3]])
                self._upkeep.payloads_freed({r[3]: r[2] for r in rows[:taken] if r[3] and not r[4]})
        except apsw.CorruptError as error:
            raise Damaged(f"SQLite cannot read it: {error}") from error
        except apsw.Error as error:
            raise self._failure(error) from error
        return count, size, taken == len(rows) < rows_max

    def delete_cells(self, owner: int, rows_max: int) -> bool:
        sql = (
            "DELETE FROM cells WHERE owner = ?1 AND key IN "
            "(SELECT key FROM cells WHERE owner = ?1 ORDER BY key LIMIT ?2)"
        )
        try:
            self._begin()
            self._run(sql, (owner, rows_max))
        except apsw.Error as error:
            raise self._failure(error) from error
        return self._db.changes() < rows_max

    def commit(self) -> None:
        try:
            if self._db.in_transaction:
                self._run("COMMIT")
        except apsw.Error as error:
            raise self._failure(error) from error

    def rollback(self) -> None:
        if self._db.in_transaction:
            self._run("ROLLBACK")

    # Upkeep.

    def maintain(self, idle: bool) -> bool:
        try:
            return self._upkeep.step(idle)
        except apsw.Error as error:
            failure = self._failure(error)
            if isinstance(failure, OutcomeUnknown):
                raise failure from error
            self.rollback()
            return False  # Nothing is lost, and it can be tried again.

    def free_bytes(self) -> int | None:
        return self._space.free_bytes()

    def gauges(self) -> dict[str, int]:
        wal_bytes = self._space.file_bytes("-wal")
        return {"disk_bytes": self._space.file_bytes("") + wal_bytes, "wal_bytes": wal_bytes}

    def close(self) -> None:
        self.rollback()
        self._db.close()
