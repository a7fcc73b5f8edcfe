"""AMQP 0-9-1: a confirmed publisher, and a consumer that sends one basic.ack per message.

A frame:  type (1) | channel (2) | size (4) | payload | 0xCE
"""

# Compiled by mypyc.

from collections.abc import Sequence
from typing import Any, Final

from librt.strings import BytesWriter, read_i32_be, read_i64_be, write_i64_be
from mypy_extensions import i64
from pamqp import body, commands, frame, header

from bench.errors import BenchError, VerificationError
from bench.generator.amqp091_setup import FRAME_BYTES_MAX, Channel, decode, encode, raise_if_close
from bench.generator.contents import Content
from bench.generator.endpoints import Consumer, Publisher, Template
from bench.generator.ledger import Ledger
from bench.generator.link import Link

_METHOD: Final = 1
_BODY: Final = 3
_HEARTBEAT: Final = 8
_ACK: Final = 60 << 16 | 80
_DELIVER: Final = 60 << 16 | 60
_BEFORE_ACKED_TAG: Final = b"\x01\x00\x01\x00\x00\x00\x0d\x00\x3c\x00\x50"
_AFTER_ACKED_TAG: Final = b"\x00\xce"


def content_frames(content: Content) -> bytes:
    headers: Any = dict(content.headers) or None
    properties = commands.Basic.Properties(
        content_type=content.content_type,
        content_encoding=content.content_encoding,
        headers=headers,
        delivery_mode=2 if content.persistent else 1,
        correlation_id=content.correlation_id,
        message_id=content.message_id,
    )
    size, step = len(content.body), FRAME_BYTES_MAX - 8
    frames = [frame.marshal(header.ContentHeader(0, size, properties), 1)]
    for start in range(0, size, step):
        frames.append(frame.marshal(body.ContentBody(content.body[start : start + step]), 1))
    return b"".join(frames)


def _frame_end(data: bytes, start: i64) -> i64:
    """Where the frame at `start` ends, or 0 if it is incomplete."""
    if len(data) < start + 8:
        return 0
    end = start + 8 + i64(read_i32_be(data, start + 3))
    if end > len(data):
        return 0
    if data[end - 1] != 0xCE:
        raise VerificationError("corrupt: a frame lacks its end marker")
    return end


def _is_method(data: bytes, start: i64, method: i64) -> bool:
    return data[start] == _METHOD and i64(read_i32_be(data, start + 7)) == method


def _expect_heartbeat(data: bytes) -> None:
    if data[0] != _HEARTBEAT:
        raise_if_close(data)
        raise BenchError(f"the broker sent {decode(data).name}")


class Amqp091Publisher(Publisher):
    """It uses its routing keys in turn."""

    def __init__(
        self,
        link: Link,
        exchange: str,
        keys: Sequence[str],
        templates: list[Template],
        window: int,
        first: int = 0,
        stride: int = 1,
    ) -> None:
        super().__init__(link, templates, window, first, stride)
        self._methods = [Template(encode(commands.Basic.Publish(0, exchange, key))) for key in keys]
        self._all_through: i64 = 0
        self._early: set[int] = set()

    def write_head(self, out: BytesWriter, stamp: bytes, content_bytes: i64) -> None:
        self._methods[self.sent % len(self._methods)].write(out, stamp)

    def digest(self, data: bytes) -> i64:
        start: i64 = 0
        while end := _frame_end(data, start):
            if _is_method(data, start, _ACK):
                self._confirm(read_i64_be(data, start + 11), data[start + 19] != 0)
            else:
                _expect_heartbeat(data[start:end])
            start = end
        self.confirmed = self._all_through + len(self._early)
        return start

    def _confirm(self, tag: i64, multiple: bool) -> None:
        if tag <= self._all_through:
            raise VerificationError(f"publish {tag} was confirmed twice")
        if not multiple and tag > self._all_through + 1:
            self._early.add(tag)
            return
        self._all_through = tag
        if self._early:
            while self._all_through + 1 in self._early:
                self._all_through += 1
            self._early = {early for early in self._early if early > self._all_through}


class Amqp091Consumer(Consumer):
    def take(self, data: bytes, start: i64, answers: BytesWriter) -> i64:
        properties = _frame_end(data, start)
        if not properties:
            return start
        if not _is_method(data, start, _DELIVER):
            _expect_heartbeat(data[start:properties])
            return properties
        first_body = _frame_end(data, properties)
        if not first_body:
            return start
        size = read_i64_be(data, properties + 11)
        end = _frame_end(data, first_body)
        if end - first_body - 8 == size:
            self.accept(data, properties, first_body + 7, end - 1)
        else:
            end = self._take_in_pieces(data, properties, first_body, size)
            if not end:
                return start
        answers.write(_BEFORE_ACKED_TAG)
        write_i64_be(answers, read_i64_be(data, start + 12 + data[start + 11]))
        answers.write(_AFTER_ACKED_TAG)
        return end

    def _take_in_pieces(self, data: bytes, properties: i64, first_body: i64, size: i64) -> i64:
        view = memoryview(data)
        pieces = [view[properties:first_body]]
        start = first_body
        while size > 0:
            end = _frame_end(data, start)
            if not end:
                return 0
            if data[start] == _BODY:
                pieces.append(view[start + 7 : end - 1])
                size -= end - start - 8
            start = end
        whole = b"".join(pieces)
        self.accept(whole, 0, first_body - properties, len(whole))
        return start


def _confirming(port: int) -> Link:
    channel = Channel(port)
    channel.call(commands.Confirm.Select())
    return channel.link


def exchange_publisher(
    port: int, exchange: str, keys: Sequence[str], contents: Sequence[Content], window: int
) -> Publisher:
    templates = [Template(content_frames(content)) for content in contents]
    return Amqp091Publisher(_confirming(port), exchange, keys, templates, window)


def publishers(
    port: int, queues: Sequence[str], contents: Sequence[Content], window: int
) -> list[Publisher]:
    """One for each item of `queues`. Its index there is its lane."""
    templates = [Template(content_frames(content)) for content in contents]
    return [
        Amqp091Publisher(_confirming(port), "", [queue], templates, window, lane, len(queues))
        for lane, queue in enumerate(queues)
    ]


def consumer(port: int, queue: str, ledger: Ledger, prefetch: int) -> Consumer:
    channel = Channel(port)
    channel.call(commands.Basic.Qos(prefetch_count=prefetch))
    channel.call(commands.Basic.Consume(queue=queue))
    return Amqp091Consumer(channel.link, ledger)
