"""Reports on a topic."""

# Compiled by mypyc.

from collections import Counter
from typing import Any, Final

from keepwhile.actors.model.reports import SubscriptionStats, TopicRow, TopicStats
from keepwhile.actors.model.vocabulary import DEFAULT_SUBSCRIPTION, LANE_SHIFT
from keepwhile.store.topic import compaction
from keepwhile.store.topic.data import TopicData
from keepwhile.store.topic.subscription import Subscription
from keepwhile.store.topic.topic import Topic

_RANGES_SHOWN_MAX: Final = 100


def backlog(topic: Topic) -> tuple[int, int, int]:
    """Ready messages, their bytes, and held messages, at the slowest subscription.

    A topic without a subscription counts all that it keeps.
    """
    data = topic.data
    if data is None:
        return 0, 0, 0
    ready, ready_bytes, held = -1, 0, 0
    for each in data.readers:
        if not each.replicates:
            held += each.held_count
            if each.name is not None and each.cursor.ready > ready:
                ready, ready_bytes = each.cursor.ready, each.cursor.ready_bytes
    if ready < 0:
        return data.log.count, data.log.size, held
    return ready, ready_bytes, held


def depth(topic: Topic) -> tuple[int, int, int]:
    """The backlog as a declare or a delete reports it: a stream counts all that it keeps."""
    ready, ready_bytes, held = backlog(topic)
    if topic.data is not None and topic.info.record.type == "stream":
        return topic.data.log.count, topic.data.log.size, held
    return ready, ready_bytes, held


def held_bytes(topic: Topic) -> int:
    data = topic.data
    total = 0
    if data is not None:
        for each in data.readers:
            if not each.replicates:
                total += each.held_bytes
    return total


def _rejections(topic: Topic) -> dict[str, int]:
    fates = (topic.info.fates or Counter()).items()
    return {reason: count for (fate, reason), count in fates if fate == "rejected"}


def row(topic: Topic, store_name: str) -> TopicRow:
    info = topic.info
    ready, ready_bytes, held = backlog(topic)
    return TopicRow(
        info.id,
        info.record.vhost,
        info.record.name,
        info.state,
        info.cause,
        info.epoch,
        store_name,
        ready,
        ready_bytes,
        held,
        topic.attached_count(),
        max(info.used_ms, info.published_ms),
        info.tally.counts(),
        held_bytes(topic),
        stored_bytes=0 if topic.data is None else topic.data.log.size,
        rejections=_rejections(topic) if info.fates else None,
    )


def _subscription(subscription: Subscription) -> SubscriptionStats:
    cursor, oldest = subscription.cursor, subscription.cursor.oldest()
    return SubscriptionStats(
        name=subscription.name or "",
        type=subscription.type,
        durable=subscription.name is not None,
        compacted=cursor.compacted,
        lagging=subscription.lagging,
        ready=cursor.ready,
        unacknowledged=subscription.held_count,
        backlog_bytes=subscription.backlog_bytes,
        oldest_ms=oldest[0].time_ms if oldest else None,
        consumers=len(subscription.consumers),
        idle_since_ms=subscription.used_ms,
    )


def stats(topic: Topic, store_name: str) -> TopicStats:
    info = topic.info
    data = None if topic.untouched else topic.open()
    fates = (info.fates or Counter()).items()
    report = TopicStats(
        row(topic, store_name),
        info.policy,
        subscriptions=[],
        stored=0,
        stored_bytes=0,
        uncompacted_bytes=0,
        producers=0,
        unsnapshotted_entries=0,
        throttle=info.throttle,
        rejections=_rejections(topic),
        discards={fate: count for (fate, _), count in fates if fate != "rejected"},
    )
    if data is None:
        if info.is_queue:
            empty = (False, False, 0, 0, 0, None, 0, info.used_ms)
            report.subscriptions = [SubscriptionStats(DEFAULT_SUBSCRIPTION, "shared", True, *empty)]
        return report
    report.subscriptions = [_subscription(each) for each in data.readers]
    report.stored, report.stored_bytes = data.log.count, data.log.size
    report.uncompacted_bytes = compaction.uncompacted_bytes(data)
    report.sealed = data.log.state.sealed
    if data.producers is not None:
        report.producers = len(data.producers.heard_ms)
        report.unsnapshotted_entries = data.producers.journal_rows
    return report


def internal_stats(data: TopicData) -> dict[str, Any]:
    log = data.log
    return {
        "state": data.info.state,
        "epoch": data.info.epoch,
        "stored": log.count,
        "stored_bytes": log.size,
        "cached_bytes": log.cached_bytes,
        "journaled_bytes": log.journaled_bytes,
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
                "acknowledged_ranges": each.cursor.acknowledged.ranges(_RANGES_SHOWN_MAX),
                "acknowledged_range_count": each.cursor.acknowledged.range_count(),
                "lagging": each.lagging,
            }
            for name, each in data.subscriptions.items()
        },
    }
