"""The hot loops over a client's input: runs of publishes, and runs of acknowledgements.

They take only what is whole and flawless, and stop at anything else. The frame-by-frame parser in
`connection` deals with that, so these never have to report an error.
"""

# Compiled by mypyc.

import re
import struct
from collections.abc import Callable
from functools import lru_cache
from struct import Struct
from typing import Any

from keepwhile.actors.model.messages import split_route

PUBLISH_ID = b"\x00\x3c\x00\x28"
ACK_FRAME_BYTES = 21

_ROUTE_AT = 13
_ROUTE_TO_PROPERTIES = 21
_PROPERTIES_TO_BODY = 8

# What unpacks a publish, the constant bytes before and after its route, where its key's length is,
# that length, and where its body starts.
_Layout = tuple[Callable[[bytes, int], tuple[Any, ...]], bytes, bytes, int, int, int]
_layouts: dict[tuple[int, int, int, int], _Layout] = {}
_LAYOUTS_MAX = 8192
_HEADER_BYTES_MAX = 4096  # Within any frame_max.

_ALIKE_MIN = 24
_BLOCK = 32

_ack_fields = Struct(">11xQ?").unpack_from
_ack_tags = Struct(">11xQ2x").iter_unpack
_single_acks = re.compile(rb"(.{11}).{8}\0\xce(?:\1.{8}\0\xce)*+", re.DOTALL).match
_ACKS_AT_ONCE_MAX = 4096
# The last two bytes of the numbers from 0 to 65535.
_LOW_BYTES = bytes(range(256)) * 256
_HIGH_BYTES = b"".join([bytes([high]) * 256 for high in range(256)])


class Run:
    """Consecutive publishes on one channel with the same flags, in columns."""

    __slots__ = ("bodies", "channel", "mandatory", "properties", "routes")

    def __init__(self, channel: int, mandatory: bool) -> None:
        self.channel = channel
        self.mandatory = mandatory
        self.routes: list[bytes] = []
        self.properties: list[bytes] = []
        self.bodies: list[bytes] = []


def scan_publishes(data: bytes, at: int, run: Run, payload_max: int) -> int:
    """Adds to `run` the publishes from `at` on whose body is one frame, and returns their end."""
    while True:
        end = _scan_each(data, at, at + 1, run, payload_max)
        if end == at or end == len(data):
            return end
        at = _scan_alike(data, at, end, run)
        if at == end:
            return _scan_each(data, at, len(data), run, payload_max)


def _scan_each(data: bytes, at: int, stop: int, run: Run, payload_max: int) -> int:
    """Three bytes pick a layout, and one call then cuts out all that precedes the body."""
    routes, properties, bodies = run.routes, run.properties, run.bodies
    stream = run.channel * 2 + run.mandatory
    body_start = b"\xce\x03%b" % run.channel.to_bytes(2)
    try:
        while at < stop:
            method_bytes = data[at + 6]
            key = stream, method_bytes, data[at + _ROUTE_AT], data[at + method_bytes + 14]
            layout = _layouts.get(key)
            if layout is None:
                layout = _learn_layout(data, at, run, key)
            unpack, start, middle, key_length_at, key_length, body_at = layout
            own_start, route, own_middle, size, fields, own_body_start, piece = unpack(data, at)
            if own_start != start or own_middle != middle:
                # The key holds only the low bytes of lengths, so another layout may fit.
                if _learn_layout(data, at, run, key)[1:3] != (start, middle):
                    continue
                break
            if route[key_length_at] != key_length or not (route.isascii() or _is_text(route)):
                break
            body_at += at
            if not size:
                body_at -= _PROPERTIES_TO_BODY
            elif own_body_start != body_start or piece != size or size > payload_max:
                break
            end = body_at + size
            if data[end] != 0xCE:
                break
            routes.append(route)
            properties.append(fields)
            bodies.append(data[body_at:end])
            at = end + 1
    except (LookupError, struct.error):
        pass  # The input ends within this publish, or it is none.
    return at


def _learn_layout(data: bytes, at: int, run: Run, key: tuple[int, int, int, int]) -> _Layout:
    """What a flawless publish of this one's lengths looks like. Raises if there can be none."""
    _, method_bytes, exchange_length, _ = key
    route_length = method_bytes - 7
    key_length = route_length - exchange_length - 2
    header_at = at + method_bytes + 8
    header_bytes = int.from_bytes(data[header_at + 3 : header_at + 7])
    if key_length < 0 or not 14 <= header_bytes <= _HEADER_BYTES_MAX:
        raise LookupError
    start = struct.pack(">BHI4sxx", 1, run.channel, method_bytes, PUBLISH_ID)
    middle = struct.pack(">?BBHIHxx", run.mandatory, 0xCE, 2, run.channel, header_bytes, 60)
    cutter = Struct(f">{_ROUTE_AT}s{route_length}s13sQ{header_bytes - 12}s4sI")
    if len(_layouts) >= _LAYOUTS_MAX:
        _layouts.clear()
    layout = cutter.unpack_from, start, middle, exchange_length + 1, key_length, cutter.size
    _layouts[key] = layout
    return layout


