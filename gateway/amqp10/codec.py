"""AMQP's type system (part 1 of the specification): values from and to bytes.

A value is a constructor byte, whose high half says what follows it:

    00        a descriptor, and the value that it describes
    4x        nothing: null, true, false, zero, the empty list
    5x to 9x  1, 2, 4, 8 or 16 bytes: numbers, timestamps, UUIDs
    Ax, Bx    size | bytes                              binaries, strings and symbols
    Cx, Dx    size | count | values                     lists and maps
    Ex, Fx    size | count | constructor | contents     arrays

A size or count takes one byte in the first of each pair of rows, and four in the second.

The functions named `*_at` take the position of a value that a `Reader` has checked.
"""

# Compiled by mypyc.

from struct import Struct
from types import NoneType
from typing import Any, Final
from uuid import UUID

from librt.strings import BytesWriter, read_i64_be, read_u32_be, write_i64_be, write_u32_be
from mypy_extensions import i64, u8, u32

from keepwhile.actors.model.vocabulary import Code, Refused
from keepwhile.gateway.amqp10 import values
from keepwhile.gateway.amqp10.values import Array, Described, Encoded, Symbol

UINT_MAX: Final = 0xFFFFFFFF

NULL: Final = 0x40
TRUE: Final = 0x41
FALSE: Final = 0x42
EMPTY_LIST: Final = 0x45
UINT: Final = 0x70
BINARY: Final = 0xA0
STRING: Final = 0xA1
SYMBOL: Final = 0xA3
LIST: Final = 0xD0
MAP: Final = 0xD1

# The constructors that a field of each kind may have. Clients mix up strings and symbols.
BINARIES: Final = b"\xa0\xb0"
STRINGS: Final = b"\xa1\xb1"
TEXTS: Final = b"\xa1\xb1\xa3\xb3"
ULONGS: Final = b"\x44\x53\x80"
LISTS: Final = b"\xc0\x45\xd0"
MAPS: Final = b"\xc1\xd1"
BOOLEANS: Final = b"\x41\x42\x56"
INTEGERS: Final = b"\x70\x52\x43\x50\x51\x54\x55\x60\x61\x71\x81\x83" + ULONGS + BOOLEANS
_SIGNED: Final = b"\x51\x54\x55\x61\x71"

# Each type's constructors. The last can hold any value of the type.
_CONSTRUCTORS: Final[dict[type, bytes]] = {
    NoneType: b"\x40",
    bool: BOOLEANS,
    values.UByte: b"\x50",
    values.UShort: b"\x60",
    values.UInt: b"\x43\x52\x70",
    values.ULong: ULONGS,
    values.Byte: b"\x51",
    values.Short: b"\x61",
    values.Int: b"\x54\x71",
    int: b"\x55\x81",
    values.Timestamp: b"\x83",
    values.Float: b"\x72",
    float: b"\x82",
    values.Decimal32: b"\x74",
    values.Decimal64: b"\x84",
    values.Decimal128: b"\x94",
    values.Char: b"\x73",
    UUID: b"\x98",
    bytes: BINARIES,
    str: STRINGS,
    Symbol: b"\xa3\xb3",
    list: LISTS,
    dict: MAPS,
    Array: b"\xe0\xf0",
}
_TYPES: Final[dict[int, Any]] = {
    code: kind for kind, codes in _CONSTRUCTORS.items() for code in codes
}
_FLOATS: Final = {0x72: Struct(">f"), 0x82: Struct(">d")}
# By constructor: the bytes of a fixed value, or else those of the size.
UNKNOWN: Final = 255
_ROW_WIDTHS: Final = b"\0\0\0\0\0\1\2\4\x08\x10\1\4\1\4\1\4"
WIDTHS: Final = bytes([_ROW_WIDTHS[n >> 4] if n in _TYPES else UNKNOWN for n in range(256)])


def malformed(text: str) -> Refused:
    return Refused(Code.MALFORMED, text)


def read_size(data: bytes, at: i64, width: i64) -> i64:
    if width == 1:
        return data[at]
    return int(read_u32_be(data, at))


