"""The ROUTER's side of ZMTP 3 (ZeroMQ RFCs 23 and 37), without I/O.

The gateway speaks it itself because a libzmq ROUTER cannot be bounded: it allocates whatever a
stranger declares up to MAXMSGSIZE, buffers multipart messages without limit, and can neither
pause nor hang up on one peer. On an ordinary connection all the core's limits apply instead.

Each side sends a greeting, then the commands of its mechanism's handshake, and then frames.

    greeting   0xFF | padding | 0x7F | major | minor | mechanism | as server | zeros
    bytes       1   |    8    |  1   |   1   |   1   |    20     |     1     |  31

    frame      flags: MORE, LONG, COMMAND | size                | body
    bytes       1                         | 1, or 8 with LONG   | size
"""

# Compiled by mypyc.

from typing import Final

from mypy_extensions import mypyc_attr

from keepwhile.actors.model.vocabulary import Code, Refused
from keepwhile.gateway.core.output import Output
from keepwhile.gateway.zeromq.errors import malformed

MORE: Final = 1
LONG: Final = 2
COMMAND: Final = 4
METADATA: Final = b"\x0bSocket-Type\0\0\0\x06ROUTER"

_SIGNATURE_AND_VERSION: Final = b"\xff\0\0\0\0\0\0\0\x01\x7f\x03\x01"
_GREETING_BYTES: Final = 64
# This is more than encryption adds to a frame.
_OVERHEAD_BYTES_MAX: Final = 64


def frame_head(size: int, flags: int) -> bytes:
    return bytes((flags, size)) if size < 256 else bytes((flags | LONG,)) + size.to_bytes(8)


def frame(body: bytes, flags: int = 0) -> bytes:
    return frame_head(len(body), flags) + body


def check_metadata(metadata: bytes) -> None:
    """Each property is a name behind one length byte, and a value behind four."""
    found: dict[bytes, bytes] = {}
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


@mypyc_attr(allow_interpreted_subclasses=True)
class Mechanism:
    """The security mechanism NULL, which hides nothing. CURVE overrides all its methods."""

    def name(self) -> bytes:
        return b"NULL"

    def shake(self, command: bytes, output: Output) -> bool:
        """Takes one command of the handshake, and returns whether that is complete."""
        if not command.startswith(b"\x05READY"):
            raise malformed("expected the ZMTP command READY")
        output.write(frame(b"\x05READY" + METADATA, COMMAND))
        check_metadata(command[6:])
        return True

    def seal(self, body: bytes, flags: int) -> tuple[bytes, int]:
        """Returns the body and flags that go on the wire for these."""
        return body, flags

    def open(self, body: memoryview, flags: int) -> tuple[memoryview, int]:
        """Undoes the client's `seal`."""
        return body, flags


class Stream:
    """Turns a connection's bytes into messages of one frame each, and back.

    No frame is buffered before its size has been checked, and no message passes before `ready`.
    """

    def __init__(self, mechanism: Mechanism, output: Output, frame_bytes_max: int) -> None:
        self.mechanism = mechanism
        self.frame_bytes_max = frame_bytes_max
        self.ready = False
        self.wanted = 0
        self._output = output
        self._greeted = False
        self._knows_pong = False

    def greet(self) -> None:
        name = self.mechanism.name()
        as_server = b"\0" if name == b"NULL" else b"\1"
        self._output.write(_SIGNATURE_AND_VERSION + name.ljust(20, b"\0") + as_server + bytes(31))

    def send(self, message: bytes, flags: int = 0) -> None:
        body, flags = self.mechanism.seal(message, flags)
        self._output.write(frame_head(len(body), flags))
        self._output.write(body)

    def pong(self, context: bytes = b"") -> None:
        if self.ready and self._knows_pong:
            self.send(b"\x04PONG" + context, COMMAND)

    def read(self, data: bytes, at: int) -> tuple[memoryview | None, int]:
        """Takes one frame, and returns its message, if it is one, and where it ended.

        If that is still `at`, the frame is incomplete, and needs `wanted` bytes in all.
        """
        self.wanted = 0
        if not self._greeted:
            return None, at + self._read_greeting(data[at : at + _GREETING_BYTES])
        flags = data[at]
        if flags > MORE | LONG | COMMAND:
            raise malformed(f"invalid ZMTP frame flags {flags:#04x}")
        start = at + (9 if flags & LONG else 2)
        if start > len(data):
            return None, at
        size = int.from_bytes(data[at + 1 : start]) if flags & LONG else data[at + 1]
        if size > self.frame_bytes_max + _OVERHEAD_BYTES_MAX:
            text = f"a frame of {size} bytes is larger than the limit of {self.frame_bytes_max}"
            raise Refused(Code.TOO_LARGE, text)
        end = start + size
        if end > len(data):
            self.wanted = end - at
            return None, at
        if not self.ready:
            self.ready = self.mechanism.shake(data[start:end], self._output)
            return None, end
        body, flags = self.mechanism.open(memoryview(data)[start:end], flags)
        if flags & MORE:
            raise malformed("a message is one frame, but this one has several")
        if not flags & COMMAND:
            return body, end
        if bytes(body[:5]) == b"\x04PING":
            self._knows_pong = True
            # Two bytes of time to live come before the context, which has at most 16.
            self.pong(bytes(body[7:23]))
        return None, end

    def _read_greeting(self, received: bytes) -> int:
        if received[0] != 0xFF or (len(received) > 10 and received[10] < 3):
            raise malformed("this port speaks ZeroMQ (ZMTP 3), and the client does not")
        if len(received) < _GREETING_BYTES:
            return 0
        theirs, ours = received[12:32].rstrip(b"\0"), self.mechanism.name()
        if theirs != ours:
            text = f"this port takes the mechanism {ours.decode()}"
            raise Refused(Code.LOGIN_FAILED, f"{text}, not {theirs.decode('latin-1')!r}")
        self._greeted = True
        self._knows_pong = received[10] > 3 or received[11] > 0  # It came with ZMTP 3.1.
        return _GREETING_BYTES
