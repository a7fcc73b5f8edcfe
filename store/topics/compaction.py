"""Builds the compacted view: the newest message of each key, and all that have no key.

The log itself is not rewritten. Each step moves the view's edge in one commit, so the view is
whole after any crash, and memory does not grow with the number of keys. Steps first
look ahead, so that a message whose key comes again is never written to the view.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from keepwhile.actors.link.commands import Effect
from keepwhile.actors.model.ranges import ENDLESS
from keepwhile.actors.model.vocabulary import Code, Outcome, Refused
from keepwhile.store.disk import Key
from keepwhile.store.topics.log import VIEW, Entry, Log

if TYPE_CHECKING:
    from keepwhile.store.topics.topic import Topic

_READ_PER_STEP = 2000
_WRITTEN_PER_STEP = 200
_BYTES_PER_STEP = 2 * 1024 * 1024
_KEYS_AHEAD_MAX = 50_000
_KEYS_DELETED_PER_STEP = 2000


class Progress:
    """Of one compaction. It is not stored: after a load, the next one starts at the edge."""

    def __init__(self, log: Log) -> None:
        self.goal = log.ends.get(0, 0)
        self.looked_to = log.state.compacted_to
        self.newest: dict[str | None, int] = {}  # Positions, of stored messages before that.

    @property
    def looking(self) -> bool:
        return self.looked_to < self.goal and len(self.newest) < _KEYS_AHEAD_MAX

    def look_ahead(self, log: Log) -> None:
        count = size = 0
        for entry, first, end in _unreleased(log, self.looked_to, self.goal):
            # A crash can take a transient message, and then the one before it must be there.
            if entry.stored and (facts := entry.facts()):
                placed = enumerate(facts[first - entry.first : end - entry.first], first)
                self.newest.update({each.key: position for position, each in placed if each})
            count += end - first
            size += entry.batch.size * (end - first) // entry.batch.count
            if count >= _READ_PER_STEP or size >= _BYTES_PER_STEP:
                self.looked_to = end
                log.uncache(0, end)
                return
        self.looked_to = self.goal


def _unreleased(log: Log, first: int, end: int) -> Iterator[tuple[Entry, int, int]]:
    """In pieces, so that a step can end within a long entry."""
    for gap in log.released.gaps(first, end):
        for entry, low, high in log.runs(*gap):
            for start in range(low, high, _WRITTEN_PER_STEP):
                yield entry, start, min(start + _WRITTEN_PER_STEP, high)


def uncompacted_bytes(topic: "Topic") -> int:
    data = topic.open()
    if data.uncompacted_bytes is None:
        log = data.log
        edge = log.state.compacted_to
        data.uncompacted_bytes = log.measure(edge, log.ends.get(0, 0))[1] if edge else log.size
    return data.uncompacted_bytes


def step(topic: "Topic") -> Effect:
    """Counts the messages that it left out of the view."""
    if topic.policy.max_priority:
        raise Refused(Code.PRECONDITION_FAILED, f"{topic.label} has priorities, so no single order")
    data, disk = topic.open(), topic.store.disk
    log = data.log
    # A crash can have left rows of a purged view.
    if not log.state.compacted_to and not delete_stale_view(topic):
        return Effect(0, more=True)
    progress = data.compaction = data.compaction or Progress(log)
    if progress.looking:
        progress.look_ahead(log)
    if progress.looking:
        return Effect(0, more=True)
    kept: dict[bytes | int, tuple[Entry, int, int]] = {}  # With its position and size.
    dropped: list[tuple[int, int]] = []
    edge, newest = progress.looked_to, progress.newest
    count = size = 0
    for entry, first, end in _unreleased(log, log.state.compacted_to, edge):
        messages = entry.messages(first, end)
        for position, body in enumerate(messages.bodies, first):
            key = messages.facts_at(position - first).key
            size += len(body)
            if key is not None and newest.get(key, 0) > position:
                dropped.append((position, len(body)))
                continue
            slot = position if key is None else Key.COMPACTED_KEY + key.encode()
            if older := kept.pop(slot, None):
                dropped.append(older[1:])
            kept[slot] = (entry, position, len(body))
        count += end - first
        if count >= _READ_PER_STEP or len(kept) >= _WRITTEN_PER_STEP or size >= _BYTES_PER_STEP:
            edge = end
            break
    keys = [slot for slot in kept if isinstance(slot, bytes)]
    for position, old_size in disk.get_many(topic.id, keys, tuple[int, int]).values():
        disk.drop_entry(topic.id, VIEW + position + 1)
        dropped.append((position, old_size))
    for slot, (entry, position, body_size) in kept.items():
        if isinstance(slot, bytes) and not body_size:  # A tombstone.
            disk.delete(topic.id, slot)
            dropped.append((position, 0))
            continue
        log.add_to_view(position, entry.time_ms, entry.slice(position, position + 1))
        if isinstance(slot, bytes):
            disk.put(topic.id, slot, (position, body_size))
    _move_edge(topic, edge, dropped)
    if data.uncompacted_bytes is not None:
        data.uncompacted_bytes -= size
    if edge == progress.goal:
        data.compaction = data.uncompacted_bytes = None
    elif edge == progress.looked_to:
        newest.clear()
    return Effect(len(dropped), more=data.compaction is not None)


def _move_edge(topic: "Topic", edge: int, dropped: list[tuple[int, int]]) -> None:
    data = topic.open()
    data.log.state.compacted_to = edge
    data.log.save()
    data.log.uncache(VIEW)
    topic.changed()
    for subscription in data.readers():
        cursor = subscription.cursor
        for position, size in dropped if cursor.compacted else ():
            if position not in cursor.taken:
                cursor.ready -= 1
                cursor.ready_bytes -= size


def purge_view(topic: "Topic") -> None:
    """Compacted readers read the log itself again, as before the first compaction."""
    data = topic.open()
    log, edge = data.log, data.log.state.compacted_to
    data.compaction = data.uncompacted_bytes = None
    if not edge:
        return
    for subscription in data.readers():
        if subscription.cursor.compacted:
            subscription.cursor.skip(0, edge)
            subscription.changed()
    for consumer in topic.consumers:
        if consumer.subscription is not None and consumer.subscription.cursor.compacted:
            # Only the view had these, so they cannot be given back.
            for first, end in log.released.within(0, edge):
                consumer.subscription.settle(consumer, first, end, Outcome.ACK)
    log.state.compacted_to = 0
    log.save()
    log.uncache(VIEW)
    delete_stale_view(topic)


def delete_stale_view(topic: "Topic") -> bool:
    """One bounded step. Returns whether nothing remains."""
    disk = topic.store.disk
    keys = disk.page(topic.id, Key.COMPACTED_KEY, object, _KEYS_DELETED_PER_STEP)
    for key, _ in keys:
        disk.delete(topic.id, key)
    # The entries go last: they are how a load finds that this was under way.
    finished = not keys and disk.delete_entries(topic.id, VIEW, ENDLESS)[2]
    topic.open().stale_view = not finished
    return finished
