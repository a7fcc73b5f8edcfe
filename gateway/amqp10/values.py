"""AMQP's types that Python has no type for. A plain int is a long, and a plain float a double."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any, ClassVar
from uuid import UUID

_EPOCH = datetime.fromtimestamp(0, UTC)
_MILLISECOND = timedelta(milliseconds=1)


class UByte(int):
    pass


class UShort(int):
    pass


class UInt(int):
    pass


class ULong(int):
    pass


class Byte(int):
    pass


class Short(int):
    pass


class Int(int):
    pass


class Timestamp(int):
    """Milliseconds since 1970."""

    @classmethod
    def of(cls, moment: datetime) -> "Timestamp":
        return cls((moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // _MILLISECOND)


class Float(float):
    pass


class Symbol(str):
    pass


class Char(str):
    pass


class _Decimal(bytes):
    """An IEEE 754 decimal with a binary coefficient, as it is on the wire."""

    exponent_bits: ClassVar[int]
    bias: ClassVar[int]

    def number(self) -> Decimal:
        bits, width = int.from_bytes(self), len(self) * 8
        sign = "-" if bits >> width - 1 else ""
        combination = bits >> width - 6 & 0b11111
        if combination >= 0b11110:
            return Decimal("NaN" if combination & 1 else f"{sign}Infinity")
        coefficient_bits, implied = width - 1 - self.exponent_bits, 0
        if combination >= 0b11000:
            coefficient_bits, implied = coefficient_bits - 2, 1 << coefficient_bits
        exponent = bits >> coefficient_bits & (1 << self.exponent_bits) - 1
        coefficient = implied | bits & (1 << coefficient_bits) - 1
        return Decimal(f"{sign}{coefficient}E{exponent - self.bias}")


class Decimal32(_Decimal):
    exponent_bits, bias = 8, 101


class Decimal64(_Decimal):
    exponent_bits, bias = 10, 398


class Decimal128(_Decimal):
    exponent_bits, bias = 14, 6176

    @classmethod
    def of(cls, number: Decimal) -> "Decimal128 | None":
        """None if it has no exact form."""
        sign, digits, exponent = number.as_tuple()
        if not isinstance(exponent, int) or len(digits) > 34 or not -cls.bias <= exponent <= 6111:
            return None
        coefficient = int("".join(map(str, digits)))
        return cls((sign << 127 | exponent + cls.bias << 113 | coefficient).to_bytes(16))


class Encoded(bytes):
    """A value that is already encoded. Map keys that Python cannot hash stay in this form."""


@dataclass(frozen=True, slots=True)
class Described:
    descriptor: Any
    value: Any


@dataclass(slots=True)
class Array:
    """Items of one Python type. If they are described, `descriptors` has it, outermost first."""

    kind: type
    items: list[Any]
    descriptors: tuple[Any, ...] = ()


def symbols(*names: str) -> Array:
    return Array(Symbol, [Symbol(name) for name in names])


def symbol_keyed(entries: dict[str, Any]) -> dict[Any, Any]:
    return {Symbol(key): value for key, value in entries.items()}


def plain(value: Any) -> Any:
    """A decoded value in the types that the neutral form has."""
    if value is None or type(value) in (str, bytes, int, bool, float):
        return value
    if isinstance(value, Timestamp):
        try:
            return _EPOCH + value * _MILLISECOND
        except OverflowError:
            return int(value)
    if isinstance(value, _Decimal):
        return value.number()
    if isinstance(value, dict):
        return {str(plain(key)): plain(item) for key, item in value.items()}
    if isinstance(value, list | Array):
        return [plain(item) for item in (value.items if isinstance(value, Array) else value)]
    if isinstance(value, Described):
        return plain(value.value)
    if isinstance(value, UUID):
        return value.urn
    bases: tuple[type, ...] = (str, int, float, bytes)
    return next(base(value) for base in bases if isinstance(value, base))


def nearest(value: Any) -> Any:
    """Finds an AMQP type for a value of the neutral form that has none of its own."""
    if isinstance(value, datetime):
        return Timestamp.of(value)
    if isinstance(value, Decimal):
        return Decimal128.of(value) or str(value)
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    if isinstance(value, tuple):
        return list(value)
    bases: tuple[type, ...] = (str, bytes, int, float, list, dict)
    return next((base(value) for base in bases if isinstance(value, base)), None)
