"""Method frames, to and from their arguments."""

# Compiled by mypyc.

from struct import Struct
from typing import Any, Final

from keepwhile.gateway.amqp091 import tables
from keepwhile.gateway.amqp091.methods import FRAME_END, FRAME_HEAD, METHOD_FRAME, Method
from keepwhile.gateway.amqp091.tables import Malformed

_WIDTHS: Final = {"B": 1, "H": 2, "I": 4, "Q": 8}
_BARE: Final = Struct(">BHIIB")
_BY_ID: Final = {int(method): method for method in Method}


def frame(kind: int, channel: int, payload: bytes) -> bytes:
    return b"%b%b\xce" % (FRAME_HEAD.pack(kind, channel, len(payload)), payload)


def decode(payload: bytes) -> tuple[Method, list[Any]]:
    """A method frame's payload as the method and its arguments."""
    method = _BY_ID.get(int.from_bytes(payload[:4])) if len(payload) >= 4 else None
    if method is None:
        ids = int.from_bytes(payload[:2]), int.from_bytes(payload[2:4])
        raise Malformed(f"unknown method {ids[1]} of class {ids[0]}")
    try:
        return method, _read_arguments(method.layout, payload)
    except Malformed as error:
        raise Malformed(f"cannot decode {method.label}: {error}") from None


def _read_arguments(layout: str, payload: bytes) -> list[Any]:
    values: list[Any] = []
    at, limit, bit = 4, len(payload), 0
    for kind in layout:
        if kind == "?":
            if not bit:
                at += 1
            values.append(at <= limit and bool(payload[at - 1] >> bit & 1))
            bit += 1
            continue
        if kind == "s":
            end = tables.short_end(payload, at, limit)
            values.append(tables.text(payload[at + 1 : end]))
        elif kind == "_":
            end = at + 2
        elif kind in "SF":
            end = tables.sized_end(payload, at, limit)
            if kind == "S":
                values.append(payload[at + 4 : end])
            else:
                values.append(tables.read_table(payload, at + 4, end) if end > at + 4 else {})
        else:
            end = at + _WIDTHS[kind]
            values.append(int.from_bytes(payload[at:end]))
        at, bit = end, 0
    if at != limit:
        raise Malformed(f"its arguments take {at - 4} bytes, but it has {limit - 4}")
    return values


def encode(channel: int, method: Method, *arguments: Any) -> bytes:
    """A whole method frame. Text is cut, and counts are capped, to what their fields hold."""
    layout, bit = method.layout, 0
    if not layout:
        return _BARE.pack(METHOD_FRAME, channel, 4, method, FRAME_END)
    payload = bytearray(method.to_bytes(4))
    if layout.startswith("_"):
        payload += b"\0\0"
    for kind, value in zip(layout.lstrip("_"), arguments, strict=True):
        if kind == "?":
            if not bit:
                payload.append(0)
            payload[-1] |= bool(value) << bit
            bit += 1
            continue
        bit = 0
        if kind == "s":
            payload += tables.short_string(_shortened(value))
        elif kind == "S":
            payload += tables.long_string(value)
        elif kind == "F":
            payload += tables.long_string(tables.write_entries(value))
        else:
            width = _WIDTHS[kind]
            payload += min(value, (1 << 8 * width) - 1).to_bytes(width)
    return frame(METHOD_FRAME, channel, bytes(payload))


def _shortened(value: str | bytes) -> bytes:
    raw = value.encode(errors="replace") if isinstance(value, str) else value
    if len(raw) <= tables.SHORT_STRING_BYTES_MAX:
        return raw
    return raw[: tables.SHORT_STRING_BYTES_MAX - 3].decode(errors="ignore").encode() + b"..."
