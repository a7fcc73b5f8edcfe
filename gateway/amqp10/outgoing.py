"""Links on which the broker sends and the client receives."""

from collections import deque
from collections.abc import Awaitable
from typing import TYPE_CHECKING, Any

from keepwhile.actors.model.vocabulary import Code, Outcome, Refused
from keepwhile.gateway.amqp10.composites import (
    SERIAL_MASK,
    SETTLED,
    Attach,
    Error,
    Flow,
    Released,
    Terminal,
)
from keepwhile.gateway.amqp10.errors import error_of
from keepwhile.gateway.amqp10.link import Link, serial_difference
from keepwhile.gateway.amqp10.transfers import (
    TRANSFER_BYTES,
    Outbound,
    split_into_frames,
    transfer_start,
)
from keepwhile.gateway.amqp10.values import symbol_keyed
from keepwhile.gateway.core.consumer import Consumer, Delivery

if TYPE_CHECKING:
    from keepwhile.gateway.amqp10.session import Channel


class OutgoingLink(Link):
    """Keeps the client's credit."""

    def __init__(self, channel: "Channel", attach: Attach) -> None:
        super().__init__(channel, attach)
        self.settled = attach.snd_settle_mode == SETTLED
        self.delivery_count = 0
        self.credit = 0
        self.draining = False
        self._start = transfer_start(channel.number, self.handle)

    def on_flow(self, flow: Flow) -> None:
        if flow.link_credit is not None:
            in_flight = serial_difference(self.delivery_count, flow.delivery_count or 0)
            self.credit = max(flow.link_credit - in_flight, 0)
            self.draining = flow.drain
        if flow.echo:
            self.send_flow()
        self.channel.connection.defer(self)

    def send_flow(self, available: int | None = None, **properties: Any) -> None:
        self.channel.write(
            self.channel.flow_frame(
                self.handle,
                self.delivery_count & SERIAL_MASK,
                min(self.credit, SERIAL_MASK),
                available=available,
                drain=self.draining,
                properties=symbol_keyed(properties) or None,
            )
        )

    def count_deliveries(self, count: int) -> None:
        self.delivery_count += count
        self.credit -= count

    def send_whole(self, delivery_id: int, message: bytes) -> None:
        """In as many frames as it takes."""
        frame_max = self.channel.connection.frame_max
        self.count_deliveries(1)
        self.channel.send_transfers(
            split_into_frames(
                self._start, delivery_id & SERIAL_MASK, self.settled, message, frame_max
            )
        )

    def finish_drain(self, available: int) -> None:
        self.count_deliveries(self.credit)
        self.send_flow(available)
        self.draining = False


