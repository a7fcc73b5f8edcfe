"""Which of a log's messages one subscription still has to get."""

# Compiled by mypyc.

from collections.abc import Iterator
from typing import Any

from keepwhile.actors.link.commands import Start
from keepwhile.actors.model.ranges import RangeSet
from keepwhile.actors.model.vocabulary import LANE_SHIFT
from keepwhile.store.storage.structures import CursorState
from keepwhile.store.topics.log import VIEW, Entry, Log

# An entry, and the first position and the end of a part of it.
Run = tuple[Entry, int, int]

_DELIVERED_AHEAD_MAX = 8192


def skipped_by(log: Log, start: Start, now_ms: int, compacted: bool) -> RangeSet:
    """All that lies before a start, or is gone."""
    skipped = log.released.copy()
    if compacted:
        skipped.remove(0, log.state.compacted_to)
    for lane, end in log.ends.items():
        base = position = lane << LANE_SHIFT
        if start.at == "next":
            position = end
        elif start.at == "last":
            position = log.last_position(lane)
        elif start.at == "position" and start.value >> LANE_SHIFT == lane:
            position = min(start.value, end)
        elif start.at in ("time", "age"):
            time_ms = start.value if start.at == "time" else now_ms - start.value
            position = log.position_at_time(lane, time_ms)
        skipped.add(base, position)
    return skipped


def _forget(by_position: dict[int, Any], first: int, end: int) -> None:
    for position in range(first, end) if end - first < len(by_position) else list(by_position):
        if first <= position < end:
            by_position.pop(position, None)


