"""Deliveries from any protocol, made ready to be sent as PUBLISH packets."""

from keepwhile.actors.model.messages import Messages
from keepwhile.actors.model.vocabulary import Encoding
from keepwhile.gateway.core.consumer import Consumer, Delivery
from keepwhile.gateway.mqtt import content, wire
from keepwhile.gateway.mqtt.cells import Letter
from keepwhile.gateway.mqtt.grants import Grant
from keepwhile.gateway.mqtt.names import NAME_FIELDS
from keepwhile.gateway.mqtt.properties import P, encode_property
from keepwhile.gateway.mqtt.runs import LENGTHS, OWN_IDS, own_packet_ids, write_publishes

# The first byte, the longest length and a packet identifier.
_FRAMING_BYTES_MAX = 7


class Run:
    """A delivery, in MQTT's stored form, of which the first `sent` messages are dealt with."""

    __slots__ = (
        "consumer",
        "delivery",
        "flags",
        "messages",
        "names",
        "planned",
        "properties",
        "sent",
    )

    def __init__(self, consumer: Consumer, delivery: Delivery) -> None:
        self.consumer = consumer
        self.delivery = delivery
        self.messages = delivery.messages
        if self.messages.encoding is not Encoding.MQTT or not delivery.untouched:
            self.messages = _converted(delivery)
        self.sent = 0
        self.planned = False
        # Set by `plan`, for messages that can be written in bulk.
        self.flags = -1
        self.names: bytes | list[bytes] = b""
        self.properties: bytes | list[bytes] = b""

    def plan(self, grant: Grant, v5: bool, packet_bytes_max: int) -> None:
        """Sets `flags`, unless the messages need decisions of their own."""
        routes, stored = self.messages.routes, self.messages.properties
        published, count = stored[0][0], len(routes)
        alike = stored.count(stored[0]) == count
        if published > 7 or not (alike or all(each[0] == published for each in stored)):
            return
        if routes.count(routes[0]) == count:
            self.names = NAME_FIELDS[routes[0]]
        else:
            self.names = list(map(NAME_FIELDS.__getitem__, routes))
        extra = grant.identifiers
        if v5 and alike:
            self.properties = LENGTHS[len(stored[0]) - 1 + len(extra)] + stored[0][1:] + extra
        elif v5:
            self.properties = [LENGTHS[len(p) - 1 + len(extra)] + p[1:] + extra for p in stored]
        if count == 1:
            longest = len(self.names) + len(self.properties) + len(self.messages.bodies[0])
        elif packet_bytes_max < wire.PACKET_BYTES_MAX:
            fields = (self.names, self.properties, self.messages.bodies)
            longest = sum(len(f) if isinstance(f, bytes) else max(map(len, f)) for f in fields)
        else:
            longest = 0  # A batch of several messages is small.
        if _FRAMING_BYTES_MAX + longest <= packet_bytes_max:
            self.flags = grant.flags(published)

    def packets(self, count: int) -> bytes:
        """The next `count` messages of a planned run, whose identifiers do not wrap around."""
        first, end = self.sent, self.sent + count
        self.sent = end
        names, properties = self.names, self.properties
        packet_ids = None
        if self.flags > 1:
            at = (self.delivery.position + first) % OWN_IDS
            packet_ids = own_packet_ids()[at : at + count]
        return write_publishes(
            wire.PUBLISH | self.flags,
            names if isinstance(names, bytes) else names[first:end],
            packet_ids,
            properties if isinstance(properties, bytes) else properties[first:end],
            self.messages.bodies[first:end],
        )


def _converted(delivery: Delivery) -> Messages:
    given = delivery.messages
    messages = Messages(Encoding.MQTT, given.persistent, given.routes, [], [])
    for index, body in enumerate(given.bodies):
        if given.encoding is Encoding.MQTT:
            facts = given.facts_at(index)
            headers = delivery.added_headers(index)
            properties = content.with_headers(given.properties[index], headers, not facts.deaths)
        else:
            properties, body = content.encode(delivery.neutral(index))
        messages.properties.append(properties)
        messages.bodies.append(body)
    return messages


def letter_of(
    name_field: bytes, stored: content.Stored, body: bytes, grant: Grant, since_ms: int
) -> Letter:
    expiry = stored.expiry_seconds
    expires_ms = None if expiry is None else since_ms + expiry * 1000
    properties = stored.forwarded + grant.identifiers
    return Letter(grant.flags(stored.flags), name_field, properties, expires_ms, body)


def properties_field(letter: Letter, now_ms: int) -> bytes:
    """With the expiry interval less the time that the message has waited [MQTT-3.3.2-6]."""
    properties = letter.properties
    if letter.expires_ms is not None:
        seconds = min(max(-((now_ms - letter.expires_ms) // 1000), 0), 0xFFFFFFFF)
        properties = encode_property(P.MESSAGE_EXPIRY, seconds) + properties
    return LENGTHS[len(properties)] + properties


def packet_bytes(letter: Letter, properties: bytes) -> int:
    length = _length(letter, properties)
    return 1 + len(LENGTHS[length]) + length


def publish_packet(letter: Letter, properties: bytes, packet_id: int, again: bool) -> bytes:
    return b"%c%b%b%b%b%b" % (
        wire.PUBLISH | letter.flags | (wire.DUP if again else 0),
        LENGTHS[_length(letter, properties)],
        letter.name_field,
        packet_id.to_bytes(2) if packet_id else b"",
        properties,
        letter.body,
    )


def _length(letter: Letter, properties: bytes) -> int:
    id_bytes = 2 if letter.flags > 1 else 0
    return len(letter.name_field) + id_bytes + len(properties) + len(letter.body)
