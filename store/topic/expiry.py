"""Discarding a topic's expired messages, for the job and before a count is reported."""

from keepwhile.actors.model.ranges import ENDLESS
from keepwhile.store.topic.data import TopicData

_SPANS_PER_STEP = 200
_MESSAGES_PER_STEP = 2000


def next_deadline(data: TopicData) -> int:
    """When a ready message may expire next."""
    deadlines = data.deadlines
    if not deadlines.exist:
        return ENDLESS
    due_ms = deadlines.earliest_ms
    for subscription in data.subscriptions.values():
        for lane in data.log.lanes if subscription.cursor.ready else ():
            if span := subscription.cursor.head_of(lane):
                due_ms = min(due_ms, deadlines.of(span[0], span[1]))
    return due_ms


def expire(data: TopicData) -> tuple[int, bool]:
    """One bounded step. Returns how many expired, and whether more are due."""
    deadlines, now_ms = data.deadlines, data.info.turn.now_ms
    count = spans = 0
    for subscription in data.subscriptions.values():
        for lane in data.log.lanes:
            while span := subscription.cursor.head_of(lane):
                expired, end = deadlines.split(*span, live_max=1)
                if not expired:
                    break
                count += subscription.discard_ready(span[0], span[1], end, "expired")
                spans += 1
                if spans >= _SPANS_PER_STEP or count >= _MESSAGES_PER_STEP:
                    return count, True
    if deadlines.earliest_ms <= now_ms:
        count += _expire_out_of_order(data)
    return count, deadlines.earliest_ms <= now_ms


def _expire_out_of_order(data: TopicData) -> int:
    deadlines, count = data.deadlines, 0
    if not deadlines.earliest_ms:
        # What consumers held before a crash, and did not report, came back without a settlement.
        for cursor in (subscription.cursor for subscription in data.subscriptions.values()):
            for seen in cursor.seen.ranges():
                for first, end in cursor.taken.gaps(*seen):
                    deadlines.note_returned(cursor, first, end)
    data.info.changed()
    for position in deadlines.take_due(_SPANS_PER_STEP):
        for subscription in data.subscriptions.values():
            if position not in subscription.cursor.taken:
                for span in subscription.cursor.spans(position, position + 1):
                    if deadlines.of(span[0], position) <= data.info.turn.now_ms:
                        count += subscription.discard_ready(*span, "expired")
    return count
