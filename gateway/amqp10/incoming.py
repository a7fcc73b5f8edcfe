"""Links on which the client sends and the broker receives."""

from dataclasses import dataclass, field
from itertools import groupby
from struct import Struct
from typing import TYPE_CHECKING, Any

from keepwhile.actors.model.messages import Facts, Messages
from keepwhile.actors.model.policy import TTL_MS_MAX
from keepwhile.actors.model.vocabulary import Code, Encoding, Refused, not_found
from keepwhile.gateway.amqp10 import sections
from keepwhile.gateway.amqp10.composites import (
    RECEIVER,
    SERIAL_MASK,
    Attach,
    Disposition,
    Error,
    Flow,
    Header,
    Rejected,
    Released,
    Terminal,
    Transfer,
)
from keepwhile.gateway.amqp10.errors import Violation, error_of, rejection_error
from keepwhile.gateway.amqp10.link import Link, serial_difference
from keepwhile.gateway.amqp10.sections import Head
from keepwhile.gateway.amqp10.values import plain, symbol_keyed
from keepwhile.gateway.core import addresses
from keepwhile.gateway.core.addresses import Address
from keepwhile.gateway.core.message import FACT_HEADERS, facts_of
from keepwhile.gateway.core.publisher import Problem, Receipt

if TYPE_CHECKING:
    from keepwhile.gateway.amqp10.session import Channel

PRESETTLED = -1  # In place of the id of a delivery that needs no answer.
# Memory is bounded by the core's byte credit, so this only has to be ample.
CREDIT = 16384
_ROUTES_CACHED_MAX = 1000
# CC and BCC are 0-9-1's, and would travel on inside the bare message.
_FACT_HEADERS = [name for name in FACT_HEADERS if name.startswith("x-")]
_accepted_frame = Struct(">IHH8sIcI5s").pack


@dataclass(slots=True)
class Partial:
    """A delivery whose last frame is yet to come."""

    first: Transfer
    settled: bool
    payload: bytearray = field(default_factory=bytearray)


class IncomingLink(Link):
    """Puts deliveries together, and grants credit."""

    def __init__(self, channel: "Channel", attach: Attach) -> None:
        super().__init__(channel, attach)
        self.delivery_count = int(attach.initial_delivery_count or 0)
        self.credit = 0
        self.unanswered = 0
        self.partial: Partial | None = None

    def on_message(self, first: Transfer, settled: bool, message: bytes) -> Head | None:
        """Returns the message's head if it joined a run."""
        raise NotImplementedError

    def on_transfer(self, transfer: Transfer, payload: bytes) -> Head | None:
        """Raises `Refused` for what costs the link."""
        partial = self.partial
        if partial is None:
            if transfer.delivery_id is None:
                raise Violation("amqp:invalid-field", "a delivery's first transfer has no id")
            if transfer.resume:
                raise Refused(Code.NOT_IMPLEMENTED, "deliveries cannot be resumed")
            if not transfer.more and not transfer.aborted:
                return self.on_message(transfer, transfer.settled, payload)
            self.flush()
            partial = self.partial = Partial(transfer, transfer.settled)
        elif transfer.delivery_id not in (None, partial.first.delivery_id):
            raise Violation("amqp:invalid-field", "a delivery began before the last one ended")
        if transfer.aborted:
            self._drop_partial()
            self.count_answered_delivery()
            return None
        self._check_room(len(partial.payload), len(payload))
        partial.payload += payload
        partial.settled |= transfer.settled
        self.channel.connection.partial_bytes += len(payload)
        if not transfer.more:
            self._drop_partial()
            message, partial.payload = bytes(partial.payload), bytearray()
            return self.on_message(partial.first, partial.settled, message)
        return None

    def _check_room(self, held: int, more: int) -> None:
        body_max = self.session.core.settings.message_bytes_max
        if held + more > body_max + sections.HEAD_BYTES_MAX:
            self.session.check_size(held + more)
        all_max = 2 * (body_max + sections.HEAD_BYTES_MAX)
        if self.channel.connection.partial_bytes + more > all_max:
            raise Refused(Code.LIMIT, f"unfinished deliveries take more than {all_max} bytes")

    def _drop_partial(self) -> None:
        if self.partial is not None:
            self.channel.connection.partial_bytes -= len(self.partial.payload)
            self.partial = None

    def count_deliveries(self, count: int) -> None:
        self.delivery_count = self.delivery_count + count & SERIAL_MASK
        self.credit -= count

    def count_answered_delivery(self) -> None:
        self.count_deliveries(1)
        self.channel.write(self.more_credit())

    def more_credit(self) -> bytes:
        """A flow frame, if one is due."""
        if not self.open or CREDIT - self.unanswered - self.credit < CREDIT // 8:
            return b""
        self.credit = CREDIT - self.unanswered
        return self.channel.flow_frame(self.handle, self.delivery_count, self.credit)

    def on_flow(self, flow: Flow) -> None:
        self.channel.connection.flush()
        if flow.delivery_count is not None and self.partial is None:
            self.count_deliveries(
                max(serial_difference(flow.delivery_count, self.delivery_count), 0)
            )
        granted = self.more_credit()
        if flow.echo and not granted and self.open:
            granted = self.channel.flow_frame(self.handle, self.delivery_count, max(self.credit, 0))
        self.channel.write(granted)

    def release(self) -> None:
        self._drop_partial()


