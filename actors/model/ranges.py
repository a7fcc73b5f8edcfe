"""A set of integers held as ranges, so that a run of messages costs as much as one."""

# Compiled by mypyc.

from bisect import bisect_left, bisect_right
from collections.abc import Iterable

Range = tuple[int, int]  # The first member, and one past the last.

ENDLESS = (1 << 63) - 1


class RangeSet:
    __slots__ = ("bounds",)

    def __init__(self, bounds: Iterable[int] = ()) -> None:
        # Sorted. A range starts at each even index and ends at the odd one after it.
        self.bounds: list[int] = list(bounds)

    def __bool__(self) -> bool:
        return bool(self.bounds)

    def __contains__(self, member: int) -> bool:
        return self._rank(member) & 1 == 1

    def _rank(self, position: int) -> int:
        """How many bounds are at or below a position. Most sets are one range, or none."""
        bounds = self.bounds
        if len(bounds) > 2:
            return bisect_right(bounds, position)
        return 0 if not bounds or position < bounds[0] else 1 if position < bounds[1] else 2

    def copy(self) -> "RangeSet":
        return RangeSet(self.bounds)

    def count(self) -> int:
        return sum(self.bounds[1::2]) - sum(self.bounds[::2])

    def ranges(self) -> list[Range]:
        return list(zip(self.bounds[::2], self.bounds[1::2], strict=True))

    def add(self, first: int, end: int) -> None:
        if first >= end:
            return
        # Positions mostly come and go in order, which needs no search.
        bounds = self.bounds
        if not bounds or first > bounds[-1]:
            bounds.append(first)
            bounds.append(end)
        elif first >= bounds[-2]:
            bounds[-1] = max(end, bounds[-1])
        else:
            self._paint(first, end, 0)

    def remove(self, first: int, end: int) -> None:
        bounds = self.bounds
        if first >= end or not bounds:
            return
        if first <= bounds[0] and end >= bounds[-1]:
            bounds.clear()
        elif first == bounds[0] and end < bounds[1]:
            bounds[0] = end
        else:
            self._paint(first, end, 1)

    def _paint(self, first: int, end: int, parity: int) -> None:
        bounds = self.bounds
        low = bisect_left(bounds, first)
        high = bisect_right(bounds, end, low)
        if low & 1 == parity:
            bounds[low:high] = (first, end) if high & 1 == parity else (first,)
        else:
            bounds[low:high] = (end,) if high & 1 == parity else ()

    def within(self, first: int, end: int) -> list[Range]:
        """The members between `first` and `end`."""
        return self._clip(first, end, 1)

    def gaps(self, first: int, end: int) -> list[Range]:
        """What lies between `first` and `end` and is no member."""
        return self._clip(first, end, 0)

    def _clip(self, first: int, end: int, parity: int) -> list[Range]:
        if first >= end:
            return []
        bounds = self.bounds
        low = self._rank(first)
        high = low if low == len(bounds) or end <= bounds[low] else bisect_left(bounds, end, low)
        if low == high:
            return [(first, end)] if low & 1 == parity else []
        edges = [first, *bounds[low:high], end]
        if low & 1 != parity:
            del edges[0]
        return list(zip(edges[::2], edges[1::2], strict=False))

    def next_gap(self, position: int) -> Range:
        """The first run of non-members at or after `position`."""
        bounds = self.bounds
        index = self._rank(position)
        if index & 1:
            position = bounds[index]
            index += 1
        return position, bounds[index] if index < len(bounds) else ENDLESS

    def run_at(self, position: int) -> tuple[bool, int]:
        """Whether `position` is a member, and where that stops being so."""
        bounds = self.bounds
        index = self._rank(position)
        return index & 1 == 1, bounds[index] if index < len(bounds) else ENDLESS

    def around(self, member: int) -> Range:
        """The whole range that holds `member`."""
        index = bisect_right(self.bounds, member)
        return self.bounds[index - 1], self.bounds[index]
