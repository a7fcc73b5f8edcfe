"""One topic: its state, and its data once that is loaded."""

# Compiled by mypyc.

from collections import Counter
from typing import TYPE_CHECKING, Any

from keepwhile.actors.model import records
from keepwhile.actors.model.messages import Messages
from keepwhile.actors.model.policy import TopicPolicy
from keepwhile.actors.model.reports import Counts, Event, add_counts, sample_of
from keepwhile.actors.model.vocabulary import REPLICATOR_PREFIX, Code, Refused, TopicState
from keepwhile.store.storage import Damaged
from keepwhile.store.topics.consumer import Consumer
from keepwhile.store.topics.data import TopicData
from keepwhile.store.topics.lifecycle import GATE, NEXT, Transition, Use

if TYPE_CHECKING:
    from keepwhile.store.store import Store

# How the history words the reasons that dead letters carry.
_FATES = {
    "expired": ("expired", "its TTL ran out"),
    "maxlen": ("overflowed", "the queue exceeded its maximum length"),
    "rejected": ("dropped", "a consumer rejected it"),
    "delivery_limit": ("dropped", "it reached the delivery limit"),
    "evicted": ("overflowed", "the queue exceeded its backlog quota"),
}
_UNUSED = Counts()


class Topic:
    __slots__ = (
        "cause",
        "consumers",
        "counts",
        "data",
        "delivers",
        "epoch",
        "fates",
        "id",
        "policy",
        "published_ms",
        "record",
        "state",
        "store",
        "throttle",
        "used_ms",
    )

    def __init__(self, store: "Store", topic_id: int, record: records.Topic, epoch: int) -> None:
        self.store = store
        self.id = topic_id
        self.record = record
        self.policy: TopicPolicy = store.metadata.policies.of(record)
        self.state = TopicState.ACTIVE
        self.delivers = True
        self.cause = ""
        self.epoch = epoch
        self.data: TopicData | None = None
        self.consumers: dict[Consumer, None] = {}  # Also those that only hold deliveries.
        self.counts = _UNUSED  # An idle topic shares these, and has no `fates`.
        self.fates: Counter[tuple[str, str]] | None = None
        self.throttle = ""
        self.used_ms = self.published_ms = store.now_ms

    @property
    def label(self) -> str:
        return f"queue '{self.record.name}' in vhost '{self.record.vhost}'"

    @property
    def is_queue(self) -> bool:
        """Whether it starts out with the default subscription."""
        return self.record.type in ("classic", "quorum")

    @property
    def untouched(self) -> bool:
        """Whether it is known to have nothing, without being loaded."""
        return self.data is None and self.id not in self.store.disk.owners

    def attached_count(self) -> int:
        if self.data is None:
            return sum(each.attached and not each.replicates for each in self.consumers)
        return sum(len(each.consumers) for each in self.data.readers() if not each.replicates)

    def replicators_wanted(self) -> set[str]:
        """The names of their cursors."""
        clusters = self.policy.replicate_to if self.record.portable else ()
        return {REPLICATOR_PREFIX + cluster for cluster in clusters}

    # The lifecycle.

    def move(self, transition: Transition, cause: str = "") -> None:
        self.state = NEXT[self.state, transition]
        self.delivers = Use.DELIVER in GATE[self.state]
        self.cause = cause
        self.store.topics.state_changed(self)

    def admits(self, use: Use) -> bool:
        return use in GATE[self.state]

    def check(self, use: Use) -> None:
        if use not in GATE[self.state]:
            code = Code.NOT_FOUND if self.state is TopicState.DELETING else Code.UNAVAILABLE
            raise Refused(code, f"{self.label} is {self.state}: {self.cause}", self.state)

    def may_deliver(self) -> bool:
        if self.store.peers.resyncing:
            # Gateways have yet to say which deliveries they hold.
            self.store.topics.held_back[self] = None
            return False
        return self.delivers

    def open(self) -> TopicData:
        """Its data, which is loaded on first use."""
        data = self.data
        if data is None:
            if damage := self.store.topics.damaged.get(self.id):
                raise Damaged(*damage.args)
            if self.counts is _UNUSED:
                self.counts = Counts()
            data = self.data = TopicData(self)
            self.store.topics.loaded[self] = None
            add_counts(self.store.topics.counts_unloaded, self.counts, -1)
            for consumer in self.consumers:
                data.seat(consumer, check=False)
            self.changed()
            self.postpone()
        return data

    def drop_data(self) -> None:
        """Forgets what was loaded. Consumers keep what they hold, and are seated again later."""
        for consumer in self.consumers:
            if consumer.subscription is not None and consumer.subscription.name is None:
                consumer.reached = consumer.subscription.cursor.taken.next_gap(0)[0]
            consumer.subscription = None
        if self.data is not None:
            self.data.log.close()
            self.data.subscriptions.clear()  # They refer back to it, and would await the collector.
            self.data = None
            del self.store.topics.loaded[self]
            add_counts(self.store.topics.counts_unloaded, self.counts)

    def changed(self) -> None:
        """Has it saved, tidied and looked at by the jobs in due course."""
        self.store.topics.changed[self] = None

    def postpone(self) -> None:
        """Has its deliveries and limits seen to in the next turn."""
        self.store.topics.postponed[self] = None

    # Discards.

    def discard(
        self, messages: Messages, reason: str, annotations: dict[str, Any] | None = None
    ) -> None:
        """Dead-letters or drops messages that a subscription will not get."""
        fate, detail = _FATES[reason]
        exchange = self.policy.dead_letter_exchange
        if exchange is not None and reason != "evicted":
            fate, detail = "dead-lettered", f"{detail}; sent to exchange '{exchange}'"
            self.store.forwarder.dead_letter(self, messages, reason, annotations)
        self.note(fate, detail, len(messages), messages)

    def note(self, fate: str, detail: str, count: int, messages: Messages | None = None) -> None:
        record = self.record
        sample = sample_of(messages) if messages else None
        self.record_event(Event(0, record.vhost, "queue", record.name, fate, detail, count, sample))

    def record_event(self, event: Event) -> None:
        if self.fates is None:
            self.fates = Counter()
        self.fates[event.fate, event.detail if event.fate == "rejected" else ""] += event.count
        self.store.record(event)
