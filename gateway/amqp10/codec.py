"""AMQP 1.0's type system (part 1 of the specification), for all that is not on a hot path."""

import struct
from collections.abc import Callable, Iterator
from datetime import datetime
from decimal import Decimal
from types import NoneType
from typing import Any
from uuid import UUID

from keepwhile.actors.model.vocabulary import Code, Refused
from keepwhile.gateway.amqp10.values import (
    Array,
    Byte,
    Char,
    Decimal32,
    Decimal64,
    Decimal128,
    Described,
    Encoded,
    Float,
    Int,
    Short,
    Symbol,
    Timestamp,
    UByte,
    UInt,
    ULong,
    UShort,
)
from keepwhile.gateway.core.message import NESTING_MAX

ELEMENTS_MAX = 250_000
# An array's items can take no bytes at all, so the count is also tied to the size.
_ELEMENTS_BEYOND_BYTES_MAX = 1024

# By the high half of a constructor: a fixed value's bytes, or those of the size that follows.
_WIDTHS = (0, 0, 0, 0, 0, 1, 2, 4, 8, 16, 1, 4, 1, 4, 1, 4)
_CONSTANTS = {0x40: None, 0x41: True, 0x42: False, 0x43: UInt(0), 0x44: ULong(0)}
_NUMBERS: dict[int, tuple[type, struct.Struct]] = {
    code: (kind, struct.Struct(">" + layout))
    for code, kind, layout in (
        (0x52, UInt, "B"),
        (0x53, ULong, "B"),
        (0x54, Int, "b"),
        (0x55, int, "b"),
        (0x50, UByte, "B"),
        (0x51, Byte, "b"),
        (0x60, UShort, "H"),
        (0x61, Short, "h"),
        (0x70, UInt, "I"),
        (0x71, Int, "i"),
        (0x72, Float, "f"),
        (0x80, ULong, "Q"),
        (0x81, int, "q"),
        (0x82, float, "d"),
        (0x83, Timestamp, "q"),
    )
}


def _boolean(raw: bytes) -> bool:
    if raw[0] > 1:
        raise ValueError("a boolean is neither 0 nor 1")
    return raw[0] == 1


def _char(raw: bytes) -> Char:
    return Char(raw.decode("utf-32-be"))


def _symbol(raw: bytes) -> Symbol:
    return Symbol(raw, "ascii")


_SCALARS: dict[int, tuple[type, Callable[[bytes], Any]]] = {
    0xA0: (bytes, bytes),
    0xA1: (str, bytes.decode),
    0xA3: (Symbol, _symbol),
    0xB0: (bytes, bytes),
    0xB1: (str, bytes.decode),
    0xB3: (Symbol, _symbol),
    0x56: (bool, _boolean),
    0x73: (Char, _char),
    0x74: (Decimal32, Decimal32),
    0x84: (Decimal64, Decimal64),
    0x94: (Decimal128, Decimal128),
    0x98: (UUID, lambda raw: UUID(bytes=raw)),
}
_KINDS: dict[int, type] = {
    **{code: type(value) for code, value in _CONSTANTS.items()},
    **{code: entry[0] for code, entry in (*_NUMBERS.items(), *_SCALARS.items())},
    0x45: list,
    0xC0: list,
    0xC1: dict,
    0xE0: Array,
    0xD0: list,
    0xD1: dict,
    0xF0: Array,
}
# The constructor that can hold any value of a type: the last that `_KINDS` has for it.
_WIDEST = {kind: code for code, kind in _KINDS.items()}
_ZERO = {UInt: b"\x43", ULong: b"\x44"}
_SMALL = {
    UInt: (0x52, 0, 255),
    ULong: (0x53, 0, 255),
    Int: (0x54, -128, 127),
    int: (0x55, -128, 127),
}


def malformed(text: str) -> Refused:
    return Refused(Code.MALFORMED, text)


