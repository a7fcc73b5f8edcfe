"""What a client is sent: in order, and within its Receive Maximum and Maximum Packet Size."""

# Compiled by mypyc.

import asyncio
from functools import partial
from typing import Final, final

from librt.strings import BytesWriter
from mypy_extensions import i64, mypyc_attr

from keepwhile.actors.model.records import CellWrite
from keepwhile.actors.model.reports import Event
from keepwhile.actors.model.vocabulary import Code, Outcome, Refused
from keepwhile.gateway.core.consumer import Consumer
from keepwhile.gateway.core.delivery import Delivery
from keepwhile.gateway.core.output import Output
from keepwhile.gateway.core.session import Session
from keepwhile.gateway.mqtt import content
from keepwhile.gateway.mqtt.aliases import Aliases
from keepwhile.gateway.mqtt.cells import Unfinished
from keepwhile.gateway.mqtt.filters import Filters, Options
from keepwhile.gateway.mqtt.inflight import IN_FLIGHT_MAX, InFlight
from keepwhile.gateway.mqtt.names import name_of
from keepwhile.gateway.mqtt.outgoing import NEVER, OutgoingPublish, as_mqtt, outgoing
from keepwhile.gateway.mqtt.queues import SessionQueue
from keepwhile.gateway.mqtt.replies import Replies
from keepwhile.gateway.mqtt.wire import DUP, QOS_BITS, V5

# Each of these is a fate and a detail for the history of discards.
_EXPIRED = ("expired", "its expiry interval passed while the subscriber was not ready for it")
_TOO_LARGE = ("dropped", "it exceeds the subscriber's maximum packet size")
_FORBIDDEN = ("dropped", "the subscriber's permissions do not let it read this")
_MAYBE_SENT = ("dropped", "it may have been sent before, and QoS 0 is at most once")
_ABSENT = ("dropped", "the subscriber was away, and mqtt_queue_qos0 is off")
# With this allowance, an expiry interval of 0 means "only if it can be sent at once".
_IN_TRANSIT_MS: Final = 500


@final
class _Queued:
    """A delivery from a queue, of which the first `done` messages are dealt with."""

    def __init__(self, consumer: Consumer, delivery: Delivery) -> None:
        messages = as_mqtt(delivery)
        self.consumer = consumer
        self.delivery = delivery
        self.routes = messages.routes
        self.properties = messages.properties
        self.bodies = messages.bodies
        self.done: i64 = 0


@final
@mypyc_attr(acyclic=True, free_list_len=1)
class _Batch:
    """What one `pump` has for the client, for the keyed table and for the history."""

    def __init__(self) -> None:
        self.out = BytesWriter()
        self.parts: list[bytes | memoryview] = []
        self.writes: list[CellWrite] = []
        self.discards: list[tuple[str, str]] = []


