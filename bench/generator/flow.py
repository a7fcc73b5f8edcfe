"""The loop that drives publishers and consumers."""

# Compiled by mypyc.

import math
import select
import time
from collections import deque
from collections.abc import Sequence
from typing import Final

from bench.errors import BenchError, VerificationError
from bench.generator.endpoints import Consumer, Endpoint, Publisher

_READABLE: Final[int] = select.EPOLLIN
_WRITABLE: Final[int] = select.EPOLLOUT
_SMALL_BATCH: Final = 32
_GATHER_SECONDS: Final = 0.0005
_ENDLESS: Final = 1 << 60


class Flow:
    """Each message is due at `copies` consumers; publishers stay at most `lead` messages ahead.

    A broker that writes each message singly would wake us for each, and lose that CPU time. So a
    flow that `gathers` pauses after a small read. One with few messages in flight must not.
    """

    def __init__(
        self,
        publishers: Sequence[Publisher],
        consumers: Sequence[Consumer],
        *,
        copies: int = 1,
        lead: int = 100_000,
        gathers: bool = False,
        patience_seconds: float = 30.0,
    ) -> None:
        self.sent = 0
        self.confirmed = 0
        self.received = 0
        self.copies = copies if consumers else 0
        self._consumers = list(consumers)
        self._lead = lead
        self._gathers = gathers
        self._patience_seconds = patience_seconds
        self._sent_max = 0
        self._last_batch = 0
        self._in_line: deque[Publisher] = deque()  # Those that have room, in turn.
        self._endpoints: dict[int, Endpoint] = {}
        self._epoll = select.epoll()
        endpoints: list[Endpoint] = [*publishers, *consumers]
        for endpoint in endpoints:
            endpoint.link.socket.setblocking(False)
            self._endpoints[endpoint.descriptor] = endpoint
            self._epoll.register(endpoint.descriptor, _READABLE)
            endpoint.feed(bytes(endpoint.link.unread))  # Its set-up may have read ahead.
            self._watch_writes(endpoint)
        self.received = sum([consumer.received for consumer in consumers])
        for publisher in publishers:
            self._line_up(publisher)

    def __enter__(self) -> "Flow":
        return self

    def __exit__(self, *_: object) -> None:
        self._epoll.close()
        for endpoint in self._endpoints.values():
            endpoint.link.close()

    def run(self, *, seconds: float = math.inf, messages: int = _ENDLESS) -> int:
        """Publish for so long or so many, wait for every confirm and delivery; return the count."""
        before = self.sent
        self._sent_max = before + messages
        deadline = time.perf_counter() + seconds
        while self.sent < self._sent_max and time.perf_counter() < deadline:
            self._publish()
            if self.sent < self._sent_max:
                self._await_events(self.sent * self.copies)
        self._finish()
        return self.sent - before

    def pace(self, rate: float, messages: int) -> list[float]:
        """Publish so many a second, from each publisher in turn; return the seconds to arrive."""
        departures: dict[int, float] = {}
        arrivals: dict[int, float] = {}
        for consumer in self._consumers:
            consumer.ledger.arrivals = arrivals
        started = time.perf_counter()
        for index in range(messages):
            while (wait := started + index / rate - time.perf_counter()) > 0:
                self._turn(wait)
            while not self._in_line:
                self._await_events(self.sent * self.copies)
            departures[self._in_line[0].next_number] = time.perf_counter()
            self._publish_from(self._in_line.popleft(), 1)
        self._finish()
        for consumer in self._consumers:
            consumer.ledger.arrivals = None
        return [arrivals[number] - departure for number, departure in departures.items()]

    def await_deliveries(self, total: int) -> None:
        while self.received < total:
            self._await_events(total)

    def _finish(self) -> None:
        self._sent_max = 0
        self.await_deliveries(self.sent * self.copies)
        while self.confirmed < self.sent:
            self._await_events(0)
        if self.received > self.sent * self.copies:
            raise VerificationError(f"{self.received} deliveries came of {self.sent} messages")

    def _line_up(self, publisher: Publisher) -> None:
        if not publisher.is_in_line and publisher.room() > 0:
            publisher.is_in_line = True
            self._in_line.append(publisher)

    def _publish(self) -> None:
        allowed = self._sent_max - self.sent
        if self.copies:
            allowed = min(allowed, self._lead - self.sent + self.received // self.copies)
        for _ in range(len(self._in_line)):
            if allowed <= 0:
                return
            allowed -= self._publish_from(self._in_line.popleft(), allowed)

    def _publish_from(self, publisher: Publisher, allowed: int) -> int:
        count = max(0, min(int(publisher.room()), allowed))
        confirmed = int(publisher.confirmed)
        publisher.publish(count)
        self.confirmed += int(publisher.confirmed) - confirmed
        self.sent += count
        publisher.is_in_line = False
        self._line_up(publisher)
        self._watch_writes(publisher)
        return count

    def _await_events(self, deliveries_due: int) -> None:
        if self._gathers and 0 < self._last_batch < _SMALL_BATCH:
            time.sleep(_GATHER_SECONDS)
        if not self._turn(self._patience_seconds):
            raise self._stalled(deliveries_due)

    def _turn(self, seconds: float) -> bool:
        """Serve the sockets that are ready within so long. Return whether there was any."""
        before = self.received + self.confirmed
        events = self._epoll.poll(seconds)
        for descriptor, mask in events:
            endpoint = self._endpoints[descriptor]
            if mask & _WRITABLE:
                endpoint.flush()
            if mask != _WRITABLE:
                self._read(endpoint)
            self._watch_writes(endpoint)
        self._last_batch = self.received + self.confirmed - before
        return bool(events)

    def _read(self, endpoint: Endpoint) -> None:
        if isinstance(endpoint, Consumer):
            before = endpoint.received
            endpoint.read()
            self.received += int(endpoint.received - before)
        elif isinstance(endpoint, Publisher):
            before = endpoint.confirmed
            endpoint.read()
            if endpoint.confirmed > endpoint.sent:
                raise VerificationError("the broker confirmed more than was published")
            self.confirmed += int(endpoint.confirmed - before)
            self._line_up(endpoint)
            self._publish()

    def _watch_writes(self, endpoint: Endpoint) -> None:
        is_behind = bool(endpoint.unsent)
        if is_behind != endpoint.awaits_writability:
            endpoint.awaits_writability = is_behind
            self._epoll.modify(endpoint.descriptor, _READABLE | (_WRITABLE if is_behind else 0))

    def _stalled(self, deliveries_due: int) -> BenchError:
        silence = f"after {self._patience_seconds:g} s of silence"
        if self.confirmed < self.sent:
            return BenchError(f"{self.sent - self.confirmed} messages are unconfirmed {silence}")
        if self.received < deliveries_due:
            missing = deliveries_due - self.received
            return VerificationError(f"lost: {missing} of {deliveries_due} are missing {silence}")
        return BenchError(f"the broker allows no publishing {silence}")
