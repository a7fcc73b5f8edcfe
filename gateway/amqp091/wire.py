"""Frames: the parser of a client's input, and the writer of the broker's output.

    +---------+------------+---------+---------+------+
    | type: 1 | channel: 2 | size: 4 | payload | 0xCE |
    +---------+------------+---------+---------+------+

A message is three or more frames. Those of other channels may come between them.

    method   | 60, 40 | reserved: 2 | exchange | routing key | bits: 1 |    (a basic.publish)
    header   | 60 | weight: 2 | body size: 8 | properties |
    body     | bytes |                                    (as many frames as the size needs)

The exchange and the routing key, as they lie there, are the broker's own form of a route.
"""

# Compiled by mypyc.

from typing import Any, Final

from librt.strings import (
    BytesWriter,
    read_i64_be,
    read_u16_be,
    read_u32_be,
    write_i64_be,
    write_u16_be,
    write_u32_be,
)
from mypy_extensions import i64, u16, u32

from keepwhile.actors.model.vocabulary import Code, Refused
from keepwhile.gateway.amqp091 import methods, tables
from keepwhile.gateway.amqp091.errors import Malformed, Reply, Violation, channel_reply
from keepwhile.gateway.amqp091.methods import Method
from keepwhile.gateway.amqp091.properties import Properties
from keepwhile.gateway.core.output import Output

PROTOCOL_HEADER: Final = b"AMQP\x00\x00\x09\x01"
HEARTBEAT: Final = b"\x08\0\0\0\0\0\0\xce"
FRAME_BYTES_MAX: Final = 131072
CHANNELS_MAX: Final = 2047

_METHOD: Final = 1
_HEADER: Final = 2
_BODY: Final = 3
_HEARTBEAT: Final = 8
_FRAME_END: Final = 0xCE
_HEAD_BYTES: Final = 7
_BASIC_CLASS: Final = 60
_PUBLISH_ID: Final = 60 << 16 | 40
_DELIVER_ID: Final = 60 << 16 | 60
_ACK_ID: Final = 60 << 16 | 80
_ACK_BYTES: Final = 13
_PROPERTIES_AT: Final = 12

# A smaller piece of a body is copied, since a view of it would keep the whole read alive.
_VIEWED_BYTES_MIN: Final = 32 * 1024
_BYTES_PER_PIECE: Final = 64
_UNFINISHED_BYTES_MIN: Final = 64 * 1024 * 1024
# A larger body is handed to the output as it is. This much fits into any frame.
_COPIED_BYTES_MAX: Final = 4000


class Event:
    """The parser's result is one of the four classes below."""

    channel: int
    method: Method


class MethodFrame(Event):
    def __init__(self, channel: int, method: Method, arguments: list[Any]) -> None:
        self.channel = channel
        self.method = method
        self.arguments = arguments


class Publish(Event):
    """A basic.publish with its content."""

    def __init__(
        self, channel: int, route: bytes, mandatory: bool, properties: Properties, body: bytes
    ) -> None:
        self.channel = channel
        self.method = methods.BASIC_PUBLISH
        self.route = route
        self.mandatory = mandatory
        self.properties = properties
        self.body = body


class Oversized(Event):
    """A basic.publish announces a body beyond the limit. That body will be skipped."""

    def __init__(self, channel: int, size: int) -> None:
        self.channel = channel
        self.method = methods.BASIC_PUBLISH
        self.size = size


class Acks(Event):
    """Neighbouring basic.acks, each of one delivery, for the tags from `first` up to `end`."""

    def __init__(self, channel: int, first: int, end: int) -> None:
        self.channel = channel
        self.method = methods.BASIC_ACK
        self.first = first
        self.end = end


class _Assembly:
    """What has arrived of the publish that is under way on one channel."""

    def __init__(self) -> None:
        self.skipping = False  # Body frames are dropped until the channel's next method.
        self.route: bytes | None = None  # It is None between publishes.
        self.mandatory = False
        self.properties: Properties | None = None
        self.missing: i64 = 0  # No body frame has announced these bytes yet.
        self.pieces: list[bytes | memoryview] = []
        self.weight: i64 = 0

    def unexpected(self, channel: int, got: str) -> Violation:
        expected = "a method"
        if self.route is not None:
            expected = "a content header" if self.properties is None else "a body frame"
        text = f"expected {expected} on channel {channel}, but got {got}"
        return Violation(Reply.UNEXPECTED_FRAME, text)


