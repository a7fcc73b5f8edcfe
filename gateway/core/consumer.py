"""Consuming: deliveries arrive as runs, and are settled as ranges of positions."""

# Compiled by mypyc.

import asyncio
from datetime import datetime
from typing import TYPE_CHECKING, Any, Protocol

from keepwhile.actors.link.commands import (
    UNLIMITED,
    Delete,
    Detach,
    Flow,
    Reader,
    Restore,
    Settle,
    Start,
)
from keepwhile.actors.link.frames import Deliver
from keepwhile.actors.link.link import Link
from keepwhile.actors.model.messages import Messages
from keepwhile.actors.model.policy import interval_ms
from keepwhile.actors.model.ranges import RangeSet
from keepwhile.actors.model.records import Topic
from keepwhile.actors.model.vocabulary import Code, Outcome, Refused
from keepwhile.gateway.core import encodings
from keepwhile.gateway.core.message import Message, added_headers, storable

if TYPE_CHECKING:
    from keepwhile.gateway.core.session import Session

# Byte credit starts small, so that thousands of stalled consumers cost little, and doubles.
_WINDOW_BYTES_MIN = 64 * 1024
_WINDOW_BYTES_MAX = 4 * 1024 * 1024
# Only a few large messages would fit, and their consumer would fall behind its publisher.
_LARGE_MESSAGE_BYTES = 256 * 1024
_WINDOW_BYTES_MAX_IF_LARGE = 16 * 1024 * 1024


class Delivery:
    """Consecutive messages of one queue: message `i` is at `position + i`."""

    # No dataclass, whose constructor would stay interpreted in the compiled build.
    __slots__ = ("messages", "position", "redelivered", "returns", "show_offsets", "time_ms")

    def __init__(
        self,
        position: int,
        messages: Messages,
        time_ms: int,
        redelivered: bool,
        returns: int,
        show_offsets: bool,
    ) -> None:
        self.position = position
        self.messages = messages
        self.time_ms = time_ms  # When they reached the queue.
        self.redelivered = redelivered
        self.returns = returns  # How often they came back, where the queue counts that.
        self.show_offsets = show_offsets  # Whether each carries its position as `x-stream-offset`.

    @property
    def untouched(self) -> bool:
        """Whether the broker has nothing to add to any of these messages."""
        facts = self.messages.facts
        if self.returns or self.show_offsets:
            return False
        return facts is None or not any(f and (f.deaths or f.annotations) for f in facts)

    def added_headers(self, index: int) -> dict[str, Any]:
        """All that the broker adds to one of these messages."""
        return added_headers(self.messages.facts_at(index)) | self._own_headers(index)

    def _own_headers(self, index: int) -> dict[str, int]:
        headers = {}
        if self.returns:
            headers["x-delivery-count"] = self.returns
        if self.show_offsets:
            headers["x-stream-offset"] = self.position + index
        return headers

    def neutral(self, index: int) -> Message:
        message = encodings.neutral(self.messages, index)
        message.headers.update(self._own_headers(index))
        return message


class Sink(Protocol):
    """A protocol's side of a consumer."""

    def on_delivery(self, consumer: "Consumer", delivery: Delivery) -> None: ...

    def on_dismissed(self, consumer: "Consumer", error: Refused) -> None:
        """The broker stopped it: NOT_FOUND (its queue went), ACCESS_REFUSED or TIMEOUT."""


def parse_start(value: Any) -> Start:
    """Reads an `x-stream-offset`: first, last, next, an offset, a time, or an age such as `7D`."""
    if isinstance(value, datetime):
        return Start("time", int(value.timestamp() * 1000))
    value = storable(value)
    if value in ("first", "last", "next"):
        return Start(value)
    if isinstance(value, int) and not isinstance(value, bool):
        return Start("position", min(max(value, 0), 1 << 62))
    if isinstance(value, str) and (age_ms := interval_ms(value)) is not None:
        return Start("age", age_ms)
    raise Refused(Code.INVALID, f"invalid arg 'x-stream-offset': {value!r}")


