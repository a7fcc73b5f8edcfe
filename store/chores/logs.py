"""Chores on the log itself: expiry, compaction, trimming, and the producers' snapshot."""

from collections.abc import Iterator

from keepwhile.actors.link.commands import Effect, Step
from keepwhile.actors.model.policy import FOREVER
from keepwhile.actors.model.ranges import ENDLESS
from keepwhile.actors.model.vocabulary import LANE_SHIFT
from keepwhile.store.storage import IndexRow
from keepwhile.store.topics import compaction, expiry
from keepwhile.store.topics.topic import Topic

_ENTRIES_TRIMMED_PER_STEP = 1000


def expiry_due_ms(topic: Topic) -> int:
    return ENDLESS if topic.untouched else expiry.next_deadline(topic)


def expire(topic: Topic, step: Step) -> Effect:
    return Effect(*expiry.expire(topic))


def compaction_due_ms(topic: Topic) -> int:
    threshold = topic.policy.compaction_threshold_bytes
    if threshold is None or topic.untouched:
        return ENDLESS
    data = topic.open()
    behind = data.log.state.compacted_to < data.log.ends.get(0, 0)
    due = data.compaction is not None or (
        behind and compaction.uncompacted_bytes(topic) >= threshold
    )
    return 0 if due else ENDLESS


def compact(topic: Topic, step: Step) -> Effect:
    return compaction.step(topic)


def _trimmable(topic: Topic, rows_max: int) -> Iterator[tuple[IndexRow, int]]:
    """The oldest entries that every cursor has passed, each with when retention releases it."""
    data, policy = topic.open(), topic.policy
    log, size = data.log, data.log.size
    age_ms, size_max = policy.retention_ms, policy.retention_bytes
    for lane in reversed(log.lanes):
        start = log.released.next_gap(lane << LANE_SHIFT)[0]
        for row in log.index(start, data.passed(lane), rows_max):
            # By size the newest entry always stays, however large it is.
            if size_max not in (None, FOREVER) and size > max(size_max or 0, row.size):
                yield row, 0
            else:
                yield row, ENDLESS if age_ms in (None, FOREVER) else row.time_ms + (age_ms or 0)
            size -= row.size


def trim_due_ms(topic: Topic) -> int:
    policy = topic.policy
    limited = {policy.retention_ms, policy.retention_bytes} - {None, FOREVER}
    if not limited or topic.untouched or (not policy.retains and topic.open().of_users()):
        return ENDLESS
    return min((due_ms for _, due_ms in _trimmable(topic, 1)), default=ENDLESS)


def trim(topic: Topic, step: Step) -> Effect:
    """Counts messages. The store returns their disk space once it has a quiet moment."""
    data, count = topic.open(), 0
    # Until what is released has been deleted, the log's size would be too high.
    if not data.delete_released():
        return Effect(0, more=True)
    for row, due_ms in list(_trimmable(topic, _ENTRIES_TRIMMED_PER_STEP)):
        if due_ms <= topic.store.now_ms:
            data.release(row.first >> LANE_SHIFT << LANE_SHIFT, row.end)
            count += row.end - row.first
    data.log.save()
    data.uncompacted_bytes = None
    topic.changed()
    finished = data.delete_released()
    return Effect(count, more=finished and trim_due_ms(topic) <= topic.store.now_ms)


def snapshot_due_ms(topic: Topic) -> int:
    producers = topic.data and topic.data.producers
    due = producers and producers.journal_rows >= topic.policy.dedup_snapshot_entries
    return 0 if due else ENDLESS


def snapshot(topic: Topic, step: Step) -> Effect:
    producers = topic.open().producers
    assert producers is not None
    return Effect(producers.snapshot())
