"""What every stream protocol's connection shares: buffering, back-pressure, deadlines, faults."""

# Compiled by mypyc.

import asyncio
import logging
import math
from collections.abc import Coroutine
from typing import TYPE_CHECKING, Any, cast

from mypy_extensions import mypyc_attr

from keepwhile.actors.model.vocabulary import Code, Refused
from keepwhile.gateway.core.access import Peer
from keepwhile.gateway.core.session import Session
from keepwhile.gateway.core.transport import peer_of as peer_of

if TYPE_CHECKING:
    from keepwhile.gateway.core.core import Core

log = logging.getLogger(__name__)

BYTES_BEFORE_LOGIN_MAX = 256 * 1024
_UNPARSED_BYTES_MAX = 256 * 1024
_WRITE_HIGH_WATER_BYTES = 1024 * 1024
# A client that never reads its answers is no longer read either.
_WRITE_BACKLOG_BYTES_MAX = 32 * 1024 * 1024
_LINGER_SECONDS = 5.0


@mypyc_attr(allow_interpreted_subclasses=True)
class Connection(asyncio.Protocol):
    """A protocol implements `parse`, `say_goodbye` and `describe`, and may override the `on_`s."""

    def __init__(self, core: "Core") -> None:
        self.core = core
        self.peer = Peer("unknown")
        self.session: Session | None = None
        self.transport = cast(asyncio.Transport, None)
        # `parse` must return as soon as this is set: by `run`, or because the connection closed.
        self.busy = False
        self.closed = False
        # `parse` may set how many bytes its rest must have before another try is worth it.
        self.wanted = 0
        self.bytes_received = 0
        self.bytes_sent = 0
        self.next_tick = math.inf
        self._chunks: list[bytes] = []
        self._buffered = 0
        self._task: asyncio.Future[Any] | None = None
        self._held = False
        self._backlogged = False
        self._reading = True
        self._parsing = False
        self._lost = False
        self._deadline = math.inf
        self._silence_seconds = self._beat_seconds = 0.0
        self._heard_at = self._spoke_at = 0.0
        self._sent_at_tick = 0

    # What a protocol provides.

    def parse(self, data: bytes) -> int:
        """Handles the whole frames at the start of `data`, and returns how many bytes they took.

        A `Refused` that escapes closes the connection with it.
        """
        raise NotImplementedError

    def say_goodbye(self, error: Refused) -> None:
        """Writes the protocol's own words for why the connection ends, if it has any."""
        raise NotImplementedError

    def describe(self) -> dict[str, Any]:
        raise NotImplementedError

    def send_heartbeat(self) -> None:
        """Nothing was written for as long as `set_heartbeats` said."""

    def on_blocked(self, reason: str | None) -> None:
        """See `Client`."""

    def on_rights_changed(self) -> None:
        """See `Client`."""

    def on_closed(self) -> None:
        """The connection is over, and its session is about to be closed."""

    # What a protocol uses.

    def write(self, data: bytes) -> None:
        if not self.closed and not self._lost:
            self.bytes_sent += len(data)
            self.transport.write(data)

    def open_session(self, user: str, vhost: str, client_id: str = "") -> Session:
        """Ends the login deadline, and the cap on bytes before it."""
        self.session = self.core.open_session(self, user, vhost, client_id)
        self._deadline = math.inf
        self.next_tick = 0.0
        return self.session

    def set_heartbeats(self, send_seconds: float, silence_seconds: float) -> None:
        """Beats after `send_seconds` of our silence, and closes after `silence_seconds` of theirs.

        0 switches either off.
        """
        self._beat_seconds, self._silence_seconds = send_seconds, silence_seconds
        self._heard_at = self._spoke_at = self.core.loop.time()
        self.next_tick = 0.0

    def run(self, work: Coroutine[Any, Any, None]) -> None:
        """Parses nothing more until `work` is done, which keeps a client's requests in order."""
        assert self._task is None
        if self.closed:
            work.close()
            return
        self.busy = True
        self._task = self.core.spawn(work)
        self._task.add_done_callback(self._work_done)

    def close_with(self, error: Refused) -> None:
        if self.closed:
            return
        if error.code is not Code.SHUTDOWN:
            log.info("closing the connection from %s:%d: %s", *self.peer[:2], error.text)
        try:
            self.say_goodbye(error)
        finally:
            self.close()

    def close(self) -> None:
        """Hangs up once what was written has left."""
        if self.closed:
            return
        self.closed = self.busy = True
        self._chunks = []
        if self._task is not None and self._task is not asyncio.current_task(self.core.loop):
            self._task.cancel()
        try:
            self.on_closed()
        finally:
            if self.session is not None:
                self.session.close()
            self._hang_up()

    def _hang_up(self) -> None:
        if self._lost:
            self.core.connections.pop(self, None)
            return
        self.next_tick = self._deadline = self.core.loop.time() + _LINGER_SECONDS
        if self.transport.can_write_eof() and not self.transport.is_closing():
            # Closing with input unread resets the connection, which can destroy our last words.
            self._set_reading(True)
            self.transport.write_eof()
        else:
            self.transport.close()

    def hold_input(self, held: bool) -> None:
        self._held = held
        self._set_reading(self.closed or not (held or self._backlogged))
        if not held and (self._chunks or self._lost):
            self.core.loop.call_soon(self._pump)

    # The transport's side.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.transport.set_write_buffer_limits(_WRITE_HIGH_WATER_BYTES)
        self.peer = peer_of(transport)
        core = self.core
        self.next_tick = self._deadline = core.loop.time() + core.settings.login_timeout_seconds
        core.connections[self] = None
        if len(core.connections) > core.connections_max:
            self.close_with(Refused(Code.LIMIT, f"more than {core.connections_max} connections"))

    def data_received(self, data: bytes) -> None:
        if self.closed:
            return
        self.bytes_received += len(data)
        self._heard_at = self.core.loop.time()
        self._chunks.append(data)
        self._buffered += len(data)
        if self._buffered >= self.wanted:
            self._pump()
        elif self.session is None:
            self._check_size_before_login()

    def _pump(self) -> None:
        if self._parsing or self.closed:
            return
        stalled = self.busy or self._held or self._backlogged
        if self._chunks and not stalled and not self.core.stores.leased:
            self.core.services.lease.waiters[self._pump] = None
            stalled = True
        if stalled:
            if self._buffered > _UNPARSED_BYTES_MAX:
                self._set_reading(False)
            return
        if self._chunks:
            self.core.appends.flush_if_long()
            self._parse_buffered()
        # A connection that has closed meanwhile is busy.
        if self._lost and not self.busy:
            self.close()
        elif not self._reading and not (self.busy or self._held or self._backlogged):
            self._set_reading(True)

    def _parse_buffered(self) -> None:
        chunks = self._chunks
        data = chunks[0] if len(chunks) == 1 else b"".join(chunks)
        self._chunks, self._buffered, self.wanted = [], 0, 0
        self._parsing = True
        try:
            used = self.parse(data)
        except Exception as error:
            self._fail(error)
            return
        finally:
            self._parsing = False
        if used < len(data) and not self.closed:
            self._chunks = [data[used:]]
            self._buffered = len(data) - used
        if self.session is None:
            self._check_size_before_login()
        elif self.session.congested and not self._lost:
            self._backlogged = self.transport.get_write_buffer_size() > _WRITE_BACKLOG_BYTES_MAX

    def _check_size_before_login(self) -> None:
        # While it is busy logging in, what follows the login is not the client's fault.
        if not self.busy and max(self.bytes_received, self.wanted) > BYTES_BEFORE_LOGIN_MAX:
            text = f"more than {BYTES_BEFORE_LOGIN_MAX} bytes before login"
            self.close_with(Refused(Code.TOO_LARGE, text))

    def _fail(self, error: BaseException) -> None:
        if not isinstance(error, Refused):
            log.error("a fault on the connection from %s", self.peer.host, exc_info=error)
            error = Refused(Code.INTERNAL, "internal error; the broker's log has the details")
        self.close_with(error)

    def _work_done(self, task: "asyncio.Future[Any]") -> None:
        self._task = None
        if not task.cancelled() and (error := task.exception()) is not None:
            self._fail(error)
        if not self.closed:
            self.busy = False
            self._pump()

    def _set_reading(self, reading: bool) -> None:
        if reading != self._reading and not self._lost and not self.transport.is_closing():
            self._reading = reading
            if reading:
                self.transport.resume_reading()
            else:
                self.transport.pause_reading()

    def pause_writing(self) -> None:
        if self.session is not None:
            self.session.set_congested(True)

    def resume_writing(self) -> None:
        if self.session is not None:
            self.session.set_congested(False)
        if self._backlogged:
            self._backlogged = False
            self.core.loop.call_soon(self._pump)

    def connection_lost(self, exc: Exception | None) -> None:
        self._lost = True
        self._backlogged = False
        if self.closed:
            self.core.connections.pop(self, None)
        elif self._chunks and self.session is not None:
            # A client may send its last requests and hang up without waiting.
            self._held = False
            self._pump()
        elif self._chunks and self.busy:
            self._deadline = self.next_tick = self.core.loop.time() + _LINGER_SECONDS
        elif not self.busy:
            self.close()

    def tick(self, now: float) -> None:
        if now >= self._deadline:
            if self.closed:
                self.next_tick = math.inf
                self.transport.abort()
            else:
                limit = self.core.settings.login_timeout_seconds
                self.close_with(Refused(Code.TIMEOUT, f"no login within {limit:g} s"))
            return
        # A client that we do not read cannot be heard.
        if not self._reading:
            self._heard_at = now
        if self.bytes_sent != self._sent_at_tick:
            self._spoke_at = now - self._tick_seconds  # At the earliest.
        if self._silence_seconds and now - self._heard_at > self._silence_seconds:
            text = f"missed heartbeats: silent for {self._silence_seconds:g} s"
            self.close_with(Refused(Code.TIMEOUT, text))
            return
        if self._beat_seconds and now - self._spoke_at >= self._beat_seconds - self._tick_seconds:
            self.send_heartbeat()
            self._spoke_at = now
        self._sent_at_tick = self.bytes_sent
        silent_at = self._heard_at + (self._silence_seconds or math.inf)
        self.next_tick = min(now + self._tick_seconds, silent_at, self._deadline)

    @property
    def _tick_seconds(self) -> float:
        periods = [each for each in (self._beat_seconds, self._silence_seconds) if each]
        return min(periods) / 4 if periods else math.inf
