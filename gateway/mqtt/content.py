"""How an MQTT message is stored, and its way to and from the neutral form.

Its stored properties are part of the storage format:

    +-------+--------------------+--------------------+-------------------------------+
    | flags | expiry interval    | origin             | MQTT 5 properties             |
    +-------+--------------------+--------------------+-------------------------------+
     1 byte  4 bytes, with 0x40   8 bytes, with 0x80   what subscribers get unaltered

The flags also hold RETAIN and QoS as in PUBLISH. The origin identifies the publisher, for No Local.
"""

# Compiled by mypyc.

import hashlib
from datetime import datetime
from decimal import Decimal
from typing import Any, Final

from librt.strings import BytesWriter, read_u32_be
from mypy_extensions import i64, u8

from keepwhile.actors.model.messages import Facts
from keepwhile.actors.model.policy import TTL_MS_MAX
from keepwhile.gateway.core.message import (
    AMQP_BODY_CONTENT_TYPE,
    TEXT_FACT_HEADERS,
    Message,
    facts_of,
)
from keepwhile.gateway.mqtt import properties as p
from keepwhile.gateway.mqtt.names import check_name, safe_name
from keepwhile.gateway.mqtt.wire import QOS_1, QOS_BITS, RETAIN, STRING_BYTES_MAX, write_integer

NO_EXPIRY: Final = -1
EXPIRY_SECONDS_MAX: Final = 0xFFFFFFFF

_HAS_EXPIRY: Final = 0x40
_HAS_ORIGIN: Final = 0x80
_ONLY_FLAGS: Final = [bytes([flags]) for flags in range(8)]


def pack(flags: i64, expiry_seconds: i64, origin: bytes, forwarded: bytes) -> bytes:
    flags &= QOS_BITS | RETAIN
    if expiry_seconds == NO_EXPIRY and len(origin) + len(forwarded) == 0:
        return _ONLY_FLAGS[flags]
    out = BytesWriter()
    if origin:
        flags |= _HAS_ORIGIN
    if expiry_seconds == NO_EXPIRY:
        out.append(u8(flags))
    else:
        out.append(u8(flags | _HAS_EXPIRY))
        write_integer(out, expiry_seconds, 4)
    out.write(origin)
    out.write(forwarded)
    return out.getvalue()


def expiry_in(stored: bytes) -> i64:
    return i64(read_u32_be(stored, 1)) if stored[0] & _HAS_EXPIRY else NO_EXPIRY


def origin_in(stored: bytes) -> bytes:
    start = 5 if stored[0] & _HAS_EXPIRY else 1
    return stored[start : start + 8] if stored[0] & _HAS_ORIGIN else b""


def forwarded_in(stored: bytes) -> bytes:
    start = 5 if stored[0] & _HAS_EXPIRY else 1
    return stored[start + 8 if stored[0] & _HAS_ORIGIN else start :]


def origin_of(client_id: str) -> bytes:
    return hashlib.blake2b(client_id.encode(), digest_size=8).digest()


def store(flags: i64, origin: bytes, given: p.Properties) -> tuple[bytes, Facts | None]:
    """The stored properties and the facts of a message or will. It takes `given` apart."""
    if p.RESPONSE_TOPIC in given:
        check_name(given[p.RESPONSE_TOPIC], "the response topic")
    expiry_seconds: i64 = given.pop(p.MESSAGE_EXPIRY, NO_EXPIRY)
    headers = {name: value for name, value in _pairs_in(given) if name in TEXT_FACT_HEADERS}
    facts = None
    if headers or expiry_seconds != NO_EXPIRY:
        facts = facts_of(headers, ttl_ms=_ttl_ms(expiry_seconds))
    return pack(flags, expiry_seconds, origin, p.encode_properties(given)), facts


def with_headers(stored: bytes, headers: dict[str, Any], keep_expiry: bool) -> bytes:
    """Stored properties, with what the broker has to add to them."""
    forwarded = forwarded_in(stored) + p.encode_properties({p.USER: _as_pairs(headers)})
    expiry_seconds = expiry_in(stored) if keep_expiry else NO_EXPIRY
    return pack(stored[0], expiry_seconds, origin_in(stored), forwarded)


def decode(properties: bytes, body: bytes) -> Message:
    given = p.decode_properties(forwarded_in(properties), p.OF_MESSAGE)
    message = Message(body)
    message.persistent = properties[0] & QOS_BITS != 0
    message.ttl_ms = _ttl_ms(expiry_in(properties))
    message.reply_topic = given.get(p.RESPONSE_TOPIC)
    message.content_type = given.get(p.CONTENT_TYPE)
    for name, value in _pairs_in(given):
        message.headers.setdefault(name, value)
    if given.get(p.PAYLOAD_FORMAT) and _as_text(body) is not None:
        message.body_kind = "text"
    if correlation := given.get(p.CORRELATION_DATA):
        text = _as_text(correlation)
        message.correlation_id = text if text and "\0" not in text else correlation
    return message


def encode(message: Message) -> tuple[bytes, bytes]:
    given: p.Properties = {}
    if message.body_kind == "text":
        given[p.PAYLOAD_FORMAT] = 1
    if message.body_kind == "amqp":
        given[p.CONTENT_TYPE] = AMQP_BODY_CONTENT_TYPE
    elif message.content_type is not None:
        given[p.CONTENT_TYPE] = message.content_type
    if message.reply_topic:
        given[p.RESPONSE_TOPIC] = safe_name(message.reply_topic).decode()
    correlation = message.correlation_id
    if isinstance(correlation, str):
        correlation = correlation.encode(errors="replace")
    if correlation is not None and len(correlation) <= STRING_BYTES_MAX:
        given[p.CORRELATION_DATA] = correlation
    given[p.USER] = _as_pairs(message.headers)
    expiry_seconds = NO_EXPIRY
    if message.ttl_ms is not None:
        expiry_seconds = min(max(-(-message.ttl_ms // 1000), 0), EXPIRY_SECONDS_MAX)
    flags = QOS_1 if message.persistent else 0
    return pack(flags, expiry_seconds, b"", p.encode_properties(given)), message.body


def _ttl_ms(expiry_seconds: int) -> int | None:
    return None if expiry_seconds == NO_EXPIRY else min(expiry_seconds * 1000, TTL_MS_MAX)


def _pairs_in(given: p.Properties) -> list[tuple[str, str]]:
    return given.get(p.USER) or []


def _as_pairs(headers: dict[str, Any]) -> list[tuple[str, str]]:
    pairs: list[tuple[str, str]] = []
    for name, value in headers.items():
        text = _as_text(value)
        if text is not None and len(pairs) < p.USER_PROPERTIES_MAX:
            pairs.append((name, text))
    return pairs


def _as_text(value: object) -> str | None:
    """Nulls, binary data, lists and tables have no form as text."""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, (str, int, float, Decimal)):
        return str(value)
    if isinstance(value, datetime):
        return str(int(value.timestamp()))
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return None
    return None
