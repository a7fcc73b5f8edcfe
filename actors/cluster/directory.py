"""The cluster's map and leases, in PostgreSQL, which arbitrates so that we need no consensus."""

import contextlib
from collections.abc import Iterator
from typing import Any

import msgspec

from keepwhile.actors.cluster.map import FORMAT_VERSION, ClusterMap
from keepwhile.actors.host.settings import StartupError

try:
    import psycopg
    from psycopg.conninfo import conninfo_to_dict
except ImportError:
    raise StartupError("storage in PostgreSQL needs the extra 'postgres' of Keepwhile") from None

LEASE_SECONDS = 5.0

Connection = psycopg.Connection[tuple[Any, ...]]

_CONNECTION_DEFAULTS = {
    "application_name": "keepwhile",
    "target_session_attrs": "read-write",
    "connect_timeout": "2",
    "keepalives_idle": "1",
    "keepalives_interval": "1",
    "keepalives_count": "3",
    "tcp_user_timeout": "3000",
}
_SESSION = """
-- A frozen store's open transaction must end before its lease does, or it blocks the takeover.
SET idle_in_transaction_session_timeout = '4s';
SET lock_timeout = '5s';
-- Queue tables swing between empty and huge, so a plan that suited their last size may not scan.
SET enable_seqscan = off;
SET enable_bitmapscan = off;
SET enable_hashjoin = off;
SET enable_mergejoin = off;
SET jit = off;
SET default_transaction_isolation = 'read committed';
SELECT set_config('synchronous_commit', 'on', false)
WHERE current_setting('synchronous_commit') <> 'remote_apply';
"""
SCHEMA = """
CREATE TABLE keepwhile_cluster (format integer NOT NULL, map text NOT NULL);
CREATE TABLE keepwhile_leases (term bigint PRIMARY KEY, expires timestamptz NOT NULL);
CREATE TABLE keepwhile_answers (
    gateway text, term bigint, answers bytea NOT NULL, PRIMARY KEY (gateway, term)
) WITH (fillfactor = 20);
"""
# No timeout ends the transaction of a store that froze in the middle of a statement.
_END_TRANSACTIONS = """
SELECT pg_terminate_backend(pid) FROM pg_stat_activity JOIN pg_locks USING (pid)
WHERE relation = 'keepwhile_leases'::regclass AND datname = current_database()
AND usename = current_user AND application_name IN (
    SELECT 'keepwhile term ' || term FROM keepwhile_leases WHERE term <> ALL(%s)
)
"""
_EXPIRY = f"clock_timestamp() + interval '{LEASE_SECONDS} seconds'"

_last_primary: dict[str, str] = {}


class Unreachable(Exception):
    """PostgreSQL did not answer, or did not confirm. What was being written may be stored."""


def one_line(error: psycopg.Error) -> str:
    return " ".join(str(error).split())


def _read_url(url: str) -> dict[str, Any]:
    """No error shows any of it: a part that is wrong may be a piece of the password."""
    try:
        options = conninfo_to_dict(url)
    except (psycopg.Error, UnicodeError):
        options = {"port": "?"}
    names = f"{options.get('host')} {options.get('dbname')}"
    if "@" in names or str(options.get("port", "")).strip("0123456789,"):
        raise StartupError(
            "setting storage: not a valid PostgreSQL URL; in a password, "
            "write @ as %40, / as %2F and % as %25"
        )
    return options


def _servers(options: dict[str, Any]) -> list[dict[str, str]]:
    """The options that name each of several servers. Empty unless they list several."""
    lists = {key: str(options.get(key, "")).split(",") for key in ("host", "hostaddr", "port")}
    lists = {key: values for key, values in lists.items() if len(values) > 1}
    if len({len(values) for values in lists.values()}) != 1:
        return []
    return [dict(zip(lists, each, strict=True)) for each in zip(*lists.values(), strict=True)]


def _was_primary(server: dict[str, str]) -> bool:
    return all(value in ("", _last_primary.get(key)) for key, value in server.items())


def _connect(options: dict[str, Any]) -> Connection:
    """Tries the last primary first.

    Every term connects anew, and would else wait for each lost host that is listed before it.
    """
    servers = sorted(_servers(options), key=_was_primary, reverse=True)
    listed = {key: ",".join(server[key] for server in servers) for key in next(iter(servers), ())}
    options = options | listed
    connection = psycopg.connect(autocommit=True, **options)
    if listed:
        _last_primary.update({key: str(getattr(connection.info, key)) for key in listed})
    return connection