class Decoder:
    """Reads values from `data[at:end]`, all within one budget of elements."""

    __slots__ = ("_budget", "at", "data", "end")

    def __init__(self, data: bytes, at: int = 0, end: int | None = None) -> None:
        self.data = data
        self.at = at
        self.end = len(data) if end is None else end
        self._budget = min(ELEMENTS_MAX, self.end - at + _ELEMENTS_BEYOND_BYTES_MAX)

    def read(self, depth: int = 0) -> Any:
        at = self.at
        if at >= self.end:
            raise malformed("a value is cut short")
        self.at = at + 1
        code = self.data[at]
        if code:
            return self._content(code, depth)
        self.spend(1, depth)
        return Described(self.read(depth + 1), self.read(depth + 1))

    def spend(self, elements: int, depth: int = 0) -> None:
        self._budget -= elements
        if self._budget < 0:
            raise malformed(f"too many elements: more than {ELEMENTS_MAX}, or than the size allows")
        if depth > NESTING_MAX:
            raise malformed(f"values are nested more than {NESTING_MAX} deep")

    def _take(self, count: int) -> bytes:
        at = self.at
        self.at = end = at + count
        if end > self.end:
            raise malformed("a value is cut short")
        return self.data[at:end]

    def _content(self, code: int, depth: int) -> Any:
        if code in _CONSTANTS:
            return _CONSTANTS[code]
        raw = self._take(_WIDTHS[code >> 4])
        if number := _NUMBERS.get(code):
            return number[0](number[1].unpack(raw)[0])
        if scalar := _SCALARS.get(code):
            try:
                return scalar[1](self._take(int.from_bytes(raw)) if code >= 0xA0 else raw)
            except ValueError as error:
                raise malformed(f"invalid {scalar[0].__name__.lower()}: {error}") from None
        if code == 0x45:
            return []
        if code not in _KINDS:
            raise malformed(f"unknown type constructor {code:#04x}")
        return self._compound(_KINDS[code], int.from_bytes(raw), len(raw), depth + 1)

    def _compound(self, kind: type, size: int, width: int, depth: int) -> Any:
        outer_end, end = self.end, self.at + size
        if end > outer_end:
            raise malformed("a value is cut short")
        self.end = end
        count = int.from_bytes(self._take(width))
        self.spend(count, depth)
        value: Any
        if kind is list:
            value = [self.read(depth) for _ in range(count)]
        else:
            value = self._map(count, depth) if kind is dict else self._array(count, depth)
        if self.at != end:
            raise malformed(f"the size of a {kind.__name__.lower()} does not match its items")
        self.end = outer_end
        return value

    def _map(self, count: int, depth: int) -> dict[Any, Any]:
        if count & 1:
            raise malformed("a map has a key without a value")
        entries = {}
        for _ in range(count // 2):
            key_at = self.at
            key = self.read(depth)
            if isinstance(key, list | dict | Array | Described):
                key = Encoded(self.data[key_at : self.at])
            entries[key] = self.read(depth)
        return entries

    def _array(self, count: int, depth: int) -> Array:
        if not count and self.at == self.end:
            return Array(NoneType, [])  # Some clients give an empty array no constructor.
        descriptors: list[Any] = []
        while not (code := self._take(1)[0]):
            self.spend(1, depth + len(descriptors))
            descriptors.append(self.read(depth))
        if code not in _KINDS:
            raise malformed(f"unknown type constructor {code:#04x}")
        items = [self._content(code, depth) for _ in range(count)]
        return Array(_KINDS[code], items, tuple(descriptors))


def decode(data: bytes) -> Any:
    decoder = Decoder(data)
    value = decoder.read()
    if decoder.at != len(data):
        raise malformed("bytes follow the value")
    return value


# Finding one's way in bytes that a `Decoder` has accepted.


def span(data: bytes, at: int) -> tuple[int, int]:
    """Where the value at `at` has its content (after descriptor and size), and where it ends."""
    while not (code := data[at]):
        at = span(data, at + 1)[1]
    content_at = at + 1 + _WIDTHS[code >> 4]
    if code < 0xA0:
        return at + 1, content_at
    return content_at, content_at + int.from_bytes(data[at + 1 : content_at])


def items_at(data: bytes, at: int) -> Iterator[tuple[int, int]]:
    """Where each item of the list or map at `at` starts and ends. A null has none."""
    while not data[at]:
        at = span(data, at + 1)[1]
    item_at, end = span(data, at)
    item_at += _WIDTHS[data[at] >> 4]
    while item_at < end:
        item_end = span(data, item_at)[1]
        yield item_at, item_end
        item_at = item_end


def entries_at(data: bytes, at: int) -> Iterator[tuple[bytes, int, int, int]]:
    """For each entry of a map: its key's content, its start, its value's start, and its end."""
    items = items_at(data, at)
    for (key_at, value_at), (_, end) in zip(items, items, strict=True):
        yield data[span(data, key_at)[0] : value_at], key_at, value_at, end


# Encoding.


def sized(code: int, content: bytes) -> bytes:
    """Binary, a string or a symbol, by its short constructor."""
    return size_prefix(code, len(content)) + content


def size_prefix(code: int, size: int) -> bytes:
    return b"%c%c" % (code, size) if size < 256 else struct.pack(">BI", code + 0x10, size)


def compound(code: int, count: int, content: bytes) -> bytes:
    """A list, a map or an array, by its short constructor."""
    if len(content) < 255 and count < 256:
        return b"%c%c%c%b" % (code, len(content) + 1, count, content)
    return struct.pack(">BII", code + 0x10, len(content) + 4, count) + content


def encode(value: Any) -> bytes:
    kind = type(value)
    if value is None:
        return b"\x40"
    if kind is bool:
        return b"\x41" if value else b"\x42"
    if kind is Encoded:
        return bytes(value)
    if kind is Described:
        return b"\0" + encode(value.descriptor) + encode(value.value)
    if small := _SMALL.get(kind):
        if not value and kind in _ZERO:
            return _ZERO[kind]
        if small[1] <= value <= small[2]:
            return b"%c%c" % (small[0], value & 0xFF)
        if kind is int and not -(1 << 63) <= value < 1 << 63:
            return encode(ULong(value) if 0 < value < 1 << 64 else str(value))
    code = _WIDEST.get(kind)
    if code is None:
        return encode(_nearest(value))
    if code < 0xA0:
        return b"%c%b" % (code, _fixed(code, value))
    if code < 0xC0:
        return sized(code - 0x10, _octets(value))
    return b"\x45" if value == [] else compound(code - 0x10, *_parts(value))


def _nearest(value: Any) -> Any:
    """For values of the neutral form that have no AMQP type of their own."""
    if isinstance(value, datetime):
        return Timestamp.of(value)
    if isinstance(value, Decimal):
        return Decimal128.of(value) or str(value)
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if isinstance(value, str):
        return value.encode(errors="replace").decode()
    if isinstance(value, tuple):
        return list(value)
    bases: tuple[type, ...] = (int, float, list, dict)
    return next((base(value) for base in bases if isinstance(value, base)), None)


def _octets(value: str | bytes) -> bytes:
    if isinstance(value, bytes):
        return value
    return value.encode("ascii" if isinstance(value, Symbol) else "utf-8", "replace")


def _fixed(code: int, value: Any) -> bytes:
    if code in _NUMBERS:
        return _NUMBERS[code][1].pack(value)
    if isinstance(value, UUID):
        return value.bytes
    if isinstance(value, str):
        return value.encode("utf-32-be")
    if isinstance(value, bool):
        return b"%c" % value
    return bytes(value or b"")


def _parts(value: list[Any] | dict[Any, Any] | Array) -> tuple[int, bytes]:
    if isinstance(value, list):
        return len(value), b"".join(map(encode, value))
    if isinstance(value, dict):
        return 2 * len(value), b"".join([encode(key) + encode(item) for key, item in value.items()])
    code = _WIDEST[value.kind]
    parts = [b"\0" + encode(descriptor) for descriptor in value.descriptors]
    parts.append(b"%c" % code)
    for item in value.items:
        if code < 0xA0:
            parts.append(_fixed(code, item))
        elif code < 0xC0:
            content = _octets(item)
            parts += (len(content).to_bytes(4), content)
        else:
            count, content = _parts(item)
            parts += (struct.pack(">II", len(content) + 4, count), content)
    return len(value.items), b"".join(parts)
