"""Reports on a topic."""

from typing import Any

from keepwhile.actors.model.reports import SubscriptionStats, TopicRow, TopicStats
from keepwhile.actors.model.vocabulary import DEFAULT_SUBSCRIPTION, LANE_SHIFT
from keepwhile.store.topics import compaction
from keepwhile.store.topics.subscription import Subscription
from keepwhile.store.topics.topic import Topic

_RANGES_SHOWN_MAX = 100


def depth(topic: Topic) -> tuple[int, int, int]:
    """Ready messages, their bytes, and held messages. A stream counts all that it keeps."""
    data = topic.data
    if data is None:
        return 0, 0, 0
    held = sum(each.held_count for each in data.readers() if not each.replicates)
    slowest = data.slowest()
    if slowest is None or topic.record.type == "stream":
        return data.log.count, data.log.size, held
    return slowest.cursor.ready, slowest.cursor.ready_bytes, held


def row(topic: Topic) -> TopicRow:
    record = topic.record
    return TopicRow(
        topic.id,
        record.vhost,
        record.name,
        topic.state,
        topic.cause,
        topic.epoch,
        topic.store.name,
        *depth(topic),
        topic.attached_count(),
        max(topic.used_ms, topic.published_ms),
        topic.counts,
    )


def _subscription(subscription: Subscription) -> SubscriptionStats:
    cursor = subscription.cursor
    return SubscriptionStats(
        name=subscription.name or "",
        type=subscription.type,
        durable=subscription.name is not None,
        compacted=cursor.compacted,
        lagging=subscription.lagging,
        ready=cursor.ready,
        unacknowledged=subscription.held_count,
        backlog_bytes=subscription.backlog_bytes(),
        oldest_ms=subscription.oldest_ms(),
        consumers=len(subscription.consumers),
        idle_since_ms=subscription.used_ms,
    )


def stats(topic: Topic) -> TopicStats:
    fates = (topic.fates or {}).items()
    report = TopicStats(
        row(topic),
        topic.policy,
        subscriptions=[],
        stored=0,
        stored_bytes=0,
        uncompacted_bytes=0,
        producers=0,
        unsnapshotted_entries=0,
        throttle=topic.throttle,
        rejections={reason: count for (fate, reason), count in fates if fate == "rejected"},
        discards={fate: count for (fate, _), count in fates if fate != "rejected"},
    )
    if topic.untouched:
        if topic.is_queue:
            empty = (False, False, 0, 0, 0, None, 0, topic.used_ms)
            report.subscriptions = [SubscriptionStats(DEFAULT_SUBSCRIPTION, "shared", True, *empty)]
        return report
    data = topic.open()
    report.row = row(topic)
    report.subscriptions = [_subscription(each) for each in data.readers()]
    report.stored, report.stored_bytes = data.log.count, data.log.size
    report.uncompacted_bytes = compaction.uncompacted_bytes(topic)
    report.sealed = data.log.state.sealed
    if data.producers is not None:
        report.producers = len(data.producers.heard_ms)
        report.unsnapshotted_entries = data.producers.journal_rows
    return report


def internal_stats(topic: Topic) -> dict[str, Any]:
    data = topic.open()
    log = data.log
    return {
        "state": topic.state,
        "epoch": topic.epoch,
        "stored": log.count,
        "stored_bytes": log.size,
        "cached_bytes": log.cached_bytes,
        "transient_bytes": log.transient_bytes,
        "compacted_to": log.state.compacted_to,
        "lanes": [
            {
                "priority": lane,
                "first_position": log.released.next_gap(lane << LANE_SHIFT)[0],
                "next_position": log.ends[lane],
            }
            for lane in log.lanes
        ],
        "cursors": {
            name: {
                "mark": each.cursor.acknowledged.next_gap(0)[0],
                "read_position": each.cursor.taken.next_gap(0)[0],
                "acknowledged_ranges": each.cursor.acknowledged.ranges()[:_RANGES_SHOWN_MAX],
                "acknowledged_range_count": len(each.cursor.acknowledged.bounds) // 2,
                "lagging": each.lagging,
            }
            for name, each in data.subscriptions.items()
        },
    }
