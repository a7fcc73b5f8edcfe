"""How an MQTT message is stored, and its way to and from the neutral form.

The stored properties, part of storage format 1, are in this order:

- a byte of flags: RETAIN (0x01) and QoS (0x06) as in PUBLISH, 0x40 and 0x80 as below;
- with 0x40, the Message Expiry Interval as it was published, in four bytes;
- with 0x80, the publisher's `origin_of`, in eight bytes, for No Local;
- the MQTT 5 properties that subscribers get unaltered, without a length.
"""

import hashlib
from datetime import datetime
from decimal import Decimal
from typing import Any, NamedTuple

from keepwhile.actors.model.messages import Facts
from keepwhile.actors.model.policy import TTL_MS_MAX
from keepwhile.gateway.core.message import (
    AMQP_BODY_CONTENT_TYPE,
    TEXT_FACT_HEADERS,
    Message,
    facts_of,
)
from keepwhile.gateway.mqtt.names import check_name, safe_name
from keepwhile.gateway.mqtt.properties import (
    OF_MESSAGE,
    USER_PROPERTIES_MAX,
    P,
    Properties,
    encode_properties,
    parse_properties,
    user_properties,
)
from keepwhile.gateway.mqtt.wire import STRING_BYTES_MAX

HAS_EXPIRY, HAS_ORIGIN = 0x40, 0x80

_PUBLISH_FLAGS = 0x07
_EXPIRY_SECONDS_MAX = 0xFFFFFFFF


class Stored(NamedTuple):
    flags: int  # QoS and RETAIN.
    expiry_seconds: int | None = None
    origin: bytes = b""
    forwarded: bytes = b""

    def pack(self) -> bytes:
        flags = self.flags & _PUBLISH_FLAGS | (HAS_ORIGIN if self.origin else 0)
        if self.expiry_seconds is None:
            return b"%c%b%b" % (flags, self.origin, self.forwarded)
        expiry = self.expiry_seconds.to_bytes(4)
        return b"%c%b%b%b" % (flags | HAS_EXPIRY, expiry, self.origin, self.forwarded)


def unpack(properties: bytes) -> Stored:
    flags = properties[0]
    origin_at = 5 if flags & HAS_EXPIRY else 1
    end = origin_at + 8 if flags & HAS_ORIGIN else origin_at
    expiry = int.from_bytes(properties[1:5]) if flags & HAS_EXPIRY else None
    return Stored(flags & _PUBLISH_FLAGS, expiry, properties[origin_at:end], properties[end:])


def origin_of(client_id: str) -> bytes:
    return hashlib.blake2b(client_id.encode(), digest_size=8).digest()


def store(flags: int, origin: bytes, given: Properties) -> tuple[bytes, Facts | None]:
    """The stored properties and the facts of a message or will. Takes `given` apart."""
    if P.RESPONSE_TOPIC in given:
        check_name(given[P.RESPONSE_TOPIC], "the response topic")
    expiry = given.pop(P.MESSAGE_EXPIRY, None)
    headers = {name: value for name, value in given.get(P.USER, ()) if name in TEXT_FACT_HEADERS}
    facts = None
    if headers or expiry is not None:
        facts = facts_of(headers, ttl_ms=_ttl_ms(expiry))
    return Stored(flags, expiry, origin, encode_properties(given)).pack(), facts


def _ttl_ms(expiry_seconds: int | None) -> int | None:
    return None if expiry_seconds is None else min(expiry_seconds * 1000, TTL_MS_MAX)


def with_headers(properties: bytes, headers: dict[str, Any], keep_expiry: bool) -> bytes:
    """Stored properties, with what the broker has to add to them."""
    stored = unpack(properties)
    forwarded = stored.forwarded + user_properties(_as_pairs(headers))
    expiry = stored.expiry_seconds if keep_expiry else None
    return Stored(stored.flags, expiry, stored.origin, forwarded).pack()


def decode(properties: bytes, body: bytes) -> Message:
    stored = unpack(properties)
    given = parse_properties(stored.forwarded, OF_MESSAGE)
    message = Message(
        body,
        persistent=stored.flags > 1,
        ttl_ms=_ttl_ms(stored.expiry_seconds),
        reply_topic=given.get(P.RESPONSE_TOPIC),
        content_type=given.get(P.CONTENT_TYPE),
    )
    for name, value in given.get(P.USER, ()):
        message.headers.setdefault(name, value)
    if given.get(P.PAYLOAD_FORMAT) and _as_text(body) is not None:
        message.body_kind = "text"
    if correlation := given.get(P.CORRELATION_DATA):
        text = _as_text(correlation)
        message.correlation_id = text if text and "\0" not in text else correlation
    return message


def encode(message: Message) -> tuple[bytes, bytes]:
    given: Properties = {}
    if message.body_kind == "text":
        given[P.PAYLOAD_FORMAT] = 1
    if message.body_kind == "amqp":
        given[P.CONTENT_TYPE] = AMQP_BODY_CONTENT_TYPE
    elif message.content_type is not None:
        given[P.CONTENT_TYPE] = message.content_type
    if message.reply_topic:
        given[P.RESPONSE_TOPIC] = safe_name(message.reply_topic).decode()
    correlation = message.correlation_id
    if isinstance(correlation, str):
        correlation = correlation.encode(errors="replace")
    if correlation is not None and len(correlation) <= STRING_BYTES_MAX:
        given[P.CORRELATION_DATA] = correlation
    given[P.USER] = _as_pairs(message.headers)
    expiry = None
    if message.ttl_ms is not None:
        expiry = min(max(-(-message.ttl_ms // 1000), 0), _EXPIRY_SECONDS_MAX)
    stored = Stored(2 if message.persistent else 0, expiry, b"", encode_properties(given))
    return stored.pack(), message.body


def _as_pairs(headers: dict[str, Any]) -> list[tuple[str, str]]:
    pairs = [(name, _as_text(value)) for name, value in headers.items()]
    return [(name, text) for name, text in pairs if text is not None][:USER_PROPERTIES_MAX]


def _as_text(value: Any) -> str | None:
    """None for what has no form as text: nulls, binary data, lists and tables."""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, str | int | float | Decimal):
        return str(value)
    if isinstance(value, datetime):
        return str(int(value.timestamp()))
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return None
    return None
