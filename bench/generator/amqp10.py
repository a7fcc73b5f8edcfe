"""AMQP 1.0: an unsettled sender, and a receiver that sends one disposition per message.

A frame:  size (4) | offset of the performative, in words (1) | type (1) | channel (2) |
          performative | the sections of a message
"""

# Compiled by mypyc.

from collections.abc import Sequence
from typing import Final
from urllib.parse import quote

from librt.strings import BytesWriter, read_i32_be, write_i32_be
from mypy_extensions import i32, i64

from bench.errors import BenchError
from bench.generator import amqp10_types as types
from bench.generator.amqp10_types import FALSE, NULL, TRUE, composite, frame, string, symbol, uint
from bench.generator.contents import Content
from bench.generator.endpoints import Consumer, Publisher, Template, unexpected
from bench.generator.ledger import Ledger
from bench.generator.link import Link

_OPEN: Final = 0x10
_BEGIN: Final = 0x11
_ATTACH: Final = 0x12
_FLOW: Final = 0x13
_TRANSFER: Final = 0x14
_DISPOSITION: Final = 0x15
_ACCEPTED: Final = 0x24
_SOURCE: Final = 0x28
_TARGET: Final = 0x29
_SASL_MECHANISMS: Final = 0x40
_SASL_INIT: Final = 0x41
_SASL_OUTCOME: Final = 0x44
_HEADER: Final = 0x70
_PROPERTIES: Final = 0x73
_APPLICATION_PROPERTIES: Final = 0x74
_DATA: Final = 0x75
_SESSION_WINDOW: Final = 2**31 - 1

# Two frames, cut where a delivery's id goes. It also serves as the delivery's tag.
_ID: Final = b"<id>"
_TRANSFER_PARTS: Final = frame(
    composite(_TRANSFER, uint(0), b"\x70" + _ID, types.binary(_ID), uint(0), FALSE)
)[4:].split(_ID)
_TRANSFER_BYTES: Final = 4 + len(_ID.join(_TRANSFER_PARTS))
_ACCEPT_PARTS: Final = frame(
    composite(_DISPOSITION, TRUE, b"\x70" + _ID, NULL, TRUE, composite(_ACCEPTED))
).split(_ID)


def sections(content: Content) -> bytes:
    ids = [string(content.message_id), NULL, NULL, NULL, NULL, string(content.correlation_id)]
    fields = [*ids, symbol(content.content_type), symbol(content.content_encoding)]
    while fields and fields[-1] == NULL:
        fields.pop()
    headers: list[bytes] = []
    for name, value in content.headers.items():
        if not isinstance(value, list):  # Application properties may only be simple values.
            headers += [string(name), types.simple(value)]
    return (
        composite(_HEADER, TRUE if content.persistent else FALSE)
        + composite(_PROPERTIES, *fields)
        + (types.described(_APPLICATION_PROPERTIES, types.mapping(headers)) if headers else b"")
        + types.described(_DATA, types.binary(content.body))
    )


def _frame_end(data: bytes, start: i64) -> i64:
    """Where the frame at `start` ends, or 0 if it is incomplete."""
    if len(data) < start + 8:
        return 0
    end = start + i64(read_i32_be(data, start))
    return end if end <= len(data) else 0


def _expect(link: Link, code: int, field: int) -> int:
    """Read one frame of this kind, and return a number from it."""
    data = link.take(int.from_bytes(link.peek(4), "big"))
    start = data[4] * 4
    if types.descriptor(data, start) != code:
        raise unexpected(data)
    return types.number_field(data, start, field)


def _attach(port: int, queue: str, receives: bool) -> tuple[Link, int, int]:
    """Return the connection, the broker's first transfer id and its first delivery count."""
    link = Link(port)
    link.send_all(b"AMQP\x03\x01\x00\x00")
    link.take(8)
    _expect(link, _SASL_MECHANISMS, 1)
    link.send_all(frame(composite(_SASL_INIT, symbol("PLAIN"), types.binary(b"\0guest\0guest")), 1))
    if _expect(link, _SASL_OUTCOME, 0):
        raise BenchError("the broker refused the login")
    link.send_all(b"AMQP\x00\x01\x00\x00")
    link.take(8)
    link.send_all(frame(composite(_OPEN, string("bench"), NULL, uint(131072))))
    _expect(link, _OPEN, 2)
    window = uint(_SESSION_WINDOW)
    link.send_all(frame(composite(_BEGIN, NULL, uint(0), window, window)))
    first_transfer = _expect(link, _BEGIN, 1)
    address = string("/queues/" + quote(queue, safe=""))
    source = composite(_SOURCE, address if receives else NULL)
    target = composite(_TARGET, NULL if receives else address)
    role, unsettled, settle_first = TRUE if receives else FALSE, b"\x50\x00", b"\x50\x00"
    head = [string("bench"), uint(0), role, unsettled, settle_first]
    link.send_all(frame(composite(_ATTACH, *head, source, target, NULL, FALSE, uint(0))))
    return link, first_transfer, _expect(link, _ATTACH, 9)


