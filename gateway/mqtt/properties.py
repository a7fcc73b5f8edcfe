"""MQTT 5 properties (section 2.2.2). Each is a byte that identifies it, and then its value."""

# Compiled by mypyc.

from typing import Any, Final

from librt.strings import BytesWriter
from mypy_extensions import i64, u8

from keepwhile.actors.model.vocabulary import Code, Refused
from keepwhile.gateway.mqtt.errors import malformed, protocol_error
from keepwhile.gateway.mqtt.wire import Cursor, safe_text, write_binary, write_integer, write_varint

USER_PROPERTIES_MAX: Final = 1000

PAYLOAD_FORMAT: Final = 0x01
MESSAGE_EXPIRY: Final = 0x02
CONTENT_TYPE: Final = 0x03
RESPONSE_TOPIC: Final = 0x08
CORRELATION_DATA: Final = 0x09
SUBSCRIPTION_ID: Final = 0x0B
SESSION_EXPIRY: Final = 0x11
ASSIGNED_CLIENT_ID: Final = 0x12
AUTHENTICATION_METHOD: Final = 0x15
AUTHENTICATION_DATA: Final = 0x16
REQUEST_PROBLEM_INFORMATION: Final = 0x17
WILL_DELAY: Final = 0x18
REQUEST_RESPONSE_INFORMATION: Final = 0x19
SERVER_REFERENCE: Final = 0x1C
REASON_STRING: Final = 0x1F
SERVER_KEEP_ALIVE: Final = 0x13
RECEIVE_MAXIMUM: Final = 0x21
TOPIC_ALIAS_MAXIMUM: Final = 0x22
TOPIC_ALIAS: Final = 0x23
USER: Final = 0x26
MAXIMUM_PACKET_SIZE: Final = 0x27

# USER maps to a list of pairs.
Properties = dict[int, Any]

# A value is an integer of so many bytes, or else one of these.
_TEXT: Final = -1
_BINARY: Final = -2
_VARINT: Final = -3
_FORMS: Final[dict[int, int]] = {
    PAYLOAD_FORMAT: 1,
    MESSAGE_EXPIRY: 4,
    CONTENT_TYPE: _TEXT,
    RESPONSE_TOPIC: _TEXT,
    CORRELATION_DATA: _BINARY,
    SUBSCRIPTION_ID: _VARINT,
    SESSION_EXPIRY: 4,
    ASSIGNED_CLIENT_ID: _TEXT,
    AUTHENTICATION_METHOD: _TEXT,
    AUTHENTICATION_DATA: _BINARY,
    REQUEST_PROBLEM_INFORMATION: 1,
    WILL_DELAY: 4,
    REQUEST_RESPONSE_INFORMATION: 1,
    SERVER_REFERENCE: _TEXT,
    REASON_STRING: _TEXT,
    SERVER_KEEP_ALIVE: 2,
    RECEIVE_MAXIMUM: 2,
    TOPIC_ALIAS_MAXIMUM: 2,
    TOPIC_ALIAS: 2,
    MAXIMUM_PACKET_SIZE: 4,
}
_NEVER_ZERO: Final = {SUBSCRIPTION_ID, RECEIVE_MAXIMUM, MAXIMUM_PACKET_SIZE}

# These say what a client may put in each packet.
OF_MESSAGE: Final = {
    PAYLOAD_FORMAT,
    MESSAGE_EXPIRY,
    CONTENT_TYPE,
    RESPONSE_TOPIC,
    CORRELATION_DATA,
    USER,
}
OF_PUBLISH: Final = OF_MESSAGE | {TOPIC_ALIAS, SUBSCRIPTION_ID}
OF_WILL: Final = OF_MESSAGE | {WILL_DELAY}
OF_CONNECT: Final = {
    SESSION_EXPIRY,
    AUTHENTICATION_METHOD,
    AUTHENTICATION_DATA,
    REQUEST_PROBLEM_INFORMATION,
    REQUEST_RESPONSE_INFORMATION,
    RECEIVE_MAXIMUM,
    TOPIC_ALIAS_MAXIMUM,
    MAXIMUM_PACKET_SIZE,
    USER,
}
OF_ACK: Final = {REASON_STRING, USER}
OF_SUBSCRIBE: Final = {SUBSCRIPTION_ID, USER}
OF_UNSUBSCRIBE: Final = {USER}
OF_DISCONNECT: Final = OF_ACK | {SESSION_EXPIRY, SERVER_REFERENCE}


def read_properties(cursor: Cursor, allowed: set[int]) -> Properties:
    """Reads a length, and the properties behind it."""
    return decode_properties(cursor.take(cursor.varint()), allowed)


def decode_properties(data: bytes, allowed: set[int]) -> Properties:
    found: Properties = {}
    pairs: list[tuple[str, str]] = []
    cursor = Cursor(data)
    while cursor.remaining():
        key = int(cursor.integer(1))
        if key not in allowed:
            raise malformed(f"property 0x{key:02X} does not belong in this packet")
        if key == USER:
            if len(pairs) == USER_PROPERTIES_MAX:
                raise Refused(Code.LIMIT, f"more than {USER_PROPERTIES_MAX} user properties")
            pairs.append((cursor.text("a user property"), cursor.text("a user property")))
            found[key] = pairs
        elif key in found:
            raise protocol_error(f"property 0x{key:02X} appears twice")
        else:
            found[key] = _read_value(cursor, key)
    return found


def _read_value(cursor: Cursor, key: int) -> int | str | bytes:
    form: i64 = _FORMS[key]
    if form == _BINARY:
        return cursor.binary()
    if form == _TEXT:
        return cursor.text("a property")
    number = int(cursor.varint() if form == _VARINT else cursor.integer(form))
    if (form == 1 and number > 1) or (number == 0 and key in _NEVER_ZERO):
        raise protocol_error(f"property 0x{key:02X} cannot be {number}")
    return number


def encode_properties(properties: Properties) -> bytes:
    """The result lacks the length that precedes it in a packet."""
    out = BytesWriter()
    for key, value in properties.items():
        if key == USER:
            pairs: list[tuple[str, str]] = value
            for name, text in pairs:
                out.append(USER)
                write_binary(out, safe_text(name))
                write_binary(out, safe_text(text))
            continue
        out.append(u8(key))
        form: i64 = _FORMS[key]
        if form == _VARINT:
            write_varint(out, value)
        elif form > 0:
            write_integer(out, value, form)
        else:
            write_binary(out, value if form == _BINARY else safe_text(value))
    return out.getvalue()
