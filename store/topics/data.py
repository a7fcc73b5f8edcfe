"""What a topic has while it is loaded: its log, its subscriptions and its producers."""

# Compiled by mypyc.

from typing import TYPE_CHECKING

from keepwhile.actors.link.commands import Start
from keepwhile.actors.model.ranges import ENDLESS, Range, RangeSet
from keepwhile.actors.model.vocabulary import (
    DEFAULT_SUBSCRIPTION,
    LANE_SHIFT,
    OFFSET_MASK,
    Code,
    Refused,
)
from keepwhile.store.disk import Key
from keepwhile.store.storage.structures import CursorState
from keepwhile.store.topics.compaction import Progress
from keepwhile.store.topics.consumer import Consumer
from keepwhile.store.topics.cursor import Cursor, skipped_by
from keepwhile.store.topics.dedup import Producers
from keepwhile.store.topics.log import VIEW, Log
from keepwhile.store.topics.subscription import Subscription

if TYPE_CHECKING:
    from keepwhile.store.topics.topic import Topic

SUBSCRIPTIONS_MAX = 10_000
_RANGES_DELETED_PER_STEP = 64


class TopicData:
    __slots__ = (
        "_topic",
        "_undeleted",
        "compaction",
        "earliest_row_ms",
        "evicting",
        "latest_deadline",
        "log",
        "parked",
        "private",
        "producers",
        "stale_view",
        "subscriptions",
        "uncompacted_bytes",
    )

    def __init__(self, topic: "Topic") -> None:
        disk = topic.store.disk
        self._topic = topic
        self.log = log = Log(topic.id, disk, topic.store.topics.memory)
        self.subscriptions: dict[str, Subscription] = {}
        self.private: list[Subscription] = []
        self.producers: Producers | None = None
        self.latest_deadline = ENDLESS
        self.earliest_row_ms = 0 if log.state.has_ttl else ENDLESS
        self.compaction: Progress | None = None
        self.uncompacted_bytes: int | None = None  # Counted when first asked for.
        self.stale_view = False  # Whether rows of a purged view await deletion.
        self.evicting = False
        self.parked = False
        topic.store.topics.restore_transients(log)
        self._undeleted = log.released.copy() if log.count else RangeSet()
        try:
            self._load()
        except BaseException:
            log.close()
            raise

    def _load(self) -> None:
        topic, log, disk = self._topic, self.log, self._topic.store.disk
        states = {
            key[1:].decode(): state for key, state in disk.scan(topic.id, Key.CURSOR, CursorState)
        }
        if topic.is_queue and not log.state.without_default_subscription:
            states.setdefault(DEFAULT_SUBSCRIPTION, CursorState([]))
        for name, state in states.items():
            self.subscriptions[name] = Subscription(topic, name, Cursor(log, state))
        if topic.id in disk.owners:
            producers = Producers(topic.id, disk, topic.store.now_ms)
            self.producers = producers if producers.heard_ms or producers.journal_rows else None
            self.parked = bool(disk.page(topic.id, Key.PARKED, object, 1))
        if log.ends and not log.state.compacted_to:
            self.stale_view = bool(disk.storage.last_end(topic.id, VIEW, VIEW + OFFSET_MASK))

    def readers(self) -> list[Subscription]:
        return list(self.subscriptions.values()) + self.private

    def of_users(self) -> list[Subscription]:
        """The durable subscriptions, without the replicators'."""
        return [each for each in self.subscriptions.values() if not each.replicates]

    def frees_acknowledged(self) -> bool:
        """Not while the job has yet to start a replicator, which must miss nothing."""
        topic = self._topic
        if topic.policy.replicate_to and topic.replicators_wanted() - self.subscriptions.keys():
            return False
        return not topic.policy.retains and bool(self.of_users())

    def slowest(self) -> Subscription | None:
        return max(self.of_users(), key=lambda each: each.cursor.ready, default=None)

    # Subscriptions.

    def subscription(self, name: str) -> Subscription:
        if found := self.subscriptions.get(name):
            return found
        raise Refused(Code.NOT_FOUND, f"no subscription '{name}' on {self._topic.label}")

    def subscribe(self, name: str | None, start: Start, compacted: bool) -> Subscription:
        topic = self._topic
        if name is not None and not 0 < len(name.encode()) <= 255:
            raise Refused(Code.INVALID, "a subscription's name must have 1 to 255 bytes")
        if len(self.subscriptions) >= SUBSCRIPTIONS_MAX:
            raise Refused(Code.LIMIT, f"{topic.label} has {SUBSCRIPTIONS_MAX} subscriptions")
        self.release_acknowledged()
        skipped = skipped_by(self.log, start, topic.store.now_ms, compacted)
        cursor = Cursor(self.log, CursorState(skipped.bounds, compacted=compacted))
        cursor.seen = skipped.copy()
        subscription = Subscription(topic, name, cursor)
        if name is None:
            self.private.append(subscription)
        else:
            self.subscriptions[name] = subscription
            self.save_cursor(subscription)
        topic.changed()
        return subscription

    def unsubscribe(self, subscription: Subscription) -> None:
        assert subscription.name is not None
        self.release_acknowledged()  # Tidying is lazy, and a topic without subscriptions keeps all.
        del self.subscriptions[subscription.name]
        self._topic.store.disk.delete(self._topic.id, Key.CURSOR + subscription.name.encode())
        if subscription.name == DEFAULT_SUBSCRIPTION:
            self.log.state.without_default_subscription = True
            self.log.save()
        self._topic.changed()

    def drop_subscription(self, subscription: Subscription, why: str) -> None:
        """Records the part of its backlog that nothing else keeps."""
        self.unsubscribe(subscription)
        log = self.log
        lost = sum(
            log.measure(*unwanted)[0]
            for lane, end in log.ends.items()
            for backlog in subscription.cursor.acknowledged.gaps(lane << LANE_SHIFT, end)
            for kept in log.released.gaps(*backlog)
            for unwanted in self.acknowledged_by_all(*kept)
        )
        if lost:
            self._topic.note("dropped", why, lost)

    def seat(self, consumer: Consumer, check: bool) -> Subscription:
        """Gives a consumer its subscription, making that if need be, and what it held before."""
        reader = consumer.reader
        subscription = (
            None if reader.subscription is None else self.subscriptions.get(reader.subscription)
        )
        held, consumer.held = consumer.held, RangeSet()
        consumer.count_held(-consumer.held_count)
        if subscription is None:
            private = reader.subscription is None
            start = reader.start or Start("next" if private and not reader.compacted else "first")
            if private and consumer.reached is not None:
                start = Start("position", consumer.reached)
            subscription = self.subscribe(reader.subscription, start, reader.compacted)
            if private and held:
                acknowledged = subscription.cursor.acknowledged
                for first, end in held.ranges():
                    acknowledged.remove(first, end)
                subscription.cursor.reset(acknowledged)
        elif check and consumer.attached:
            subscription.check_admits(consumer)
            if reader.compacted and not subscription.cursor.compacted:
                text = f"subscription '{subscription.name}' was not made for compacted reading"
                raise Refused(Code.INEQUIVALENT, text)
        consumer.subscription = subscription
        for first, end in held.ranges():
            subscription.hold(consumer, first, end)
        if consumer.attached:
            subscription.attach(consumer, new=check)
        return subscription

    # Saving, and letting go.

    def save_cursor(self, subscription: Subscription, exact: bool = False) -> None:
        subscription.dirty = False
        if subscription.name is not None:
            key = Key.CURSOR + subscription.name.encode()
            self._topic.store.disk.put(self._topic.id, key, subscription.cursor.state(exact))

    def save(self) -> None:
        # Where all is transient, a cursor has nothing to say after a crash.
        if self.log.has_stored:
            for subscription in self.subscriptions.values():
                if subscription.dirty:
                    self.save_cursor(subscription)

    def save_exactly(self) -> None:
        """Before it is dropped: gives up the margins that only a crash needs."""
        if self.log.ceilings != self.log.ends:
            self.log.save(exact=True)
        for subscription in self.subscriptions.values() if self.log.has_stored else ():
            if subscription.dirty or subscription.cursor.delivered:
                self.save_cursor(subscription, exact=True)

    def spill(self, bytes_wanted: int) -> None:
        if self.log.transient_bytes:
            self.log.spill(bytes_wanted)
            for subscription in self.subscriptions.values():
                for lane, end in self.log.ends.items():
                    for first, last in subscription.cursor.seen.within(lane << LANE_SHIFT, end)[
                        -1:
                    ]:
                        subscription.cursor.note_delivery(first, last)
                self.save_cursor(subscription)

    def passed(self, lane: int) -> int:
        """The position below which no durable subscription, nor compaction, needs anything."""
        mark = self.passed_by_subscriptions(lane)
        if lane == 0 and self._topic.policy.compaction_threshold_bytes is not None:
            return min(mark, self.log.state.compacted_to)
        return mark

    def passed_by_subscriptions(self, lane: int) -> int:
        base, mark = lane << LANE_SHIFT, self.log.ends[lane]
        edge = self.log.state.compacted_to
        for subscription in self.subscriptions.values():
            start = max(base, edge) if subscription.cursor.compacted else base
            mark = min(mark, subscription.cursor.acknowledged.next_gap(start)[0])
        return mark

    def acknowledged_by_all(self, first: int, end: int) -> list[Range]:
        wanted = RangeSet()
        for subscription in self.subscriptions.values():
            for gap in subscription.cursor.acknowledged.gaps(first, end):
                wanted.add(*gap)
        passed = self.frees_acknowledged()
        return wanted.gaps(first, end) if passed else self.log.released.within(first, end)

    def unwanted(self) -> RangeSet:
        """What is released, or will be, as no subscription and no retention needs it."""
        unwanted = self.log.released.copy()
        for lane, lane_end in self.log.ends.items():
            for first, end in self.acknowledged_by_all(lane << LANE_SHIFT, lane_end):
                unwanted.add(first, end)
        return unwanted

    def release(self, first: int, end: int) -> None:
        """Makes a range gone for everyone. Its entries are deleted by `delete_released`."""
        if self.log.released.gaps(first, end):
            for subscription in self.private:
                cursor = subscription.cursor
                cursor.skip(
                    max(first, self.log.state.compacted_to) if cursor.compacted else first, end
                )
            self.log.released.add(first, end)
            self._undeleted.add(*self.log.released.around(first))

    def release_acknowledged(self) -> None:
        """Without retention, what every subscription has acknowledged goes at once."""
        log, policy = self.log, self._topic.policy
        if not self.frees_acknowledged():
            return
        subscription = next(iter(self.subscriptions.values()))
        compacts = subscription.cursor.compacted or policy.compaction_threshold_bytes is not None
        if len(self.subscriptions) > 1 or compacts:
            for lane in log.lanes:
                self.release(lane << LANE_SHIFT, self.passed(lane))
            return
        # A queue also lets go of what lies above a message that stays unacknowledged.
        acknowledged = subscription.cursor.acknowledged
        if acknowledged.bounds != log.released.bounds:
            for first, end in acknowledged.ranges():
                self.release(first, end)

    def delete_released(self) -> bool:
        """One bounded step. Returns whether nothing remains to delete."""
        for first, end in self._undeleted.ranges()[:_RANGES_DELETED_PER_STEP]:
            if not self.log.delete(first, end):
                return False
            self._undeleted.remove(first, end)
        return not self._undeleted

    def shed_cache(self) -> None:
        """Keeps only what a subscription that keeps up has yet to deliver."""
        log = self.log
        if not log.cached_bytes:
            return
        keeping_up = [each.cursor for each in self.readers() if each.consumers and not each.lagging]
        if not keeping_up:
            log.uncache()
            return
        for lane in log.lanes:
            base = lane << LANE_SHIFT
            log.uncache(base, min(cursor.taken.next_gap(base)[0] for cursor in keeping_up))
        log.uncache(VIEW)
