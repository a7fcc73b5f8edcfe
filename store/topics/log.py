"""A topic's messages: entries on disk, and those in memory, which are a cache or transient."""

# Compiled by mypyc.

import functools
from bisect import bisect_left, bisect_right
from collections.abc import Iterator

from keepwhile.actors.model.messages import Batch, Facts, Messages
from keepwhile.actors.model.ranges import RangeSet
from keepwhile.actors.model.vocabulary import LANE_SHIFT, OFFSET_MASK
from keepwhile.store.disk import Disk, Key, read_entry
from keepwhile.store.storage import Damaged, IndexRow
from keepwhile.store.storage.structures import VIEW as VIEW
from keepwhile.store.storage.structures import VIEW_LANE, LogState

_POSITIONS_RESERVED = 1 << 20
_READ_AHEAD_ROWS = 256
_READ_AHEAD_BYTES = 256 * 1024


class Entry:
    __slots__ = ("batch", "end", "first", "stored", "time_ms", "weight")

    def __init__(self, first: int, time_ms: int, batch: Batch, stored: bool) -> None:
        self.first = first
        self.end = first + batch.count
        self.time_ms = time_ms
        self.batch = batch
        self.weight = batch.weight
        self.stored = stored

    def facts(self) -> list[Facts | None] | None:
        return _facts(self) if self.batch.has_facts else None

    def messages(self, first: int, end: int) -> Messages:
        whole = self.batch.unpack() if self.batch.count == 1 else _unpacked(self)
        return whole.slice(first - self.first, end - self.first)

    def slice(self, first: int, end: int) -> Batch:
        return self.batch if end - first == self.batch.count else self.messages(first, end).pack()

    def size(self, first: int, end: int) -> int:
        if end - first == self.batch.count:
            return self.batch.size
        return sum(map(len, _unpacked(self).bodies[first - self.first : end - self.first]))


# An entry that is consumed bit by bit is unpacked once.
@functools.lru_cache(32)
def _unpacked(entry: Entry) -> Messages:
    return entry.batch.unpack()


@functools.lru_cache(32)
def _facts(entry: Entry) -> list[Facts | None] | None:
    return entry.batch.read_head().facts


def forget_unpacked() -> None:
    _unpacked.cache_clear()
    _facts.cache_clear()


class Memory:
    """The byte budget that all logs share."""

    def __init__(self, budget_bytes: int) -> None:
        self.budget_bytes = budget_bytes
        self.used_bytes = 0
        self.squeezed = False  # Set to have all of it freed once.
        self.unanswered: list[Entry] = []  # The transient entries of this turn.


