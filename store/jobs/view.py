"""A topic as the jobs' checks see it.

These classes have the fields of `TopicSnapshot`, but work each out only if a check reads it. So a
job costs a topic next to nothing unless its policy calls for that job.
"""

# Compiled by mypyc.

from typing import Any

import msgspec

from keepwhile.actors.jobs.snapshot import SubscriptionSnapshot, TopicSnapshot
from keepwhile.actors.model.ranges import ENDLESS
from keepwhile.actors.model.vocabulary import DEFAULT_SUBSCRIPTION
from keepwhile.store.topic import compaction, expiry, migration, retention
from keepwhile.store.topic.subscription import Subscription
from keepwhile.store.topic.topic import Topic


def view_of(topic: Topic) -> Any:
    """It stands in for a `TopicSnapshot`, within the present command."""
    return _TopicView(topic)


def snapshot_of(topic: Topic) -> TopicSnapshot:
    return msgspec.convert(_TopicView(topic), TopicSnapshot, from_attributes=True)


class _SubscriptionView:
    def __init__(self, subscription: Subscription) -> None:
        self._cursor = subscription.cursor
        self.name = subscription.name
        self.replicates = subscription.replicates
        self.in_use = bool(subscription.members)
        self.idle_since_ms = subscription.used_ms
        self.lagging = subscription.lagging
        self.ready = subscription.cursor.ready
        self.held = subscription.held_count
        self.backlog_bytes = subscription.backlog_bytes

    @property
    def oldest_ms(self) -> int:
        oldest = self._cursor.oldest()
        return ENDLESS if oldest is None else oldest[0].time_ms


class _TopicView:
    def __init__(self, topic: Topic) -> None:
        info = topic.info
        data = None if topic.untouched else topic.open()
        self._topic = topic
        self._data = data
        self.id = info.id
        self.epoch = info.epoch
        self.policy = info.policy
        self.is_queue = info.is_queue
        self.used_ms = info.used_ms
        self.published_ms = info.published_ms
        self.throttle = info.throttle
        self.replicators_wanted = info.replicators
        self.has_destination = info.has_destination
        self.stored = 0 if data is None else data.log.count
        self.parked = data is not None and data.parked
        self.evicting = data is not None and data.evicting
        self.compacting = data is not None and data.compaction is not None
        self._producers = None if data is None else data.producers

    @property
    def subscriptions(self) -> list[Any]:
        if self._data is not None:
            return [_SubscriptionView(each) for each in self._data.readers]
        empty = (False, False, self.used_ms, False, 0, 0, 0, ENDLESS)
        return [SubscriptionSnapshot(DEFAULT_SUBSCRIPTION, *empty)] if self.is_queue else []

    @property
    def in_use(self) -> bool:
        return any(not each.replicates for each in self._topic.consumers)

    @property
    def expires_ms(self) -> int:
        return self._topic.expires_ms()

    @property
    def next_deadline_ms(self) -> int:
        return ENDLESS if self._data is None else expiry.next_deadline(self._data)

    @property
    def next_trim_ms(self) -> int:
        return ENDLESS if self._data is None else retention.next_trim_ms(self._data)

    @property
    def uncompacted_bytes(self) -> int | None:
        data = self._data
        if data is None or data.log.state.compacted_to >= data.log.ends.get(0, 0):
            return None
        return compaction.uncompacted_bytes(data)

    @property
    def silent_since_ms(self) -> int:
        producers = self._producers
        return ENDLESS if producers is None else next(iter(producers.heard_ms.values()), ENDLESS)

    @property
    def unsnapshotted_entries(self) -> int:
        return 0 if self._producers is None else self._producers.journal_rows

    @property
    def sealed(self) -> bool:
        return self._data is not None and self._data.log.state.sealed

    @property
    def uncopied_since_ms(self) -> int:
        return ENDLESS if self._data is None else migration.uncopied_since_ms(self._data)

    @property
    def has_drained_consumers(self) -> bool:
        return self._data is not None and bool(migration.drained(self._data))
