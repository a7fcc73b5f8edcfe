"""Long messages between hosts, cut into pieces.

libzmq buffers a whole frame before it looks at it, even from a peer that has shown no key. Since
no frame between hosts is longer than a piece, a store can refuse every longer one. Pieces also
show that a slow link is alive. A long message travels as these messages:

    [empty][the sizes of its parts, in msgpack]    [piece]    [piece]    ...
"""

# Compiled by mypyc.

from collections.abc import Iterator, Sequence
from contextlib import suppress

from msgspec import DecodeError, msgpack

from keepwhile.actors.link.frames import Buffer

PIECE_BYTES = 64 * 1024


def cut(parts: Sequence[Buffer]) -> Iterator[Sequence[Buffer]]:
    """Yields the messages to send in place of one."""
    sizes = [len(part) for part in parts]
    if sum(sizes) <= PIECE_BYTES:
        yield parts
        return
    yield [b"", msgpack.encode(sizes)]
    for part in parts:
        for start in range(0, len(part), PIECE_BYTES):
            yield [memoryview(part)[start : start + PIECE_BYTES]]


def _announced_sizes(message: list[Buffer]) -> list[int]:
    if len(message) == 2 and not message[0]:
        with suppress(DecodeError):  # The link refuses it as a frame that it cannot read.
            return msgpack.decode(message[1], type=list[int])
    return []


class Joiner:
    """Undoes `cut` for the messages of one connection."""

    def __init__(self) -> None:
        self._sizes: list[int] = []  # These parts are not whole yet, and the next is last.
        self._parts: list[Buffer] = []
        self._part = bytearray()

    def add(self, message: list[Buffer]) -> list[Buffer] | None:
        """Returns the original message once it is whole."""
        if self._sizes:
            self._part += message[0]
        elif sizes := _announced_sizes(message):
            self._sizes = sizes[::-1]
        else:
            return message
        while self._sizes and len(self._part) >= self._sizes[-1]:
            self._sizes.pop()
            self._parts.append(memoryview(self._part))
            self._part = bytearray()
        if self._sizes:
            return None
        parts, self._parts = self._parts, []
        return parts