def content_at(data: bytes, at: i64) -> i64:
    """Where the bytes of a binary or text start, or the first item of a list or map."""
    code: i64 = data[at]
    width: i64 = WIDTHS[code]
    return at + 1 + (2 * width if code >= 0xC0 else width)


def end_at(data: bytes, at: i64) -> i64:
    while not data[at]:
        at = end_at(data, at + 1)
    return _end(data, data[at], at + 1)


def _end(data: bytes, code: i64, at: i64) -> i64:
    width: i64 = WIDTHS[code]
    return at + width + (read_size(data, at, width) if code >= BINARY else 0)


def bytes_at(data: bytes, at: i64) -> bytes:
    return data[content_at(data, at) : end_at(data, at)]


def text_at(data: bytes, at: i64) -> str | None:
    return bytes_at(data, at).decode() if at else None


def integer_at(data: bytes, at: i64) -> int:
    return _integer(data, data[at], at + 1)


def _integer(data: bytes, code: i64, at: i64) -> int:
    if code == UINT:
        return int(read_u32_be(data, at))
    if code < 0x50:
        return 1 if code == TRUE else 0
    if code in (0x81, 0x83):
        return int(read_i64_be(data, at))
    signed = int(code) in _SIGNED
    if code < 0x60:
        return data[at] - 256 if signed and data[at] > 127 else data[at]
    return int.from_bytes(data[at : _end(data, code, at)], signed=signed)


def plain_at(data: bytes, at: i64) -> Any:
    """The value in the types that the neutral form has."""
    code = data[at]
    if code == NULL:
        return None
    if code in TEXTS:
        return bytes_at(data, at).decode()
    if code in BOOLEANS:
        return integer_at(data, at) == 1
    if code in INTEGERS and code != 0x83:
        return integer_at(data, at)
    return values.plain(value_at(data, at))


def value_at(data: bytes, at: i64) -> Any:
    """The value with its exact AMQP type."""
    if data[at]:
        return _value(data, data[at], at + 1)
    return Described(value_at(data, at + 1), value_at(data, end_at(data, at + 1)))


def _value(data: bytes, code: i64, at: i64) -> Any:
    kind = _TYPES[code]
    if int(code) in INTEGERS:
        return kind(_integer(data, code, at))
    if code < 0x50:
        return kind()
    width: i64 = WIDTHS[code]
    end = _end(data, code, at)
    if code >= 0xE0:
        return _array(data, read_size(data, at + width, width), at + 2 * width, end)
    if code >= 0xC0:
        return (_list if kind is list else _map)(data, at + 2 * width, end)
    raw = data[at + width if code >= BINARY else at : end]
    if code in _FLOATS:
        return kind(_FLOATS[code].unpack(raw)[0])
    if kind is UUID:
        return UUID(bytes=raw)
    if issubclass(kind, str):
        return kind(raw.decode("utf-32-be" if code == 0x73 else "utf-8"))
    return kind(raw)


def _list(data: bytes, at: i64, end: i64) -> Any:
    items = []
    while at < end:
        items.append(value_at(data, at))
        at = end_at(data, at)
    return items


def _map(data: bytes, at: i64, end: i64) -> Any:
    entries = {}
    while at < end:
        item_at = end_at(data, at)
        is_hashable = 0 < data[at] < 0xC0 and data[at] != EMPTY_LIST
        key = value_at(data, at) if is_hashable else Encoded(data[at:item_at])
        entries[key] = value_at(data, item_at)
        at = end_at(data, item_at)
    return entries


def _array(data: bytes, count: i64, at: i64, end: i64) -> Array:
    if at == end:
        return Array(NoneType, [])
    descriptors, items = [], []
    while not data[at]:
        descriptors.append(value_at(data, at + 1))
        at = end_at(data, at + 1)
    code: i64 = data[at]
    at += 1
    for _ in range(count):
        items.append(_value(data, code, at))
        at = _end(data, code, at)
    return Array(_TYPES[code], items, tuple(descriptors))


# Writing.


def write_uint(out: BytesWriter, number: i64) -> None:
    """Always takes five bytes, so that a frame's size is known beforehand."""
    out.append(UINT)
    write_u32_be(out, u32(number & UINT_MAX))


