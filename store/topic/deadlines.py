"""When messages expire. An expired one is never delivered, whether or not the job has come for it.

Deadlines mostly rise with position, so looking at the head of each lane is enough. A message that
is due before one ahead of it gets a cell in a sparse table of due times.
"""

# Compiled by mypyc.

import struct
from typing import Final

from keepwhile.actors.model.ranges import ENDLESS
from keepwhile.store.disk import Key
from keepwhile.store.topic.cursor import Cursor
from keepwhile.store.topic.entries import Entry
from keepwhile.store.topic.info import TopicInfo
from keepwhile.store.topic.log import Log

_KEY: Final = struct.Struct(">cqq")


class Deadlines:
    def __init__(self, info: TopicInfo, log: Log) -> None:
        self._info = info
        self._log = log
        self.have_own = bool(log.state.has_ttl)  # Whether any message has had a TTL of its own.
        self._latest_ms = ENDLESS
        # Of the table. It is 0 from the load until the table has been looked at.
        self.earliest_ms = 0 if self.have_own else ENDLESS

    @property
    def exist(self) -> bool:
        return self.have_own or self._info.policy.message_ttl is not None

    def of(self, entry: Entry, position: int) -> int:
        ttl_ms: int | None = self._info.policy.message_ttl
        own = entry.facts_at(position)
        if own is not None and own.ttl_ms is not None and self._info.record.type != "stream":
            ttl_ms = own.ttl_ms if ttl_ms is None else min(ttl_ms, own.ttl_ms)
        return ENDLESS if ttl_ms is None else entry.time_ms + ttl_ms

    def split(self, entry: Entry, first: int, end: int, live_max: int) -> tuple[bool, int]:
        """Whether a span starts with an expired message, and how far the following are alike."""
        now_ms = self._info.turn.now_ms
        expired = self.of(entry, first) <= now_ms
        if entry.run.facts is None or not self.have_own:
            return expired, end
        limit = end if expired else min(end, first + live_max)
        for position in range(first + 1, limit):
            if (self.of(entry, position) <= now_ms) != expired:
                return expired, position
        return expired, limit

    def allow_own(self) -> None:
        self.have_own = self._log.state.has_ttl = True
        self._log.save()

    def note_appended(self, entry: Entry, cursors: list[Cursor], backlog_before: bool) -> None:
        latest_ms = self._latest_ms if backlog_before else 0
        if entry.run.facts is None:
            self._latest_ms = max(latest_ms, self.of(entry, entry.first))
            return
        for position in range(entry.first, entry.end):
            due_ms = self.of(entry, position)
            if due_ms >= latest_ms:
                latest_ms = due_ms
            elif any(position not in cursor.taken for cursor in cursors):
                self._add(due_ms, position)
        self._latest_ms = latest_ms

    def note_returned(self, cursor: Cursor, first: int, end: int) -> None:
        """A message that was delivered as it arrived has no cell, and a held one loses its cell."""
        if self.have_own:
            for entry, low, high in cursor.spans(first, end):
                for position in range(low, high):
                    if (due_ms := self.of(entry, position)) != ENDLESS:
                        self._add(due_ms, position)

    def _add(self, due_ms: int, position: int) -> None:
        self._info.turn.disk.put(self._info.id, _KEY.pack(Key.DEADLINE, due_ms, position), None)
        self.earliest_ms = min(self.earliest_ms, due_ms)

    def take_due(self, count_max: int) -> list[int]:
        """Removes from the table some positions whose time has come, and returns them."""
        disk, now_ms = self._info.turn.disk, self._info.turn.now_ms
        cells = disk.page(self._info.id, Key.DEADLINE, None, count_max)
        self.earliest_ms = now_ms if cells else ENDLESS
        positions: list[int] = []
        for key, _ in cells:
            _, due_ms, position = _KEY.unpack(key)
            if due_ms > now_ms:
                self.earliest_ms = due_ms
                break
            disk.delete(self._info.id, key)
            positions.append(position)
        return positions
