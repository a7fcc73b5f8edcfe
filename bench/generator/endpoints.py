"""What every protocol's publisher and consumer share."""

# Compiled by mypyc.

import os
from collections import deque
from typing import Final

from librt.strings import BytesWriter
from mypy_extensions import i64

from bench.errors import BenchError
from bench.generator.contents import STAMP
from bench.generator.ledger import Ledger, stamp_of
from bench.generator.link import Link

_READ_BYTES: Final = 120_000  # Above 128 KiB, malloc would map new memory for each read.
_WRITE_BYTES: Final = 120_000


def unexpected(data: bytes) -> BenchError:
    return BenchError(f"the broker sent {data[:300]!r}")


class Template:
    """Bytes on the wire, cut at each place where a message has its stamp."""

    def __init__(self, wire: bytes) -> None:
        parts = wire.split(STAMP)
        self.size: i64 = len(wire)
        self._first = parts[0]
        self._rest = parts[1:]

    def write(self, out: BytesWriter, stamp: bytes) -> None:
        out.write(self._first)
        for part in self._rest:
            out.write(stamp)
            out.write(part)


class Endpoint:
    """A connection that has been set up, and that a `Flow` drives from now on."""

    def __init__(self, link: Link, frame_bytes_min: i64 = 0) -> None:
        self.link = link
        self.descriptor = link.socket.fileno()
        self.unsent: deque[memoryview] = deque()
        self.awaits_writability = False
        # Joining the pieces of a large message after each read would cost quadratic time.
        self._frame_bytes_min = frame_bytes_min
        self._pieces: list[bytes] = []
        self._pieces_bytes: i64 = 0

    def digest(self, data: bytes) -> i64:
        """Act on the complete frames that `data` starts with, and return where they end."""
        raise NotImplementedError

    def read(self) -> None:
        data = os.read(self.descriptor, _READ_BYTES)
        if not data:
            raise BenchError("the broker closed the connection")
        self.feed(data)

    def feed(self, data: bytes) -> None:
        if self._pieces:
            self._pieces.append(data)
            self._pieces_bytes += len(data)
            if self._pieces_bytes < self._frame_bytes_min:
                return
            data = b"".join(self._pieces)
            self._pieces = []
        used = self.digest(data)
        if used < len(data):
            self._pieces = [data[used:]]
            self._pieces_bytes = len(data) - used

    def send(self, data: bytes) -> None:
        """Send what the socket takes now. `flush` sends the rest."""
        size = 0 if self.unsent else self._write(data)
        if size < len(data):
            self.unsent.append(memoryview(data)[size:])

    def flush(self) -> None:
        while self.unsent:
            size = self._write(self.unsent[0])
            if size < len(self.unsent[0]):
                self.unsent[0] = self.unsent[0][size:]
                return
            self.unsent.popleft()

    def _write(self, data: bytes | memoryview) -> int:
        try:
            return os.write(self.descriptor, data)
        except BlockingIOError:
            return 0


class Publisher(Endpoint):
    """Sends the numbers `first`, `first + stride`, ... with at most `window` unconfirmed.

    Its `digest` raises `confirmed`.
    """

    def __init__(
        self, link: Link, templates: list[Template], window: int, first: int, stride: int
    ) -> None:
        super().__init__(link)
        self.sent: i64 = 0
        self.confirmed: i64 = 0
        self.next_number: i64 = first
        self.is_in_line = False
        self._templates = templates
        self._window: i64 = window
        self._stride: i64 = stride

    def write_head(self, out: BytesWriter, stamp: bytes, content_bytes: i64) -> None:
        """Write what goes before the content of the next message."""
        raise NotImplementedError

    def room(self) -> i64:
        return self._window - self.sent + self.confirmed

    def publish(self, count: i64) -> None:
        out = BytesWriter()
        for _ in range(count):
            stamp = stamp_of(self.next_number)
            template = self._templates[self.next_number % len(self._templates)]
            self.write_head(out, stamp, template.size)
            template.write(out, stamp)
            self.next_number += self._stride
            self.sent += 1
            if len(out) >= _WRITE_BYTES:
                self.send(out.getvalue())
                out.truncate(0)
        if len(out):
            self.send(out.getvalue())


class Consumer(Endpoint):
    """Checks every delivery, and acknowledges each with a frame of its own."""

    def __init__(self, link: Link, ledger: Ledger) -> None:
        super().__init__(link, ledger.expected.body_bytes_min)
        self.ledger = ledger
        self.received: i64 = 0

    def take(self, data: bytes, start: i64, answers: BytesWriter) -> i64:
        """Act on what begins at `start`, and return its end, or `start` if it is incomplete."""
        raise NotImplementedError

    def accept(self, data: bytes, start: i64, body: i64, end: i64) -> None:
        self.ledger.accept(data, start, body, end)
        self.received += 1

    def digest(self, data: bytes) -> i64:
        answers = BytesWriter()
        start: i64 = 0
        while start < len(data):
            end = self.take(data, start, answers)
            if end == start:
                break
            start = end
        if len(answers):
            self.send(answers.getvalue())
        return start