@final
class Consuming:
    """The sink of a session's consumers. It owns all that waits to be sent.

    Retained and restored messages go before queued ones. While queued ones wait, their consumers
    are stalled, which bounds the memory.
    """

    def __init__(
        self,
        session: Session,
        queue: SessionQueue,
        filters: Filters,
        in_flight: InFlight,
        output: Output,
        replies: Replies,
        aliases: Aliases | None,
    ) -> None:
        self.shared: dict[Consumer, Options] = {}
        # What the session's queue got until then is not sent at QoS 0.
        self.absent_until_ms: i64 = NEVER
        self._aliases = aliases
        self._session = session
        self._queue = queue
        self._filters = filters
        self._in_flight = in_flight
        self._output = output
        self._v5 = replies.version == V5
        self._packet_bytes_max: i64 = replies.packet_bytes_max
        self._queued: list[_Queued] = []
        self._unqueued: list[OutgoingPublish] = []  # The last of these is sent first.
        self._restored_positions: frozenset[int] | None = None
        self._pauses = 0
        self._saving = False
        self._stalled = False
        self._drained: asyncio.Future[None] | None = None

    async def attach(self) -> None:
        """Starts to consume the session's queue, unless that has been done."""
        queue = self._queue
        if queue.id and queue.consumer is None:
            queue.consumer = await self._session.consume(queue.name, self, prefetch=IN_FLIGHT_MAX)
            queue.consumer.tag = queue.client_id
            queue.consumer.start()

    def on_delivery(self, consumer: Consumer, delivery: Delivery) -> None:
        self._queued.append(_Queued(consumer, delivery))
        self.pump()
        if self._queued:
            self._stalled = True
            consumer.stall(True)

    def on_dismissed(self, consumer: Consumer, error: Refused) -> None:
        if error.code is Code.TIMEOUT:  # The client would take that code for its keep-alive's.
            error = Refused(Code.PRECONDITION_FAILED, error.text)
        self._session.end(error)

    def pause(self) -> None:
        """Keeps queued messages back, so that none overtakes an answer or a retained message."""
        self._pauses += 1

    def resume(self) -> None:
        self._pauses -= 1
        self.pump()

    def restore(self, unfinished: dict[int, Unfinished]) -> None:
        """Repeats what an earlier connection left unanswered, in its order [MQTT-4.4.0-1]."""
        for packet_id, saved in sorted(unfinished.items(), key=lambda item: item[1].order):
            if publish := self._in_flight.restore(packet_id, saved):
                self._unqueued.append(publish)
        self._unqueued.reverse()
        self._restored_positions = frozenset([saved.position for saved in unfinished.values()])

    def send_retained(self, publishes: list[OutgoingPublish]) -> None:
        self._unqueued = publishes[::-1] + self._unqueued
        self.pump()

    def has_retained(self) -> bool:
        return bool(self._unqueued)

    async def retained_sent(self) -> None:
        while self._unqueued:
            self._drained = asyncio.Future()
            await self._drained

    def give_back(self, consumer: Consumer | None = None) -> None:
        """Returns the unsent messages of one consumer, or of all, to their queues."""
        self._in_flight.flush()
        all_queued, self._queued = self._queued, []
        for queued in all_queued:
            if consumer is not None and consumer is not queued.consumer:
                self._queued.append(queued)
                continue
            if queued.consumer.attached:
                queued.consumer.cancel()  # Otherwise they would come straight back.
            first = queued.delivery.position
            queued.consumer.settle(first + queued.done, first + len(queued.routes), Outcome.UNSEEN)

    def pump(self) -> None:
        """Sends whatever can be sent, and settles what has been acknowledged."""
        if (self._queued or self._unqueued) and not self._saving and not self._output.closed:
            batch = _Batch()
            while self._unqueued and self._send_unqueued(batch):
                pass
            if not self._unqueued and not self._pauses:
                self._send_queued(batch, NEVER)
            self._finish(batch)
        self._in_flight.flush()
        if self._stalled and not self._queued:
            self._stalled = False
            for consumer in list(self._session.consumers.values()):
                consumer.stall(False)
        if self._drained is not None and not self._unqueued:
            if not self._drained.done():
                self._drained.set_result(None)
            self._drained = None

    def _finish(self, batch: _Batch) -> None:
        if len(batch.out):
            batch.parts.append(batch.out.getvalue())
        if batch.writes:
            self._in_flight.flush()  # A message leaves its queue in the commit that saves its copy.
            self._saving = True
            self._queue.save(batch.writes, partial(self._saved, batch.parts))
        elif batch.parts:
            self._output.write_parts(batch.parts)
        if batch.discards:
            for fate, detail in set(batch.discards):
                count = batch.discards.count((fate, detail))
                event = Event(
                    0, self._session.vhost, "queue", self._queue.name, fate, detail, count
                )
                self._session.note(event, self._queue.id)

    def _saved(self, parts: list[bytes | memoryview]) -> None:
        self._saving = False
        self._output.write_parts(parts)
        self.pump()

    def _send_unqueued(self, batch: _Batch) -> bool:
        """Sends or discards the next retained or restored message, unless it has to wait."""
        publish = self._unqueued[-1]
        if self._output.congested:
            return False
        if not publish.packet_id:
            if not self._send(batch, publish, None):
                return False
        elif self._in_flight.is_unsent(publish.packet_id):
            if publish.position >= 0 and not self._pauses:
                self._send_queued(batch, publish.position)  # Those before it were sent before it.
            if publish.packet_bytes(self._v5) > self._packet_bytes_max:
                batch.discards.append(_TOO_LARGE)
                self._in_flight.finish(publish.packet_id)
            elif self._in_flight.start_again(publish.packet_id):
                self._write(batch, publish, self._session.now_ms())
            else:
                return False
        self._unqueued.pop()
        return True

    def _send_queued(self, batch: _Batch, last_position: i64) -> None:
        """Goes on until a message has to wait or, unless that is NEVER, is past `last_position`."""
        finished = 0
        for queued in self._queued:
            count: i64 = len(queued.routes)
            end = count
            if last_position != NEVER:
                end = min(count, last_position + 1 - queued.delivery.position)
            while queued.done < end and self._send_next(batch, queued):
                queued.done += 1
            if queued.done < count:
                break
            finished += 1
        if finished == len(self._queued):
            self._queued.clear()
        else:
            del self._queued[:finished]

    def _send_next(self, batch: _Batch, queued: _Queued) -> bool:
        consumer, delivery, index = queued.consumer, queued.delivery, queued.done
        route, stored = queued.routes[index], queued.properties[index]
        position: i64 = delivery.position + index
        options = self._options(consumer, position, route, stored)
        if not self._queue.may_read(route):
            batch.discards.append(_FORBIDDEN)
        elif options is not None:
            body = queued.bodies[index]
            publish = outgoing(name_of(route), stored, body, options, delivery.time_ms)
            publish.position = position
            if delivery.redelivered:
                publish.flags |= DUP
            missed = self.absent_until_ms != NEVER and delivery.time_ms <= self.absent_until_ms
            if not missed or publish.flags & QOS_BITS or consumer is not self._queue.consumer:
                return self._send(batch, publish, consumer)
            batch.discards.append(_ABSENT)
        self._in_flight.settle(consumer, position)
        return True

    def _options(
        self, consumer: Consumer, position: i64, route: bytes, stored: bytes
    ) -> Options | None:
        """Returns None for a message that the client is not to get."""
        if consumer is not self._queue.consumer:
            return self.shared[consumer]
        if self._restored_positions is not None and position in self._restored_positions:
            return None  # A takeover came between saving its copy and removing it from the queue.
        if self._filters.any_no_local and content.origin_in(stored) == self._queue.origin:
            return self._filters.options_for_own(route)
        return self._filters.options_for(route)

    def _send(self, batch: _Batch, publish: OutgoingPublish, consumer: Consumer | None) -> bool:
        """Sends or discards a message, or returns False if it has to wait."""
        expires, repeated = publish.expires_ms != NEVER, publish.flags & DUP != 0
        now_ms: i64 = self._session.now_ms() if expires else 0
        if publish.packet_bytes(self._v5) > self._packet_bytes_max:
            batch.discards.append(_TOO_LARGE)  # [MQTT-3.1.2-25]
        elif expires and not repeated and now_ms > publish.expires_ms + _IN_TRANSIT_MS:
            batch.discards.append(_EXPIRED)
        elif publish.flags & QOS_BITS:
            if not self._in_flight.start(publish, consumer, batch.writes):
                return False
            self._write(batch, publish, now_ms)
            return True
        elif repeated:
            batch.discards.append(_MAYBE_SENT)
        else:
            self._write(batch, publish, now_ms)
        if consumer is not None:
            self._in_flight.settle(consumer, publish.position)
        return True

    def _write(self, batch: _Batch, publish: OutgoingPublish, now_ms: i64) -> None:
        if self._aliases is not None:
            self._aliases.shorten(publish)
        publish.write(batch.out, batch.parts, self._v5, now_ms)