class Database:
    """One connection to the primary, with the settings that make a commit mean something."""

    def __init__(self, url: str, term: int = 0) -> None:
        """With a term, whoever ends that term also ends this connection's transaction."""
        self._options: dict[str, Any] = _CONNECTION_DEFAULTS | _read_url(url)
        if term:
            self._options["application_name"] = f"keepwhile term {term}"
        self._connection: Connection | None = None
        self._warning: str | None = None

    @property
    def connection(self) -> Connection:
        if self._connection is None:
            self._connection = _connect(self._options)
            self._connection.add_notice_handler(self._noticed)
            self._connection.execute(_SESSION)
        return self._connection

    def _noticed(self, notice: psycopg.errors.Diagnostic) -> None:
        if notice.severity_nonlocalized == "WARNING":
            self._warning = notice.message_primary

    @contextlib.contextmanager
    def confirming(self) -> Iterator[None]:
        """A commit that stopped waiting for its standby succeeds, with no more than a warning."""
        self._warning = None
        yield
        if self._warning:
            raise psycopg.OperationalError(f"the commit was not confirmed: {self._warning}")

    def commit(self) -> None:
        with self.confirming():
            status = self.connection.execute("COMMIT").statusmessage
        if status != "COMMIT":  # A failed transaction is rolled back without an error.
            raise psycopg.OperationalError(f"the commit was not confirmed: {status}")

    @contextlib.contextmanager
    def trying(self) -> Iterator[Connection]:
        try:
            yield self.connection
        except psycopg.Error as error:
            self.close()
            raise Unreachable(one_line(error)) from error

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.close()


def _read_map(connection: Connection) -> tuple[ClusterMap, list[str]]:
    ((text, expired),) = connection.execute(
        "SELECT map, array(SELECT term FROM keepwhile_leases WHERE expires < clock_timestamp())"
        " FROM keepwhile_cluster"
    )
    cluster = msgspec.json.decode(text, type=ClusterMap)
    return cluster, [name for name, each in cluster.members.items() if each.term in expired]


def lock_map(connection: Connection) -> tuple[ClusterMap, list[str]]:
    """Returns what `Directory.read` does. Nobody else changes it until the transaction ends."""
    connection.execute("SELECT FROM keepwhile_cluster FOR UPDATE")
    return _read_map(connection)


def write_map(connection: Connection, cluster: ClusterMap) -> None:
    text = msgspec.json.encode(cluster).decode()
    connection.execute("UPDATE keepwhile_cluster SET map = %s", (text,))


def end_other_terms(connection: Connection, terms: list[int]) -> None:
    connection.execute(_END_TRANSACTIONS, (terms,))
    connection.execute("DELETE FROM keepwhile_leases WHERE term <> ALL(%s)", (terms,))


class Directory:
    """Every method blocks, and may raise `Unreachable`."""

    def __init__(self, url: str) -> None:
        self._database = Database(url)

    def read(self) -> tuple[ClusterMap, list[str]]:
        """The map, and the stores whose lease has run out."""
        with self._database.trying() as connection:
            try:
                return _read_map(connection)
            except psycopg.errors.UndefinedTable:  # The first store has yet to start.
                return ClusterMap(), []

    @contextlib.contextmanager
    def changing(self) -> Iterator[tuple[ClusterMap, list[str]]]:
        """Stores the map as the caller leaves it. A term that left it can commit nothing more.

        Every write transaction of a store locks its lease row, so one in progress ends first.
        """
        with self._database.trying() as connection:
            connection.execute("BEGIN")
            try:
                cluster, expired = lock_map(connection)
                yield cluster, expired
                terms = [member.term for member in cluster.members.values()]
                end_other_terms(connection, terms)
                connection.execute(
                    f"INSERT INTO keepwhile_leases SELECT term, {_EXPIRY}, {FORMAT_VERSION}"
                    " FROM unnest(%s::bigint[]) term"
                    " WHERE term NOT IN (SELECT term FROM keepwhile_leases)",
                    (terms,),
                )
                write_map(connection, cluster)
                self._database.commit()
            except BaseException:
                self._database.close()
                raise

    def renew(self, term: int) -> bool:
        """Returns whether the term still stands."""
        with self._database.trying() as connection:
            sql = f"UPDATE keepwhile_leases SET expires = {_EXPIRY} WHERE term = %s"
            return connection.execute(sql, (term,)).rowcount == 1

    def read_for_good(self, gateway: str, terms: list[int]) -> tuple[ClusterMap, dict[int, bytes]]:
        """The map, and what these terms committed of a gateway's commands. It forgets other terms.

        A commit can be visible before any standby has it. So this writes too, and returns only
        when no promotion can undo what it read: gateways confirm messages on the strength of it.
        """
        with self._database.trying() as connection:
            connection.execute("BEGIN")
            cluster, _ = _read_map(connection)
            mine = "FROM keepwhile_answers WHERE gateway = %s"
            connection.execute(f"DELETE {mine} AND term <> ALL(%s)", (gateway, terms))
            answers = dict(
                connection.execute(f"SELECT term, answers {mine}", (gateway,)).fetchall()
            )
            connection.execute("SELECT pg_logical_emit_message(true, 'keepwhile', '')")
            self._database.commit()
            return cluster, answers

    def close(self) -> None:
        self._database.close()
