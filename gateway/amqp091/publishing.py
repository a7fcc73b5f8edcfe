"""A channel's publishes: their checks, their confirms and their returns."""

# Compiled by mypyc.

import asyncio
from typing import TYPE_CHECKING

from keepwhile.actors.model.messages import Facts, Messages, split_route
from keepwhile.actors.model.vocabulary import Code, Encoding, Refused
from keepwhile.gateway.amqp091 import properties as basic
from keepwhile.gateway.amqp091.codec import encode
from keepwhile.gateway.amqp091.methods import Method
from keepwhile.gateway.amqp091.replies import Reply, Violation
from keepwhile.gateway.amqp091.scanning import Run
from keepwhile.gateway.amqp091.shapes import SHAPES, Shape
from keepwhile.gateway.amqp091.tables import Malformed
from keepwhile.gateway.core.publisher import Problem, Receipt

if TYPE_CHECKING:
    from keepwhile.gateway.amqp091.channel import Channel

_EXPLAIN = "x-explain-reject"


class Publishing:
    __slots__ = (
        "_ack_start",
        "_answered",
        "_channel",
        "_idle",
        "_published",
        "_publisher",
        "confirming",
    )

    def __init__(self, channel: "Channel") -> None:
        self._channel = channel
        self._publisher = channel.session.publisher(self._on_receipt, stop_at_error=True)
        self._ack_start = encode(channel.number, Method.BASIC_ACK, 0, False)[:11]
        self._idle: asyncio.Future[None] | None = None
        self._published = self._answered = 0  # Since confirm.select.
        self.confirming = False

    @property
    def unconfirmed(self) -> int:
        return self._published - self._answered

    def when_answered(self) -> "asyncio.Future[None] | None":
        """None if nothing is in flight."""
        if self._idle is None and not self._publisher.idle:
            self._idle = self._channel.session.core.loop.create_future()
        return self._idle

    def publish(self, run: Run) -> None:
        """Raises for the first message that is refused, having published those before it."""
        shape = SHAPES.common(run.properties)
        if shape is None:
            self._publish_mixed(run)
            return
        facts: list[Facts | None] | None = [shape.facts] * len(run.routes) if shape.facts else None
        messages = Messages(
            Encoding.AMQP091, shape.persistent, run.routes, run.properties, run.bodies, facts
        )
        self._send(messages, run.mandatory)

    def _publish_mixed(self, run: Run) -> None:
        facts: list[Facts | None] = []
        first, persistent = 0, False
        shape_of = SHAPES.of
        try:
            for properties in run.properties:
                shape = shape_of(properties)
                if shape.persistent is not persistent:
                    start, first = first, len(facts)
                    self._send_part(run, start, facts, persistent)
                    persistent = shape.persistent
                facts.append(shape.facts if shape.plain else self._prepare(run, len(facts), shape))
        except Malformed as error:
            text = f"cannot decode a message's properties: {error}"
            raise Violation(Reply.FRAME_ERROR, text) from None
        finally:
            self._send_part(run, first, facts, persistent)

    def _prepare(self, run: Run, index: int, shape: Shape) -> Facts | None:
        properties = run.properties[index]
        if shape.user_id is not None:
            self._channel.session.check_user_id(shape.user_id)
        facts = shape.read_facts(properties)
        if shape.has_bcc or shape.wants_direct_reply:
            fields = basic.split(properties)
            if shape.has_bcc:
                basic.change_headers(fields, {}, ("BCC",))
            if shape.wants_direct_reply:
                reply_queue = self._channel.consuming.reply_queue
                if reply_queue is None:
                    raise Refused(Code.PRECONDITION_FAILED, "fast reply consumer does not exist")
                fields[basic.REPLY_TO] = reply_queue.encode()
            run.properties[index] = basic.join(fields)
        return facts

    def _send_part(self, run: Run, first: int, facts: list[Facts | None], persistent: bool) -> None:
        end = len(facts)
        if first < end:
            own_facts = facts[first:]
            messages = Messages(
                Encoding.AMQP091,
                persistent,
                run.routes[first:end],
                run.properties[first:end],
                run.bodies[first:end],
                own_facts if any(own_facts) else None,
            )
            self._send(messages, run.mandatory)

    def _send(self, messages: Messages, mandatory: bool) -> None:
        transaction = self._channel.transaction
        if transaction is not None:
            transaction.publish(messages, (False, mandatory))
            return
        if self.confirming:
            self._published += len(messages.routes)
        if error := self._publisher.publish(messages, (self.confirming, mandatory)):
            raise error

    def _on_receipt(self, receipt: Receipt) -> None:
        if self._idle is not None and self._publisher.idle:
            idle, self._idle = self._idle, None
            idle.set_result(None)
        if self._channel.open:
            self.answer(receipt)

    def answer(self, receipt: Receipt) -> None:
        confirming, mandatory = receipt.token
        before = self._answered
        if receipt.problems:
            for index, problem in sorted(receipt.problems.items()):
                if problem.unroutable and mandatory:
                    properties = receipt.messages.properties[index]
                    self._return(receipt.messages, index, Reply.NO_ROUTE, "NO_ROUTE", properties)
                elif problem.rejections or problem.error:
                    self._explain(receipt.messages, index, problem)
                    if confirming:
                        self._ack_through(before + index)
                        self._answered += 1
                        self._channel.send(Method.BASIC_NACK, self._answered, False, False)
        if confirming:
            self._ack_through(before + len(receipt.messages.routes))

    def _ack_through(self, tag: int) -> None:
        count = tag - self._answered
        if count:
            self._answered = tag
            ack = b"%b%b%c\xce" % (self._ack_start, tag.to_bytes(8), count > 1)
            self._channel.connection.write(ack)

    def _explain(self, messages: Messages, index: int, problem: Problem) -> None:
        if not problem.rejections or _EXPLAIN.encode() not in messages.properties[index]:
            return
        fields = basic.split(messages.properties[index])
        if basic.read_headers(fields).get(_EXPLAIN) not in (True, "true"):
            return
        first = problem.rejections[0]
        listed = [{"queue": queue, "reason": reason.value} for queue, reason in problem.rejections]
        added = {"x-queue": first.queue, "x-reason": first.reason.value, "x-rejections": listed}
        basic.change_headers(fields, added)
        self._return(
            messages, index, Reply.PRECONDITION_FAILED, first.description, basic.join(fields)
        )

    def _return(
        self, messages: Messages, index: int, reply: Reply, text: str, properties: bytes
    ) -> None:
        channel = self._channel
        exchange, key = split_route(messages.routes[index])
        method = encode(channel.number, Method.BASIC_RETURN, reply, text, exchange, key)
        channel.connection.write_parts(
            channel.framer.content(method, properties, messages.bodies[index])
        )
