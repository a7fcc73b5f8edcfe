"""As much of AMQP 1.0's type system as a load generator needs."""

# Compiled by mypyc.

import struct
from collections.abc import Sequence
from typing import Final

from librt.strings import read_i32_be
from mypy_extensions import i64

NULL: Final = b"\x40"
TRUE: Final = b"\x41"
FALSE: Final = b"\x42"


def uint(value: int) -> bytes:
    return struct.pack(">BI", 0x70, value & 0xFFFFFFFF)


def _sized(short_code: int, content: bytes) -> bytes:
    if len(content) < 256:
        return bytes([short_code, len(content)]) + content
    return struct.pack(">BI", short_code + 0x10, len(content)) + content


def binary(content: bytes) -> bytes:
    return _sized(0xA0, content)


def string(text: str | None) -> bytes:
    return NULL if text is None else _sized(0xA1, text.encode())


def symbol(text: str | None) -> bytes:
    return NULL if text is None else _sized(0xA3, text.encode())


def simple(value: str | int | None) -> bytes:
    return struct.pack(">Bi", 0x71, value) if isinstance(value, int) else string(value)


def _compound(short_code: int, items: Sequence[bytes]) -> bytes:
    content = b"".join(items)
    if len(content) < 255:
        return bytes([short_code, len(content) + 1, len(items)]) + content
    return struct.pack(">BII", short_code + 0x10, len(content) + 4, len(items)) + content


def mapping(keys_and_values: Sequence[bytes]) -> bytes:
    return _compound(0xC1, keys_and_values)


def described(code: int, value: bytes) -> bytes:
    return bytes([0, 0x53, code]) + value


def composite(code: int, *fields: bytes) -> bytes:
    return described(code, _compound(0xC0, fields))


def frame(performative: bytes, kind: int = 0) -> bytes:
    return struct.pack(">IBBH", len(performative) + 8, 2, kind, 0) + performative


def end_of(data: bytes, start: i64) -> i64:
    """Where the value at `start` ends. The upper half of its format code tells its width."""
    code: i64 = data[start]
    if code == 0:
        return end_of(data, end_of(data, start + 1))
    category = code >> 4
    if category == 4:
        return start + 1
    if category <= 9:
        return start + 1 + (1 << (category - 5))
    if category & 1:
        return start + 5 + i64(read_i32_be(data, start + 1))
    return start + 2 + data[start + 1]


def number(data: bytes, start: i64) -> i64:
    """An unsigned integer or a boolean. Null reads as 0."""
    value: i64 = 1 if data[start] == 0x41 else 0
    for position in range(start + 1, end_of(data, start)):
        value = value << 8 | data[position]
    return value


def descriptor(data: bytes, start: i64) -> i64:
    return number(data, start + 1)


def field(data: bytes, start: i64, index: i64) -> i64:
    """Where a field of the described list at `start` begins, or 0 if it is null or left out."""
    items = end_of(data, start + 1)
    end = end_of(data, items)
    position = items + (9 if data[items] == 0xD0 else 3)
    while index and position < end:
        position = end_of(data, position)
        index -= 1
    return position if position < end and data[position] != 0x40 else 0


def number_field(data: bytes, start: i64, index: i64) -> i64:
    position = field(data, start, index)
    return number(data, position) if position else 0