def _is_text(route: bytes) -> bool:
    try:
        for part in split_route(route):
            part.decode()
    except UnicodeDecodeError:
        return False
    return True


def _scan_alike(data: bytes, model_at: int, at: int, run: Run) -> int:
    """Takes the publishes that have the same lengths as the one before them, the model.

    They lie at a fixed stride, so a strided slice checks one framing byte of all of them, and one
    struct cuts out many. No Python code runs per message.
    """
    stride = at - model_at
    count = (len(data) - at) // stride
    probe = at + (_ALIKE_MIN - 1) * stride
    if count < _ALIKE_MIN or not data.startswith(data[model_at : model_at + _ROUTE_AT], probe):
        return at
    route = run.routes[-1]
    lengths = len(route), len(run.properties[-1]), len(run.bodies[-1])
    route_end = _ROUTE_AT + lengths[0]
    properties_end = route_end + _ROUTE_TO_PROPERTIES + lengths[1]
    for offset in (
        stride - 1,
        *range(_ROUTE_AT + 1),
        _ROUTE_AT + 1 + route[0],
        *range(route_end, route_end + _ROUTE_TO_PROPERTIES),
        *range(properties_end, stride - lengths[2] - 1),
    ):
        column = data[at + offset : at + count * stride : stride]
        expected = data[model_at + offset : model_at + offset + 1]
        if column != expected * count:
            count -= len(column.lstrip(expected))
    end = at + count * stride
    blocks_end = end - count % _BLOCK * stride
    one, block = _cutters(*lengths)
    view = memoryview(data)
    pieces: list[bytes] = []
    for many in block.iter_unpack(view[at:blocks_end]):
        pieces += many
    for few in one.iter_unpack(view[blocks_end:end]):
        pieces += few
    routes = pieces[0::3]
    if routes.count(route) == count:
        routes = [route] * count  # Later comparisons are then by identity.
    elif not b"".join(routes).isascii():
        return at
    run.routes += routes
    run.properties += pieces[1::3]
    run.bodies += pieces[2::3]
    return end


@lru_cache(maxsize=256)
def _cutters(route: int, properties: int, body: int) -> tuple[Struct, Struct]:
    gap = _PROPERTIES_TO_BODY if body else 0
    layout = f"{_ROUTE_AT}x{route}s{_ROUTE_TO_PROPERTIES}x{properties}s{gap}x{body}sx"
    return Struct(layout), Struct(layout * _BLOCK)


def number_frames(frames: bytearray, tag_end: int, stride: int, first: int, count: int) -> None:
    """Makes the tags of `count` equally long frames rise from `first`, which all have so far."""
    low = first & 0xFFFF
    if low + count <= 0x10000:
        frames[tag_end - 1 :: stride] = _LOW_BYTES[low : low + count]
        frames[tag_end - 2 :: stride] = _HIGH_BYTES[low : low + count]
        return
    tags = b"".join([tag.to_bytes(8) for tag in range(first, first + count)])
    for index in range(8):
        frames[tag_end - 8 + index :: stride] = tags[index::8]


def scan_acks(data: bytes, at: int) -> tuple[int, list[int]]:
    """Reads the basic.ack at `at`, which is whole and not `multiple`, and those like it after it.

    Returns their end, and their tags as the bounds of ranges.
    """
    first: int = _ack_fields(data, at)[0]
    count = min((len(data) - at) // ACK_FRAME_BYTES, _ACKS_AT_ONCE_MAX)
    end = at + count * ACK_FRAME_BYTES
    if count == 1:
        return end, [first, first + 1]
    if _ack_fields(data, end - ACK_FRAME_BYTES)[0] == first + count - 1:
        # Most consumers acknowledge in order: then one comparison checks all.
        expected = bytearray(data[at : at + ACK_FRAME_BYTES]) * count
        number_frames(expected, 19, ACK_FRAME_BYTES, first, count)
        if data.startswith(expected, at):
            return end, [first, first + count]
    match = _single_acks(data, at)
    assert match is not None
    bounds = [first, first]
    for (tag,) in _ack_tags(match[0]):
        if tag == bounds[-1]:
            bounds[-1] = tag + 1
        else:
            bounds += (tag, tag + 1)
    return match.end(), bounds
