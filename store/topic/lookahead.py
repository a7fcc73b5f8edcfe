"""Finds each key's newest message, so that compaction writes no older one to the view."""

from collections.abc import Iterator

from keepwhile.store.topic.entries import Span
from keepwhile.store.topic.log import Log

MESSAGES_READ_PER_STEP = 2000
MESSAGES_WRITTEN_PER_STEP = 200
BYTES_PER_STEP = 2 * 1024 * 1024
_KEYS_MAX = 50_000


class Lookahead:
    """Of one compaction. It is not stored: after a load, the next one starts at the view's edge."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self.goal = log.ends.get(0, 0)
        self.looked_to = log.state.compacted_to
        self.newest: dict[str | None, int] = {}  # The positions of durable messages before that.

    @property
    def looking(self) -> bool:
        return self.looked_to < self.goal and len(self.newest) < _KEYS_MAX

    def step(self) -> None:
        count = size = 0
        for entry, first, end in unreleased(self._log, self.looked_to, self.goal):
            # A crash can take a transient message, and then the one before it must be there.
            for position in range(first, end) if entry.durable else ():
                if facts := entry.facts_at(position):
                    self.newest[facts.key] = position
            count += end - first
            size += entry.size(first, end)
            if count >= MESSAGES_READ_PER_STEP or size >= BYTES_PER_STEP:
                self.looked_to = end
                self._log.uncache(0, end)
                return
        self.looked_to = self.goal


def unreleased(log: Log, first: int, end: int) -> Iterator[Span]:
    """In pieces, so that a step can end within a long entry."""
    for gap in log.released.gaps(first, end):
        for entry, low, high in log.spans(*gap):
            for start in range(low, high, MESSAGES_WRITTEN_PER_STEP):
                yield entry, start, min(start + MESSAGES_WRITTEN_PER_STEP, high)