class Cursor:
    """A position is acknowledged, held by a consumer, or ready. Gaps count as acknowledged."""

    __slots__ = (
        "_delivered_count",
        "acknowledged",
        "annotations",
        "compacted",
        "delivered",
        "log",
        "ready",
        "ready_bytes",
        "returned",
        "returns",
        "seen",
        "taken",
    )

    def __init__(self, log: Log, state: CursorState) -> None:
        self.log = log
        self.compacted = state.compacted
        self.returns = dict(state.returns)
        self.annotations = dict(state.annotations)  # What consumers added as they returned it.
        self.delivered = {mark >> LANE_SHIFT: mark for mark in state.delivered}
        self._delivered_count = 0
        self.seen = RangeSet()  # What may have been delivered before.
        for lane, mark in self.delivered.items():
            self.seen.add(lane << LANE_SHIFT, min(mark, log.ends.get(lane, 0)))
        self.returned = (
            self.seen.copy()
        )  # What a client had, even if its latest delivery is unseen.
        self.reset(RangeSet(state.acknowledged))

    def reset(self, acknowledged: RangeSet) -> None:
        log = self.log
        for first, end in log.released.ranges():
            acknowledged.add(max(first, log.state.compacted_to) if self.compacted else first, end)
        self.acknowledged = acknowledged
        self.taken = acknowledged.copy()  # Acknowledged or held.
        self.ready = self.ready_bytes = 0
        if len(acknowledged.bounds) <= 2 * len(log.lanes) and not self.compacted:
            # Usually little is acknowledged and not yet deleted, and that is quicker to count.
            self.ready, self.ready_bytes = log.count, log.size
            for first, end in acknowledged.ranges():
                self._count(first, end, -1)
        else:
            for lane, lane_end in log.ends.items():
                for first, end in acknowledged.gaps(lane << LANE_SHIFT, lane_end):
                    self._count(first, end, 1)

    def state(self, exact: bool = False) -> CursorState:
        """`exact` gives up the margin by which `delivered` runs ahead."""
        if exact:
            for lane in self.delivered:
                seen = self.seen.within(lane << LANE_SHIFT, self.log.ends[lane])
                self.delivered[lane] = seen[-1][1] if seen else lane << LANE_SHIFT
        marks, returns = tuple(self.delivered.values()), tuple(self.returns.items())
        annotations = tuple(self.annotations.items())
        return CursorState(self.acknowledged.bounds, marks, returns, self.compacted, annotations)

    # The log as this cursor sees it.

    def entry_at(self, position: int) -> Entry | None:
        log = self.log
        if self.compacted and position < log.state.compacted_to:
            if kept := log.entry_at(VIEW + position):
                return Entry(kept.first - VIEW, kept.time_ms, kept.batch, True)
            position = log.state.compacted_to
        return log.entry_at(position)

    def runs(self, first: int, end: int) -> Iterator[Run]:
        while first < end:
            raw = not self.compacted or first >= self.log.state.compacted_to
            entry = self.entry_at(first)
            if entry is None:
                return
            if not raw and entry.end > self.log.state.compacted_to:
                first = self.log.state.compacted_to
            if max(first, entry.first) >= end:
                return
            yield entry, max(first, entry.first), min(end, entry.end)
            first = entry.end

    def measure(self, first: int, end: int) -> tuple[int, int]:
        edge = self.log.state.compacted_to if self.compacted else 0
        if first >= edge:
            return self.log.measure(first, end)
        count, size = self.log.measure(VIEW + first, VIEW + min(end, edge))
        raw_count, raw_size = self.log.measure(edge, end)
        return count + raw_count, size + raw_size

    def _count(self, first: int, end: int, sign: int) -> int:
        count, size = self.measure(first, end)
        self.ready += sign * count
        self.ready_bytes += sign * size
        return count

    def head(self) -> Run | None:
        """The next ready messages, by priority and then by age."""
        for lane in self.log.lanes:
            if run := self.head_of(lane):
                return run
        return None

    def head_of(self, lane: int) -> Run | None:
        lane_end = self.log.ends[lane]
        while True:
            position, limit = self.taken.next_gap(lane << LANE_SHIFT)
            if position >= lane_end:
                return None
            limit = min(limit, lane_end)
            if self.compacted:
                run = next(self.runs(position, limit), None)
                first = run[1] if run else limit
            else:
                entry = self.log.entry_at(position)
                first = min(entry.first, limit) if entry else limit
                run = (entry, position, min(entry.end, limit)) if entry else None
            if first <= position:
                return run
            self.taken.add(position, first)
            self.acknowledged.add(position, first)
            self.seen.add(position, first)

    def ready_runs(self) -> Iterator[Run]:
        """All that is ready, in order. The caller may take each run before asking for the next."""
        for lane in self.log.lanes:
            position, limit = self.taken.next_gap(lane << LANE_SHIFT)
            while position < self.log.ends[lane]:
                limit = min(limit, self.log.ends[lane])
                yield from self.runs(position, limit)
                position, limit = self.taken.next_gap(limit)

    # Changes of state.

    def take(self, first: int, end: int, size: int) -> None:
        """Ready messages become held."""
        self.taken.add(first, end)
        self.ready -= end - first
        self.ready_bytes -= size

    def take_what_is_ready(self, first: int, end: int) -> tuple[list[tuple[int, int]], int]:
        """Returns the ranges that became held, and how many messages they have."""
        end = min(end, self.log.ends.get(first >> LANE_SHIFT, 0))
        ranges = self.taken.gaps(first, end)
        count = 0
        for low, high in ranges:
            count += self._count(low, high, -1)
            self.taken.add(low, high)
        return ranges, count

    def give_back(self, first: int, end: int) -> None:
        """Held messages become ready."""
        for low, high in self.acknowledged.gaps(first, end):
            self._count(low, high, 1)
            self.taken.remove(low, high)

    def acknowledge(self, first: int, end: int) -> None:
        """Held messages become acknowledged."""
        self.acknowledged.add(first, end)
        self.seen.add(first, end)  # Else each unread discard would leave a hole in it for good.
        if self.returned.bounds:
            self.returned.remove(first, end)
        if self.returns:
            _forget(self.returns, first, end)
        if self.annotations:
            _forget(self.annotations, first, end)

    def skip(self, first: int, end: int) -> int:
        """Acknowledges what is ready in a range, unread, and returns how many that was."""
        ranges, count = self.take_what_is_ready(first, end)
        for low, high in ranges:
            self.acknowledge(low, high)
        return count

    def note_delivery(self, first: int, end: int) -> bool:
        """Returns whether the cursor must be saved before these stored messages leave."""
        self._delivered_count += end - first
        lane = first >> LANE_SHIFT
        if end <= self.delivered.get(lane, 0):
            return False
        # The mark runs ahead of a busy consumer, so that most deliveries wait for no commit.
        self.delivered[lane] = end + min(self._delivered_count // 16, _DELIVERED_AHEAD_MAX)
        return True