class Run:
    """Messages of one link and one durability that are published together."""

    __slots__ = ("bodies", "durable", "facts", "ids", "properties", "routes")

    def __init__(self, durable: bool) -> None:
        self.durable = durable
        self.ids: list[int] = []
        self.routes: list[bytes] = []
        self.properties: list[bytes] = []
        self.bodies: list[bytes] = []
        self.facts: list[Facts | None] = []


class PublisherLink(IncomingLink):
    def __init__(self, channel: "Channel", attach: Attach, address: Address | None) -> None:
        """No address is the anonymous terminus."""
        super().__init__(channel, attach)
        self.address = address
        self.run: Run | None = None
        self._route = b"" if address is None or address.keyless else address.route
        self._routes_by_address: dict[str | None, bytes] = {}
        self._publisher = self.session.publisher(self._on_receipt)

    def deciding_values(self, head: Head) -> dict[str, Any]:
        """The values, beyond its header, from which a message's route and facts follow."""
        headers = head.application | head.annotations
        values = {name: headers[name] for name in _FACT_HEADERS if name in headers}
        if self.address is None:
            values["to"] = head.properties.to
        elif self.address.keyless:
            values["subject"] = head.properties.subject
        if head.header.ttl is None and head.properties.absolute_expiry_time is not None:
            values["absolute_expiry_time"] = head.properties.absolute_expiry_time
        return values

    def classify(self, header: Header, values: dict[str, Any]) -> tuple[bytes, Facts | None]:
        route = self._route or self._route_by(values.get("subject" if self.address else "to"))
        ttl_ms = None if header.ttl is None else int(header.ttl)
        if expiry_ms := values.get("absolute_expiry_time"):
            ttl_ms = min(max(expiry_ms - self.session.core.clock.now_ms(), 0), TTL_MS_MAX)
        headers = {name: plain(value) for name, value in values.items() if name[:2] == "x-"}
        if not headers and not header.priority and ttl_ms is None:
            return route, None
        return route, facts_of(headers, int(header.priority or 0), ttl_ms)

    def _route_by(self, text: str | None) -> bytes:
        if self.address is not None:
            return self.address._replace(key=addresses.checked(text or "")).route
        route = self._routes_by_address.get(text)
        if route is None:
            try:
                address = addresses.parse_v2(text or "")
            except Refused as error:
                problem = error.text if text else "the message has no 'to' address"
                raise Refused(Code.PRECONDITION_FAILED, problem) from None
            self.session.routes.check_exchange(address.exchange)
            if len(self._routes_by_address) >= _ROUTES_CACHED_MAX:
                self._routes_by_address.clear()
            route = self._routes_by_address[text] = address.route
        return route

    def on_message(self, first: Transfer, settled: bool, message: bytes) -> Head | None:
        assert first.delivery_id is not None
        try:
            if first.message_format:
                raise Refused(Code.NOT_IMPLEMENTED, "only message format 0 is supported")
            head, properties, body = sections.split(message)
            self.session.check_size(len(body))
            if user_id := head.properties.user_id:
                self._check_user_id(user_id)
            route, facts = self.classify(head.header, self.deciding_values(head))
        except Refused as refused:
            self._refuse(first, settled, refused)
            return None
        run = self.begin_run(head.header.durable)
        if run is None:
            return None
        run.ids.append(PRESETTLED if settled else int(first.delivery_id))
        run.routes.append(route)
        run.properties.append(properties)
        run.bodies.append(body)
        run.facts.append(facts)
        return head

    def _check_user_id(self, user_id: bytes) -> None:
        try:
            self.session.check_user_id(user_id.decode(errors="replace"))
        except Refused as error:
            raise Refused(Code.ACCESS_REFUSED, error.text) from None

    def _refuse(self, first: Transfer, settled: bool, refused: Refused) -> None:
        self.flush()
        error = error_of(refused)
        if settled:
            self.fail(error._replace(info=symbol_keyed({"delivery-tag": first.delivery_tag})))
        elif refused.code is Code.TOO_LARGE:
            self.fail(error)
        else:
            self.channel.send(
                Disposition(RECEIVER, first.delivery_id or 0, None, True, Rejected(error))
            )
        self.count_answered_delivery()

    def begin_run(self, durable: bool) -> Run | None:
        """The run that the next message joins, or None if the link cannot take one now."""
        if self.run is not None and self.run.durable != durable:
            self.flush()
        if self.run is None and self.open and self.partial is None:
            self.run = Run(durable)
            self.channel.connection.defer(self)
        return self.run

    def flush(self) -> None:
        run, self.run = self.run, None
        if run is None or not run.ids:
            return
        count = len(run.ids)
        self.channel.count_transfers(count)
        self.count_deliveries(count)
        if self.credit < 0:
            self.fail(Error("amqp:link:transfer-limit-exceeded", "a delivery came without credit"))
            return
        self.unanswered += count
        facts = run.facts if any(run.facts) else None
        messages = Messages(
            Encoding.AMQP10, run.durable, run.routes, run.properties, run.bodies, facts
        )
        self._publisher.publish(messages, run.ids)

    def _on_receipt(self, receipt: Receipt) -> None:
        ids: list[int] = receipt.token
        first, last = ids[0], ids[-1]
        self.unanswered -= len(ids)
        if receipt.problems or first == PRESETTLED or ids != list(range(first, first + len(ids))):
            answers = b"".join(self._dispositions(ids, receipt.problems))
        else:
            answers = self._accepted(first, last)
        self.channel.write(answers + self.more_credit())
        if receipt.problems:
            self._check_still_usable(ids, receipt.problems)

    def _accepted(self, first: int, last: int) -> bytes:
        start, end = b"\0S\x15\xc0\x11\x05\x41\x70", b"\x41\0S\x24\x45"
        return _accepted_frame(30, 0x0200, self.channel.number, start, first, b"\x70", last, end)

    def _dispositions(self, ids: list[int], problems: dict[int, Problem]) -> list[bytes]:
        """One frame for each range of ids with one outcome."""
        frames = []
        unsettled = [index for index, each in enumerate(ids) if each != PRESETTLED]
        for (_, verdict), group in groupby(
            unsettled, lambda index: (ids[index] - index, _verdict(problems.get(index)))
        ):
            indexes = list(group)
            first, last = ids[indexes[0]], ids[indexes[-1]]
            if verdict is None:
                frames.append(self._accepted(first, last))
            else:
                outcome = _outcome(problems[indexes[0]])
                frames.append(self.channel.frame(Disposition(RECEIVER, first, last, True, outcome)))
        return frames

    def _check_still_usable(self, ids: list[int], problems: dict[int, Problem]) -> None:
        """Detaches if the target has gone, or if there is no other way to tell of an error."""
        for index, problem in problems.items():
            if (refused := problem.error) is not None:
                if self.address is not None and refused.code is Code.NOT_FOUND:
                    self.fail(Error("amqp:resource-deleted", refused.text))
                elif ids[index] == PRESETTLED:
                    self.fail(error_of(refused))
        queue, vhost = self.address and self.address.queue, self.session.vhost
        if queue and not self.session.core.replica.id_at("topic", vhost, queue):
            self.fail(Error("amqp:resource-deleted", not_found("queue", queue, vhost).text))


def _verdict(problem: Problem | None) -> object:
    """Equal for messages with equal outcomes, and None for those that were accepted."""
    return problem and (problem.error or problem.rejections or problem.unroutable or None)


def _outcome(problem: Problem) -> Terminal:
    if problem.error is not None:
        return Rejected(error_of(problem.error))
    return Rejected(rejection_error(problem.rejections)) if problem.rejections else Released()
