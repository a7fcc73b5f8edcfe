"""PostgreSQL as the storage engine: a few statements per commit, each with arrays of rows."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
import psycopg

from keepwhile.actors.cluster import directory
from keepwhile.actors.cluster.directory import Database, one_line
from keepwhile.actors.cluster.map import ClusterMap
from keepwhile.actors.host.settings import StartupError
from keepwhile.store.storage import (
    FORMAT_VERSION,
    INLINE_BYTES_MAX,
    EntryRow,
    IndexRow,
    OutcomeUnknown,
    Payload,
    WriteFailed,
    Writes,
)

# Queue tables fill with dead rows quickly, whatever their size, and truncating takes a lock.
_VACUUM = (
    "autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000, vacuum_truncate = off"
)
_TOAST_VACUUM = ", ".join(f"toast.{each.strip()}" for each in _VACUUM.split(","))
_SCHEMA = f"""
CREATE TABLE keepwhile_nodes (id bigint PRIMARY KEY, node bytea NOT NULL) WITH ({_VACUUM});
CREATE TABLE keepwhile_cells (
    owner bigint, key bytea, value bytea NOT NULL, PRIMARY KEY (owner, key)
) WITH (fillfactor = 70, {_VACUUM});
CREATE TABLE keepwhile_entries (
    topic bigint, stop bigint, first bigint NOT NULL, size bigint NOT NULL,
    time_ms bigint NOT NULL, checksum bigint NOT NULL, payload bigint, head bytea, bodies bytea,
    PRIMARY KEY (topic, stop)
) WITH ({_VACUUM});
CREATE TABLE keepwhile_payloads (
    id bigint PRIMARY KEY, users integer NOT NULL, head bytea NOT NULL, bodies bytea NOT NULL
) WITH ({_VACUUM}, {_TOAST_VACUUM});
ALTER TABLE keepwhile_payloads ALTER head SET STORAGE EXTERNAL, ALTER bodies SET STORAGE EXTERNAL;
"""
_IN_KEYS = "owner = %s AND key >= %b AND key < %b"
_IN_RANGE = "topic = %s AND stop > %s AND stop <= %s"
_SCHEMA_LOCK = 0x4B57484C
_ROWS_AT_ONCE = 1000


def create_tables(connection: directory.Connection, last_term: int = 0) -> bool:
    """Opens a transaction, and creates them in it. Returns False if they are there already."""
    connection.execute(f"BEGIN; SELECT pg_advisory_xact_lock({_SCHEMA_LOCK})")
    # A query, since a lookup by name may answer from what was cached before the lock was ours.
    found = (
        "SELECT FROM pg_tables WHERE tablename = %s AND schemaname = ANY(current_schemas(false))"
    )
    if connection.execute(found, ("keepwhile_cluster",)).rowcount:
        return False
    connection.execute(directory.SCHEMA + _SCHEMA)
    row = (FORMAT_VERSION, msgspec.json.encode(ClusterMap(last_term)).decode())
    connection.execute("INSERT INTO keepwhile_cluster VALUES (%s, %s)", row)
    return True


def prepare(url: str) -> str:
    """Creates the tables if need be, and returns in words what a commit guarantees."""
    database = Database(url)
    with contextlib.closing(database), database.trying() as connection:
        create_tables(connection)
        ((version, fsync, standbys),) = connection.execute(
            "SELECT format, current_setting('fsync'), current_setting('synchronous_standby_names')"
            " FROM keepwhile_cluster"
        )
        database.commit()
    if version > FORMAT_VERSION:
        raise StartupError(
            f"the database has storage format {version}, "
            f"and this version of Keepwhile reads up to format {FORMAT_VERSION}"
        )
    if fsync != "on":
        raise StartupError("PostgreSQL runs with fsync off, so no confirm would be safe")
    if standbys:
        return f"a confirm means fsynced on the primary and on synchronous standbys ({standbys})"
    return "a confirm means fsynced on the primary alone: synchronous_standby_names is empty"


def _columns(rows: Iterable[tuple[Any, ...]]) -> list[list[Any]]:
    return [list(column) for column in zip(*rows, strict=True)]


class PostgresStorage:
    name = "postgresql"

    def __init__(self, url: str, term: int) -> None:
        """Writes succeed only while the term has its lease."""
        self.database = Database(url, term)
        self._term = term
        self._in_transaction = False
        self._freed: Counter[int] = Counter()  # Payloads that lost users in this transaction.
        self._payload_ids = itertools.count(term << 40)

    @contextlib.contextmanager
    def _trying(self) -> Iterator[directory.Connection]:
        try:
            yield self.database.connection
        except (psycopg.errors.DiskFull, psycopg.errors.DeadlockDetected) as error:
            raise WriteFailed(one_line(error)) from error
        except psycopg.Error as error:
            raise OutcomeUnknown(one_line(error)) from error

    def _run(self, sql: str, *values: Any) -> list[Any]:
        with self._trying() as connection:
            cursor = connection.execute(sql.encode(), values, binary=True)
            return cursor.fetchall() if cursor.rownumber is not None else []

    # Reading.

    def nodes(self) -> Iterable[tuple[int, bytes]]:
        return self._run("SELECT id, node FROM keepwhile_nodes ORDER BY id")

    def owners(self) -> list[int]:
        rows = self._run(
            """WITH RECURSIVE next(owner) AS (
                SELECT min(owner) FROM keepwhile_cells UNION ALL
                SELECT (SELECT min(owner) FROM keepwhile_cells WHERE owner > next.owner)
                FROM next WHERE owner IS NOT NULL
            ) SELECT owner FROM next WHERE owner IS NOT NULL"""
        )
        return [owner for (owner,) in rows]

    def cells(
        self, owner: int, low: bytes, high: bytes, rows_max: int, bytes_max: int
    ) -> list[tuple[bytes, bytes]]:
        sql = f"""SELECT key, value FROM (
            SELECT key, value, sum(length(value)) OVER (ORDER BY key) - length(value) AS before
            FROM keepwhile_cells WHERE {_IN_KEYS} ORDER BY key LIMIT %s
        ) page WHERE before < %s ORDER BY key"""
        return self._run(sql, owner, low, high, rows_max, bytes_max)

    def cells_at(self, owner: int, keys: list[bytes]) -> dict[bytes, bytes]:
        sql = "SELECT key, value FROM keepwhile_cells WHERE owner = %s AND key = ANY(%b)"
        return dict(self._run(sql, owner, keys))

    def count_cells(self, owner: int, low: bytes, high: bytes) -> int:
        sql = f"SELECT count(*) FROM keepwhile_cells WHERE {_IN_KEYS}"
        return int(self._run(sql, owner, low, high)[0][0])

    def entries(
        self, topic: int, first: int, end: int, rows_max: int, bytes_max: int
    ) -> list[EntryRow]:
        sql = f"""SELECT first, stop, size, time_ms, checksum, head, bodies FROM (
            SELECT *, sum(length(head) + length(bodies)) OVER (ORDER BY stop) AS through FROM (
                SELECT first, stop, size, time_ms, checksum,
                    coalesce(e.head, p.head, '') AS head, coalesce(e.bodies, p.bodies, '') AS bodies
                FROM (SELECT * FROM keepwhile_entries WHERE {_IN_RANGE} ORDER BY stop LIMIT %s) e
                LEFT JOIN LATERAL (
                    SELECT head, bodies FROM keepwhile_payloads WHERE id = e.payload LIMIT 1
                ) p ON true
            ) joined
        ) page WHERE through - length(head) - length(bodies) < %s ORDER BY stop"""
        rows = self._run(sql, topic, first, end, rows_max, bytes_max)
        return [EntryRow(topic, r[0], r[1], r[2], r[3], r[4], Payload(r[5], r[6])) for r in rows]

    def index(self, topic: int, first: int, end: int, rows_max: int) -> list[IndexRow]:
        sql = (
            "SELECT first, stop, size, time_ms FROM keepwhile_entries "
            f"WHERE {_IN_RANGE} ORDER BY stop LIMIT %s"
        )
        return [IndexRow(*row) for row in self._run(sql, topic, first, end, rows_max)]

    def last_end(self, topic: int, first: int, end: int) -> int | None:
        sql = f"SELECT max(stop) FROM keepwhile_entries WHERE {_IN_RANGE}"
        last: int | None = self._run(sql, topic, first, end)[0][0]
        return last

    def measure(self, topic: int, first: int, end: int) -> tuple[int, int]:
        sql = (
            "SELECT sum(stop - first)::bigint, sum(size)::bigint FROM keepwhile_entries "
            f"WHERE {_IN_RANGE} AND first >= %s"
        )
        ((count, size),) = self._run(sql, topic, first, end, first)
        return count or 0, size or 0

    def answers(self, gateway: str) -> bytes | None:
        sql = "SELECT answers FROM keepwhile_answers WHERE gateway = %s AND term = %s"
        return next((row[0] for row in self._run(sql, gateway, self._term)), None)

    # Writing.

    def _begin(self) -> None:
        if self._in_transaction:
            return
        self._in_transaction = True
        with self._trying() as connection:
            # A takeover deletes the row, which this lock holds back. A renewal passes it.
            fence = f"SELECT FROM keepwhile_leases WHERE term = {self._term:d} FOR KEY SHARE"
            cursor = connection.execute(f"BEGIN; {fence}".encode())
            cursor.nextset()
            if cursor.rowcount != 1:
                raise OutcomeUnknown("another store has taken over")

    def _many(self, sql: str, rows: list[Any]) -> list[Any]:
        """Runs a statement whose parameters are the columns of `rows`, as arrays."""
        found = []
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            found += self._run(sql, *_columns(rows[start : start + _ROWS_AT_ONCE]))
        return found

    def stage(self, writes: Writes) -> None:
        self._begin()
        self._note_freed(
            self._many(
                "DELETE FROM keepwhile_entries USING unnest(%b::bigint[], %b::bigint[]) gone(t, s)"
                " WHERE topic = t AND stop = s RETURNING payload",
                writes.dropped_entries,
            )
        )
        self._insert_entries(writes.entries)
        cells, nodes, answers = writes.cells.items(), writes.nodes.items(), writes.answers.items()
        self._many(
            "INSERT INTO keepwhile_cells "
            "SELECT * FROM unnest(%b::bigint[], %b::bytea[], %b::bytea[])"
            " ON CONFLICT (owner, key) DO UPDATE SET value = excluded.value",
            [(*place, value) for place, value in cells if value is not None],
        )
        self._many(
            "DELETE FROM keepwhile_cells USING unnest(%b::bigint[], %b::bytea[]) gone(o, k)"
            " WHERE owner = o AND key = k",
            [place for place, value in cells if value is None],
        )
        self._many(
            "INSERT INTO keepwhile_nodes SELECT * FROM unnest(%b::bigint[], %b::bytea[])"
            " ON CONFLICT (id) DO UPDATE SET node = excluded.node",
            [row for row in nodes if row[1]],
        )
        self._many(
            "DELETE FROM keepwhile_nodes WHERE id = ANY(%b::bigint[])",
            [row[:1] for row in nodes if not row[1]],
        )
        self._many(
            "INSERT INTO keepwhile_answers "
            "SELECT * FROM unnest(%b::text[], %b::bigint[], %b::bytea[])"
            " ON CONFLICT (gateway, term) DO UPDATE SET answers = excluded.answers",
            [(gateway, self._term, value) for gateway, value in answers if value],
        )
        # Every store does this, so a row that another has locked is that one's to delete.
        self._many(
            "DELETE FROM keepwhile_answers WHERE (gateway, term) IN (SELECT gateway, term FROM "
            "keepwhile_answers WHERE gateway = ANY(%b::text[]) FOR UPDATE SKIP LOCKED)",
            [(gateway,) for gateway, value in answers if not value],
        )

    def _insert_entries(self, entries: list[EntryRow]) -> None:
        rows = []
        payloads: dict[int, list[Any]] = {}
        for topic, first, end, size, time_ms, checksum, payload in entries:
            place = (topic, end, first, size, time_ms, checksum)
            head, bodies = payload.head, bytes(payload.bodies)
            if len(head) + len(bodies) <= INLINE_BYTES_MAX:
                rows.append((*place, 0, head, bodies))
                continue
            if id(payload) not in payloads:
                payloads[id(payload)] = [next(self._payload_ids), 0, head, bodies]
            payloads[id(payload)][1] += 1
            rows.append((*place, payloads[id(payload)][0], b"", b""))
        self._many(
            "INSERT INTO keepwhile_payloads "
            "SELECT * FROM unnest(%b::bigint[], %b::integer[], %b::bytea[], %b::bytea[])",
            list(payloads.values()),
        )
        self._many(
            "INSERT INTO keepwhile_entries SELECT t, e, f, s, m, c, nullif(p, 0), "
            "CASE WHEN p = 0 THEN h END, CASE WHEN p = 0 THEN b END "
            f"FROM unnest({'%b::bigint[], ' * 7} %b::bytea[], %b::bytea[]) "
            "u(t, e, f, s, m, c, p, h, b)",
            rows,
        )

    def _note_freed(self, references: list[Any]) -> None:
        self._freed.update(payload for (payload,) in references if payload)

    def _free_payloads(self) -> None:
        """Users are counted, because they may by now belong to different stores.

        Those payloads are locked last of all, and in order, so that stores cannot deadlock.
        """
        freed, self._freed = self._freed, Counter()
        given = "unnest(%b::bigint[], %b::integer[]) u(freed, fewer) WHERE id = freed"
        sql = f"DELETE FROM keepwhile_payloads USING {given} AND users = fewer RETURNING id"
        for (payload,) in self._many(sql, list(freed.items())):
            del freed[payload]
        shared = sorted(freed.items())
        self._many(
            "SELECT FROM keepwhile_payloads WHERE id = ANY(%b::bigint[]) ORDER BY id FOR UPDATE",
            [row[:1] for row in shared],
        )
        sql = (
            f"UPDATE keepwhile_payloads SET users = users - fewer FROM {given} RETURNING id, users"
        )
        self._many(
            "DELETE FROM keepwhile_payloads WHERE id = ANY(%b::bigint[])",
            [(payload,) for payload, users in self._many(sql, shared) if not users],
        )

    def delete_entries(
        self, topic: int, first: int, end: int, rows_max: int, bytes_max: int
    ) -> tuple[int, int, bool]:
        rows = [row for row in self.index(topic, first, end, rows_max + 1) if row.first >= first]
        count = size = taken = 0
        while taken < min(len(rows), rows_max) and size < bytes_max:
            count += rows[taken].end - rows[taken].first
            size += rows[taken].size
            taken += 1
        if taken:
            self._begin()
            sql = f"DELETE FROM keepwhile_entries WHERE {_IN_RANGE} RETURNING payload"
            self._note_freed(self._run(sql, topic, rows[0].first, rows[taken - 1].end))
        return count, size, taken == len(rows) < rows_max

    def delete_cells(self, owner: int, rows_max: int) -> bool:
        self._begin()
        sql = (
            "DELETE FROM keepwhile_cells WHERE owner = %s AND key IN (SELECT key FROM "
            "keepwhile_cells WHERE owner = %s ORDER BY key LIMIT %s) RETURNING 1"
        )
        return len(self._run(sql, owner, owner, rows_max)) < rows_max

    def commit(self) -> None:
        if self._in_transaction:
            if self._freed:
                self._free_payloads()
            self._in_transaction = False
            try:
                self.database.commit()
            except psycopg.Error as error:
                raise OutcomeUnknown(one_line(error)) from error

    def rollback(self) -> None:
        if self._in_transaction:
            self._in_transaction = False
            self._freed.clear()
            self._run("ROLLBACK")

    def maintain(self, idle: bool) -> bool:
        """Autovacuum does the upkeep."""
        return False

    def free_bytes(self) -> int | None:
        return None

    def gauges(self) -> dict[str, int]:
        tables = "keepwhile_nodes", "keepwhile_cells", "keepwhile_entries", "keepwhile_payloads"
        sql = "SELECT sum(pg_total_relation_size(name))::bigint FROM unnest(%s::text[]) name"
        return {"disk_bytes": self._run(sql, list(tables))[0][0]}

    def close(self) -> None:
        self.database.close()
