"""A cursor and its consumers: who gets which message, and what a settlement does."""

# Compiled by mypyc.

from typing import TYPE_CHECKING, Any

from keepwhile.actors.link.frames import Deliver
from keepwhile.actors.model.vocabulary import (
    DEFAULT_SUBSCRIPTION,
    REPLICATOR_PREFIX,
    Code,
    Outcome,
    Refused,
    SubscriptionType,
)
from keepwhile.store.topics import expiry
from keepwhile.store.topics.annotations import annotated, remember
from keepwhile.store.topics.consumer import Consumer
from keepwhile.store.topics.cursor import Cursor, Run
from keepwhile.store.topics.key_shared import KeyShared
from keepwhile.store.topics.log import Entry

if TYPE_CHECKING:
    from keepwhile.store.topics.topic import Topic

# One call does this many deliveries or discards, and leaves the rest to the next turn.
STEPS_MAX = 256
_DISCARD_STEPS = 32


class Subscription:
    __slots__ = (
        "_active",
        "_by_priority",
        "_keys",
        "consumers",
        "cursor",
        "dirty",
        "held_count",
        "hungry",
        "lagging",
        "name",
        "replicates",
        "topic",
        "type",
        "used_ms",
    )

    def __init__(self, topic: "Topic", name: str | None, cursor: Cursor) -> None:
        self.topic = topic
        self.name = name  # None is one consumer's private cursor, which is not stored.
        # A replicator's cursor keeps messages, but is no use of the topic and meets no limit of it.
        self.replicates = name is not None and name.startswith(REPLICATOR_PREFIX)
        self.cursor = cursor
        self.type: SubscriptionType = "shared"  # It belongs to the present consumers.
        self.consumers: dict[Consumer, None] = {}  # The attached ones.
        self.hungry: dict[Consumer, None] = {}  # Those that may have room, next in turn first.
        self.held_count = 0
        self.dirty = False
        self.lagging = False
        self.used_ms = topic.store.now_ms
        self._active: Consumer | None = None
        self._by_priority = False
        self._keys: KeyShared | None = None

    def changed(self) -> None:
        self.dirty = True
        self.topic.changed()

    # Consumers coming and going.

    def _type_for(self, consumer: Consumer) -> SubscriptionType:
        single = self.topic.policy.single_active_consumer and not self.replicates
        return "failover" if single else consumer.reader.type

    def check_admits(self, consumer: Consumer) -> None:
        kind, wanted = self._type_for(consumer), consumer.reader.type
        if "exclusive" in (wanted, self.type) and (self.consumers or kind != wanted):
            raise Refused(Code.EXCLUSIVE, f"{self.topic.label} in exclusive use")
        if self.consumers and kind != self.type:
            text = f"subscription '{self.name}' of {self.topic.label} has {self.type} consumers"
            raise Refused(Code.EXCLUSIVE, text)

    def check_open_to_getters(self) -> None:
        # As in RabbitMQ, a plain queue allows a get beside an exclusive consumer.
        if self.consumers and self.type == "exclusive" and self.name != DEFAULT_SUBSCRIPTION:
            raise Refused(Code.EXCLUSIVE, f"{self.topic.label} in exclusive use")

    def attach(self, consumer: Consumer, new: bool) -> None:
        """One that is not `new` is being seated again, perhaps ahead of the active one."""
        if not self.consumers:
            self.type = self._type_for(consumer)
            self._keys = KeyShared(self) if self.type == "key_shared" else None
        self.consumers[consumer] = None
        self._by_priority = self._by_priority or consumer.reader.priority != 0
        if self.type == "failover":
            if new:
                self.elect()
            if new or self._active is not None:
                consumer.tell_active(consumer is self._active)
        else:
            self.hungry[consumer] = None
        if self._keys is not None:
            self._keys.consumers_changed()
        self.note_use()

    def detach(self, consumer: Consumer) -> None:
        if self.consumers.pop(consumer, False) is not None:
            return
        self.hungry.pop(consumer, None)
        if self._active is consumer:
            self._active = None
            self.elect()
        if self._keys is not None:
            self._keys.consumers_changed()
        if not self.consumers:
            self.type = "shared"
        self.note_use()

    def note_use(self) -> None:
        if not self.replicates:
            self.used_ms = self.topic.used_ms = self.topic.store.now_ms
        self.topic.changed()

    def elect(self) -> None:
        """The first of the highest priority, but never while the active one holds deliveries."""
        # While it may not deliver, the active one may have yet to be reported.
        if self.type != "failover" or not self.consumers or not self.topic.may_deliver():
            return
        active = self._active or self._earlier_active()
        best = max(self.consumers, key=lambda each: each.reader.priority)
        if active is not None and (
            active.held_count or best.reader.priority <= active.reader.priority
        ):
            best = active
        if best is self._active:
            return
        for consumer in self.consumers:
            if consumer is not best:
                consumer.tell_active(False)
        self._active = best
        self.hungry = {best: None}
        best.tell_active(True)

    def _earlier_active(self) -> Consumer | None:
        """Before a crash or an unload. A gateway can have missed that its consumer was replaced."""
        claimants = (each for each in self.consumers if each.held_count or each.active)
        return max(claimants, key=lambda each: each.held_count, default=None)

    def want(self, consumer: Consumer) -> None:
        if consumer in self.consumers and (self.type != "failover" or consumer is self._active):
            self.hungry[consumer] = None

    def wake(self, consumer: Consumer) -> None:
        self.want(consumer)
        if self.cursor.ready and self.hungry:
            self.topic.store.topics.guarded(self.topic, self.dispatch)

    # Delivering.

    def dispatch(self, fresh: Entry | None = None) -> None:
        """`fresh` has only just arrived, so even a TTL of 0 lets it through."""
        topic, cursor, hungry = self.topic, self.cursor, self.hungry
        if not topic.may_deliver():
            return
        if self._keys is not None:
            self._keys.dispatch(fresh)
            return
        steps = STEPS_MAX
        while cursor.ready and hungry:
            if steps <= 0:
                topic.postpone()
                return
            if self._by_priority:
                consumer = max(hungry, key=lambda each: each.reader.priority)
            else:
                consumer = next(iter(hungry))
            room = consumer.room()
            if room <= 0:
                del hungry[consumer]
                continue
            if len(self.consumers) > 1 and self._active is None:
                # Strict turns while little is ready, and longer ones as the backlog grows.
                room = min(room, cursor.ready // (8 * len(hungry)) + 1)
            delivered = self.deliver_head(consumer, room, fresh)
            if delivered and len(hungry) > 1:
                hungry[consumer] = hungry.pop(consumer)
            steps -= 1 if delivered else STEPS_MAX // _DISCARD_STEPS

    def deliver_head(self, consumer: Consumer, room: int, fresh: Entry | None = None) -> int:
        """Delivers one run and returns its length, or discards an expired one and returns 0."""
        run = self.cursor.head()
        assert run is not None, "the count of ready messages is wrong"
        entry, first, end = run
        topic = self.topic
        if entry is not fresh and (entry.batch.has_facts or topic.policy.message_ttl is not None):
            expired, end = expiry.split(topic, entry, first, end, room)
            if expired:
                self.discard_ready((entry, first, end), "expired")
                return 0
        return self.deliver(consumer, entry, first, min(end, first + room))

    def deliver(self, consumer: Consumer, entry: Entry, first: int, end: int) -> int:
        """Delivers ready messages, as far as they have the same past, and returns how many."""
        cursor, topic = self.cursor, self.topic
        redelivered, same_until = cursor.seen.run_at(first)
        end = min(end, same_until)
        returns = 0
        if redelivered and cursor.returns:
            end, returns = first + 1, cursor.returns.get(first, 0)
        if redelivered and cursor.annotations:
            batch = annotated(cursor, (entry, first, end)).pack()
        else:
            batch = entry.slice(first, end)
        count = end - first
        cursor.take(first, end, batch.size)
        if redelivered:
            topic.counts.redelivered += count
        else:
            cursor.seen.add(first, end)
        if entry.stored and self.name is not None and cursor.note_delivery(first, end):
            self.dirty = topic.store.must_commit = True
        consumer.held.add(first, end)
        consumer.count_held(count)
        consumer.delivered += count
        consumer.byte_credit -= batch.weight
        self.held_count += count
        topic.counts.delivered += count
        topic.changed()
        number = consumer.reader.number
        consumer.peer.notify(
            Deliver(
                number,
                first,
                entry.time_ms,
                batch.weight,
                batch.unpack(),
                None,
                redelivered,
                returns,
            )
        )
        return count

    def hold(self, consumer: Consumer, first: int, end: int) -> None:
        """Gives a consumer back what it held before the topic was loaded."""
        for low, high in self.cursor.take_what_is_ready(first, end)[0]:
            consumer.held.add(low, high)
            consumer.count_held(high - low)
            self.held_count += high - low
            self.cursor.seen.add(low, high)
            if self._keys is not None:
                self._keys.note_held(consumer, low, high)

    # Settling.

    def settle(
        self,
        consumer: Consumer,
        first: int,
        end: int,
        outcome: Outcome,
        annotations: dict[str, Any] | None = None,
    ) -> None:
        """Settles what a consumer holds in a range."""
        for low, high in consumer.held.within(first, end):
            consumer.held.remove(low, high)
            consumer.count_held(low - high)
            self.held_count -= high - low
            if self._keys is not None:
                self._keys.settled(low, high)
            self.conclude(low, high, outcome, annotations)
        if self._by_priority and self._active is consumer:
            self.elect()

    def conclude(
        self, first: int, end: int, outcome: Outcome, annotations: dict[str, Any] | None
    ) -> None:
        """Decides the fate of messages that are taken and that no consumer holds."""
        cursor, topic = self.cursor, self.topic
        if outcome is Outcome.ACK or (outcome is Outcome.REJECT and self.name is None):
            cursor.acknowledge(first, end)
            topic.counts.acknowledged += end - first
        elif outcome is Outcome.REJECT:
            for run in list(cursor.runs(first, end)):
                topic.discard(annotated(cursor, run), "rejected", annotations)
            cursor.acknowledge(first, end)
        else:
            cursor.give_back(first, end)
            if annotations:
                remember(cursor, first, end, annotations)
            if outcome is Outcome.UNSEEN:
                topic.counts.delivered -= end - first
                for low, high in cursor.returned.gaps(first, end):
                    cursor.seen.remove(low, high)
            else:
                cursor.returned.add(first, end)
            counted = topic.policy.delivery_limit >= 0 or topic.record.type == "quorum"
            if outcome is Outcome.REQUEUE and counted and not self.replicates:
                self._count_returns(first, end)
            expiry.note_returned(topic, cursor, first, end)
        self.used_ms = topic.store.now_ms
        self.changed()

    def _count_returns(self, first: int, end: int) -> None:
        returns, limit = self.cursor.returns, self.topic.policy.delivery_limit
        for entry, low, high in list(self.cursor.runs(first, end)):
            for position in range(low, high):
                returns[position] = count = returns.get(position, 0) + 1
                if 0 <= limit < count:
                    self.discard_ready((entry, position, position + 1), "delivery_limit")

    def discard_ready(self, run: Run, reason: str) -> int:
        entry, first, end = run
        if self.replicates:
            self.topic.note("dropped", f"{reason} before '{self.name}' had copied it", end - first)
        elif self.name is not None:
            self.topic.discard(annotated(self.cursor, run), reason)
        self.cursor.take(first, end, entry.size(first, end))
        self.cursor.acknowledge(first, end)
        self.changed()
        return end - first

    def backlog_bytes(self) -> int:
        """Of the ready and the held messages."""
        cursor = self.cursor
        held = (
            gap
            for first, end in (cursor.taken.ranges() if self.held_count else ())
            for gap in cursor.acknowledged.gaps(first, end)
        )
        return cursor.ready_bytes + sum(cursor.measure(*gap)[1] for gap in held)

    def oldest_ms(self) -> int | None:
        """When the oldest ready message arrived."""
        run = self.oldest()
        return run[0].time_ms if run else None

    def oldest(self) -> Run | None:
        cursor = self.cursor
        heads = (cursor.head_of(lane) for lane in cursor.log.lanes) if cursor.ready else ()
        return min(filter(None, heads), key=lambda run: run[0].time_ms, default=None)