class Log:
    __slots__ = (
        "_disk",
        "_entries",
        "_entry_ends",
        "_memory",
        "_stored_ends",
        "cached_bytes",
        "ceilings",
        "count",
        "ends",
        "lanes",
        "released",
        "size",
        "state",
        "topic",
        "transient_bytes",
    )

    def __init__(self, topic: int, disk: Disk, memory: Memory) -> None:
        self.topic = topic
        self._disk = disk
        self._memory = memory
        self.state: LogState = disk.get(topic, Key.STATE, LogState) or LogState()
        self.released = RangeSet(self.state.released)
        self.ceilings = {ceiling >> LANE_SHIFT: ceiling for ceiling in self.state.ceilings}
        self.lanes = sorted(self.ceilings, reverse=True)
        self.ends = dict(self.ceilings)  # Each lane's next position.
        self._stored_ends: dict[int, int] = {}
        self._entries: list[Entry] = []
        self._entry_ends: list[int] = []
        self.cached_bytes = self.transient_bytes = 0
        for lane in self.lanes:
            base = lane << LANE_SHIFT
            if last := disk.storage.last_end(topic, base, base + OFFSET_MASK):
                self._stored_ends[lane] = last
                self.ends[lane] = max(self.ends[lane], last)
        if self.state.compacted_to:
            self._stored_ends[VIEW_LANE] = VIEW + self.state.compacted_to
        # All that it holds, including what is released and not yet deleted.
        self.count, self.size = (
            disk.storage.measure(topic, 0, VIEW) if self._stored_ends else (0, 0)
        )

    @property
    def has_stored(self) -> bool:
        return bool(self._stored_ends)

    def save(self, exact: bool = False) -> None:
        """`exact` gives up the reserved positions, for a log that takes no more messages."""
        for lane, end in self.ends.items():
            self.ceilings[lane] = end if exact else max(end, self.ceilings[lane])
        self.state.ceilings = list(self.ceilings.values())
        self.state.released = self.released.bounds
        self._disk.put(self.topic, Key.STATE, self.state)

    def append(self, lane: int, time_ms: int, batch: Batch, store: bool, cache: bool) -> Entry:
        first = self.ends.get(lane)
        new_lane = first is None
        if first is None:
            first = self.ceilings[lane] = lane << LANE_SHIFT
            self.lanes = sorted(self.ceilings, reverse=True)
        entry = Entry(first, time_ms, batch, store)
        self.ends[lane] = end = entry.end
        self.count += batch.count
        self.size += batch.size
        if store:
            self._disk.add_entry(self.topic, first, time_ms, batch)
            self._stored_ends[lane] = end
        else:
            self._memory.unanswered.append(entry)
        if not store and end > self.ceilings[lane]:
            # A consumer will know these positions, though a crash leaves no trace of them.
            self.ceilings[lane] = end + _POSITIONS_RESERVED
            self.save()
        if new_lane:
            self.save()
        if cache or not store:
            self.keep(entry)
        return entry

    def keep(self, entry: Entry) -> None:
        ends = self._entry_ends
        if not ends or ends[-1] < entry.end:
            ends.append(entry.end)
            self._entries.append(entry)
        else:
            at = bisect_left(ends, entry.end)
            if ends[at] == entry.end:
                return
            ends.insert(at, entry.end)
            self._entries.insert(at, entry)
        self._account(entry, entry.weight)

    def _account(self, entry: Entry, weight: int) -> None:
        self._memory.used_bytes += weight
        if entry.stored:
            self.cached_bytes += weight
        else:
            self.transient_bytes += weight

    def add_to_view(self, offset: int, time_ms: int, batch: Batch) -> None:
        self._disk.add_entry(self.topic, VIEW + offset, time_ms, batch)
        self._stored_ends[VIEW_LANE] = VIEW + offset + 1

    # Reading.

    def entry_at(self, position: int) -> Entry | None:
        """The entry that holds a position or, after a gap, the next one in its lane."""
        entry = self._in_memory_at(position)
        if entry is not None and entry.first <= position:
            return entry
        stored_end = self._stored_ends.get(position >> LANE_SHIFT, 0)
        if position < stored_end:
            self._read(position, min(stored_end, entry.first) if entry else stored_end)
            entry = self._in_memory_at(position)
        return entry

    def _in_memory_at(self, position: int) -> Entry | None:
        at = bisect_right(self._entry_ends, position)
        if at < len(self._entries):
            entry = self._entries[at]
            if entry.first >> LANE_SHIFT == position >> LANE_SHIFT:
                return entry
        return None

    def _read(self, first: int, end: int) -> None:
        rows = self._disk.storage.entries(
            self.topic, first, end, _READ_AHEAD_ROWS, _READ_AHEAD_BYTES
        )
        for row in rows:
            try:
                self.keep(Entry(row.first, row.time_ms, read_entry(row), True))
            except Damaged:
                if row is rows[0]:
                    raise
                return  # What comes before the damage can still be delivered.

    def runs(self, first: int, end: int) -> Iterator[tuple[Entry, int, int]]:
        """The entries in a range of one lane, each with the part of it that is in the range."""
        while first < end and (entry := self.entry_at(first)) and entry.first < end:
            yield entry, max(first, entry.first), min(end, entry.end)
            first = entry.end

    def index(self, first: int, end: int, rows_max: int) -> list[IndexRow]:
        """Where the first entries that end in a range are, without reading them."""
        rows = (
            self._disk.storage.index(self.topic, first, end, rows_max) if self._stored_ends else []
        )
        if self.transient_bytes:
            low = bisect_right(self._entry_ends, first)
            window = self._entries[low : low + 2 * rows_max]
            rows += [
                IndexRow(entry.first, entry.end, entry.batch.size, entry.time_ms)
                for entry in window
                if not entry.stored and entry.end <= end
            ]
            rows.sort()
        return rows[:rows_max]

    def measure(self, first: int, end: int) -> tuple[int, int]:
        """The messages and body bytes in a range of one lane."""
        count = size = 0
        while first < end and (entry := self._in_memory_at(first)) and entry.first <= first:
            high = min(end, entry.end)
            count += high - first
            size += entry.size(first, high)
            first = high
        if first >= end:
            return count, size
        low, high = bisect_right(self._entry_ends, first), bisect_right(self._entry_ends, end)
        parts = [entry for entry in self._entries[low : high + 1] if not entry.stored]
        if first < self._stored_ends.get(first >> LANE_SHIFT, 0):
            whole = self._disk.storage.measure(self.topic, first, end)
            count += whole[0]
            size += whole[1]
            parts += self._cut_by(first, end)
        for entry in parts:
            low, high = max(first, entry.first), min(end, entry.end)
            if low < high:
                count += high - low
                size += entry.size(low, high)
        return count, size

    def _cut_by(self, *edges: int) -> list[Entry]:
        """The stored entries that an edge runs through."""
        cut: dict[int, Entry] = {}
        for edge in edges:
            rows = self._disk.storage.index(self.topic, edge, edge | OFFSET_MASK, 1)
            if rows and rows[0].first < edge and (entry := self.entry_at(edge)):
                cut[entry.first] = entry
        return list(cut.values())

    def position_at_time(self, lane: int, time_ms: int) -> int:
        """Of the first message that arrived at or after a time."""
        low, high = lane << LANE_SHIFT, self.ends[lane]
        while low < high:
            middle = (low + high) // 2
            rows = self.index(middle, self.ends[lane], 1)
            if rows and rows[0].time_ms < time_ms:
                low = rows[0].end
            else:
                high = middle
        return low

    def last_position(self, lane: int) -> int:
        at = bisect_right(self._entry_ends, self.ends[lane])
        in_memory = self._entry_ends[at - 1] if at else 0
        return max(in_memory, self._stored_ends.get(lane, 0), (lane << LANE_SHIFT) + 1) - 1

    # Letting go.

    def _evict(self, first: int, end: int, transient_too: bool) -> None:
        """Takes the entries that lie wholly in a range out of memory."""
        low, high = bisect_right(self._entry_ends, first), bisect_right(self._entry_ends, end)
        kept = []
        for entry in self._entries[low:high]:
            if entry.first >= first and (entry.stored or transient_too):
                self._account(entry, -entry.weight)
                if not entry.stored:
                    self.count -= entry.batch.count
                    self.size -= entry.batch.size
            else:
                kept.append(entry)
        self._entries[low:high] = kept
        self._entry_ends[low:high] = [entry.end for entry in kept]

    def uncache(self, first: int = 0, end: int = VIEW + OFFSET_MASK) -> None:
        if self.cached_bytes:
            self._evict(first, end, transient_too=False)

    def delete(self, first: int, end: int) -> bool:
        """Deletes some entries that lie wholly in a released range. Returns whether all went."""
        self._evict(first, end, transient_too=True)
        if first >= self._stored_ends.get(first >> LANE_SHIFT, 0):
            return True
        count, size, finished = self._disk.delete_entries(self.topic, first, end)
        self.count -= count
        self.size -= size
        if count:
            # Its entries no longer tell where the lane ends.
            self.save()
        return finished

    def transient_entries(self) -> list[Entry]:
        return (
            [entry for entry in self._entries if not entry.stored] if self.transient_bytes else []
        )

    def spill(self, bytes_wanted: int) -> None:
        """Writes transient entries to disk, the newest first, as the oldest are needed sooner."""
        for entry in reversed(self.transient_entries()):
            if bytes_wanted <= 0:
                break
            weight = entry.weight
            bytes_wanted -= weight
            self._disk.add_entry(self.topic, entry.first, entry.time_ms, entry.batch)
            self._account(entry, -weight)
            entry.stored = True
            self._account(entry, weight)
            lane = entry.first >> LANE_SHIFT
            self._stored_ends[lane] = max(entry.end, self._stored_ends.get(lane, 0))
        self.uncache()

    def close(self) -> None:
        self._memory.used_bytes -= self.cached_bytes + self.transient_bytes
        self.cached_bytes = self.transient_bytes = 0
        self._entries, self._entry_ends = [], []
