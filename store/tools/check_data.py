"""Checks the cells and entries of one node."""

import time
from collections.abc import Iterator
from functools import partial

from keepwhile.actors.host.settings import MIB
from keepwhile.actors.model.checksums import Damaged, unseal
from keepwhile.actors.model.messages import decoder
from keepwhile.actors.model.ranges import ENDLESS
from keepwhile.actors.model.vocabulary import LANE_SHIFT, OFFSET_MASK
from keepwhile.store.disk import STORE_OWNER, Key, cell_place, read_entry
from keepwhile.store.storage import EntryRow
from keepwhile.store.storage.sqlite_schema import FORMAT_1_ANSWERS
from keepwhile.store.storage.structures import VIEW, VIEW_LANE, CursorState, LogState
from keepwhile.store.tools import Inspected
from keepwhile.store.tools.findings import MARGIN, Finding, Plan, as_bytes

_PAGE_ROWS = 1000
_PAGE_BYTES = 4 * MIB
_ABOVE_ALL_KEYS = b"\xff" * 2048
_BELOW_ALL = -ENDLESS - 1

# What a cell is, what is lost if it is removed, and how many messages that is.
_CELLS: dict[bytes, tuple[str, str, int | None]] = {
    Key.DELAYED: ("a delayed message", "it is lost", 1),
    Key.PARKED: ("a batch of waiting dead letters", "they are lost", None),
    Key.DEADLINE: ("a message's due time", "the message expires once it reaches the head", 0),
    Key.PRODUCER_SNAPSHOT: ("its producers' numbers", "their repeats will be stored again", 0),
    Key.PRODUCER_JOURNAL: ("a producer's numbers", "their repeats will be stored again", 0),
    Key.COMPACTED_KEY: ("a compacted key", "the view may keep an older message of that key", 0),
    Key.PROTOCOL: ("a retained message or a session's state", "it is lost", None),
}
_OTHER_CELL = ("a note", "no message is lost", 0)


def entries_of(storage: Inspected, topic: int) -> Iterator[EntryRow]:
    after = _BELOW_ALL
    while rows := storage.entries(topic, after, ENDLESS, _PAGE_ROWS, _PAGE_BYTES):
        yield from rows
        if rows[-1].end <= after:
            raise Damaged("its entries are out of order")
        after = rows[-1].end


def entry_bytes(storage: Inspected, topic: int, end: int) -> bytes:
    (row,) = storage.entries(topic, end - 1, end, 1, 1)
    return b"".join(map(as_bytes, row.payload))


