"""The load test's messages, and the account of what became of each."""

import random
import struct
from bisect import bisect_right
from collections import Counter
from itertools import accumulate, chain, cycle
from operator import add

from keepwhile.actors.model.ranges import RangeSet

# A body is its id (the number of its stream, then its place there) and one of many random fillers.
ID_BYTES = 8
STREAM_SHIFT = 40
_FILLERS_MAX = 4093
_FILLER_BYTES_MAX = 16 * 1024 * 1024
_pack_id = struct.Struct(">Q").pack


class Ledger:
    def __init__(self, size: int) -> None:
        count = max(1, min(_FILLERS_MAX, _FILLER_BYTES_MAX // size))
        self._fillers = [random.randbytes(size - ID_BYTES) for _ in range(count)]
        self._sent = RangeSet()
        self._confirmed = RangeSet()
        self._seen = RangeSet()
        # Each stream has the first id of each of its batches, and when that was sent.
        self._batches: dict[int, tuple[list[int], list[float]]] = {}
        self._highest: dict[tuple[int, int], int] = {}
        self._latencies_us: Counter[int] = Counter()
        self.sent = self.confirmed = self.received = 0
        self.duplicated = self.corrupted = self.out_of_order = 0

    def bodies(self, first: int, count: int) -> list[bytes]:
        # These loops run in C, as the test must cost less than the broker on the same machine.
        at = first % len(self._fillers)
        fillers = chain(self._fillers[at : at + count], cycle(self._fillers))
        return list(map(add, map(_pack_id, range(first, first + count)), fillers))

    def note_sent(self, first: int, count: int, now: float) -> None:
        self.sent += count
        self._sent.add(first, first + count)
        firsts, times = self._batches.setdefault(first >> STREAM_SHIFT, ([], []))
        firsts.append(first)
        times.append(now)

    def note_confirmed(self, first: int, count: int) -> None:
        self.confirmed += count
        self._confirmed.add(first, first + count)

    def note_received(
        self, consumer: int, bodies: list[bytes], redelivered: bool, now: float
    ) -> None:
        """Compares every byte. A run of consecutive messages is one comparison of lists."""
        first, count = int.from_bytes(bodies[0][:ID_BYTES]), len(bodies)
        end = first + count
        plausible = int.from_bytes(bodies[-1][:ID_BYTES]) == end - 1
        if plausible and not self._sent.gaps(first, end) and bodies == self.bodies(first, count):
            self._note_run(consumer, first, end, redelivered, now)
        elif count == 1:
            self.corrupted += 1
        else:
            self.note_received(consumer, bodies[: count // 2], redelivered, now)
            self.note_received(consumer, bodies[count // 2 :], redelivered, now)

    def _note_run(self, consumer: int, first: int, end: int, redelivered: bool, now: float) -> None:
        stream = first >> STREAM_SHIFT
        highest = self._highest.get((consumer, stream), 0)
        self._highest[consumer, stream] = max(highest, end)
        firsts, times = self._batches[stream]
        self.duplicated += end - first
        for low, high in self._seen.gaps(first, end):
            self.received += high - low
            self.duplicated -= high - low
            if low < highest and not redelivered:
                self.out_of_order += high - low
            while low < high:
                after = bisect_right(firsts, low)
                stop = min(high, firsts[after]) if after < len(firsts) else high
                self._latencies_us[int((now - times[after - 1]) * 1e6)] += stop - low
                low = stop
        self._seen.add(first, end)

    @property
    def lost(self) -> int:
        """Messages that were confirmed and have not been received."""
        ranges = self._confirmed.ranges()
        return sum(high - low for each in ranges for low, high in self._seen.gaps(*each))

    def latency_ms(self, fraction: float) -> float | None:
        """The time from sending to receiving that this share of the messages stayed within."""
        if not self.received:
            return None
        values = sorted(self._latencies_us)
        totals = list(accumulate(self._latencies_us[value] for value in values))
        return values[min(bisect_right(totals, fraction * totals[-1]), len(values) - 1)] / 1000
