"""What a topic is, apart from its messages: its record, its policy, its state and its counts."""

# Compiled by mypyc.

from collections import Counter
from logging import getLogger

from keepwhile.actors.model import records
from keepwhile.actors.model.messages import Messages
from keepwhile.actors.model.policy import TopicPolicy
from keepwhile.actors.model.reports import Counts, Event, sample_of
from keepwhile.actors.model.vocabulary import (
    MQTT_QUEUE_QOS0,
    REPLICATOR_PREFIX,
    Code,
    Refused,
    TopicState,
)
from keepwhile.store.storage import Damaged
from keepwhile.store.topic.lifecycle import GATE, NEXT, Transition, Use
from keepwhile.store.turn import Turn
from keepwhile.store.work import Work

log = getLogger(__name__)


class Tally:
    """`Counts`, in a form that is cheap to add to for every message."""

    def __init__(self) -> None:
        self.published = 0
        self.published_bytes = 0
        self.delivered = 0
        self.redelivered = 0
        self.acknowledged = 0
        self.unseen = 0  # Deliveries that were counted but never reached a client.

    def count_deliveries(self, count: int) -> None:
        """Unseen ones are set against later ones, as Prometheus takes any fall for a restart."""
        if self.unseen:
            counted = min(self.unseen, count)
            self.unseen -= counted
            count -= counted
        self.delivered += count

    def add(self, other: "Tally") -> None:
        self.published += other.published
        self.published_bytes += other.published_bytes
        self.delivered += other.delivered
        self.redelivered += other.redelivered
        self.acknowledged += other.acknowledged

    def counts(self) -> Counts:
        sent = (self.delivered, self.redelivered, self.acknowledged)
        return Counts(self.published, self.published_bytes, *sent)


class TopicInfo:
    """It owns the topic's place in the lifecycle, which changes only through `move`.

    It exists for as long as the topic does, while the messages are loaded only on first use.
    """

    def __init__(self, turn: Turn, topic_id: int, record: records.Topic) -> None:
        self.turn = turn
        self.id = topic_id
        self.record = record
        self.policy = TopicPolicy()
        self.policy_version = -1  # Of the broker's policies, when this one was worked out.
        self.has_destination = False  # Whether `migrate-to` names a cluster that is defined.
        self.retains = False
        self.transients_need_consumer = False
        self.replicators: list[str] = []  # The names of the cursors that the policy asks for.
        self.state = TopicState.ACTIVE
        self.active = True  # Whether that is its state, which admits every use.
        self.cause = ""  # Why it is not ACTIVE.
        self.reopen_at: float | None = None  # When a fence or a close ends by itself.
        self.damage: Damaged | None = None  # While there is any, its rows are not read again.
        self.epoch = turn.epoch.number
        self.unsaved = False
        self.throttle = ""  # It is "hold" or "reject" while the backlog is over its quota.
        self.tally = Tally()
        self.fates: Counter[tuple[str, str]] | None = None
        self.used_ms = self.published_ms = turn.now_ms

    @property
    def label(self) -> str:
        return f"queue '{self.record.name}' in vhost '{self.record.vhost}'"

    @property
    def is_queue(self) -> bool:
        """Whether it starts out with the default subscription."""
        return self.record.type in ("classic", "quorum")

    def set_policy(self, policy: TopicPolicy) -> None:
        self.policy = policy
        self.retains = policy.retains
        self.transients_need_consumer = self.record.arguments.get(MQTT_QUEUE_QOS0) is False
        clusters = policy.replicate_to if policy.replicate_to and self.record.portable else ()
        self.replicators = [REPLICATOR_PREFIX + cluster for cluster in clusters]

    # The lifecycle.

    def move(self, transition: Transition, cause: str = "", reopen_at: float | None = None) -> None:
        self.state = NEXT[self.state, transition]
        self.active = self.state is TopicState.ACTIVE
        self.cause, self.reopen_at = cause, reopen_at
        if reopen_at is not None:
            self.turn.queue.add(Work.REOPEN, self.id, reopen_at)

    def admits(self, use: Use) -> bool:
        return self.active or use in GATE[self.state]

    def check(self, use: Use) -> None:
        if not self.admits(use):
            code = Code.NOT_FOUND if self.state is TopicState.DELETING else Code.UNAVAILABLE
            raise Refused(code, f"{self.label} is {self.state}: {self.cause}", self.state)

    def may_deliver(self) -> bool:
        return not self.turn.resyncing and self.admits(Use.DELIVER)

    def fence_damaged(self, damage: Damaged) -> None:
        """It stays fenced until an operator has looked, since a reload would find the same."""
        self.damage = damage
        if self.state is not TopicState.FENCED:
            log.error("%s is fenced: %s; see `keepwhile check`", self.label, damage)
            self.move(Transition.FENCE, f"damaged data: {damage}")

    # What it asks of the store.

    def changed(self) -> None:
        """Has the topic saved by the next commit, and then looked at by the jobs."""
        if not self.unsaved:
            self.unsaved = True
            self.turn.changed_topics.append(self.id)

    def dispatch_later(self) -> None:
        self.turn.schedule(Work.DISPATCH, self.id)

    def note(self, fate: str, detail: str, count: int, messages: Messages | None = None) -> None:
        """Records in the history what became of some messages."""
        record = self.record
        sample = sample_of(messages) if messages else None
        self.record_event(Event(0, record.vhost, "queue", record.name, fate, detail, count, sample))

    def record_event(self, event: Event) -> None:
        if self.fates is None:
            self.fates = Counter()
        self.fates[event.fate, event.detail if event.fate == "rejected" else ""] += event.count
        self.turn.record(event)