class ConsumerLink(OutgoingLink):
    consumer: Consumer

    def __init__(self, channel: "Channel", attach: Attach) -> None:
        super().__init__(channel, attach)
        self.default_outcome: Terminal = Released()
        if attach.source is not None and attach.source.default_outcome is not None:
            self.default_outcome = attach.source.default_outcome
        self._message_bytes_max = attach.max_message_size
        self._waiting: deque[Outbound] = deque()
        self._waiting_count = 0
        self._store_limit = 0  # The count of deliveries up to which the store may go.
        self._syncing = False
        self._flows = 0
        self._ready: int | None = None  # What the store had left, once it has drained.
        self._tells_activity = False

    def start(self) -> None:
        consumer = self.consumer
        consumer.tag = self.name
        policy = self.session.core.replica.policies.of(consumer.queue)
        self._tells_activity = policy.single_active_consumer or consumer.reader.type == "failover"
        consumer.on_activity = self._tell_activity
        consumer.start()

    def _tell_activity(self, active: bool) -> None:
        if self.open and self._flows:
            self.send_flow(None, **{"rabbitmq:active": active})

    def on_flow(self, flow: Flow) -> None:
        super().on_flow(flow)
        self._flows += 1
        self._ready = None
        if self._flows == 1 and self._tells_activity:
            self._tell_activity(self.consumer.active)

    def on_delivery(self, consumer: Consumer, delivery: Delivery) -> None:
        self._waiting.append(Outbound(delivery))
        self._waiting_count += len(delivery.messages)
        self.flush()

    def on_dismissed(self, consumer: Consumer, error: Refused) -> None:
        gone = error.code is Code.NOT_FOUND
        self.fail(Error("amqp:resource-deleted", error.text) if gone else error_of(error))

    def flush(self) -> None:
        """Sends what credit and window allow, and brings the store's idea of the credit in step."""
        channel = self.channel
        while self.open and self._waiting and self.credit and channel.room > 0:
            self._send_some(self._waiting[0])
        if not self.open:
            return
        self.consumer.stall(bool(self._waiting))
        if channel.room <= 0 and (self._waiting or self.draining):
            channel.await_room(self)
        if self._syncing:
            return
        if self.draining and self._ready is not None:
            if not (self._waiting and self.credit) and not channel.sending:
                self.finish_drain(self._ready + self._waiting_count)
                self._store_limit = self.consumer.received
        elif self.draining or self._has_surplus:
            self._syncing = True
            self.session.core.spawn(self._sync_with_store())
        elif (limit := self.consumer.received + self._wanted) != self._store_limit:
            self._store_limit = limit
            self.consumer.set_credit(self._wanted)

    @property
    def _wanted(self) -> int:
        return max(self.credit - self._waiting_count, 0)

    @property
    def _has_surplus(self) -> bool:
        """Whether it holds messages that others could have, as the client took credit back."""
        return bool(self._waiting and not self.credit and self.consumer.reader.subscription)

    async def _sync_with_store(self) -> None:
        """After the store's answer to a drain, nothing more is on its way to this consumer."""
        consumer = self.consumer
        try:
            while self.open:
                flows, received, draining = self._flows, consumer.received, self.draining
                consumer.set_credit(self._wanted if draining else 0)
                ready = await consumer.drain()
                # The store also stops for lack of byte credit, which deliveries renew.
                if not (draining and ready and consumer.received > received and self._wanted):
                    self._ready = ready if draining and flows == self._flows else None
                    break
            self._syncing, self._store_limit = False, consumer.received
            if self._has_surplus:
                self._give_back()
            self.flush()
        except Refused as error:
            self.on_dismissed(consumer, error)
        except Exception as error:
            self.session.fault(error)

    def _give_back(self) -> None:
        for outbound in self._waiting:
            position = outbound.delivery.position
            end = position + len(outbound.messages)
            self.consumer.settle(position + outbound.sent, end, Outcome.UNSEEN)
        self._waiting.clear()
        self._waiting_count = 0

    def _send_some(self, outbound: Outbound) -> None:
        channel = self.channel
        unsettled = channel.unsettled
        first_id = unsettled.next_tag & SERIAL_MASK
        left = len(outbound.messages) - outbound.sent
        count = min(left, self.credit, channel.room, SERIAL_MASK + 1 - first_id)
        frame_max = channel.connection.frame_max
        if self._message_bytes_max:
            frame_max = min(frame_max, self._message_bytes_max + TRANSFER_BYTES)
        frames, count = outbound.frames(self._start, first_id, self.settled, count, frame_max)
        if count:
            self.count_deliveries(count)
            channel.send_single_frames(frames, count)
        else:
            message, count = outbound.next_message(), 1
            if 0 < self._message_bytes_max < len(message):
                text = f"a message of {len(message)} bytes exceeds the link's max-message-size"
                self.fail(error_of(Refused(Code.TOO_LARGE, text)))
                return
            self.send_whole(first_id, message)
        position = outbound.delivery.position + outbound.sent
        outbound.sent += count
        self._waiting_count -= count
        if count == left:
            self._waiting.popleft()
        if self.settled:
            unsettled.skip(count)
            self.consumer.settle(position, position + count)
        else:
            unsettled.add(self.consumer, position, count)

    def release(self) -> Awaitable[Any] | None:
        self.channel.abort_transfers(self._start)
        self._give_back()
        gone = self.consumer.close()
        self.channel.unsettled.forget(self.consumer)
        return None if gone.done() else gone
