"""Validates published properties without parsing each message's.

A publisher's messages differ in their values, but seldom in their layout. Parsing one yields a
`Shape`: a mask over the bits that made it valid and that the broker acts on. Properties of the same
length that agree under the mask are valid too, and mean the same. That test is one integer AND.
"""

from itertools import groupby
from typing import Any

from keepwhile.actors.model.messages import Facts
from keepwhile.actors.model.vocabulary import Code, Refused
from keepwhile.gateway.amqp091 import properties as basic
from keepwhile.gateway.amqp091 import tables
from keepwhile.gateway.core.message import FACT_HEADERS, facts_of
from keepwhile.gateway.core.topology import DIRECT_REPLY_TO

_REMEMBERED_BYTES_MAX = 2048
_SHAPES_PER_LENGTH_MAX = 12
_SHAPES_MAX = 4096

_DIRECT_REPLY_TO = DIRECT_REPLY_TO.encode()
_OPAQUE = (basic.CORRELATION_ID, basic.MESSAGE_ID, basic.TIMESTAMP)
_ACTED_ON = (basic.DELIVERY_MODE, basic.PRIORITY, basic.EXPIRATION, basic.USER_ID)


class Shape:
    """Raises `Malformed`, or `Refused` for a value that the broker cannot use."""

    def __init__(self, properties: bytes) -> None:
        spans = basic.locate(properties)
        fields = {flag: properties[at:end] for flag, (at, end) in spans.items()}
        mask = bytearray(b"\xff" * len(properties))
        # The headers that the store acts on: their names, and where their values start and end.
        self.fact_headers: list[tuple[str, int, int]] = []
        for flag, (at, end) in spans.items():
            if flag == basic.HEADERS:
                for name, _, value_at, value_end in tables.entries(properties, at, end):
                    _unmask_value(properties, value_at, value_end, mask, 0)
                    if name in FACT_HEADERS:
                        self.fact_headers.append((name, value_at, value_end))
            elif flag in _OPAQUE:
                mask[at:end] = bytes(end - at)
            elif flag in _ACTED_ON or (
                flag == basic.REPLY_TO and end - at == len(_DIRECT_REPLY_TO)
            ):
                if flag not in (basic.DELIVERY_MODE, basic.PRIORITY):
                    tables.text(fields[flag])
            elif tables.text(fields[flag]).isascii():
                mask[at:end] = b"\x80" * (end - at)  # Any other ASCII is valid text too.
        self._mask_bytes = bytes(mask)
        self.mask = int.from_bytes(mask)
        self.bits = int.from_bytes(properties) & self.mask

        self.persistent = fields.get(basic.DELIVERY_MODE) == basic.PERSISTENT
        self.priority = fields.get(basic.PRIORITY, b"\0")[0]
        self.ttl_ms = _read_expiration(fields.get(basic.EXPIRATION))
        self.user_id = fields[basic.USER_ID].decode() if basic.USER_ID in fields else None
        self.wants_direct_reply = fields.get(basic.REPLY_TO) == _DIRECT_REPLY_TO
        self.has_bcc = any(name == "BCC" for name, _, _ in self.fact_headers)
        self.facts = (
            facts_of({}, self.priority, self.ttl_ms)
            if self.priority or self.ttl_ms is not None
            else None
        )
        # Whether `persistent` and `facts` say all there is to say.
        self.plain = not (self.fact_headers or self.wants_direct_reply or self.user_id is not None)

    def read_facts(self, properties: bytes) -> Facts | None:
        if not self.fact_headers:
            return self.facts
        headers: dict[str, Any] = {
            name: tables.read_value(properties, at, end) for name, at, end in self.fact_headers
        }
        return facts_of(headers, self.priority, self.ttl_ms)

    def fits_all(self, many: list[bytes]) -> bool:
        """They must all have this shape's length."""
        count, length = len(many), len(self._mask_bytes)
        if count < length:
            mask, bits = self.mask, self.bits
            return all(int.from_bytes(properties) & mask == bits for properties in many)
        # Column by column, which skips the bytes that may be anything.
        joined = b"".join(many)
        columns = zip(self._mask_bytes, self.bits.to_bytes(length), strict=True)
        for at, (mask, bits) in enumerate(columns):
            if mask == 0xFF:
                if joined[at::length].count(bits) != count:
                    return False
            elif mask and not joined[at::length].isascii():
                return False
        return True


def _unmask_value(data: bytes, at: int, end: int, mask: bytearray, depth: int) -> None:
    """Validates a header's value, and clears the mask over the bytes that may be anything."""
    code = data[at]
    if code not in b"AF":
        at += 5 if code in b"Sx" else 1
        mask[at:end] = bytes(end - at)
        return
    tables.check_depth(depth + 1)
    at += 5
    if code == ord("F"):
        for _, _, value_at, value_end in tables.entries(data, at, end):
            _unmask_value(data, value_at, value_end, mask, depth + 1)
        return
    while at < end:
        item_end = tables.value_end(data, at, end)
        _unmask_value(data, at, item_end, mask, depth + 1)
        at = item_end


def _read_expiration(raw: bytes | None) -> int | None:
    if raw is None:
        return None
    if not raw.removeprefix(b"+").isdigit():
        raise Refused(
            Code.INVALID, f"invalid expiration '{raw.decode()}': not a whole number of ms"
        )
    return int(raw)


class Shapes:
    """The shapes seen lately, by length."""

    def __init__(self) -> None:
        self._by_length: dict[int, list[Shape]] = {}
        self._learned = 0

    def of(self, properties: bytes) -> Shape:
        length = len(properties)
        known = self._by_length.get(length)
        if known is not None:
            bits = int.from_bytes(properties)
            for shape in known:
                if bits & shape.mask == shape.bits:
                    return shape
        shape = Shape(properties)
        if length <= _REMEMBERED_BYTES_MAX:
            self._learned += 1
            if self._learned % _SHAPES_MAX == 0:
                self._by_length.clear()
            self._by_length[length] = [shape, *(known or ())][:_SHAPES_PER_LENGTH_MAX]
        return shape

    def common(self, many: list[bytes]) -> Shape | None:
        """A plain shape that says all there is to say of each of these, if there is one."""
        try:
            first = self.of(many[0])
            if not first.plain or len(many) == 1:
                return first if first.plain else None
            if list(map(len, many)).count(len(many[0])) == len(many):
                return first if first.fits_all(many) else None
            for _, equally_long in groupby(sorted(many, key=len), len):
                group = list(equally_long)
                shape = self.of(group[0])
                same = shape.persistent == first.persistent and shape.facts == first.facts
                if not (same and shape.plain and shape.fits_all(group)):
                    return None
        except (tables.Malformed, Refused):
            return None  # The caller then finds which, and publishes those before it.
        return first


SHAPES = Shapes()
