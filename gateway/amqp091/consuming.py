"""A channel's consumers, its deliveries and their settlement."""

# Compiled by mypyc.

import asyncio
from typing import TYPE_CHECKING, Any

from keepwhile.actors.model.messages import make_route, split_route
from keepwhile.actors.model.ranges import RangeSet
from keepwhile.actors.model.vocabulary import LANE_SHIFT, Code, Encoding, Outcome, Refused
from keepwhile.gateway.amqp091 import content
from keepwhile.gateway.amqp091 import properties as basic
from keepwhile.gateway.amqp091.codec import encode
from keepwhile.gateway.amqp091.methods import Method
from keepwhile.gateway.amqp091.replies import Reply, Violation
from keepwhile.gateway.core.consumer import Consumer, Delivery
from keepwhile.gateway.core.topology import DIRECT_REPLY_TO, generated_name
from keepwhile.gateway.core.transaction import Transaction
from keepwhile.gateway.core.unsettled import Held, Unsettled

if TYPE_CHECKING:
    from keepwhile.gateway.amqp091.channel import Channel


class Consuming:
    def __init__(self, channel: "Channel") -> None:
        self._channel = channel
        self._session = channel.session
        self.consumers: dict[str, Consumer] = {}
        self.unsettled = Unsettled()
        self.prefetch = 0
        self.pool = channel.session.pool()
        self._reply_consumer: Consumer | None = None
        self._getters: dict[int, Consumer] = {}
        # Cancelled consumers and getters, which live on for as long as they hold deliveries.
        self._holders: list[Consumer] = []
        self._holders_to_sweep = 16
        # Settlements in the open transaction. Their tags stay unsettled, for a rollback.
        self._uncommitted: list[tuple[int, int, Outcome]] = []
        self._uncommitted_tags = RangeSet()

    @property
    def reply_queue(self) -> str | None:
        consumer = self._reply_consumer
        return consumer.queue.name if consumer is not None and consumer.attached else None

    def close(self) -> "list[asyncio.Future[Any]]":
        consumers = [*self.consumers.values(), *self._holders]
        self.consumers, self._holders = {}, []
        return [consumer.close() for consumer in consumers]

    def _keep_while_holding(self, consumer: Consumer) -> None:
        if len(self._holders) >= self._holders_to_sweep:
            self._holders = [holder for holder in self._holders if holder.held]
            self._getters = {queue: each for queue, each in self._getters.items() if each.held}
            self._holders_to_sweep = 2 * len(self._holders) + 16
        self._holders.append(consumer)

    # Methods.

    def qos(self, size: int, count: int, whole_channel: bool) -> None:
        if size:
            raise Refused(Code.NOT_IMPLEMENTED, f"prefetch_size!=0 ({size})")
        if whole_channel:
            self.pool.set_prefetch(count)
        else:
            self.prefetch = count
            if self.pool.prefetch:
                self.pool.set_prefetch(0)  # As in RabbitMQ.
            for consumer in self.consumers.values():
                if count or consumer.queue.type != "stream":
                    consumer.set_prefetch(count)
        self._channel.send(Method.BASIC_QOS_OK)

    async def consume(
        self,
        queue: str,
        tag: str,
        _no_local: bool,
        no_ack: bool,
        exclusive: bool,
        nowait: bool,
        arguments: dict[str, Any],
    ) -> None:
        channel = self._channel
        if tag in self.consumers:
            raise Violation(Reply.NOT_ALLOWED, f"attempt to reuse consumer tag '{tag}'")
        replies = queue == DIRECT_REPLY_TO
        if replies:
            if self.reply_queue is not None:
                raise Refused(Code.PRECONDITION_FAILED, "reply consumer already set")
            if not no_ack:
                raise Refused(Code.PRECONDITION_FAILED, "reply consumer cannot acknowledge")
            queue = await self._session.reply_queue()
        else:
            queue = channel.queue_or_last(queue)
            self._check_stream(queue, no_ack)
        consumer = await self._session.consume(
            queue,
            self,
            arguments=arguments,
            auto_ack=no_ack,
            exclusive=exclusive,
            prefetch=self.prefetch,
            pool=self.pool,
        )
        if not channel.open:
            consumer.close()
            return
        consumer.tag = tag or generated_name("amq.ctag-")
        self.consumers[consumer.tag] = consumer
        if replies:
            self._reply_consumer = consumer
        if not nowait:
            channel.send(Method.BASIC_CONSUME_OK, consumer.tag)
        consumer.start()

    def _check_stream(self, name: str, no_ack: bool) -> None:
        session = self._session
        session.rights.check("read", "queue", name)
        if session.topology.find_queue(name)[1].type != "stream":
            return
        stream = f"queue '{name}' in vhost '{session.vhost}'"
        if not no_ack and not self.prefetch:
            text = f"consumer prefetch count is not set for stream {stream}"
            raise Refused(Code.PRECONDITION_FAILED, text)
        if no_ack:
            text = f"automatic acknowledgement not supported by stream {stream}"
            raise Refused(Code.NOT_IMPLEMENTED, text)

    async def cancel(self, tag: str, nowait: bool) -> None:
        consumer = self.consumers.pop(tag, None)
        if consumer is not None:
            self._keep_while_holding(consumer)
            await asyncio.shield(consumer.cancel())
        if not nowait:
            self._channel.send(Method.BASIC_CANCEL_OK, tag)

    async def get(self, queue: str, no_ack: bool) -> None:
        channel = self._channel
        getter = self._getter(channel.queue_or_last(queue))
        deliveries, remaining = await self._session.get(getter)
        if not deliveries or not channel.open:
            if not getter.held or not channel.open:
                getter.close()
            channel.send(Method.BASIC_GET_EMPTY, "")
            return
        (delivery,) = deliveries
        if no_ack:
            tag = self.unsettled.skip(1)
            getter.settle(delivery.position, delivery.position + 1)
        else:
            tag = self.unsettled.add(getter, delivery.position, 1)
        (route,), (properties,), (body,) = _columns(delivery)
        arguments = (tag, delivery.redelivered, *split_route(route), remaining)
        method = encode(channel.number, Method.BASIC_GET_OK, *arguments)
        channel.connection.write_parts(channel.framer.content(method, properties, body))

    def _getter(self, queue: str) -> Consumer:
        self._session.rights.check("read", "queue", queue)
        queue_id = self._session.topology.find_queue(queue)[0]
        getter = self._getters.get(queue_id)
        if getter is None or not getter.held:
            getter = self._session.getter(queue)
            getter.sink = self  # It then reports a timeout, and closes once all is settled.
            self._keep_while_holding(getter)
            self._getters[queue_id] = getter
        return getter

    def ack(self, tag: int, multiple: bool) -> None:
        self._settle_up_to(tag, multiple, Outcome.ACK)

    def nack(self, tag: int, multiple: bool, requeue: bool) -> None:
        self._settle_up_to(tag, multiple, Outcome.REQUEUE if requeue else Outcome.REJECT)

    def reject(self, tag: int, requeue: bool) -> None:
        self.nack(tag, False, requeue)

    def recover_async(self, requeue: bool) -> None:
        if not requeue:
            raise Refused(Code.NOT_IMPLEMENTED, "requeue=false")
        for first, end in self._uncommitted_tags.gaps(1, self.unsettled.next_tag):
            self._requeue(first, end)

    def recover(self, requeue: bool) -> None:
        self.recover_async(requeue)
        self._channel.send(Method.BASIC_RECOVER_OK)

    # Settlement.

    def _settle_up_to(self, tag: int, multiple: bool, outcome: Outcome) -> None:
        if not multiple:
            self.settle(tag, tag + 1, outcome)
            return
        if tag and (tag not in self.unsettled.tags or tag in self._uncommitted_tags):
            raise _unknown_tag(tag)
        self._settle_known(1, tag + 1 if tag else self.unsettled.next_tag, outcome)

    def settle(self, first: int, end: int, outcome: Outcome) -> None:
        """Settles each of these tags in turn, and raises at the first that is unknown."""
        known, known_end = self.unsettled.tags.run_at(first)
        known_end = min(known_end, end) if known else first
        if self._uncommitted and (again := self._uncommitted_tags.within(first, known_end)):
            known_end = again[0][0]
        self._settle_known(first, known_end, outcome)
        if known_end < end:
            raise _unknown_tag(known_end)

    def _settle_known(self, first: int, end: int, outcome: Outcome) -> None:
        if self._channel.transaction is not None:
            if self._uncommitted_tags.gaps(first, end):
                self._uncommitted.append((first, end, outcome))
                self._uncommitted_tags.add(first, end)
        elif outcome is Outcome.REQUEUE:
            self._requeue(first, end)
        else:
            self.unsettled.settle(first, end, outcome)

    def _requeue(self, first_tag: int, end_tag: int) -> None:
        """In as few settlements as possible, and in the queue's order, not the tags'.

        Each is redelivered at once, before the queue has seen the next.
        """
        held = self.unsettled.take(first_tag, end_tag)
        spans: list[Held] = []
        for consumer, first, end in sorted(held, key=lambda run: (run[0].reader.number, run[1])):
            if spans and spans[-1][0] is consumer and not consumer.held.within(spans[-1][2], first):
                first = spans.pop()[1]
            spans.append((consumer, first, end))
        spans.sort(key=lambda span: (-(span[2] >> LANE_SHIFT), span[1]))
        for consumer, first, end in spans:
            consumer.settle(first, end, Outcome.REQUEUE)

    def commit(self, transaction: Transaction) -> None:
        for first, end, outcome in self._uncommitted:
            transaction.settle(self.unsettled.take(first, end), outcome)
        self.rollback()

    def rollback(self) -> None:
        self._uncommitted, self._uncommitted_tags = [], RangeSet()

    # The core's side.

    def on_delivery(self, consumer: Consumer, delivery: Delivery) -> None:
        routes, properties, bodies = _columns(delivery)
        if consumer.auto_ack:
            tag = self.unsettled.skip(len(routes))
        else:
            tag = self.unsettled.add(consumer, delivery.position, len(routes))
        channel = self._channel
        channel.connection.write_parts(
            channel.framer.deliveries(
                consumer.tag.encode(), tag, delivery.redelivered, routes, properties, bodies
            )
        )

    def on_dismissed(self, consumer: Consumer, error: Refused) -> None:
        channel = self._channel
        if error.code in (Code.TIMEOUT, Code.ACCESS_REFUSED):
            channel.fail(error, 0)
        elif self.consumers.get(consumer.tag) is consumer:
            del self.consumers[consumer.tag]
            self._keep_while_holding(consumer)
            if channel.connection.handshake.client_can("consumer_cancel_notify"):
                channel.send(Method.BASIC_CANCEL, consumer.tag, True)


def _unknown_tag(tag: int) -> Refused:
    return Refused(Code.PRECONDITION_FAILED, f"unknown delivery tag {tag}")


def _columns(delivery: Delivery) -> tuple[list[bytes], list[bytes], list[bytes]]:
    """The routes, properties and bodies as this protocol's consumers get them."""
    messages = delivery.messages
    if messages.encoding is Encoding.AMQP091:
        if delivery.untouched:
            return messages.routes, messages.properties, messages.bodies
        amended = [_amended(delivery, index) for index in range(len(messages))]
        return messages.routes, amended, messages.bodies
    converted = [content.encode(delivery.neutral(index)) for index in range(len(messages))]
    routes = [make_route(*split_route(route)) for route in messages.routes]
    return routes, [pair[0] for pair in converted], [pair[1] for pair in converted]


def _amended(delivery: Delivery, index: int) -> bytes:
    facts = delivery.messages.facts_at(index)
    added = delivery.added_headers(index)
    if not added:
        return delivery.messages.properties[index]
    fields = basic.split(delivery.messages.properties[index])
    basic.change_headers(fields, added)
    if facts.deaths:
        fields.pop(basic.EXPIRATION, None)
    return basic.join(fields)
