"""ZeroMQ's wire protocol (ZMTP 3, mechanism NULL) on a Unix socket, for links within a machine.

libzmq hands each message to an I/O thread at both ends, which made a round trip five times as slow
as the socket itself. This is the same protocol without those threads, and talks to libzmq too.
"""

# Compiled by mypyc.

import asyncio
import itertools
import socket
from collections import deque
from collections.abc import Callable, Sequence

from keepwhile.actors.link.frames import Buffer

MORE, LONG, COMMAND = 1, 2, 4
GREETING_BYTES = 64

_SOCKET_BUFFER_BYTES = 4 * 1024 * 1024
_CHUNK_BYTES = 64 * 1024
_BUFFERS_PER_SEND_MAX = 512
_RECONNECT_SECONDS = 0.025
_READS_PER_TURN_MAX = 16


def greeting(mechanism: bytes) -> bytes:
    return b"\xff\0\0\0\0\0\0\0\x01\x7f\x03\x01" + mechanism.ljust(52, b"\0")


def frame_head(size: int, flags: int = 0) -> bytes:
    return b"%c%c" % (flags, size) if size < 256 else b"%c%b" % (flags | LONG, size.to_bytes(8))


def socket_type(kind: bytes) -> bytes:
    return b"\x0bSocket-Type%b%b" % (len(kind).to_bytes(4), kind)


class Pipe:
    """One connection. `receive` and `flush` raise OSError once it has ended."""

    def __init__(self, connected: socket.socket, kind: bytes) -> None:
        connected.setblocking(False)
        connected.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER_BYTES)
        self.socket = connected
        self.descriptor = connected.fileno()
        self.drained = True  # Whether the last read took all that was there.
        ready = b"\x05READY" + socket_type(kind)
        self.unsent: deque[Buffer] = deque(
            [greeting(b"NULL"), frame_head(len(ready), COMMAND), ready]
        )
        self._greeting_left = GREETING_BYTES
        self._head = b""  # The start of a frame's head.
        self._parts: list[Buffer] = []
        # A part that spans reads is received straight into its own buffer.
        self._large: memoryview | None = None
        self._filled = self._flags = 0

    def queue(self, parts: Sequence[Buffer]) -> None:
        for part in parts[:-1]:
            self.unsent += (frame_head(len(part), MORE), part)
        self.unsent += (frame_head(len(parts[-1])), parts[-1])

    def flush(self) -> bool:
        """Returns whether all has been sent."""
        unsent = self.unsent
        while unsent:
            try:
                sent = self.socket.sendmsg(itertools.islice(unsent, _BUFFERS_PER_SEND_MAX))
            except BlockingIOError:
                return False
            while unsent and len(unsent[0]) <= sent:
                sent -= len(unsent.popleft())
            if sent:
                unsent[0] = memoryview(unsent[0])[sent:]
        return True

    def receive(self) -> list[list[Buffer]]:
        """Reads once, and returns the messages that this completes."""
        messages: list[list[Buffer]] = []
        large = self._large
        try:
            if large is None:
                data = self.socket.recv(_CHUNK_BYTES)
                count, self.drained = len(data), len(data) < _CHUNK_BYTES
                self._split(self._head + data if self._head else data, messages)
            else:
                count = self.socket.recv_into(large[self._filled :])
                self._filled += count
                self.drained = self._filled < len(large)
                if not self.drained:
                    self._large = None
                    self._add(large, self._flags, messages)
        except BlockingIOError:
            self.drained = True
            return messages
        if not count:
            raise ConnectionResetError
        return messages

    def _split(self, data: bytes, messages: list[list[Buffer]]) -> None:
        at, size = min(self._greeting_left, len(data)), len(data)
        self._greeting_left -= at
        while at < size:
            flags = data[at]
            start = at + (9 if flags & LONG else 2)
            if start > size:
                break
            end = start + int.from_bytes(data[at + 1 : start])
            if end > size:
                self._large = memoryview(bytearray(end - start))
                self._filled, self._flags = size - start, flags
                self._large[: self._filled] = memoryview(data)[start:]
            else:
                self._add(data[start:end], flags, messages)
            at = end
        self._head = data[at:]

    def _add(self, part: Buffer, flags: int, messages: list[list[Buffer]]) -> None:
        if not flags & COMMAND:
            self._parts.append(part)
            if not flags & MORE:
                messages.append(self._parts)
                self._parts = []


class PipeDialer:
    """One connection to a store, on the running event loop. An empty message tells of its end."""

    def __init__(self, endpoint: str, on_message: Callable[[list[Buffer]], None]) -> None:
        self._path = endpoint.removeprefix("ipc://")
        self._on_message = on_message
        self._loop = asyncio.get_running_loop()
        self._pipe: Pipe | None = None
        self._hello: Sequence[Buffer] | None = None
        self._writing = False
        self._retry: asyncio.Handle = self._loop.call_soon(self._connect)

    def _connect(self) -> None:
        connecting = socket.socket(socket.AF_UNIX)
        connecting.setblocking(False)
        try:
            connecting.connect(self._path)
        except OSError:
            connecting.close()
            self._retry = self._loop.call_later(_RECONNECT_SECONDS, self._connect)
            return
        self._pipe = Pipe(connecting, b"DEALER")
        self._loop.add_reader(self._pipe.descriptor, self._read)
        if self._hello is not None:
            self.send(self._hello)

    def send(self, parts: Sequence[Buffer]) -> None:
        if self._pipe is None:
            self._hello = parts  # A link sends nothing else before it is answered.
            return
        self._pipe.queue(parts)
        if not self._writing:
            self._write()

    def _write(self) -> None:
        pipe = self._pipe
        if pipe is None:
            return
        try:
            writing = not pipe.flush()
        except OSError:  # The reader finds the end too, after whatever came before it.
            pipe.unsent.clear()
            writing = False
        if writing and not self._writing:
            self._loop.add_writer(pipe.descriptor, self._write)
        elif self._writing and not writing:
            self._loop.remove_writer(pipe.descriptor)
        self._writing = writing

    def _read(self) -> None:
        for _ in range(_READS_PER_TURN_MAX):
            pipe = self._pipe
            if pipe is None:
                return
            try:
                messages = pipe.receive()
            except OSError:
                self.close()
                self._on_message([])
                return
            for message in messages:
                if self._pipe is not None:
                    self._on_message(message)
            if pipe.drained:
                return

    def close(self) -> None:
        self._retry.cancel()
        pipe, self._pipe = self._pipe, None
        if pipe is not None:
            self._loop.remove_reader(pipe.descriptor)
            self._loop.remove_writer(pipe.descriptor)
            pipe.socket.close()
