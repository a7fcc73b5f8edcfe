"""A connection to PostgreSQL's primary, with the settings that make a commit mean something."""

import contextlib
import time
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, TypeVar

from keepwhile.actors.host.settings import StartupError

try:
    import psycopg
    from psycopg.abc import PQGen
    from psycopg.conninfo import conninfo_to_dict
    from psycopg.errors import UndefinedTable as UndefinedTable

    from keepwhile.actors.cluster.primaries import Primaries
except ImportError:
    raise StartupError("storage in PostgreSQL needs the extra 'postgres' of Keepwhile") from None

T = TypeVar("T")

_CONNECTION_DEFAULTS = {
    "application_name": "keepwhile",
    "target_session_attrs": "read-write",
    "connect_timeout": "2",
    "keepalives_idle": "1",
    "keepalives_interval": "1",
    "keepalives_count": "3",
    "tcp_user_timeout": "3000",
}
# Each overrides what the server, the database, the role or the URL says.
_SESSION = {
    # A commit that stopped waiting for its standby says so only in a warning.
    "client_min_messages": "warning",
    "default_transaction_isolation": "read committed",
    # A frozen process must let go of the map before a lease runs out, and so must a lost host.
    "idle_in_transaction_session_timeout": "4s",
    "tcp_keepalives_idle": "1",
    "tcp_keepalives_interval": "1",
    "tcp_keepalives_count": "3",
    "tcp_user_timeout": "3000",
    "lock_timeout": "5s",
    # A large commit that one of these cut short would be sent again for ever.
    "statement_timeout": "0",
    "transaction_timeout": "0",
    "idle_session_timeout": "0",
    # Queue tables swing between empty and huge, so a plan that suited their last size may not scan.
    "enable_seqscan": "off",
    "enable_bitmapscan": "off",
    "enable_hashjoin": "off",
    "enable_mergejoin": "off",
    "jit": "off",
}
# A server skips those that its version lacks. Even `remote_apply` is set anew, since a reload of
# the server's settings changes whatever a session has not set itself.
_CONFIGURE = """
SELECT set_config('synchronous_commit',
    coalesce(substring(current_setting('synchronous_commit'), 'remote_apply'), 'on'), false);
SELECT set_config(name, value, false) FROM unnest(%s::text[], %s::text[]) wanted(name, value)
WHERE current_setting(name, true) IS NOT NULL
"""
# The bytes that the kernel has taken may be on their way for about this long, unseen.
_PROGRESS_SECONDS = 5.0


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


class Connection(psycopg.Connection[tuple[Any, ...]]):
    """Calls `on_progress` now and then during a statement, for as long as its bytes keep moving."""

    on_progress: Callable[[], None] | None = None

    def wait(self, gen: PQGen[T], *arguments: Any, **options: Any) -> T:
        if self.on_progress is not None:
            gen = _reporting(gen, self.on_progress)
        return super().wait(gen, *arguments, **options)


def _reporting(steps: PQGen[T], on_progress: Callable[[], None]) -> PQGen[T]:
    """psycopg resumes a statement whenever its socket is ready, and else ten times a second."""
    moved_at = time.monotonic()
    try:
        wanted = next(steps)
        while True:
            if ready := (yield wanted):
                moved_at = time.monotonic()
            if time.monotonic() - moved_at < _PROGRESS_SECONDS:
                on_progress()
            wanted = steps.send(ready)
    except StopIteration as finished:
        result: T = finished.value
        return result


@cache
def _primaries_of(url: str) -> Primaries | None:
    """A process has one for a URL that lists several servers."""
    options = _CONNECTION_DEFAULTS | _read_url(url) | {"client_encoding": "UTF8"}
    servers = _servers(options)
    return Primaries(options, servers) if servers else None


class Database:
    """Connects when first used, and again after a failure.

    Its connection's `execute` sends a statement as one message, with the values in it. The server's
    idle timeout runs until a message has arrived whole, so a process that freezes halfway through
    one cannot keep a lock. No timeout runs between the messages of a statement with bound values.
    """

    def __init__(self, url: str, term: int = 0) -> None:
        """With a term, whoever ends that term also ends this connection's transaction."""
        # Without an encoding, a SQL_ASCII database gives bytes in place of text.
        self._options = _CONNECTION_DEFAULTS | _read_url(url) | {"client_encoding": "UTF8"}
        self._primaries = _primaries_of(url)
        self._session = dict(_SESSION)
        if term:
            self._options["application_name"] = f"keepwhile term {term}"
            # The timeout would also end a large statement that is still arriving.
            self._session["idle_in_transaction_session_timeout"] = "0"
        self._connection: Connection | None = None
        self._warning: str | None = None

    @property
    def connection(self) -> Connection:
        if self._connection is None:
            with contextlib.ExitStack() as on_failure:
                order = self._primaries.in_order() if self._primaries else {}
                options: dict[str, Any] = self._options | order
                connection = Connection.connect(
                    autocommit=True, cursor_factory=psycopg.ClientCursor, **options
                )
                on_failure.callback(self._close, connection)
                if self._primaries:
                    self._primaries.admit(connection)
                connection.add_notice_handler(self._noticed)
                connection.execute(_CONFIGURE, (list(self._session), list(self._session.values())))
                on_failure.pop_all()
            self._connection = connection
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
            self._close(connection)

    def _close(self, connection: Connection) -> None:
        if self._primaries:
            self._primaries.release(connection)
        connection.close()
