"""The client's side of the protocol, without I/O: frames and the time in, frames and answers out.

It outlives connections. Whoever drives it calls `opened` for each new one, and `lost` after it.
"""

import itertools
import logging
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from enum import Enum, auto
from typing import Any, get_args

from msgspec import msgpack
from msgspec.structs import replace

from keepwhile.actors.model import native
from keepwhile.actors.model.vocabulary import Code, Refused
from keepwhile.client.messages import Inbox
from keepwhile.client.topology import Declarations

log = logging.getLogger("keepwhile.client")

_RETRY_SECONDS = 0.2
# After a connection has ended for one of these reasons, a new one can carry on.
_PASSING = (Code.SHUTDOWN, Code.UNAVAILABLE, Code.TIMEOUT, Code.FORCED, Code.LIMIT, Code.MOVED)
# Until the broker has noticed that our old connection is gone, that one is in our way.
_WORTH_RETRYING = (Code.LOCKED, Code.EXCLUSIVE, Code.UNAVAILABLE)
_PUBLISHES = (native.Publish, native.Replicate)

_encode = msgpack.Encoder().encode
_decode_notice = msgpack.Decoder(native.Notice).decode


def _result_decoder(kind: Any) -> Callable[[Any], Any]:
    bases = (base for each in kind.__mro__ for base in vars(each).get("__orig_bases__", ()))
    return msgpack.Decoder(get_args(next(bases))[0]).decode


_RESULTS = {kind: _result_decoder(kind) for kind in get_args(native.AnyRequest)}


class ConnectionLost(ConnectionError):
    """The broker cannot be reached, or the client is closed. What was asked may have happened."""


class State(Enum):
    DOWN = auto()
    RESTORING = auto()  # It logs in, and then declares and consumes again.
    UP = auto()
    CLOSED = auto()


@dataclass(slots=True, eq=False)
class Call:
    request: native.Request[Any]
    on_answer: Callable[[Any], None]  # It gets the result, or an exception.
    on_sent: Callable[[], None] | None = None
    inbox: Inbox | None = None
    resent: bool = False
    abandoned: bool = False  # If it has not been sent yet, it never will be.
    cost: int = 0


