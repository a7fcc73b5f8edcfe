"""Trimming the messages that a retention policy no longer keeps."""

from collections.abc import Iterator

from keepwhile.actors.link.commands import Effect
from keepwhile.actors.model.policy import FOREVER
from keepwhile.actors.model.ranges import ENDLESS
from keepwhile.actors.model.vocabulary import LANE_SHIFT
from keepwhile.store.storage import IndexRow
from keepwhile.store.topic.data import TopicData

_ROWS_TRIMMED_PER_STEP = 1000


def _trimmable(data: TopicData, rows_max: int) -> Iterator[tuple[IndexRow, int]]:
    """The oldest rows that every cursor has passed, each with when retention releases it."""
    log, size, policy = data.log, data.log.size, data.info.policy
    age_ms, size_max = policy.retention_ms, policy.retention_bytes
    for lane in reversed(log.lanes):
        start = log.released.next_gap(lane << LANE_SHIFT)[0]
        for row in log.index(start, data.passed(lane), rows_max):
            # By size the newest row always stays, however large it is.
            if size_max not in (None, FOREVER) and size > max(size_max or 0, row.size):
                yield row, 0
            else:
                yield row, ENDLESS if age_ms in (None, FOREVER) else row.time_ms + (age_ms or 0)
            size -= row.size


def next_trim_ms(data: TopicData) -> int:
    policy = data.info.policy
    limited = {policy.retention_ms, policy.retention_bytes} - {None, FOREVER}
    if not limited or (not policy.retains and data.of_users()):
        return ENDLESS
    return min((due_ms for _, due_ms in _trimmable(data, 1)), default=ENDLESS)


def trim(data: TopicData) -> Effect:
    """Counts messages. The store returns their disk space once it has a quiet moment."""
    count, now_ms = 0, data.info.turn.now_ms
    # Until what is released has been deleted, the log's size would be too high.
    if not data.log.delete_released():
        return Effect(0, more=True)
    for row, due_ms in list(_trimmable(data, _ROWS_TRIMMED_PER_STEP)):
        if due_ms <= now_ms:
            data.release(row.first >> LANE_SHIFT << LANE_SHIFT, row.end)
            count += row.end - row.first
    data.log.save()
    data.uncompacted_bytes = None
    data.info.changed()
    return Effect(count, more=data.log.delete_released() and next_trim_ms(data) <= now_ms)