class Amqp10Publisher(Publisher):
    def __init__(
        self, link: Link, templates: list[Template], window: int, first: int, stride: int
    ) -> None:
        super().__init__(link, templates, window, first, stride)
        self._link_limit: i64 = 0
        self._session_limit: i64 = 0

    def room(self) -> i64:
        return min(super().room(), min(self._link_limit, self._session_limit) - self.sent)

    def write_head(self, out: BytesWriter, stamp: bytes, content_bytes: i64) -> None:
        write_i32_be(out, i32(_TRANSFER_BYTES + content_bytes))
        out.write(_TRANSFER_PARTS[0])
        write_i32_be(out, i32(self.sent))
        out.write(_TRANSFER_PARTS[1])
        write_i32_be(out, i32(self.sent))
        out.write(_TRANSFER_PARTS[2])

    def digest(self, data: bytes) -> i64:
        start: i64 = 0
        while end := _frame_end(data, start):
            performative = start + data[start + 4] * 4
            if performative < end:
                self._handle(data, performative, end)
            start = end
        return start

    def _handle(self, data: bytes, start: i64, end: i64) -> None:
        code = types.descriptor(data, start)
        if code == _FLOW:
            self._session_limit = types.number_field(data, start, 0)
            self._session_limit += types.number_field(data, start, 1)
            if types.field(data, start, 4):
                self._link_limit = types.number_field(data, start, 5)
                self._link_limit += types.number_field(data, start, 6)
        elif (
            code == _DISPOSITION
            and types.descriptor(data, types.field(data, start, 4)) == _ACCEPTED
        ):
            first, last = types.number_field(data, start, 1), types.number_field(data, start, 2)
            self.confirmed += last - first + 1 if last > first else 1
        else:
            raise unexpected(data[start:end])


class Amqp10Consumer(Consumer):
    """It renews its credit when half is used."""

    def __init__(
        self, link: Link, ledger: Ledger, prefetch: int, first_transfer: int, first_delivery: int
    ) -> None:
        super().__init__(link, ledger)
        self._prefetch = prefetch
        self._first_transfer = first_transfer
        self._first_delivery = first_delivery
        self._renew_at: i64 = 0
        link.send_all(self._credit())

    def _credit(self) -> bytes:
        received, window = int(self.received), uint(_SESSION_WINDOW)
        self._renew_at = received + (self._prefetch + 1) // 2
        session = [uint(self._first_transfer + received), window, uint(0), window]
        link = [uint(0), uint(self._first_delivery + received), uint(self._prefetch)]
        return frame(composite(_FLOW, *session, *link))

    def take(self, data: bytes, start: i64, answers: BytesWriter) -> i64:
        end = _frame_end(data, start)
        if not end:
            return start
        transfer = start + data[start + 4] * 4
        if transfer == end or types.descriptor(data, transfer) == _FLOW:
            return end
        if types.descriptor(data, transfer) != _TRANSFER:
            raise unexpected(data[transfer:end])
        if types.number_field(data, transfer, 4):
            raise BenchError("the broker settled a delivery that it was asked to leave unsettled")
        first_section = section = types.end_of(data, transfer)
        while section < end and types.descriptor(data, section) != _DATA:
            section = types.end_of(data, section)
        if section >= end:
            raise unexpected(data[transfer:end])
        value = types.end_of(data, section + 1)
        body = value + (2 if data[value] == 0xA0 else 5)
        self.accept(data, first_section, body, types.end_of(data, value))
        answers.write(_ACCEPT_PARTS[0])
        write_i32_be(answers, i32(types.number_field(data, transfer, 1)))
        answers.write(_ACCEPT_PARTS[1])
        if self.received >= self._renew_at:
            answers.write(self._credit())
        return end


def publishers(
    port: int, queues: Sequence[str], contents: Sequence[Content], window: int
) -> list[Publisher]:
    """One for each item of `queues`. Its index there is its lane."""
    templates = [Template(sections(content)) for content in contents]
    return [
        Amqp10Publisher(_attach(port, queue, False)[0], templates, window, lane, len(queues))
        for lane, queue in enumerate(queues)
    ]


def consumer(port: int, queue: str, ledger: Ledger, prefetch: int) -> Consumer:
    link, first_transfer, first_delivery = _attach(port, queue, True)
    return Amqp10Consumer(link, ledger, prefetch, first_transfer, first_delivery)