class Engine:
    """Owns a client's unanswered calls, its consumers, and what it has declared.

    Each call that is not abandoned gets one answer. Calls are sent only while the state is UP, and
    one that a lost connection left unanswered is sent again only if it is repeatable.
    """

    def __init__(self, address: str, hello: native.Hello, reconnect_seconds: float) -> None:
        self.address = address
        self.state = State.DOWN
        self.error: Exception | None = None  # This says why it is CLOSED.
        self.blocked: str | None = None
        self.welcome: native.Welcome | None = None
        self.reconnects = 0
        self.on_up: Callable[[], None] = lambda: None
        self.on_blocked: Callable[[str | None], None] = lambda reason: None
        self.next_consumer = itertools.count(1).__next__
        self._hello = hello
        self._reconnect_seconds = reconnect_seconds
        self._write: Callable[[bytes], None] = lambda frame: None
        self._number = 0
        self._sent: dict[int, Call] = {}
        self._unconfirmed_bytes = 0
        # Publishes wait apart, so that other requests work while credit is used up.
        self._requests: deque[Call] = deque()
        self._publishes: deque[Call] = deque()
        self._inboxes: dict[int, Inbox] = {}
        self._unflushed: deque[Inbox] = deque()
        self._declared = Declarations()
        self._steps: deque[Call] = deque()
        self._moved = False
        self._now = self._heard_at = self._pinged_at = 0.0
        self._retry_at = self._give_up_at = math.inf

    # Connections.

    def opened(self, write: Callable[[bytes], None], now: float) -> None:
        self.state, self._write, self._number = State.RESTORING, write, 0
        self._now = self._heard_at = self._pinged_at = now
        repeated = self._declared.to_repeat(self._moved)
        self._steps = deque(Call(request, self._stepped) for request in (self._hello, *repeated))
        for inbox in self._inboxes.values():
            if inbox.request is not None:
                self._steps.append(Call(inbox.request, self._stepped, inbox=inbox))
        self._send_step()

    def lost(self, cause: Exception, now: float) -> None:
        """Afterwards it is DOWN and wants a new connection to `address`, or it is CLOSED."""
        if self.state in (State.DOWN, State.CLOSED):
            return
        if self.state is State.UP:
            self._give_up_at = now + self._reconnect_seconds
        elif self.welcome is None:
            self._give_up_at = now  # A first attempt fails at once: the address may be wrong.
        moved = isinstance(cause, Refused) and cause.code is Code.MOVED
        if moved and isinstance(cause, Refused) and "zmq" in (cause.location or ()):
            assert cause.location is not None
            self.address, self._moved = cause.location["zmq"], True
        elif moved or (isinstance(cause, Refused) and cause.code not in _PASSING):
            self._give_up_at = now
        if now >= self._give_up_at:
            passing = self.welcome and isinstance(cause, Refused) and cause.code in _PASSING
            self.close(ConnectionLost(str(cause)) if passing and not moved else cause)
            return
        if self.state is State.UP:
            log.warning("reconnecting to %s: %s", self.address, cause)
        self._go_down(cause)

    def _go_down(self, cause: Exception) -> None:
        unanswered = list(self._sent.values()) if self.state is State.UP else []
        self.state, self._sent, self._unconfirmed_bytes = State.DOWN, {}, 0
        self._retry_at = math.inf
        self._set_blocked(None)
        for number, inbox in list(self._inboxes.items()):
            inbox.forget_deliveries()
            if inbox.ended:
                del self._inboxes[number]
        for call in reversed(unanswered):
            if call.request.repeatable:
                call.resent = True
                self._requests.appendleft(call)
            else:
                call.on_answer(ConnectionLost(f"the outcome is unknown: {cause}"))

    def close(self, error: Exception) -> None:
        """Everything that waits, or is asked from now on, gets `error`."""
        if self.state is State.CLOSED:
            return
        calls = [*self._requests, *self._publishes]
        calls += self._sent.values() if self.state is State.UP else ()
        self.state, self.error = State.CLOSED, error
        self._sent, self._requests, self._publishes = {}, deque(), deque()
        for inbox in self._inboxes.values():
            inbox.end(error)
            inbox.forget_deliveries()
        self._inboxes = {}
        for call in calls:
            call.on_answer(error)

    def tick(self, now: float) -> None:
        self._now = now
        beat = self._hello.heartbeat_seconds or math.inf
        if self.state is State.RESTORING and now >= self._give_up_at:
            self.lost(ConnectionLost(f"gave up reconnecting to {self.address}"), now)
        elif now - self._heard_at > 3 * beat:
            self.lost(ConnectionLost(f"{self.address} has been silent for {3 * beat:g} s"), now)
        elif now >= self._retry_at:
            self._retry_at = math.inf
            self._send_step()
        elif self.state is State.UP and now - self._pinged_at >= beat:
            self._pinged_at = now
            self._transmit(native.Ping())

    def _send_step(self) -> None:
        step = self._steps[0]
        if step.inbox is not None:
            # It is made only now, because it may name an age.
            step.request = self._resumed(step.inbox)
        self._send(step)

    def _resumed(self, inbox: Inbox) -> native.Consume:
        request = inbox.request
        assert request is not None
        if inbox.next_position is None:
            return request
        if not self._moved:
            return replace(request, start=inbox.next_position)
        # Positions mean nothing in another cluster.
        if inbox.last_time_ms is not None:
            return replace(request, start=datetime.fromtimestamp(inbox.last_time_ms // 1000, UTC))
        start = "first" if request.start is None and request.compacted else request.start
        if start == "first" or isinstance(start, datetime):
            return request
        # All since it attached. An age needs no agreement between our clock and the broker's.
        return replace(request, start=f"{math.ceil(self._now - inbox.first_attached_at) + 1}s")

    def _stepped(self, answer: Any) -> None:
        step = self._steps[0]
        if isinstance(answer, Refused) and answer.code in _WORTH_RETRYING:
            self._retry_at = self._now + _RETRY_SECONDS
            if self._retry_at + 1 < self._give_up_at:
                return
            self._retry_at = math.inf
        if isinstance(answer, native.Welcome):
            self.reconnects += self.welcome is not None
            self.welcome = answer
        elif isinstance(answer, Exception):
            if step.request is self._hello:
                self.close(answer)
                return
            if step.inbox is not None:
                self._end(step.inbox, answer)
            log.warning("could not restore %s: %s", step.request, answer)
        self._steps.popleft()
        if self._steps:
            self._send_step()
        else:
            self.state, self._moved = State.UP, False
            self.on_up()
            self.flush()

    # Requests.

    def submit(self, call: Call) -> None:
        if self.error is not None:
            call.on_answer(self.error)
            return
        (self._publishes if isinstance(call.request, _PUBLISHES) else self._requests).append(call)
        self.flush()

    def note_settled(self, inbox: Inbox) -> None:
        """The one method that any thread may call. `flush` must follow."""
        self._unflushed.append(inbox)

    def flush(self) -> None:
        """Sends settlements first, so that no request overtakes one made before it."""
        while self.state is State.UP and self._unflushed:
            inbox = self._unflushed.popleft()
            for settle in inbox.take_settles():
                self._transmit(settle)
            if inbox.finished:
                self._inboxes.pop(inbox.number, None)
        for waiting in (self._requests, self._publishes):
            while self.state is State.UP and waiting:
                assert self.welcome is not None
                call = waiting[0]
                spent = self._unconfirmed_bytes >= self.welcome.credit_bytes
                if spent and not call.abandoned and isinstance(call.request, _PUBLISHES):
                    return
                waiting.popleft()
                if not call.abandoned:
                    self._send(call)

    def _send(self, call: Call) -> None:
        try:
            size = self._transmit(call.request)
        except (Refused, TypeError, ValueError, OverflowError, RecursionError) as error:
            call.on_answer(error)
            return
        self._sent[self._number] = call
        if isinstance(call.request, _PUBLISHES):
            call.cost = size + native.PUBLISH_COST_BYTES
            self._unconfirmed_bytes += call.cost
        if call.on_sent is not None:
            call.on_sent()

    def _transmit(self, request: native.Request[Any]) -> int:
        request.n = self._number + 1
        frame = _encode(request)
        # The broker would hang up, and sending it again would never end.
        if self.welcome is not None and len(frame) > self.welcome.frame_bytes_max:
            raise Refused(Code.TOO_LARGE, f"a request of {len(frame)} bytes is too large")
        self._number += 1
        self._write(frame)
        return len(frame)

    def cancel(self, inbox: Inbox, on_answer: Callable[[Any], None]) -> None:
        if self.state in (State.DOWN, State.CLOSED):
            self._end(inbox, None)
            self._inboxes.pop(inbox.number, None)
            on_answer(None)
        else:
            # The cancel goes first, or what the consumer gives back would come straight to it.
            self.submit(Call(native.Cancel(inbox.number), on_answer))
            self._end(inbox, None)

    @property
    def consuming(self) -> list[Inbox]:
        return [inbox for inbox in self._inboxes.values() if not inbox.ended]

    def _end(self, inbox: Inbox, error: Exception | None) -> None:
        inbox.end(error)
        if inbox.finished:
            self._inboxes.pop(inbox.number, None)
        if inbox.request is not None:
            queue = inbox.request.queue
            if not any(each.request and each.request.queue == queue for each in self.consuming):
                self._declared.consumer_left(queue)

    # What the broker sends.

    def receive(self, frame: bytes, now: float) -> None:
        self._now = self._heard_at = now
        notice = _decode_notice(frame)
        match notice:
            case native.Deliver():
                self._deliver(notice)
            case native.Ok():
                if call := self._take_sent(notice.re):
                    result = _RESULTS[type(call.request)](notice.result)
                    self._succeeded(call, result)
                    call.on_answer(result)
                    self.flush()
            case native.Error():
                if call := self._take_sent(notice.re):
                    call.on_answer(notice.error.exception())
                    self.flush()
            case native.Goodbye():
                self.lost(notice.error.exception(), now)
            case native.Blocked():
                self._set_blocked(notice.reason)
            case native.Activity() if inbox := self._inboxes.get(notice.consumer):
                inbox.active = notice.active
            case native.Cancelled() if inbox := self._inboxes.get(notice.consumer):
                error = notice.error.exception()
                if error.code is Code.TIMEOUT:
                    inbox.forget_deliveries()
                self._end(inbox, error)

    def _take_sent(self, number: int) -> Call | None:
        call = self._sent.pop(number, None)
        if call is not None:
            self._unconfirmed_bytes -= call.cost
        return call

    def _succeeded(self, call: Call, result: Any) -> None:
        inbox = call.inbox
        if inbox is None:
            if not call.cost:
                self._declared.note(call.request)
            return
        if isinstance(result, native.Attached):
            inbox.active = result.active
            if result.subscription is None:
                inbox.next_position = result.position
                inbox.first_attached_at = min(inbox.first_attached_at, self._now)
        else:
            for run in result.runs:
                inbox.add(run)
        if call.abandoned:
            self._end(inbox, None)
            self._requests.append(Call(native.Cancel(inbox.number), lambda answer: None))
        if not inbox.finished:
            self._inboxes[inbox.number] = inbox

    def _deliver(self, notice: native.Deliver) -> None:
        inbox, run = self._inboxes.get(notice.consumer), notice.run
        if inbox is not None and not inbox.ended:
            inbox.add(run)
        else:  # It crossed our cancel.
            span = (run.position, run.position + len(run.bodies))
            self._transmit(native.Settle(notice.consumer, [span], "release"))

    def _set_blocked(self, reason: str | None) -> None:
        if reason != self.blocked:
            self.blocked = reason
            if reason is not None:
                log.warning("the broker holds publishes back: %s", reason)
            self.on_blocked(reason)
