"""Messages on their way to one subscriber, and the writer of their PUBLISH packets."""

# Compiled by mypyc.

from typing import Final, final

from librt.strings import BytesWriter
from mypy_extensions import i64, mypyc_attr, u8

from keepwhile.actors.model.messages import Messages
from keepwhile.actors.model.vocabulary import Encoding
from keepwhile.gateway.core.delivery import Delivery
from keepwhile.gateway.mqtt import content, wire
from keepwhile.gateway.mqtt.filters import Options
from keepwhile.gateway.mqtt.properties import MESSAGE_EXPIRY

NEVER: Final = -1
NO_POSITION: Final = -1

_EXPIRY_PROPERTY_BYTES: Final = 5
# A larger payload is not copied, so all subscribers share it.
_COPIED_BYTES_MAX: Final = 16 * 1024
_MQTT: Final = Encoding.MQTT


@final
@mypyc_attr(acyclic=True, free_list_len=1)
class OutgoingPublish:
    """One message as one subscriber is to get it."""

    def __init__(
        self, flags: i64, name: bytes, properties: bytes, expires_ms: i64, payload: bytes
    ) -> None:
        self.flags = flags  # These are QoS, RETAIN and DUP, as in PUBLISH.
        self.name = name
        self.properties = properties  # The expiry interval is not among them.
        self.expires_ms = expires_ms
        self.payload = payload
        self.packet_id: i64 = 0
        self.position: i64 = NO_POSITION  # This is its place in the queue that it comes from.

    def _properties_length(self) -> i64:
        return len(self.properties) + (0 if self.expires_ms == NEVER else _EXPIRY_PROPERTY_BYTES)

    def _remaining_length(self, v5: bool) -> i64:
        length: i64 = 2 + len(self.name) + len(self.payload)
        if self.flags & wire.QOS_BITS:
            length += 2
        if v5:
            length += wire.varint_bytes(self._properties_length()) + self._properties_length()
        return length

    def packet_bytes(self, v5: bool) -> i64:
        length = self._remaining_length(v5)
        return 1 + wire.varint_bytes(length) + length

    def write(
        self, out: BytesWriter, parts: list[bytes | memoryview], v5: bool, now_ms: i64
    ) -> None:
        """Writes the packet to `out`. Before a large payload, `out` is emptied into `parts`."""
        out.append(u8(wire.PUBLISH | self.flags))
        wire.write_varint(out, self._remaining_length(v5))
        wire.write_binary(out, self.name)
        if self.flags & wire.QOS_BITS:
            wire.write_integer(out, self.packet_id, 2)
        if v5:
            wire.write_varint(out, self._properties_length())
            if self.expires_ms != NEVER:
                # The subscriber gets the time that is left [MQTT-3.3.2-6].
                seconds = max(-((now_ms - self.expires_ms) // 1000), 0)
                out.append(MESSAGE_EXPIRY)
                wire.write_integer(out, min(seconds, content.EXPIRY_SECONDS_MAX), 4)
            out.write(self.properties)
        if len(self.payload) <= _COPIED_BYTES_MAX:
            out.write(self.payload)
        else:
            parts.append(out.getvalue())
            parts.append(self.payload)
            out.truncate(0)


def outgoing(
    name: bytes, stored: bytes, payload: bytes, options: Options, published_ms: i64
) -> OutgoingPublish:
    """Applies a subscriber's options to a message whose properties are as `content` stores them."""
    seconds = content.expiry_in(stored)
    expires_ms = NEVER if seconds == content.NO_EXPIRY else published_ms + seconds * 1000
    properties = content.forwarded_in(stored)
    if len(options.identifiers):
        properties += options.identifiers
    return OutgoingPublish(options.flags(stored[0]), name, properties, expires_ms, payload)


def as_mqtt(delivery: Delivery) -> Messages:
    """The messages of a delivery from any protocol, with all that the broker adds to them."""
    given = delivery.messages
    if given.encoding is _MQTT and delivery.untouched:
        return given
    all_properties, bodies = [], []
    for index, body in enumerate(given.bodies):
        if given.encoding is _MQTT:
            headers, dead = delivery.added_headers(index), bool(given.facts_at(index).deaths)
            properties = content.with_headers(given.properties[index], headers, not dead)
        else:
            properties, body = content.encode(delivery.neutral(index))
        all_properties.append(properties)
        bodies.append(body)
    return Messages(_MQTT, given.persistent, given.routes, all_properties, bodies)
