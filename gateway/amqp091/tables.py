"""Strings and field tables, with the type codes that clients use rather than the specification's.

    short string   | length: 1 | bytes |
    long string    | length: 4 | bytes |
    table          a long string of entries, each | name: short string | type code: 1 | value |
    array          a long string of items, each   | type code: 1 | value |

A function that ends in `_end` checks that a field lies before `limit`, and returns where it ends.
"""

# Compiled by mypyc.

from datetime import UTC, datetime, timedelta
from decimal import Decimal
from struct import Struct
from typing import Any, Final

from librt.strings import BytesWriter, read_u32_be, write_f64_be, write_i64_be, write_u32_be
from mypy_extensions import i64, u32

from keepwhile.gateway.amqp091.errors import Malformed
from keepwhile.gateway.core.message import NESTING_MAX

SHORT_STRING_BYTES_MAX: Final = 255

_TEXT: Final = 0x53  # S
_BYTES: Final = 0x78  # x
_ARRAY: Final = 0x41  # A
_TABLE: Final = 0x46  # F
_TIME: Final = 0x54  # T
_DECIMAL: Final = 0x44  # D
_VOID: Final = 0x56  # V
_NUMBERS: Final = {
    code: Struct(">" + layout) for code, layout in zip(b"tbBsuIilLfd", "?bBhHiIqqfd", strict=True)
}
_DECIMAL_LAYOUT: Final = Struct(">Bi")
_EPOCH: Final = datetime.fromtimestamp(0, UTC)
_SECONDS_MAX: Final = 253402300799  # This is the end of the year 9999.

_LONG: Final = 254
_UNKNOWN: Final = 255


def _widths() -> bytes:
    widths = {code: number.size for code, number in _NUMBERS.items()}
    widths |= {_TIME: 8, _DECIMAL: 5, _VOID: 0}
    widths |= {_TEXT: _LONG, _BYTES: _LONG, _ARRAY: _LONG, _TABLE: _LONG}
    return bytes([widths.get(code, _UNKNOWN) for code in range(256)])


_WIDTH_BY_CODE: Final = _widths()


# Checking, which builds no objects.


def short_end(data: bytes, at: i64, limit: i64) -> i64:
    if at < limit:
        length: i64 = data[at]
        if at + length < limit:
            return at + 1 + length
    raise Malformed("a short string is longer than what holds it")


def text_end(data: bytes, at: i64, limit: i64) -> i64:
    """The short string at `at` must be UTF-8."""
    end = short_end(data, at, limit)
    index = at + 1
    while index < end and data[index] < 0x80:
        index += 1
    if index < end and isinstance(text_or_bytes(data[at + 1 : end]), bytes):
        raise Malformed(f"{data[at + 1 : end][:40]!r} is not UTF-8")
    return end


def long_end(data: bytes, at: i64, limit: i64) -> i64:
    if at + 4 <= limit:
        length: i64 = int(read_u32_be(data, at))
        if at + 4 + length <= limit:
            return at + 4 + length
    raise Malformed("a field is longer than what holds it")


def value_end(data: bytes, at: i64, limit: i64, depth: i64) -> i64:
    """Checks the value whose type code is at `at`, and all that is nested in it."""
    end = _outer_end(data, at, limit, depth)
    code: i64 = data[at]
    at += 5
    if code == _TABLE:
        while at < end:
            at = value_end(data, text_end(data, at, end), end, depth + 1)
    elif code == _ARRAY:
        while at < end:
            at = value_end(data, at, end, depth + 1)
    return end


def _outer_end(data: bytes, at: i64, limit: i64, depth: i64) -> i64:
    if at >= limit:
        raise Malformed("a table field has no value")
    code: i64 = data[at]
    width: i64 = _WIDTH_BY_CODE[code]
    if width == _LONG:
        if depth >= NESTING_MAX and code in (_TABLE, _ARRAY):
            raise Malformed(f"tables and arrays are nested more than {NESTING_MAX} deep")
        return long_end(data, at + 1, limit)
    if width == _UNKNOWN:
        raise Malformed(f"unknown field type {chr(code)!r}")
    if at + width >= limit:
        raise Malformed("a field is longer than what holds it")
    return at + 1 + width