class Pool:
    """A prefetch limit that several consumers share. 0 is no limit."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.prefetch = 0
        self.consumers: dict[Consumer, None] = {}

    def set_prefetch(self, prefetch: int) -> None:
        self.prefetch = prefetch
        for consumer in self.consumers:
            consumer.send_flow()


class Consumer:
    """Made by `Session.consume` or `Session.getter`.

    `held` deliveries stay its own after `cancel`, until they are settled or it is closed.
    """

    def __init__(self, session: "Session", reader: Reader, queue: Topic, sink: Sink | None) -> None:
        self.session = session
        self.reader = reader
        self.queue = queue
        self.sink = sink
        self.tag = ""  # The protocol's name for it, for the admin API.
        self.arguments: dict[str, Any] = {}
        self.auto_ack = False
        # Whether its queue is the client's own subscription, which ends with the right to bind it.
        self.subscribes = False
        self.prefetch = 0
        self.pool: Pool | None = None
        self.timeout_ms: int | None = None
        self.held = RangeSet()
        self.received = 0
        self.reached = 0
        self.drained_at = -1  # What it had received when its moving queue was last found empty.
        self.known_to_store = False
        self.attached = False
        self.active = True  # False while a failover consumer stands by.
        self.on_activity: Any = None  # Called with `active` when that changes.
        self.early: list[Delivery] | None = []  # What arrives before `start`.
        # A log's other consumers get their messages as they were published.
        self._shows_offsets = queue.type == "stream" or (
            queue.type == "log" and reader.start is not None
        )
        self._total = UNLIMITED
        self._received_before_link = 0
        self._window = _WINDOW_BYTES_MIN
        self._window_max = _WINDOW_BYTES_MAX
        self._bytes_spent = 0
        self._stalled = False
        self._acks: list[int] = []
        self._delivered_at: list[tuple[int, int, int]] | None = None

    @property
    def _link(self) -> Link:
        return self.session.core.stores.owner_of(self.reader.topic)

    def start(self) -> None:
        """Lets deliveries reach the sink. Call it once the client knows of the consumer."""
        early, self.early = self.early, None
        for delivery in early or ():
            self._hand_over(delivery)

    def on_deliver(self, notice: Deliver) -> None:
        batch, position = notice.batch, notice.position
        end = position + batch.count
        self.held.add(position, end)
        self.received += batch.count
        self.session.delivered += batch.count
        if end > self.reached:
            self.reached = end
        self._bytes_spent += batch.weight
        if batch.size > batch.count * _LARGE_MESSAGE_BYTES:
            self._window_max = _WINDOW_BYTES_MAX_IF_LARGE
        delivery = Delivery(
            position,
            batch.unpack(),
            notice.time_ms,
            notice.redelivered,
            notice.returns,
            self._shows_offsets,
        )
        if self.early is not None:
            self.early.append(delivery)
        elif self.attached:
            self._hand_over(delivery)
        else:
            self.settle(position, end, Outcome.UNSEEN)

    def _hand_over(self, delivery: Delivery) -> None:
        first = delivery.position
        end = first + len(delivery.messages.routes)
        if not self.attached or self.sink is None:
            self.settle(first, end, Outcome.UNSEEN)
            return
        self.sink.on_delivery(self, delivery)
        if self.auto_ack:
            self.settle(first, end)
        else:
            self.start_timeout(first, end)
        self.grant_bytes()

    def start_timeout(self, first: int, end: int) -> None:
        if not self.timeout_ms:
            return
        if self._delivered_at is None:
            self._delivered_at = []
        times = self._delivered_at
        core = self.session.core
        core.timed_consumers[self] = None
        # One item per tick, not per delivery, as long as positions only rise.
        if times and times[-1][0] == core.tick_ms and times[-1][2] <= first:
            times[-1] = (core.tick_ms, times[-1][1], end)
        else:
            times.append((core.tick_ms, first, end))

    def check_timeout(self, now_ms: int) -> bool:
        """Returns whether any delivery is still being timed."""
        times = self._delivered_at
        while times and not self.held.within(times[0][1], times[0][2]):
            del times[0]
        if times and self.timeout_ms and now_ms - times[0][0] > self.timeout_ms + 500:
            text = (
                f"delivery acknowledgement on queue '{self.queue.name}' "
                f"timed out after {self.timeout_ms} ms"
            )
            self.dismiss(Refused(Code.TIMEOUT, text))
            self.close()
            return False
        return bool(times)

    def settle(
        self,
        first: int,
        end: int,
        outcome: Outcome = Outcome.ACK,
        annotations: dict[str, Any] | None = None,
    ) -> None:
        """Settles whatever it holds from position `first` up to `end`."""
        ranges = self.held.within(first, end)
        if not ranges:
            return
        self.held.remove(first, end)
        if outcome is Outcome.ACK:
            acks = self._acks
            if not acks:
                self.session.core.acks_waiting(self, self._link)
            for low, high in ranges:
                if acks and acks[-1] == low:
                    acks[-1] = high
                else:
                    acks += (low, high)
        else:
            bounds = [bound for pair in ranges for bound in pair]
            self._send_settle(outcome, bounds, annotations and storable(annotations))
        if self.held.bounds:
            return
        if self._delivered_at:
            self._delivered_at = None
            self.session.core.timed_consumers.pop(self, None)
        if not self.attached and self.sink is not None:
            self.close()

    def flush_acks(self) -> None:
        if self._acks:
            acks, self._acks = self._acks, []
            self._send_settle(Outcome.ACK, acks, None)

    def _send_settle(
        self, outcome: Outcome, bounds: list[int], notes: dict[str, Any] | None
    ) -> None:
        reader = self.reader
        settle = Settle(reader.topic, reader.number, reader.subscription, outcome, bounds, notes)
        self._link.send_until_durable(settle)

    def set_prefetch(self, prefetch: int) -> None:
        self.prefetch = prefetch
        self.send_flow()

    def set_credit(self, count: int) -> None:
        """Allows `count` messages beyond those received so far. Some more may be on their way."""
        self._total = self.received + count
        self.send_flow()

    def limit_first_credit(self, count: int) -> None:
        self._total = count

    async def drain(self) -> int:
        """Takes what is ready, up to the credit, and gives up the rest. Returns what remains."""
        if not self.attached:
            return 0
        flow = self.flow()
        flow.drain, flow.topic = True, self.reader.topic
        total = self._total
        remaining = await self._link.ask(flow)
        if self._total == total:
            self._total = self.received
        return remaining

    def stall(self, stalled: bool) -> None:
        """While the protocol keeps deliveries waiting, it must stall, or memory has no bound."""
        self._stalled = stalled
        self.grant_bytes()

    def grant_bytes(self) -> None:
        if self._bytes_spent * 2 < self._window or self._stalled or self.session.congested:
            return
        growth = self._window if self._window < self._window_max else 0
        self._window += growth
        granted, self._bytes_spent = self._bytes_spent + growth, 0
        self.send_flow(granted)

    def flow(self, granted: int = 0) -> Flow:
        total = self._total
        if total != UNLIMITED:
            total = max(0, total - self._received_before_link)
        flow = Flow(self.reader.number, granted, 0, total)
        if not self.auto_ack:
            flow.prefetch = self.prefetch
            if self.pool is not None and self.pool.prefetch:
                flow.pool, flow.pool_prefetch = self.pool.number, self.pool.prefetch
        return flow

    def first_flow(self) -> Flow:
        self._received_before_link = self.received
        stalled = self._stalled or self.session.congested
        self._bytes_spent = self._window if stalled else 0
        return self.flow(0 if stalled else self._window)

    def send_flow(self, granted: int = 0) -> None:
        if self.attached:
            self._link.send_on_this_link(self.flow(granted))

    def report(self) -> Restore:
        flow = self.first_flow() if self.attached else None
        return Restore(self.reader, flow, self.held.bounds, self.reached, self.active)

    def dismiss(self, error: Refused) -> None:
        if self.attached or error.code is Code.TIMEOUT:
            self.cancel()
            if self.sink is not None and self.early is None:
                self.sink.on_dismissed(self, error)
            elif self.sink is not None:
                # The protocol has yet to learn of this consumer.
                asyncio.get_running_loop().call_later(0.05, self.sink.on_dismissed, self, error)

    def cancel(self) -> "asyncio.Future[Any]":
        """Stops deliveries at once. The future is done when an auto-delete queue has gone too."""
        done = self._stop()
        if not self.held:
            self.close()
        elif self.known_to_store:
            self._link.send(Detach(self.reader.number, False, self.reader.topic))
        return done

    def close(self) -> "asyncio.Future[Any]":
        """Cancels, and requeues all that it holds."""
        done = self._stop()
        if self.session.forget(self):
            self.flush_acks()
            self.held = RangeSet()
            self._link.send(Detach(self.reader.number, True, self.reader.topic))
        return done

    def _stop(self) -> "asyncio.Future[Any]":
        core = self.session.core
        was_attached, self.attached = self.attached, False
        if self.pool is not None:
            self.pool.consumers.pop(self, None)
        if was_attached and not self.session.closed:
            deleted = Delete(("consumer", core.incarnation, self.reader.number), "it was cancelled")
            if self.queue.auto_delete:
                return core.quietly(core.stores.tree.ask(deleted))
            core.stores.tree.send(deleted)
        return core.done
