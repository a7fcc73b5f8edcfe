"""How frames and commands are encoded on a link."""

# Compiled by mypyc.

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Final, get_args

from msgspec import Raw, Struct, msgpack

from keepwhile.actors.link.commands import COMMANDS, Command
from keepwhile.actors.link.frames import Buffer, Echoes, Hello, Notices, Reset, Turn
from keepwhile.actors.model.messages import Bodies, decoder

# Bodies of this size ride as ZeroMQ frames of their own, which are not copied.
_OWN_FRAME_BYTES: Final = 32 * 1024
_NO_PARTS: Final[Iterator[Buffer]] = iter(())


class Codec:
    """Encodes and decodes, moving large bodies to and from extra frames.

    In their place stands 0, or the number of the receiver's own unanswered publish that has them.
    So a message that is delivered through the gateway that it came from does not travel back.
    """

    def __init__(self, bodies_sent: Callable[[int], Buffer] | None = None) -> None:
        self._bodies_sent = bodies_sent
        self._echoes: Echoes = {}
        self._outgoing: list[Buffer] = []
        self._incoming: Iterator[Buffer] = _NO_PARTS
        self._encode = msgpack.Encoder(enc_hook=self._detach).encode
        any_command = functools.reduce(operator.or_, COMMANDS)
        self._command: msgpack.Decoder[Any] = msgpack.Decoder(any_command, dec_hook=self._attach)
        self._up = msgpack.Decoder(Hello | Turn)
        self._down = msgpack.Decoder(Notices | Reset, dec_hook=self._attach)

    def _detach(self, value: Any) -> Buffer | int:
        if not isinstance(value, Bodies):
            raise NotImplementedError(f"cannot encode {type(value).__name__}")
        if len(value.data) < _OWN_FRAME_BYTES:
            return value.data
        if value in self._echoes:
            return self._echoes[value]
        self._outgoing.append(value.data)
        return 0

    def _attach(self, _type: type, value: Any) -> Bodies:
        if isinstance(value, bytes):
            return Bodies(value)
        if value and self._bodies_sent is not None:
            return Bodies(self._bodies_sent(value))
        return Bodies(next(self._incoming))

    def encode(self, value: Struct) -> list[Buffer]:
        parts: list[Buffer] = [b""]
        self._outgoing = parts
        parts[0] = self._encode(value)
        return parts

    def encode_down(self, frame: Notices | Reset, echoes: Echoes) -> list[Buffer]:
        self._echoes = echoes
        return self.encode(frame)

    def decode_up(self, part: Buffer) -> Hello | Turn:
        frame: Hello | Turn = self._up.decode(part)
        return frame

    def decode_command(self, raw: Raw, extra: Sequence[Buffer]) -> Command[Any]:
        self._incoming = iter(extra) if extra else _NO_PARTS
        command: Command[Any] = self._command.decode(raw)
        return command

    def decode_down(self, parts: Sequence[Buffer]) -> Notices | Reset:
        self._incoming = iter(parts[1:])
        frame: Notices | Reset = self._down.decode(parts[0])
        return frame


@functools.cache
def result_decoder(command: type) -> Callable[[Raw], Any]:
    """Decodes the R of a `Command[R]`."""
    (result,) = get_args(command.__orig_bases__[0])  # type: ignore[attr-defined]
    return decoder(result).decode