# Reading.


def text_or_bytes(raw: bytes) -> str | bytes:
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return raw


def read_table(data: bytes, at: i64, limit: i64, depth: i64 = 0) -> dict[str, Any]:
    """Reads the entries between `at` and `limit`."""
    table: dict[str, Any] = {}
    while at < limit:
        value_at = text_end(data, at, limit)
        end = _outer_end(data, value_at, limit, depth)
        table[data[at + 1 : value_at].decode()] = read_value(data, value_at, end, depth)
        at = end
    return table


def read_value(data: bytes, at: i64, end: i64, depth: i64) -> Any:
    """Reads the value whose type code is at `at`, and which is known to end at `end`."""
    code: i64 = data[at]
    if code == _TEXT:
        return text_or_bytes(data[at + 5 : end])
    if code == _VOID:
        return None
    if code == _BYTES:
        return data[at + 5 : end]
    if code == _TABLE:
        return read_table(data, at + 5, end, depth + 1)
    if code == _ARRAY:
        items = []
        at += 5
        while at < end:
            item_end = _outer_end(data, at, end, depth + 1)
            items.append(read_value(data, at, item_end, depth + 1))
            at = item_end
        return items
    if code == _TIME:
        seconds = int.from_bytes(data[at + 1 : end])
        return _EPOCH + timedelta(seconds=seconds) if seconds <= _SECONDS_MAX else seconds
    if code == _DECIMAL:
        places, digits = _DECIMAL_LAYOUT.unpack_from(data, at + 1)
        return Decimal(digits).scaleb(-places)
    return _NUMBERS[code].unpack_from(data, at + 1)[0]


# Writing.


def write_short(out: BytesWriter, raw: bytes) -> None:
    out.append(len(raw))
    out.write(raw)


def write_long(out: BytesWriter, raw: bytes) -> None:
    write_u32_be(out, u32(len(raw)))
    out.write(raw)


def encode_table(table: dict[Any, Any], depth: int = 0) -> bytes:
    """Returns the entries. One whose name is too long for the protocol is left out."""
    out = BytesWriter()
    for name, value in table.items():
        raw = _encode_text(str(name))
        if len(raw) <= SHORT_STRING_BYTES_MAX:
            write_short(out, raw)
            _write_value(out, value, depth)
    return out.getvalue()


def _encode_text(text: str) -> bytes:
    return text.encode("utf-8", "replace")


def _write_value(out: BytesWriter, value: object, depth: int) -> None:
    if isinstance(value, str):
        out.append(_TEXT)
        write_long(out, _encode_text(value))
    elif isinstance(value, bool):
        out.write(b"t\1" if value else b"t\0")
    elif isinstance(value, int) and -(1 << 63) <= value < 1 << 63:
        # It always has 64 bits, since typed clients cast counts and offsets to that.
        out.write(b"l")
        write_i64_be(out, value)
    elif isinstance(value, float):
        out.write(b"d")
        write_f64_be(out, value)
    elif isinstance(value, (bytes, bytearray)):
        out.append(_BYTES)
        write_long(out, bytes(value))
    elif isinstance(value, datetime):
        out.append(_TIME)
        write_i64_be(out, max(int(value.timestamp()), 0))
    elif isinstance(value, Decimal) and (packed := _pack_decimal(value)):
        out.append(_DECIMAL)
        out.write(packed)
    elif value is None or depth >= NESTING_MAX:
        out.append(_VOID)
    elif isinstance(value, dict):
        out.append(_TABLE)
        write_long(out, encode_table(value, depth + 1))
    elif isinstance(value, (list, tuple)):
        items = BytesWriter()
        for item in value:
            _write_value(items, item, depth + 1)
        out.append(_ARRAY)
        write_long(out, items.getvalue())
    else:
        _write_value(out, str(value), depth)


def _pack_decimal(value: Decimal) -> bytes | None:
    exponent = value.as_tuple().exponent
    if isinstance(exponent, int) and -255 <= exponent < 10:
        places = max(-exponent, 0)
        digits = int(value.scaleb(places))
        if -(1 << 31) <= digits < 1 << 31:
            return _DECIMAL_LAYOUT.pack(places, digits)
    return None
