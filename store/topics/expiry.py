"""Deadlines. An expired message is never delivered, whether or not the job has come for it.

Deadlines mostly rise with position, so looking at the head of each lane is enough. A message
that is due before one ahead of it gets a row in a sparse table of due times.
"""

import struct
from typing import TYPE_CHECKING

from keepwhile.actors.model.ranges import ENDLESS
from keepwhile.store.disk import Key
from keepwhile.store.topics.cursor import Cursor
from keepwhile.store.topics.log import Entry

if TYPE_CHECKING:
    from keepwhile.store.topics.topic import Topic

_ROW = struct.Struct(">cqq")
_RUNS_PER_STEP = 200
_MESSAGES_PER_STEP = 2000


def deadline(topic: "Topic", entry: Entry, position: int) -> int:
    ttl_ms = topic.policy.message_ttl
    own = facts[position - entry.first] if (facts := entry.facts()) else None
    if own and own.ttl_ms is not None and topic.record.type != "stream":
        ttl_ms = own.ttl_ms if ttl_ms is None else min(ttl_ms, own.ttl_ms)
    return ENDLESS if ttl_ms is None else entry.time_ms + ttl_ms


def split(topic: "Topic", entry: Entry, first: int, end: int, live_max: int) -> tuple[bool, int]:
    """Whether a run starts with an expired message, and up to where the following are alike."""
    now_ms = topic.store.now_ms
    expired = deadline(topic, entry, first) <= now_ms
    if not entry.batch.has_facts or not topic.open().log.state.has_ttl:
        return expired, end
    for position in range(first + 1, end if expired else min(end, first + live_max)):
        if (deadline(topic, entry, position) <= now_ms) != expired:
            return expired, position
    return expired, end if expired else min(end, first + live_max)


def note_appended(topic: "Topic", entry: Entry, backlog_before: bool) -> None:
    data = topic.open()
    latest = data.latest_deadline if backlog_before else 0
    if not entry.batch.has_facts or not data.log.state.has_ttl:
        data.latest_deadline = max(latest, deadline(topic, entry, entry.first))
        return
    for position in range(entry.first, entry.end):
        due_ms = deadline(topic, entry, position)
        if due_ms >= latest:
            latest = due_ms
        elif any(position not in each.cursor.taken for each in data.subscriptions.values()):
            _add_row(topic, due_ms, position)
    data.latest_deadline = latest


def note_returned(topic: "Topic", cursor: Cursor, first: int, end: int) -> None:
    """A message that was delivered as it arrived has no row, and a held one loses its row."""
    if cursor.log.state.has_ttl:
        for entry, low, high in cursor.runs(first, end):
            for position in range(low, high):
                if (due_ms := deadline(topic, entry, position)) != ENDLESS:
                    _add_row(topic, due_ms, position)


def _note_returned_by_load(topic: "Topic") -> None:
    """What consumers held before a crash, and did not report, came back without a settlement."""
    for subscription in topic.open().subscriptions.values():
        cursor = subscription.cursor
        for seen in cursor.seen.ranges():
            for first, end in cursor.taken.gaps(*seen):
                note_returned(topic, cursor, first, end)


def _add_row(topic: "Topic", due_ms: int, position: int) -> None:
    data = topic.open()
    topic.store.disk.put(topic.id, _ROW.pack(Key.DEADLINE, due_ms, position), None)
    data.earliest_row_ms = min(data.earliest_row_ms, due_ms)


def next_deadline(topic: "Topic") -> int:
    """When a ready message may expire next."""
    data = topic.open()
    if topic.policy.message_ttl is None and not data.log.state.has_ttl:
        return ENDLESS
    due_ms = data.earliest_row_ms
    for subscription in data.subscriptions.values():
        for lane in data.log.lanes if subscription.cursor.ready else ():
            if run := subscription.cursor.head_of(lane):
                due_ms = min(due_ms, deadline(topic, run[0], run[1]))
    return due_ms


def expire(topic: "Topic") -> tuple[int, bool]:
    """One bounded step. Returns how many expired, and whether more are due."""
    data = topic.open()
    count = runs = 0
    for subscription in data.subscriptions.values():
        for lane in data.log.lanes:
            while run := subscription.cursor.head_of(lane):
                expired, end = split(topic, *run, live_max=1)
                if not expired:
                    break
                count += subscription.discard_ready((run[0], run[1], end), "expired")
                runs += 1
                if runs >= _RUNS_PER_STEP or count >= _MESSAGES_PER_STEP:
                    return count, True
    if data.earliest_row_ms <= topic.store.now_ms:
        count += _expire_rows(topic)
    return count, data.earliest_row_ms <= topic.store.now_ms


def _expire_rows(topic: "Topic") -> int:
    data, disk, now_ms = topic.open(), topic.store.disk, topic.store.now_ms
    if not data.earliest_row_ms:  # The first look since it was loaded.
        _note_returned_by_load(topic)
    rows = disk.page(topic.id, Key.DEADLINE, None, _RUNS_PER_STEP)
    data.earliest_row_ms = now_ms if rows else ENDLESS
    topic.changed()
    count = 0
    for key, _ in rows:
        _, due_ms, position = _ROW.unpack(key)
        if due_ms > now_ms:
            data.earliest_row_ms = due_ms
            break
        disk.delete(topic.id, key)
        for subscription in data.subscriptions.values():
            if position not in subscription.cursor.taken:
                for run in subscription.cursor.runs(position, position + 1):
                    if deadline(topic, run[0], position) <= now_ms:
                        count += subscription.discard_ready(run, "expired")
    return count
