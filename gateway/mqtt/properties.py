"""MQTT 5 properties (section 2.2.2)."""

from collections.abc import Iterable
from enum import IntEnum
from typing import Any

from keepwhile.actors.model.vocabulary import Code, Refused
from keepwhile.gateway.mqtt.wire import (
    Cursor,
    malformed,
    protocol_error,
    safe_text,
    sized,
    varint,
)

USER_PROPERTIES_MAX = 1000


class Property(IntEnum):
    PAYLOAD_FORMAT = 0x01
    MESSAGE_EXPIRY = 0x02
    CONTENT_TYPE = 0x03
    RESPONSE_TOPIC = 0x08
    CORRELATION_DATA = 0x09
    SUBSCRIPTION_ID = 0x0B
    SESSION_EXPIRY = 0x11
    ASSIGNED_CLIENT_ID = 0x12
    AUTHENTICATION_METHOD = 0x15
    AUTHENTICATION_DATA = 0x16
    REQUEST_PROBLEM_INFORMATION = 0x17
    WILL_DELAY = 0x18
    REQUEST_RESPONSE_INFORMATION = 0x19
    SERVER_REFERENCE = 0x1C
    REASON_STRING = 0x1F
    RECEIVE_MAXIMUM = 0x21
    TOPIC_ALIAS_MAXIMUM = 0x22
    TOPIC_ALIAS = 0x23
    USER = 0x26
    MAXIMUM_PACKET_SIZE = 0x27


P = Property
# USER maps to a list of pairs.
Properties = dict[int, Any]

_WIDTHS: dict[int, int] = {
    P.PAYLOAD_FORMAT: 1,
    P.MESSAGE_EXPIRY: 4,
    P.SESSION_EXPIRY: 4,
    P.REQUEST_PROBLEM_INFORMATION: 1,
    P.WILL_DELAY: 4,
    P.REQUEST_RESPONSE_INFORMATION: 1,
    P.RECEIVE_MAXIMUM: 2,
    P.TOPIC_ALIAS_MAXIMUM: 2,
    P.TOPIC_ALIAS: 2,
    P.MAXIMUM_PACKET_SIZE: 4,
}
_BINARY = frozenset({P.CORRELATION_DATA, P.AUTHENTICATION_DATA})
_NEVER_ZERO = frozenset({P.SUBSCRIPTION_ID, P.RECEIVE_MAXIMUM, P.MAXIMUM_PACKET_SIZE})

# What a client may put in each packet.
OF_MESSAGE = frozenset(
    {
        P.PAYLOAD_FORMAT,
        P.MESSAGE_EXPIRY,
        P.CONTENT_TYPE,
        P.RESPONSE_TOPIC,
        P.CORRELATION_DATA,
        P.USER,
    }
)
OF_PUBLISH = OF_MESSAGE | {P.TOPIC_ALIAS, P.SUBSCRIPTION_ID}
OF_WILL = OF_MESSAGE | {P.WILL_DELAY}
OF_CONNECT = frozenset(
    {
        P.SESSION_EXPIRY,
        P.AUTHENTICATION_METHOD,
        P.AUTHENTICATION_DATA,
        P.REQUEST_PROBLEM_INFORMATION,
        P.REQUEST_RESPONSE_INFORMATION,
        P.RECEIVE_MAXIMUM,
        P.TOPIC_ALIAS_MAXIMUM,
        P.MAXIMUM_PACKET_SIZE,
        P.USER,
    }
)
OF_ACK = frozenset({P.REASON_STRING, P.USER})
OF_SUBSCRIBE = frozenset({P.SUBSCRIPTION_ID, P.USER})
OF_UNSUBSCRIBE = frozenset({P.USER})
OF_DISCONNECT = OF_ACK | {P.SESSION_EXPIRY, P.SERVER_REFERENCE}


def read_properties(cursor: Cursor, allowed: frozenset[Property]) -> Properties:
    """Reads a length, and the properties behind it."""
    return parse_properties(cursor.take(cursor.varint()), allowed)


def parse_properties(data: bytes, allowed: frozenset[Property]) -> Properties:
    found: Properties = {}
    cursor = Cursor(data)
    while cursor.at < len(data):
        key = data[cursor.at]
        cursor.at += 1
        if key not in allowed:
            raise malformed(f"property 0x{key:02X} does not belong in this packet")
        if key == P.USER:
            pairs = found.setdefault(key, [])
            if len(pairs) == USER_PROPERTIES_MAX:
                raise Refused(Code.LIMIT, f"more than {USER_PROPERTIES_MAX} user properties")
            pairs.append((cursor.text("a user property"), cursor.text("a user property")))
        elif key in found:
            raise protocol_error(f"property {P(key).name} appears twice")
        else:
            found[key] = _read_value(cursor, key)
    return found


def _read_value(cursor: Cursor, key: int) -> int | str | bytes:
    if key in _BINARY:
        return cursor.binary()
    width = _WIDTHS.get(key)
    if width is None and key != P.SUBSCRIPTION_ID:
        return cursor.text("a property")
    number = cursor.varint() if width is None else cursor.integer(width)
    if (width == 1 and number > 1) or (not number and key in _NEVER_ZERO):
        raise protocol_error(f"property {P(key).name} cannot be {number}")
    return number


def encode_property(key: int, value: Any) -> bytes:
    if key == P.USER:
        return user_properties(value)
    if key == P.SUBSCRIPTION_ID:
        return b"%c%b" % (key, varint(value))
    if key in _WIDTHS:
        return b"%c%b" % (key, value.to_bytes(_WIDTHS[key]))
    return b"%c%b" % (key, sized(value if key in _BINARY else safe_text(value)))


def encode_properties(properties: Properties) -> bytes:
    """Without the length that precedes them in a packet."""
    return b"".join([encode_property(key, value) for key, value in properties.items()])


def user_properties(pairs: Iterable[tuple[str, str]]) -> bytes:
    return b"".join(
        [b"\x26%b%b" % (sized(safe_text(name)), sized(safe_text(value))) for name, value in pairs]
    )
