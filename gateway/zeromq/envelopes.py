"""What the frames hold: numbered requests from the client, and answers and notices to it."""

from typing import Any

from msgspec import Raw, Struct, msgpack

from keepwhile.actors.model import native
from keepwhile.actors.model.vocabulary import Code, Refused
from keepwhile.gateway.zeromq.errors import UNDECODABLE, complaint, malformed
from keepwhile.gateway.zeromq.wire import Stream


class Envelope(Struct):
    """What every request of every version has."""

    op: str
    n: int
    version: int = native.VERSION


_decode_request = msgpack.Decoder(native.AnyRequest).decode
_decode_envelope = msgpack.Decoder(Envelope).decode
_encode = msgpack.Encoder().encode


def read_envelope(frame: memoryview) -> Envelope:
    try:
        return _decode_envelope(frame)
    except UNDECODABLE as error:
        raise malformed(f"expected a msgpack map with 'op' and 'n': {complaint(error)}") from None


def read_request(frame: memoryview) -> native.Request[Any]:
    try:
        request: native.Request[Any] = _decode_request(frame)
    except UNDECODABLE as error:
        raise Refused(Code.INVALID, f"invalid request: {complaint(error)}") from None
    return request


class Replies:
    """Writes all that the broker says to one client."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def send(self, notice: native.Notice) -> None:
        self._stream.send(_encode(notice))

    def answer(self, number: int, result: Any = None) -> None:
        self.send(native.Ok(number, Raw(_encode(result))))

    def refuse(self, number: int, error: Refused) -> None:
        self.send(native.Error(number, native.Fault.of(error)))