class Parser:
    """Turns one connection's input into events, and raises `Refused` for all that is not valid.

    It owns the publishes that are half received. The events do not depend on where the input was
    cut into reads, except that `Acks` may be shorter. A body is taken as it arrives, so the caller
    never has to offer a byte of it twice, and it is copied once.
    """

    def __init__(self, body_bytes_max: int) -> None:
        self.frame_max: i64 = FRAME_BYTES_MAX
        self.at: i64 = 0  # The caller sets this for each new input, and `next_event` moves it on.
        self.wanted: i64 = 0  # This is the size of the frame at `at`, if that has not all arrived.
        self._body_bytes_max: i64 = body_bytes_max
        self._channel: i64 = 0  # The latest frame was on this channel.
        self._assembly = _Assembly()  # This one belongs to `_channel`.
        self._interrupted: dict[int, _Assembly] = {}  # These are other channels' unfinished ones.
        self._weight: i64 = 0  # It is the sum of all assemblies' weights.
        self._frame_bytes_left: i64 = 0  # A read ended this far before the end of a body frame.

    def next_method_id(self, data: bytes) -> int:
        """Returns the id of the method whose frame is next, or 0 if no such frame is in sight."""
        at = self.at
        if self._frame_bytes_left or at + _HEAD_BYTES + 4 > len(data) or data[at] != _METHOD:
            return 0
        return int(read_u32_be(data, at + _HEAD_BYTES))

    def next_event(self, data: bytes) -> Event | None:
        """Returns None if `data` holds no further event. Its rest must then be offered again."""
        limit: i64 = len(data)
        self.wanted = 0
        event: Event | None = None
        if self._frame_bytes_left:
            event = self._take_body(data, self.at, self._frame_bytes_left)
        while event is None and self.at + _HEAD_BYTES <= limit:
            at = self.at
            kind: i64 = data[at]
            channel: i64 = int(read_u16_be(data, at + 1))
            size: i64 = int(read_u32_be(data, at + 3))
            if not _METHOD <= kind <= _BODY and kind != _HEARTBEAT:
                raise Malformed(f"unknown frame type {kind}")
            if size > self.frame_max:
                raise Malformed(f"a frame of {size} bytes exceeds frame_max ({self.frame_max})")
            if channel != self._channel:
                self._switch_to(channel)
            at += _HEAD_BYTES
            end = at + size
            if kind == _BODY:
                self._start_body_frame(size)
                event = self._take_body(data, at, size + 1)
                continue
            if end >= limit:
                self.wanted = _HEAD_BYTES + size + 1
                break
            _check_frame_end(data, end, kind)
            self.at = end + 1
            if kind == _METHOD:
                event = self._on_method(data, at, end)
            elif kind == _HEADER:
                event = self._on_header(data, at, end)
            elif channel:
                raise Violation(Reply.UNEXPECTED_FRAME, f"a heartbeat on channel {channel}")
        return event

    def _switch_to(self, channel: i64) -> None:
        if self._assembly.route is not None or self._assembly.skipping:
            if len(self._interrupted) >= CHANNELS_MAX:
                text = f"unfinished publishes on more than {CHANNELS_MAX} channels"
                raise Violation(Reply.NOT_ALLOWED, text)
            self._interrupted[self._channel] = self._assembly
            self._assembly = _Assembly()
        self._channel = channel
        if channel in self._interrupted:
            self._assembly = self._interrupted.pop(channel)

    def _on_method(self, data: bytes, at: i64, end: i64) -> Event | None:
        assembly = self._assembly
        assembly.skipping = False
        method_id: i64 = int(read_u32_be(data, at)) if end - at >= 4 else 0
        if assembly.route is None:
            if method_id == _PUBLISH_ID and not data[end - 1] & 2:  # That bit is `immediate`.
                assembly.route = _read_route(data, at + 6, end - 1)
                assembly.mandatory = data[end - 1] & 1 == 1
                return None
            if method_id == _ACK_ID and end - at == _ACK_BYTES and not data[end - 1]:
                first = read_i64_be(data, at + 4)
                if 0 <= first < 1 << 61:
                    return self._take_acks(data, first)
        method, arguments = methods.read_method(data, at, end)
        if assembly.route is not None:
            # A client that has seen our channel.close may give its publish up.
            if method is not methods.CHANNEL_CLOSE_OK:
                raise assembly.unexpected(self._channel, method.name)
            self._clear(assembly)
        return MethodFrame(self._channel, method, arguments)

    def _take_acks(self, data: bytes, first: i64) -> Acks:
        """Takes the frames that differ from the basic.ack before them only by a tag one higher."""
        frame_bytes: i64 = _HEAD_BYTES + _ACK_BYTES + 1
        at = self.at
        end = first + 1
        while (
            at + frame_bytes <= len(data)
            and read_i64_be(data, at) == read_i64_be(data, at - frame_bytes)
            and read_u32_be(data, at + _HEAD_BYTES) == _ACK_ID
            and read_i64_be(data, at + _HEAD_BYTES + 4) == end
            and read_u16_be(data, at + frame_bytes - 2) == _FRAME_END
        ):
            at += frame_bytes
            end += 1
        self.at = at
        return Acks(self._channel, first, end)

    def _on_header(self, data: bytes, at: i64, end: i64) -> Event | None:
        assembly = self._assembly
        if assembly.route is None or assembly.properties is not None:
            raise assembly.unexpected(self._channel, "a content header")
        if end - at < _PROPERTIES_AT + 2:
            raise Malformed(f"a content header of only {end - at} bytes")
        class_id: i64 = int(read_u16_be(data, at))
        if class_id != _BASIC_CLASS:
            raise assembly.unexpected(self._channel, f"a content header for class {class_id}")
        size = read_i64_be(data, at + 4)
        if not 0 <= size <= self._body_bytes_max:
            self._clear(assembly)
            assembly.skipping = True
            return Oversized(self._channel, int.from_bytes(data[at + 4 : at + _PROPERTIES_AT]))
        try:
            assembly.properties = Properties(data[at + _PROPERTIES_AT : end])
        except Malformed as error:
            raise Malformed(f"cannot decode a message's properties: {error.text}") from None
        assembly.missing = size
        self._charge(assembly, end - at)
        return None if size else self._finish(assembly, b"")

    def _start_body_frame(self, size: i64) -> None:
        assembly = self._assembly
        if assembly.skipping:
            return
        if assembly.properties is None:
            raise assembly.unexpected(self._channel, "a body frame")
        if size > assembly.missing:
            excess = size - assembly.missing
            raise Malformed(f"a body is {excess} bytes longer than its header says")
        assembly.missing -= size

    def _take_body(self, data: bytes, at: i64, left: i64) -> Publish | None:
        """Takes what has arrived of the `left` bytes that remain of a body frame, with its end."""
        end = at + left - 1
        limit: i64 = len(data)
        whole = end < limit
        if whole:
            _check_frame_end(data, end, _BODY)
            self.at = end + 1
        else:
            self.at = end = limit
        self._frame_bytes_left = at + left - self.at
        assembly = self._assembly
        if assembly.skipping:
            return None
        last = whole and not assembly.missing
        if last and not assembly.pieces:
            return self._finish(assembly, data[at:end])
        viewed = end - at >= _VIEWED_BYTES_MIN
        assembly.pieces.append(memoryview(data)[at:end] if viewed else data[at:end])
        self._charge(assembly, end - at + _BYTES_PER_PIECE)
        return self._finish(assembly, b"".join(assembly.pieces)) if last else None

    def _charge(self, assembly: _Assembly, weight: i64) -> None:
        assembly.weight += weight
        self._weight += weight
        if self._weight > _UNFINISHED_BYTES_MIN and self._weight > 2 * self._body_bytes_max:
            limit = max(2 * self._body_bytes_max, _UNFINISHED_BYTES_MIN)
            raise Refused(Code.TOO_LARGE, f"unfinished publishes hold more than {limit} bytes")

    def _finish(self, assembly: _Assembly, body: bytes) -> Publish:
        route, properties = assembly.route, assembly.properties
        assert route is not None and properties is not None
        self._clear(assembly)
        return Publish(self._channel, route, assembly.mandatory, properties, body)

    def _clear(self, assembly: _Assembly) -> None:
        assembly.route = assembly.properties = None
        assembly.pieces.clear()
        self._weight -= assembly.weight
        assembly.weight = 0


