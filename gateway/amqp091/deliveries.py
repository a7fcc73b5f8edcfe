"""The hot loops that turn runs of messages into frames."""

# Compiled by mypyc.

from functools import lru_cache
from struct import Struct

from keepwhile.gateway.amqp091.scanning import number_frames

Buffer = bytes | bytearray | memoryview

_DELIVER_ID = b"\x00\x3c\x00\x3c"
_END = b"\xce"
_ALIKE_MIN = 8
# From this size on, handing the socket a body as it is beats copying it between its frames.
_UNCOPIED_BYTES_MIN = 8192
_LONE_BYTES_MAX = 4000  # Within any frame_max.

# Both begin with the end of the frame before.
_header_head = Struct(">4sI4sQ").pack
_body_head = Struct(">4sI").pack
_HEADER_START = b"\x00\x3c\0\0"


@lru_cache(maxsize=256)
def _method_head(lead_bytes: int) -> Struct:
    return Struct(f">3sI{lead_bytes}sQ?")


class Framer:
    """Builds the content frames of one channel."""

    __slots__ = ("_body_start", "_header_start", "_method_start", "_payload_max")

    def __init__(self, channel: int, payload_max: int) -> None:
        number = channel.to_bytes(2)
        self._method_start = b"\x01" + number
        self._header_start = b"\xce\x02" + number
        self._body_start = b"\xce\x03" + number
        self._payload_max = payload_max

    def content(self, method_frame: bytes, properties: bytes, body: bytes) -> list[Buffer]:
        """One message behind any method."""
        head = _header_head(self._header_start, len(properties) + 12, _HEADER_START, len(body))
        return [method_frame[:-1], head, properties, *self._body_frames(body), _END]

    def _body_frames(self, body: bytes) -> list[Buffer]:
        parts: list[Buffer] = []
        view = memoryview(body)
        for at in range(0, len(body), self._payload_max):
            piece = view[at : at + self._payload_max]
            parts += (_body_head(self._body_start, len(piece)), piece)
        return parts

    def deliveries(
        self,
        consumer_tag: bytes,
        tag: int,
        redelivered: bool,
        routes: list[bytes],
        properties: list[bytes],
        bodies: list[bytes],
    ) -> list[Buffer]:
        """A basic.deliver with content for each message, with tags that rise from `tag`."""
        lead = b"%b%c%b" % (_DELIVER_ID, len(consumer_tag), consumer_tag)
        if len(routes) == 1 and 0 < len(bodies[0]) <= _LONE_BYTES_MAX:
            return [self._lone(lead, tag, redelivered, routes[0], properties[0], bodies[0])]
        if len(routes) >= _ALIKE_MIN and self._are_alike(routes, properties, bodies):
            return [self._alike(lead, tag, redelivered, routes, properties, bodies)]
        method_head, method_bytes = _method_head(len(lead)).pack, len(lead) + 9
        method_start, header_start = self._method_start, self._header_start
        body_start, payload_max = self._body_start, self._payload_max
        parts: list[Buffer] = []
        total = 0
        for route, fields, body in zip(routes, properties, bodies, strict=True):
            size = len(body)
            total += size
            method = method_head(method_start, method_bytes + len(route), lead, tag, redelivered)
            header = _header_head(header_start, len(fields) + 12, _HEADER_START, size)
            if 0 < size <= payload_max:
                parts += (method, route, header, fields, _body_head(body_start, size), body, _END)
            else:
                parts += (method, route, header, fields, *self._body_frames(body), _END)
            tag += 1
        return parts if total >= _UNCOPIED_BYTES_MIN * len(routes) else [b"".join(parts)]

    def _lone(
        self, lead: bytes, tag: int, redelivered: bool, route: bytes, fields: bytes, body: bytes
    ) -> bytes:
        """With slow publishers every run is one message, which needs no loop."""
        method_bytes, size = len(lead) + 9 + len(route), len(body)
        method = _method_head(len(lead)).pack(
            self._method_start, method_bytes, lead, tag, redelivered
        )
        header = _header_head(self._header_start, len(fields) + 12, _HEADER_START, size)
        body_head = _body_head(self._body_start, size)
        return b"".join([method, route, header, fields, body_head, body, _END])

    def _are_alike(self, routes: list[bytes], properties: list[bytes], bodies: list[bytes]) -> bool:
        size = len(bodies[0])
        return (
            0 < size < min(_UNCOPIED_BYTES_MIN, self._payload_max)
            and _equally_long(bodies)
            and _equally_long(properties)
            and (routes.count(routes[0]) == len(routes) or _equally_long(routes))
        )

    def _alike(
        self,
        lead: bytes,
        tag: int,
        redelivered: bool,
        routes: list[bytes],
        properties: list[bytes],
        bodies: list[bytes],
    ) -> bytearray:
        """Equal lengths make equal framing, so no Python code runs per message."""
        count, route, size = len(routes), routes[0], len(bodies[0])
        method_bytes = len(lead) + 9 + len(route)
        method = _method_head(len(lead)).pack(
            self._method_start, method_bytes, lead, tag, redelivered
        )
        header = _header_head(self._header_start, len(properties[0]) + 12, _HEADER_START, size)
        body = _body_head(self._body_start, size)
        if routes.count(route) == count:
            parts = [_END + method + route + header, b"", body, b""] * count
        else:
            parts = [_END + method, b"", header, b"", body, b""] * count
            parts[1::6] = routes
        step = len(parts) // count
        parts[step - 3 :: step] = properties
        parts[step - 1 :: step] = bodies
        parts[0] = parts[0][1:]
        parts.append(_END)
        frames = bytearray().join(parts)
        number_frames(frames, len(method) - 1, len(frames) // count, tag, count)
        return frames


def _equally_long(items: list[bytes]) -> bool:
    length = len(items[0])
    return len(items[-1]) == length and list(map(len, items)).count(length) == len(items)