class DataCheck:
    def __init__(self, storage: Inspected, plan: Plan, owner: int, label: str) -> None:
        self._storage = storage
        self._plan = plan
        self._owner = owner
        self._label = label
        self._state: LogState | None = None
        self._state_damaged = False
        self._damaged_cursors: list[bytes] = []
        self._ends: dict[int, int] = {}  # By lane: as far as it is known to have reached.
        self._open_ended: set[int] = set()  # Lanes that may have reached further.

    def run(self, is_topic: bool, tail_lost: bool) -> Iterator[int]:
        """Yields now and then how many more entries it has read."""
        self._check_cells()
        if is_topic:
            yield from self._check_entries()
            self._mend_log(tail_lost)

    def _reached(self, *positions: int) -> None:
        for position in positions:
            lane = position >> LANE_SHIFT
            self._ends[lane] = max(position, self._ends.get(lane, 0))

    def _check_cells(self) -> None:
        low = b""
        while rows := self._storage.cells(
            self._owner, low, _ABOVE_ALL_KEYS, _PAGE_ROWS, _PAGE_BYTES
        ):
            self._plan.report.cells += len(rows)
            for key, sealed in rows:
                answers = self._owner == STORE_OWNER and key.startswith(FORMAT_1_ANSWERS)
                place = b"" if answers else cell_place(self._owner, key)
                try:
                    self._read_cell(key, unseal(sealed, "it", place))
                except Damaged:
                    self._mend_cell(key)
            if rows[-1][0] < low:
                raise Damaged("its cells are out of order")
            low = rows[-1][0] + b"\0"

    def _read_cell(self, key: bytes, value: bytes) -> None:
        if key == Key.STATE:
            self._state = state = decoder(LogState).decode(value)
            self._reached(*state.ceilings)
        elif key.startswith(Key.CURSOR):
            cursor = decoder(CursorState).decode(value)
            self._reached(*cursor.acknowledged, *cursor.delivered)

    def _mend_cell(self, key: bytes) -> None:
        plan, owner = self._plan, self._owner
        lost: int | None = 0
        if key == Key.STATE:
            self._state_damaged = True
            what, repair = "the state of its log", "it is worked out again; no message is lost"
        elif key.startswith(Key.CURSOR):
            self._damaged_cursors.append(key)
            what = f"the cursor of subscription '{key[1:].decode(errors='replace')}'"
            repair = "it goes back to the first stored message, so some may be delivered again"
        elif (owner, key) == (STORE_OWNER, Key.EPOCH):
            plan.put_cell(owner, key, time.time_ns() // 1_000_000)
            what, repair = "the epoch", "it starts again above any that was used; nothing is lost"
        else:
            plan.writes.cells[owner, key] = None
            what, loss, lost = _CELLS.get(key[:1], _OTHER_CELL)
            what, repair = f"{what}, with the key {key[:80]!r}", f"it is removed: {loss}"
        finding = Finding("cell", self._label, f"{what} fails its checksum", repair, lost)
        plan.add(finding, f"cell-{owner}", partial(self._cell_bytes, key))

    def _cell_bytes(self, key: bytes) -> bytes:
        return as_bytes(self._storage.cells_at(self._owner, [key])[key])

    def _check_entries(self) -> Iterator[int]:
        report, sound_end = self._plan.report, 0
        for row in entries_of(self._storage, self._owner):
            report.entries += 1
            try:
                read_entry(row)
            except Damaged:
                self._drop_entry(row, sound_end)
                self._open_ended.add(row.end >> LANE_SHIFT)
            else:
                sound_end = row.end
                self._reached(row.end)
                self._open_ended.discard(row.end >> LANE_SHIFT)
                report.messages += row.end - row.first if row.end < VIEW else 0
            yield 1

    def _drop_entry(self, row: EntryRow, sound_end: int) -> None:
        self._plan.writes.dropped_entries.append((self._owner, row.end))
        lowest = max(sound_end, row.end & ~OFFSET_MASK)
        if isinstance(row.first, int) and lowest <= row.first < row.end:
            count, span = row.end - row.first, f"positions {row.first} to {row.end - 1}"
            repair = f"it is removed, and its {count} message{'s are' if count > 1 else ' is'} lost"
            finding = Finding("entry", self._label, "", repair, count, (row.first, row.end))
        else:
            span = f"positions below {row.end}"
            finding = Finding("entry", self._label, "", "it is removed, with its messages", None)
        view = " of its compacted view" if row.end >> LANE_SHIFT == VIEW_LANE else ""
        finding.problem = f"the entry{view} at {span} fails its checksum"
        read = partial(entry_bytes, self._storage, self._owner, row.end)
        self._plan.add(finding, f"entry-{self._owner}-{row.end}", read)

    def _mend_log(self, tail_lost: bool) -> None:
        """Whatever is removed, no later message may get a position that a consumer has seen."""
        ends, state = self._ends, self._state
        view_end = ends.pop(VIEW_LANE, VIEW)
        if state is None and (ends or self._open_ended or self._state_damaged):
            if not self._state_damaged:
                repair = "it is worked out again; no message is lost"
                problem = "the state of its log is missing"
                self._plan.add(Finding("cell", self._label, problem, repair))
            state, tail_lost = LogState(has_ttl=True, compacted_to=view_end - VIEW), True
            self._open_ended.add(0)
        for key in self._damaged_cursors:
            self._plan.put_cell(self._owner, key, CursorState([], tuple(ends.values())))
        lanes = self._open_ended | (ends.keys() if tail_lost else set())
        if state is not None and lanes:
            for lane in lanes.intersection(range(VIEW_LANE)):
                ends[lane] = ends.get(lane, lane << LANE_SHIFT) + MARGIN
            state.ceilings = list(ends.values())
            self._plan.put_cell(self._owner, Key.STATE, state)
