"""Builds the compacted view: the newest message of each key, and all that have no key.

The log itself is not rewritten. Each step moves the view's edge in one commit, so the view is
whole after any crash, and memory does not grow with the number of keys.
"""

from keepwhile.actors.link.commands import Effect
from keepwhile.actors.model.ranges import ENDLESS
from keepwhile.actors.model.vocabulary import Code, Outcome, Refused
from keepwhile.store.disk import Key
from keepwhile.store.storage.structures import VIEW
from keepwhile.store.topic.data import TopicData
from keepwhile.store.topic.entries import Entry
from keepwhile.store.topic.lookahead import (
    BYTES_PER_STEP,
    MESSAGES_READ_PER_STEP,
    MESSAGES_WRITTEN_PER_STEP,
    Lookahead,
    unreleased,
)

_KEYS_DELETED_PER_STEP = 2000


def uncompacted_bytes(data: TopicData) -> int:
    log = data.log
    if not (edge := log.state.compacted_to):
        return log.size
    if data.uncompacted_bytes is None:
        data.uncompacted_bytes = log.measure(edge, log.ends.get(0, 0))[1]
    return data.uncompacted_bytes


def step(data: TopicData) -> Effect:
    """Counts the messages that it left out of the view."""
    info, log, disk = data.info, data.log, data.info.turn.disk
    if info.policy.max_priority:
        raise Refused(Code.PRECONDITION_FAILED, f"{info.label} has priorities, so no single order")
    # A crash can have left rows of a purged view.
    if not log.state.compacted_to and not delete_stale_view(data):
        return Effect(0, more=True)
    ahead = data.compaction = data.compaction or Lookahead(log)
    if ahead.looking:
        ahead.step()
    if ahead.looking:
        return Effect(0, more=True)
    kept: dict[bytes | int, tuple[Entry, int, int]] = {}  # With its position and size.
    dropped: list[tuple[int, int]] = []
    edge = ahead.looked_to
    count = size = 0
    for entry, first, end in unreleased(log, log.state.compacted_to, edge):
        for position in range(first, end):
            facts, body_size = entry.facts_at(position), entry.size(position, position + 1)
            key = facts.key if facts else None
            size += body_size
            if key is not None and ahead.newest.get(key, 0) > position:
                dropped.append((position, body_size))
                continue
            slot = position if key is None else Key.COMPACTED_KEY + key.encode()
            if older := kept.pop(slot, None):
                dropped.append(older[1:])
            kept[slot] = (entry, position, body_size)
        count += end - first
        enough = count >= MESSAGES_READ_PER_STEP or len(kept) >= MESSAGES_WRITTEN_PER_STEP
        if enough or size >= BYTES_PER_STEP:
            edge = end
            break
    keys = [slot for slot in kept if isinstance(slot, bytes)]
    for position, old_size in disk.get_many(info.id, keys, tuple[int, int]).values():
        disk.drop_entry(info.id, VIEW + position + 1)
        dropped.append((position, old_size))
    for slot, (entry, position, body_size) in kept.items():
        if isinstance(slot, bytes) and not body_size:  # This is a tombstone.
            disk.delete(info.id, slot)
            dropped.append((position, 0))
            continue
        log.add_to_view(position, entry.time_ms, entry.messages(position, position + 1))
        if isinstance(slot, bytes):
            disk.put(info.id, slot, (position, body_size))
    _move_edge(data, edge, dropped)
    if data.uncompacted_bytes is not None:
        data.uncompacted_bytes -= size
    if edge == ahead.goal:
        data.compaction = data.uncompacted_bytes = None
    elif edge == ahead.looked_to:
        ahead.newest.clear()
    return Effect(len(dropped), more=data.compaction is not None)


def _move_edge(data: TopicData, edge: int, dropped: list[tuple[int, int]]) -> None:
    data.log.state.compacted_to = edge
    data.log.save()
    data.log.uncache(VIEW)
    data.info.changed()
    for cursor in (subscription.cursor for subscription in data.readers):
        for position, size in dropped if cursor.compacted else ():
            if position not in cursor.taken:
                cursor.ready -= 1
                cursor.ready_bytes -= size


def purge_view(data: TopicData) -> None:
    """Compacted readers read the log itself again, as before the first compaction."""
    log, edge = data.log, data.log.state.compacted_to
    data.compaction = data.uncompacted_bytes = None
    if not edge:
        return
    # Only the view had these, so they cannot be given back.
    only_in_view = [bound for span in log.released.within(0, edge) for bound in span]
    for subscription in data.readers:
        if subscription.cursor.compacted:
            subscription.finish_settling()
            subscription.cursor.skip(0, edge)
            for consumer in subscription.members:
                subscription.settle(consumer, only_in_view, Outcome.ACK)
    log.state.compacted_to = 0
    log.save()
    log.uncache(VIEW)
    data.info.changed()
    delete_stale_view(data)


def delete_stale_view(data: TopicData) -> bool:
    """One bounded step. Returns whether nothing remains."""
    topic_id, disk = data.info.id, data.info.turn.disk
    keys = disk.page(topic_id, Key.COMPACTED_KEY, object, _KEYS_DELETED_PER_STEP)
    for key, _ in keys:
        disk.delete(topic_id, key)
    # The entries go last, since they are how a load finds that this was under way.
    finished = not keys and disk.delete_entries(topic_id, VIEW, ENDLESS)[2]
    data.stale_view = not finished
    return finished
