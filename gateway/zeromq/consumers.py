"""One connection's consumers, under the numbers that its client gave them."""

from collections.abc import Callable

from keepwhile.actors.model import native
from keepwhile.actors.model.vocabulary import Code, Outcome, Refused
from keepwhile.gateway.core.consumer import Consumer, Delivery
from keepwhile.gateway.core.session import Session
from keepwhile.gateway.zeromq.columns import run_of

_OUTCOMES = {
    "ack": Outcome.ACK,
    "nack": Outcome.REQUEUE,
    "reject": Outcome.REJECT,
    "release": Outcome.UNSEEN,
}
_CREDIT_MAX = 1 << 62
_ENDED_MAX = 64


class Consumers:
    def __init__(self, session: Session, send: Callable[[native.Notice], None]) -> None:
        self._session = session
        self._send = send
        self._by_number: dict[int, Consumer] = {}
        # For those that take credit: all that they were ever given.
        self._credit: dict[int, int] = {}

    def _find(self, number: int) -> Consumer | None:
        consumer = self._by_number.get(number)
        return consumer if consumer and consumer.reader.number in self._session.consumers else None

    def _make_room(self, number: int) -> None:
        if self._find(number):
            raise Refused(Code.INVALID, f"consumer {number} is in use on this connection")
        self._credit.pop(number, None)
        # The core ends consumers in several ways, so those that ended are swept out here.
        if len(self._by_number) > 2 * len(self._session.consumers) + _ENDED_MAX:
            for ended in [each for each in self._by_number if not self._find(each)]:
                del self._by_number[ended]
                self._credit.pop(ended, None)

    def _keep(self, number: int, consumer: Consumer) -> None:
        consumer.tag = str(number)
        self._by_number[number] = consumer

    async def consume(self, request: native.Consume) -> Consumer:
        number = request.consumer
        self._make_room(number)
        arguments = {
            "x-subscription": request.subscription,
            "x-subscription-type": request.subscription_type,
            "x-stream-offset": request.start,
            "x-read-compacted": request.compacted or None,
            "x-priority": request.priority or None,
            "x-consumer-timeout": request.timeout_ms,
        }
        consumer = await self._session.consume(
            request.queue,
            self,
            arguments={name: value for name, value in arguments.items() if value is not None},
            auto_ack=request.auto_ack,
            prefetch=request.prefetch,
            credit=request.credit,
        )
        self._keep(number, consumer)
        if request.credit is not None:
            self._credit[number] = request.credit
        consumer.on_activity = lambda active: self._send(native.Activity(number, active))
        return consumer

    async def get(self, request: native.Get) -> native.Fetched:
        self._make_room(request.consumer)
        getter = self._session.getter(request.queue, request.subscription)
        self._keep(request.consumer, getter)
        try:
            deliveries, remaining = await self._session.get(getter, request.count)
        finally:
            if not getter.held:
                getter.close()
        return native.Fetched(list(map(run_of, deliveries)), remaining)

    async def cancel(self, number: int) -> None:
        consumer = self._find(number)
        if consumer is not None and consumer.attached:
            await consumer.cancel()

    def add_credit(self, request: native.Credit) -> None:
        number = request.consumer
        if consumer := self._find(number):
            if number not in self._credit:
                raise Refused(Code.INVALID, f"consumer {number} was started without credit")
            self._credit[number] = total = min(self._credit[number] + request.messages, _CREDIT_MAX)
            consumer.set_credit(total - consumer.received)

    def settle(self, request: native.Settle) -> None:
        if consumer := self._find(request.consumer):
            outcome = _OUTCOMES[request.outcome]
            for first, end in request.ranges:
                consumer.settle(first, end, outcome)
            if consumer.sink is None and not consumer.held:
                consumer.close()

    def on_delivery(self, consumer: Consumer, delivery: Delivery) -> None:
        self._send(native.Deliver(int(consumer.tag), run_of(delivery)))

    def on_dismissed(self, consumer: Consumer, error: Refused) -> None:
        if consumer.tag:
            self._send(native.Cancelled(int(consumer.tag), native.Fault.of(error)))
