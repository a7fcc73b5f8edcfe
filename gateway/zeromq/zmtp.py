"""The ROUTER's side of ZMTP 3 (ZeroMQ RFCs 23 and 37), without I/O.

The gateway speaks it itself because a libzmq ROUTER cannot be bounded: it allocates whatever a
stranger declares up to MAXMSGSIZE, buffers multipart messages without limit, and can neither
pause nor hang up on one peer. On an ordinary connection all the core's limits apply instead.
"""

from collections.abc import Callable
from typing import Protocol

from keepwhile.actors.model.vocabulary import Code, Refused

MORE, LONG, COMMAND = 1, 2, 4
GREETING_BYTES = 64


def greeting(mechanism: bytes) -> bytes:
    return b"\xff\0\0\0\0\0\0\0\x01\x7f\x03\x01" + mechanism.ljust(52, b"\0")


def frame_head(size: int, flags: int = 0) -> bytes:
    return b"%c%c" % (flags, size) if size < 256 else b"%c%b" % (flags | LONG, size.to_bytes(8))


def socket_type(kind: bytes) -> bytes:
    return b"\x0bSocket-Type%b%b" % (len(kind).to_bytes(4), kind)


_MECHANISM = slice(12, 32)
_PING_CONTEXT = slice(7, 23)
# More than encryption adds to a frame.
_OVERHEAD_BYTES_MAX = 64

Write = Callable[[bytes], None]

METADATA = socket_type(b"ROUTER")


def frame(body: bytes, flags: int = 0) -> bytes:
    return frame_head(len(body), flags) + body


def malformed(text: str) -> Refused:
    return Refused(Code.MALFORMED, text)


def check_metadata(metadata: bytes) -> None:
    found = {}
    at = 0
    while at < len(metadata):
        name_end = at + 1 + metadata[at]
        end = name_end + 4 + int.from_bytes(metadata[name_end : name_end + 4])
        if end > len(metadata):
            raise malformed("the ZMTP handshake has a truncated property")
        found[metadata[at + 1 : name_end].lower()] = metadata[name_end + 4 : end]
        at = end
    if found.get(b"socket-type") != b"DEALER":
        raise malformed("this port is for DEALER sockets only")


class Mechanism(Protocol):
    name: bytes

    def shake(self, command: bytes, write: Write) -> bool:
        """Takes one command of the handshake, and returns whether that is complete."""

    def seal(self, body: bytes, flags: int) -> bytes:
        """The whole frame to send."""

    def open(self, body: memoryview, flags: int) -> tuple[memoryview, int]:
        """What a frame that was received holds, and its flags."""


class Null:
    name = b"NULL"

    def shake(self, command: bytes, write: Write) -> bool:
        if not command.startswith(b"\x05READY"):
            raise malformed("expected the ZMTP command READY")
        write(frame(b"\x05READY" + METADATA, COMMAND))
        check_metadata(command[6:])
        return True

    def seal(self, body: bytes, flags: int) -> bytes:
        return frame(body, flags)

    def open(self, body: memoryview, flags: int) -> tuple[memoryview, int]:
        return body, flags


class Stream:
    """Turns a connection's bytes into messages of one frame each."""

    __slots__ = ("_greeted", "_mechanism", "_write", "frame_bytes_max", "ready", "wanted")

    def __init__(self, mechanism: Mechanism, write: Write, frame_bytes_max: int) -> None:
        self.frame_bytes_max = frame_bytes_max
        self.ready = False
        self.wanted = 0
        self._mechanism = mechanism
        self._write = write
        self._greeted = False

    def greet(self) -> None:
        name = self._mechanism.name
        # The byte after the name says "as server", which NULL must leave at 0.
        self._write(greeting(name if name == Null.name else name.ljust(20, b"\0") + b"\x01"))

    def send(self, message: bytes) -> None:
        self._write(self._mechanism.seal(message, 0))

    def read(self, data: bytes, at: int) -> tuple[memoryview | None, int]:
        """Takes one frame, and returns its message, if it is one, and where it ended.

        If that is still `at`, the frame is incomplete, and needs `wanted` bytes in all.
        """
        self.wanted = 0
        if not self._greeted:
            return None, at + self._read_greeting(data[at : at + GREETING_BYTES])
        flags = data[at]
        if flags > MORE | LONG | COMMAND:
            raise malformed(f"invalid ZMTP frame flags {flags:#04x}")
        start = at + (9 if flags & LONG else 2)
        if start > len(data):
            return None, at
        size = int.from_bytes(data[at + 1 : start])
        if size > self.frame_bytes_max + _OVERHEAD_BYTES_MAX:
            text = f"a frame of {size} bytes is larger than the limit of {self.frame_bytes_max}"
            raise Refused(Code.TOO_LARGE, text)
        end = start + size
        if end > len(data):
            self.wanted = end - at
            return None, at
        if not self.ready:
            self.ready = self._mechanism.shake(data[start:end], self._write)
            return None, end
        body, flags = self._mechanism.open(memoryview(data)[start:end], flags)
        if flags & MORE:
            raise malformed("a message is one frame, but this one has several")
        if not flags & COMMAND:
            return body, end
        if bytes(body[:5]) == b"\x04PING":
            self._write(self._mechanism.seal(b"\x04PONG" + body[_PING_CONTEXT], COMMAND))
        return None, end

    def _read_greeting(self, received: bytes) -> int:
        if received[0] != 0xFF or (len(received) > 10 and received[10] < 3):
            raise malformed("this port speaks ZeroMQ (ZMTP 3), and the client does not")
        if len(received) < GREETING_BYTES:
            return 0
        theirs, ours = received[_MECHANISM].rstrip(b"\0"), self._mechanism.name
        if theirs != ours:
            text = (
                f"this port takes the mechanism {ours.decode()}, not {theirs.decode('latin-1')!r}"
            )
            raise Refused(Code.LOGIN_FAILED, text)
        self._greeted = True
        return GREETING_BYTES
