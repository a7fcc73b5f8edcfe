"""The check that exactly what was sent arrives."""

# Compiled by mypyc.

import time
from collections.abc import Iterable, Sequence
from typing import Final

from librt.strings import BytesWriter
from mypy_extensions import i64, u8

from bench.errors import VerificationError
from bench.generator.contents import STAMP, Content

_STAMP_BYTES: Final = 16
_DIGITS: Final = b"0123456789abcdef"
_ZERO: Final = 48
_A: Final = 97


def stamp_of(number: i64) -> bytes:
    """The number in 16 hexadecimal digits. Compiled, this is quicker than formatting."""
    out = BytesWriter()
    shift: i64 = 60
    while shift >= 0:
        out.append(u8(_DIGITS[number >> shift & 15]))
        shift -= 4
    return out.getvalue()


def _number_of(stamp: bytes) -> i64:
    number: i64 = 0
    for index in range(i64(len(stamp))):
        character: i64 = stamp[index]
        digit = character - _A + 10 if character >= _A else character - _ZERO
        if digit < 0 or digit > 15 or _DIGITS[digit] != character:
            raise VerificationError(f"corrupt: a body starts {stamp!r}")
        number = number << 4 | digit
    return number


def _occurs(stamp: bytes, times: i64, data: bytes, start: i64, end: i64) -> bool:
    for _ in range(times):
        start = data.find(stamp, start, end) + 1
        if not start:
            return False
    return True


class Expected:
    """A workload's contents in the form that is quickest to compare. All ledgers share one."""

    def __init__(self, contents: Sequence[Content]) -> None:
        self.tails = [content.body.removeprefix(STAMP) for content in contents]
        self.body_bytes_min: i64 = min([len(content.body) for content in contents])
        self.stamps_in_properties: i64 = contents[0].stamps_in_properties


class Ledger:
    """What one queue or subscription is due next. The first wrong message ends the run.

    Numbers are dealt into `stride` lanes, number n into lane n % stride, and a lane has one
    publisher. The queue must deliver each message of its own lanes once, and nothing else. Each
    lane must arrive in order, unless the queue is `shared` by several consumers.
    """

    def __init__(
        self, expected: Expected, lanes: Iterable[int] = (0,), stride: int = 1, shared: bool = False
    ) -> None:
        self.expected = expected
        self.arrivals: dict[int, float] | None = None  # When each number came, if that is wanted.
        self._stride: i64 = stride
        self._shared = shared
        self._due = {lane: lane for lane in lanes}
        self._early: set[int] = set()

    def accept(self, data: bytes, start: i64, body: i64, end: i64) -> None:
        """Check the message whose properties lie from `start` and whose body lies from `body`."""
        stamp = data[body : body + _STAMP_BYTES]
        number = _number_of(stamp)
        tails = self.expected.tails
        if data[body + _STAMP_BYTES : end] != tails[number % len(tails)]:
            raise VerificationError(f"corrupt: the body of message {number} was changed")
        if not _occurs(stamp, self.expected.stamps_in_properties, data, start, body):
            raise VerificationError(f"corrupt: the properties of message {number} were changed")
        self._tick_off(number)
        if self.arrivals is not None:
            self.arrivals[number] = time.perf_counter()

    def _tick_off(self, number: i64) -> None:
        lane = number % self._stride
        due: i64 = self._due.get(lane, -1)
        if number == due:
            due += self._stride
            while self._early and due in self._early:
                self._early.remove(due)
                due += self._stride
            self._due[lane] = due
        elif due < 0:
            raise VerificationError(f"misrouted: message {number} reached the wrong consumer")
        elif number < due or number in self._early:
            raise VerificationError(f"duplicated: message {number} arrived again")
        elif self._shared:
            self._early.add(number)
        else:
            raise VerificationError(f"lost or out of order: {number} arrived in place of {due}")
