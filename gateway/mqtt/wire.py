"""MQTT's framing and data types (sections 1.5 and 2.1). Every packet has this form:

    +------+-------+------------------+-----------------------------------------------+
    | type | flags | remaining length | fields                                        |
    +------+-------+------------------+-----------------------------------------------+
     4 bits  4 bits   varint            as many bytes as the remaining length says

The fields of a PUBLISH, whose flags are DUP, two bits of QoS, and RETAIN:

    +--------+------------+-------------------+--------+------------+-----------------+
    | length | topic name | packet identifier | length | properties | payload         |
    +--------+------------+-------------------+--------+------------+-----------------+
     2 bytes    UTF-8      2 bytes, if QoS > 0  varint, in MQTT 5     all the rest

A varint has one to four bytes of seven bits each, lowest first. A set top bit means that another
byte follows. Other numbers have their high byte first.
"""

# Compiled by mypyc.

import re
from typing import Final, final

from librt.strings import BytesWriter
from mypy_extensions import i64, mypyc_attr, u8

from keepwhile.gateway.mqtt.errors import malformed, protocol_error

V31: Final = 3
V311: Final = 4
V5: Final = 5

# The first byte of each packet, with the flags that it must have.
CONNECT: Final = 0x10
CONNACK: Final = 0x20
PUBLISH: Final = 0x30
PUBACK: Final = 0x40
PUBREC: Final = 0x50
PUBREL: Final = 0x62
PUBCOMP: Final = 0x70
SUBSCRIBE: Final = 0x82
SUBACK: Final = 0x90
UNSUBSCRIBE: Final = 0xA2
UNSUBACK: Final = 0xB0
PINGREQ: Final = 0xC0
PINGRESP: Final = 0xD0
DISCONNECT: Final = 0xE0
AUTH: Final = 0xF0

# The flags of PUBLISH.
RETAIN: Final = 0x01
QOS_1: Final = 0x02
QOS_2: Final = 0x04
QOS_BITS: Final = 0x06
DUP: Final = 0x08

PACKET_BYTES_MAX: Final = 268_435_455 + 5
STRING_BYTES_MAX: Final = 65_535
# This bounds all of a packet but a message's payload.
HEADER_BYTES_MAX: Final = 1024 * 1024

# A receiver may hang up on any of these (section 1.5.4), so none may reach a subscriber.
_NONCHARACTERS: Final = "".join(rf"\U{plane:04x}fffe\U{plane:04x}ffff" for plane in range(17))
_FORBIDDEN: Final = re.compile(rf"[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufdd0-\ufdef{_NONCHARACTERS}]")


@final
@mypyc_attr(acyclic=True, free_list_len=1)
class Cursor:
    """Reads the fields from `at` up to `end`, and refuses one that would run past it."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.at: i64 = 0
        self.end: i64 = len(data)

    def enter_packet(self, start: i64) -> bool:
        """Goes to the fields of the packet at `start`, unless its length has yet to arrive.

        The caller must check that `data` reaches up to `end` before it reads them.
        """
        self.at, self.end = start + 1, len(self.data)
        length = self._varint_if_whole()
        self.end = self.at + length
        return length >= 0

    def _varint_if_whole(self) -> i64:
        value: i64 = 0
        shift: i64 = 0
        while self.at < self.end:
            byte: i64 = self.data[self.at]
            self.at += 1
            value |= (byte & 127) << shift
            if byte < 128:
                return value
            shift += 7
            if shift == 28:
                raise malformed("a length takes more than four bytes")
        return -1

    def _skip(self, count: i64) -> i64:
        start = self.at
        if start + count > self.end:
            raise malformed("a field runs past the end of its packet")
        self.at = start + count
        return start

    def remaining(self) -> i64:
        return self.end - self.at

    def take(self, count: i64) -> bytes:
        start = self._skip(count)
        return self.data[start : self.at]

    def integer(self, width: i64) -> i64:
        value: i64 = 0
        at = self._skip(width)
        while at < self.at:
            value = value << 8 | self.data[at]
            at += 1
        return value

    def varint(self) -> i64:
        value = self._varint_if_whole()
        if value < 0:
            raise malformed("a length runs past the end of its packet")
        return value

    def binary(self) -> bytes:
        return self.take(self.integer(2))

    def text(self, what: str) -> str:
        return checked_text(self.binary(), what)

    def packet_id(self) -> i64:
        number = self.integer(2)
        if number == 0:
            raise protocol_error("packet identifier 0")
        return number

    def finish(self) -> None:
        if self.at < self.end:
            raise malformed("bytes follow the packet's last field")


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


def write_integer(out: BytesWriter, value: i64, width: i64) -> None:
    while width:
        width -= 1
        out.append(u8(value >> 8 * width & 255))


def write_varint(out: BytesWriter, value: i64) -> None:
    while value > 127:
        out.append(u8(value & 127 | 128))
        value >>= 7
    out.append(u8(value))


def varint_bytes(value: i64) -> i64:
    count: i64 = 1
    while value > 127:
        count += 1
        value >>= 7
    return count


def write_binary(out: BytesWriter, data: bytes) -> None:
    write_integer(out, len(data), 2)
    out.write(data)


def write_ack(out: BytesWriter, first: i64, packet_id: i64) -> None:
    """Writes a PUBACK, PUBREC, PUBREL or PUBCOMP that reports success."""
    out.append(u8(first))
    out.append(2)
    write_integer(out, packet_id, 2)


def packet(first: i64, head: bytes, properties: bytes | None = None, tail: bytes = b"") -> bytes:
    """A whole packet. Only MQTT 5 has `properties`, which get their length here."""
    length: i64 = len(head) + len(tail)
    if properties is not None:
        length += varint_bytes(len(properties)) + len(properties)
    out = BytesWriter()
    out.append(u8(first))
    write_varint(out, length)
    out.write(head)
    if properties is not None:
        write_varint(out, len(properties))
        out.write(properties)
    out.write(tail)
    return out.getvalue()