def _check_frame_end(data: bytes, at: i64, kind: i64) -> None:
    if data[at] != _FRAME_END:
        raise Malformed(f"a frame of type {kind} ends with {data[at]:#04x}, not 0xce")


def _read_route(data: bytes, at: i64, end: i64) -> bytes:
    try:
        if tables.text_end(data, tables.text_end(data, at, end), end) != end:
            raise Malformed("bytes are left after its arguments")
    except Malformed as error:
        raise Malformed(f"cannot decode basic.publish: {error.text}") from None
    return data[at:end]


class Writer:
    """Writes the frames of one channel, and none once it is `closed`."""

    def __init__(self, output: Output, channel: int, frame_max: int = FRAME_BYTES_MAX) -> None:
        self.closed = False
        self._output = output
        self._channel: i64 = channel
        self._payload_max: i64 = frame_max - _HEAD_BYTES - 1

    def send(self, method: Method, *arguments: Any) -> None:
        payload = methods.encode_method(method, arguments)
        out = BytesWriter()
        self._start_frame(out, _METHOD, len(payload))
        out.write(payload)
        out.append(_FRAME_END)
        self._write(out)

    def close_channel(self, error: Refused, failed_method_id: int) -> None:
        reply, text = channel_reply(error)
        self.send(methods.CHANNEL_CLOSE, reply, text, failed_method_id)
        self.closed = True

    def send_content(self, properties: bytes, body: bytes) -> None:
        """Writes the message that belongs to the method just sent."""
        out = BytesWriter()
        self._add_content(out, properties, body)
        self._write(out)

    def send_ack(self, tag: i64, multiple: bool) -> None:
        out = BytesWriter()
        self._start_frame(out, _METHOD, _ACK_BYTES)
        write_u32_be(out, _ACK_ID)
        write_i64_be(out, tag)
        out.append(1 if multiple else 0)
        out.append(_FRAME_END)
        self._write(out)

    def send_delivery(
        self,
        consumer_tag: bytes,
        tag: i64,
        redelivered: bool,
        route: bytes,
        properties: bytes,
        body: bytes,
    ) -> None:
        out = BytesWriter()
        self._start_frame(out, _METHOD, 14 + len(consumer_tag) + len(route))
        write_u32_be(out, _DELIVER_ID)
        tables.write_short(out, consumer_tag)
        write_i64_be(out, tag)
        out.append(1 if redelivered else 0)
        out.write(route)
        out.append(_FRAME_END)
        self._add_content(out, properties, body)
        self._write(out)

    def _add_content(self, out: BytesWriter, properties: bytes, body: bytes) -> None:
        size: i64 = len(body)
        self._start_frame(out, _HEADER, _PROPERTIES_AT + len(properties))
        write_u32_be(out, _BASIC_CLASS << 16)
        write_i64_be(out, size)
        out.write(properties)
        out.append(_FRAME_END)
        at: i64 = 0
        while at < size:
            end = min(at + self._payload_max, size)
            self._start_frame(out, _BODY, end - at)
            if size <= _COPIED_BYTES_MAX:
                out.write(body)
            elif not self.closed:
                self._output.write_parts([out.getvalue(), memoryview(body)[at:end]])
                out.truncate(0)
            out.append(_FRAME_END)
            at = end

    def _start_frame(self, out: BytesWriter, kind: i64, size: i64) -> None:
        out.append(kind)
        write_u16_be(out, u16(self._channel))
        write_u32_be(out, u32(size))

    def _write(self, out: BytesWriter) -> None:
        if not self.closed:
            self._output.write(out.getvalue())
