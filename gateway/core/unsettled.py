"""Delivery tags, for the protocols that number deliveries across several consumers."""

# Compiled by mypyc.

from bisect import bisect_right
from typing import Any

from keepwhile.actors.model.ranges import RangeSet
from keepwhile.actors.model.vocabulary import Outcome
from keepwhile.gateway.core.consumer import Consumer

# A consumer, and the first position and the end of what it holds.
Held = tuple[Consumer, int, int]


class Unsettled:
    """Maps rising tags to positions, one item per run of deliveries."""

    __slots__ = ("_firsts", "_runs", "_runs_to_sweep", "next_tag", "tags")

    def __init__(self, first_tag: int = 1) -> None:
        self.next_tag = first_tag
        self.tags = RangeSet()  # Those not yet settled.
        self._firsts: list[int] = []
        self._runs: list[tuple[int, Consumer, int]] = []  # End tag, consumer, position minus tag.
        self._runs_to_sweep = 64

    def skip(self, count: int) -> int:
        """Takes tags for deliveries that need no settling, and returns the first."""
        self.next_tag += count
        return self.next_tag - count

    def add(self, consumer: Consumer, position: int, count: int) -> int:
        """Takes tags for a run, and returns the first."""
        first = self.next_tag
        self.next_tag = end = first + count
        self.tags.add(first, end)
        if len(self._runs) >= self._runs_to_sweep:
            self._sweep()
        self._firsts.append(first)
        self._runs.append((end, consumer, position - first))
        return first

    def _sweep(self) -> None:
        pairs = zip(self._firsts, self._runs, strict=True)
        live = [(first, run) for first, run in pairs if self.tags.within(first, run[0])]
        self._firsts = [first for first, _ in live]
        self._runs = [run for _, run in live]
        self._runs_to_sweep = 2 * len(live) + 64

    def forget(self, consumer: Consumer) -> None:
        """Drops the tags of a consumer that has been closed."""
        for first, (end, holder, _) in zip(self._firsts, self._runs, strict=True):
            if holder is consumer:
                self.tags.remove(first, end)
        self._sweep()

    def take(self, first_tag: int, end_tag: int) -> list[Held]:
        """Removes the unsettled tags in a range, and returns what they stand for."""
        taken = []
        for low, high in self.tags.within(first_tag, end_tag):
            at = bisect_right(self._firsts, low) - 1
            while low < high:
                run_end, consumer, shift = self._runs[at]
                end = min(run_end, high)
                taken.append((consumer, low + shift, end + shift))
                low = end
                at += 1
        self.tags.remove(first_tag, end_tag)
        return taken

    def settle(
        self,
        first_tag: int,
        end_tag: int,
        outcome: Outcome = Outcome.ACK,
        annotations: dict[str, Any] | None = None,
    ) -> int:
        """Settles the unsettled tags in a range, and returns how many there were."""
        count = 0
        for consumer, first, end in self.take(first_tag, end_tag):
            consumer.settle(first, end, outcome, annotations)
            count += end - first
        return count
