"""A subscription: the queue behind it, its MESSAGE frames, and their acknowledgement."""

from collections.abc import Iterable
from datetime import UTC, datetime
from functools import lru_cache
from itertools import repeat
from typing import TYPE_CHECKING, Any

from keepwhile.actors.model.vocabulary import Code, Encoding, Outcome, Refused
from keepwhile.gateway.core import addresses
from keepwhile.gateway.core.consumer import Consumer, Delivery
from keepwhile.gateway.core.session import Session
from keepwhile.gateway.core.topology import generated_name
from keepwhile.gateway.core.unsettled import Held, Unsettled
from keepwhile.gateway.stomp import content, destinations, frames, runs
from keepwhile.gateway.stomp.frames import Frame, Version

if TYPE_CHECKING:
    from keepwhile.gateway.stomp.connection import StompConnection

ACK_MODES = ("auto", "client", "client-individual")

_TEXT_ARGUMENTS = (
    "x-subscription",
    "x-subscription-type",
    "x-stream-filter",
    "x-stream-match-unfiltered",
)
_SECONDS_MAX = 253_402_300_799  # The end of the year 9999.


class Subscription:
    """A delivery's id is `prefix-tag`, so an ACK needs no other header in any version."""

    def __init__(
        self, connection: "StompConnection", prefix: bytes, id: str | None, mode: str
    ) -> None:
        self._connection = connection
        self.prefix = prefix
        self.id = id
        self.mode = mode
        self.consumer: Consumer | None = None
        self.unsettled = Unsettled()
        self._has_ack_header = mode != "auto" and connection.version == "1.2"
        named = [] if id is None else [("subscription", id)]
        self._head = b"MESSAGE%b\ndestination:%%b\nmessage-id:%b-%%d%b" % (
            frames.header_lines(named, connection.version).replace(b"%", b"%%"),
            prefix,
            b"\nack:%b-%%d" % prefix if self._has_ack_header else b"",
        )

    def on_delivery(self, consumer: Consumer, delivery: Delivery) -> None:
        messages, version = delivery.messages, self._connection.version
        count, routes = len(messages), messages.routes
        properties, bodies = _content(delivery)
        if version != "1.2" and b"\\" in b"".join(properties):
            properties = [content.write(content.read(each), version) for each in properties]
        sent_to: Iterable[bytes]
        if routes.count(routes[0]) == count:
            sent_to = repeat(_destination(routes[0], version))
        else:
            sent_to = map(_destination, routes, repeat(version))
        if self.mode == "auto":
            tag = self.unsettled.skip(count)
        else:
            tag = self.unsettled.add(consumer, delivery.position, count)
        template = b"%b\nredelivered:%b%b%%b\ncontent-length:%%d\n\n%%b\0" % (
            self._head,
            b"true" if delivery.redelivered else b"false",
            b"\npersistent:true" if messages.persistent else b"",
        )
        self._connection.write(
            runs.message_frames(template, sent_to, tag, self._has_ack_header, properties, bodies)
        )

    def on_dismissed(self, consumer: Consumer, error: Refused) -> None:
        self._connection.dismissed(self, error)

    def issued(self, first_tag: int, end_tag: int) -> bool:
        return first_tag > 0 and end_tag <= self.unsettled.next_tag

    def take(self, first_tag: int, end_tag: int) -> list[Held]:
        return self.unsettled.take(0 if self.mode == "client" else first_tag, end_tag)

    def settle(self, first_tag: int, end_tag: int, outcome: Outcome) -> None:
        for consumer, first, end in self.take(first_tag, end_tag):
            consumer.settle(first, end, outcome)


@lru_cache(maxsize=4096)
def _destination(route: bytes, version: Version) -> bytes:
    return frames.escape(addresses.destination_of(route), version).encode()


def _content(delivery: Delivery) -> tuple[list[bytes], list[bytes]]:
    messages = delivery.messages
    indexes = range(len(messages))
    if messages.encoding is not Encoding.STOMP:
        pairs = [content.encode(delivery.neutral(index)) for index in indexes]
        return [properties for properties, _ in pairs], [body for _, body in pairs]
    if delivery.untouched:
        return messages.properties, messages.bodies
    return [_with_added_headers(delivery, index) for index in indexes], messages.bodies


def _with_added_headers(delivery: Delivery, index: int) -> bytes:
    facts = delivery.messages.facts_at(index)
    headers = content.read(delivery.messages.properties[index])
    if facts.deaths:
        headers.pop("expiration", None)
    added = delivery.added_headers(index)
    added.pop("user-id", None)
    return content.write(headers | content.as_text(added))


def consumer_arguments(frame: Frame) -> dict[str, Any]:
    headers = frame.headers
    arguments: dict[str, Any] = {name: headers[name] for name in _TEXT_ARGUMENTS if name in headers}
    if "x-read-compacted" in headers:
        arguments["x-read-compacted"] = frame.flag("x-read-compacted")
    if "x-consumer-timeout" in headers:
        arguments["x-consumer-timeout"] = frame.number("x-consumer-timeout")
    if (text := headers.get("x-priority")) is not None:
        number = frames.whole_number(text.removeprefix("-"))
        arguments["x-priority"] = text if number is None else -number if "-" in text else number
    if (text := headers.get("x-stream-offset")) is not None:
        arguments["x-stream-offset"] = _stream_offset(text)
    return arguments


def _stream_offset(text: str) -> int | str | datetime:
    kind, _, value = text.rpartition("=")
    number = frames.whole_number(value)
    if number is not None and kind in ("", "offset"):
        return number
    if number is not None and kind == "timestamp" and number <= _SECONDS_MAX:
        return datetime.fromtimestamp(number, UTC)
    return text


async def declare_queue(session: Session, name: str, frame: Frame) -> None:
    """For /queue/NAME."""
    await session.topology.declare_queue(
        name,
        durable=frame.flag("durable", default=True),
        exclusive=frame.flag("exclusive"),
        auto_delete=frame.flag("auto-delete"),
        arguments=destinations.queue_arguments(frame),
    )


async def queue_for(session: Session, destination: addresses.Address, frame: Frame) -> str:
    """Declares and binds what a SUBSCRIBE needs, and returns the queue to consume."""
    topology = session.topology
    if not destination.exchange:
        name = destination.key
        missing = not session.core.replica.id_at("topic", session.vhost, name)
        if destination.declares and (missing or destinations.describes_queue(frame)):
            await declare_queue(session, name, frame)
        return name
    topology.check_may_read(destination.exchange, destination.key, {})
    topology.inspect_exchange(destination.exchange)
    durable = destinations.asks_for_durable(frame)
    name = frame.headers.get("x-queue-name", "")
    private = not name and not durable
    if private:
        name = generated_name("stomp-subscription-")
    elif not name:
        if "id" not in frame.headers:
            raise Refused(Code.MALFORMED, "a durable subscription must have an 'id' header")
        name = destinations.durable_queue_name(destination, frame.headers["id"])
    await topology.declare_queue(
        name,
        durable=durable,
        exclusive=frame.flag("exclusive", default=private),
        auto_delete=frame.flag("auto-delete", default=True),
        arguments=destinations.queue_arguments(frame),
    )
    await topology.bind(destination.exchange, name, destination.key)
    return name
