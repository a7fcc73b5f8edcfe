"""MQTT's data types, packet types and reason codes."""

import re
from enum import IntEnum

from keepwhile.actors.model.vocabulary import Code, Refused

V31, V311, V5 = 3, 4, 5
VERSION_NAMES = {V31: "3.1", V311: "3.1.1", V5: "5.0"}

# First bytes, with the flags that each packet must have.
CONNECT, CONNACK = 0x10, 0x20
PUBLISH, PUBACK, PUBREC, PUBREL, PUBCOMP = 0x30, 0x40, 0x50, 0x62, 0x70
SUBSCRIBE, SUBACK, UNSUBSCRIBE, UNSUBACK = 0x82, 0x90, 0xA2, 0xB0
PINGREQ, PINGRESP, DISCONNECT, AUTH = 0xC0, 0xD0, 0xE0, 0xF0
DUP, RETAIN = 0x08, 0x01

LENGTH_MAX = 268_435_455
PACKET_BYTES_MAX = LENGTH_MAX + 5
STRING_BYTES_MAX = 65_535

# Section 1.5.4. A receiver may hang up on any of these, so none may reach a subscriber.
_NONCHARACTERS = "".join(rf"\U{plane:04x}fffe\U{plane:04x}ffff" for plane in range(17))
_FORBIDDEN = re.compile(rf"[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufdd0-\ufdef{_NONCHARACTERS}]")


class ReasonCode(IntEnum):
    SUCCESS = 0x00
    NO_MATCHING_SUBSCRIBERS = 0x10
    NO_SUBSCRIPTION_EXISTED = 0x11
    UNSPECIFIED = 0x80  # This and all above it are failures.
    MALFORMED_PACKET = 0x81
    PROTOCOL_ERROR = 0x82
    IMPLEMENTATION_SPECIFIC = 0x83
    UNSUPPORTED_VERSION = 0x84
    CLIENT_ID_NOT_VALID = 0x85
    BAD_CREDENTIALS = 0x86
    NOT_AUTHORIZED = 0x87
    SERVER_UNAVAILABLE = 0x88
    SERVER_BUSY = 0x89
    SERVER_SHUTTING_DOWN = 0x8B
    BAD_AUTHENTICATION_METHOD = 0x8C
    KEEP_ALIVE_TIMEOUT = 0x8D
    SESSION_TAKEN_OVER = 0x8E
    TOPIC_FILTER_INVALID = 0x8F
    TOPIC_NAME_INVALID = 0x90
    PACKET_ID_NOT_FOUND = 0x92
    TOPIC_ALIAS_INVALID = 0x94
    PACKET_TOO_LARGE = 0x95
    QUOTA_EXCEEDED = 0x97
    ADMINISTRATIVE_ACTION = 0x98
    SERVER_MOVED = 0x9D


class Violation(Refused):
    """A refusal for which MQTT has a more exact reason code than the core's."""

    def __init__(self, reason: ReasonCode, text: str) -> None:
        super().__init__(Code.MALFORMED, text)
        self.reason = reason


def malformed(text: str) -> Violation:
    return Violation(ReasonCode.MALFORMED_PACKET, f"malformed packet: {text}")


def protocol_error(text: str) -> Violation:
    return Violation(ReasonCode.PROTOCOL_ERROR, f"protocol error: {text}")


def varint(value: int) -> bytes:
    if value < 128:
        return b"%c" % value
    return b"%c%b" % (value & 127 | 128, varint(value >> 7))


def read_varint(data: bytes, at: int) -> tuple[int, int]:
    """The value and where it ends, or -1 for both if `data` ends first."""
    value = 0
    for shift in (0, 7, 14, 21):
        if at >= len(data):
            return -1, -1
        byte = data[at]
        at += 1
        value |= (byte & 127) << shift
        if byte < 128:
            return value, at
    raise malformed("a length takes more than four bytes")


def packet(first: int, content: bytes) -> bytes:
    return b"%c%b%b" % (first, varint(len(content)), content)


def sized(data: bytes) -> bytes:
    """Binary data, or an encoded string, behind its length."""
    return len(data).to_bytes(2) + data


def checked_text(data: bytes, what: str) -> str:
    try:
        text = data.decode()
    except UnicodeDecodeError:
        raise malformed(f"{what} is not valid UTF-8") from None
    if not text.isprintable() and (found := _FORBIDDEN.search(text)):
        raise malformed(f"{what} contains the character U+{ord(found[0]):04X}")
    return text


def safe_text(text: str) -> bytes:
    """Any text as one that every client accepts: what MQTT forbids becomes U+FFFD."""
    data = (text if text.isprintable() else _FORBIDDEN.sub("\ufffd", text)).encode()
    if len(data) > STRING_BYTES_MAX:
        return data[:STRING_BYTES_MAX].decode(errors="ignore").encode()
    return data


class Cursor:
    """Reads the fields of one packet."""

    __slots__ = ("at", "data")

    def __init__(self, data: bytes, at: int = 0) -> None:
        self.data = data
        self.at = at

    @property
    def more(self) -> bool:
        return self.at < len(self.data)

    def take(self, count: int) -> bytes:
        end = self.at + count
        if end > len(self.data):
            raise malformed("a field runs past the end of its packet")
        taken = self.data[self.at : end]
        self.at = end
        return taken

    def integer(self, width: int) -> int:
        return int.from_bytes(self.take(width))

    def varint(self) -> int:
        value, self.at = read_varint(self.data, self.at)
        if value < 0:
            raise malformed("a length runs past the end of its packet")
        return value

    def binary(self) -> bytes:
        return self.take(self.integer(2))

    def text(self, what: str) -> str:
        return checked_text(self.binary(), what)

    def packet_id(self) -> int:
        if number := self.integer(2):
            return number
        raise protocol_error("packet identifier 0")

    def finish(self) -> None:
        if self.more:
            raise malformed("bytes follow the packet's last field")