def write_flag(out: BytesWriter, flag: bool) -> None:
    code: u8 = TRUE if flag else FALSE
    out.append(code)


def write_descriptor(out: BytesWriter, code: u8) -> None:
    out.append(0)
    out.append(0x53)
    out.append(code)


def write_size(out: BytesWriter, code: u8, size: i64) -> None:
    """Writes all of a BINARY, STRING or SYMBOL but its bytes."""
    if size < 256:
        out.append(code)
        out.append(u8(size))
    else:
        out.append(code + 0x10)
        write_u32_be(out, u32(size))


def write_text(out: BytesWriter, code: u8, text: str) -> None:
    raw = text.encode("ascii", "replace") if code == SYMBOL else text.encode("utf-8", "replace")
    write_size(out, code, len(raw))
    out.write(raw)


def begin_items(out: BytesWriter) -> i64:
    """Leaves room for the size and count of a LIST or MAP, which `end_items` fills in."""
    write_i64_be(out, 0)
    return len(out)


def end_items(out: BytesWriter, start: i64, count: i64) -> None:
    size: i64 = len(out) - start + 4
    both = size << 32 | count
    for index in range(i64(8)):
        out[start - 1 - index] = u8(both >> 8 * index & 0xFF)


def write_value(out: BytesWriter, value: Any) -> None:
    kind: Any = type(value)
    if value is None:
        out.append(NULL)
    elif kind is str or kind is Symbol:
        write_text(out, STRING if kind is str else SYMBOL, value)
    elif kind is bool:
        write_flag(out, value)
    elif kind is bytes:
        write_size(out, BINARY, len(value))
        out.write(value)
    elif kind is list and not value:
        out.append(EMPTY_LIST)
    elif kind is Encoded:
        out.write(value)
    elif kind is Described:
        out.append(0)
        write_value(out, value.descriptor)
        write_value(out, value.value)
    elif kind is int:
        _write_long(out, value)
    elif (codes := _CONSTRUCTORS.get(kind)) is None:
        write_value(out, values.nearest(value))
    else:
        # These three integer types have a constructor for values that fit in one byte.
        is_small = codes[-1] in b"\x70\x71\x80" and 0 <= value < 128
        code = codes[-2] if is_small else codes[-1]
        out.append(u8(code))
        _write_content(out, code, value)


def _write_long(out: BytesWriter, number: int) -> None:
    if number.bit_length() < 64 or number == -(1 << 63):
        out.append(0x81)
        write_i64_be(out, number)
    else:
        write_value(out, values.ULong(number) if 0 < number < 1 << 64 else str(number))


def _write_content(out: BytesWriter, code: i64, value: Any) -> None:
    if code in (0x81, 0x83):
        write_i64_be(out, value)
    elif int(code) in INTEGERS:
        out.write(value.to_bytes(WIDTHS[code], signed=int(code) in _SIGNED))
    elif code >= 0xC0:
        start = begin_items(out)
        end_items(out, start, _write_items(out, code, value))
    elif code >= BINARY:
        raw = value if code == 0xB0 else value.encode(errors="replace")
        write_u32_be(out, len(raw))
        out.write(raw)
    elif code in _FLOATS:
        out.write(_FLOATS[code].pack(value))
    elif code == 0x73:
        out.write(value.encode("utf-32-be"))
    elif code != NULL:
        out.write(value.bytes if code == 0x98 else value)


def _write_items(out: BytesWriter, code: i64, value: Any) -> i64:
    """Returns their count."""
    if code == LIST:
        for item in value:
            write_value(out, item)
        return len(value)
    if code == MAP:
        for key, item in value.items():
            write_value(out, key)
            write_value(out, item)
        return 2 * len(value)
    for descriptor in value.descriptors:
        out.append(0)
        write_value(out, descriptor)
    item_code = _CONSTRUCTORS[value.kind][-1]
    out.append(item_code)
    for item in value.items:
        _write_content(out, item_code, item)
    return len(value.items)


def encode(value: Any) -> bytes:
    out = BytesWriter()
    write_value(out, value)
    return out.getvalue()
