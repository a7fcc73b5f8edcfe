"""What the store tells of topics and messages, to gateways and to the scheduler."""

from typing import Any

from msgspec import Struct

from keepwhile.actors.model.messages import Batch, Messages
from keepwhile.actors.model.policy import TopicPolicy
from keepwhile.actors.model.vocabulary import TopicState


class Counts(Struct, gc=False):
    """Totals since the store started."""

    published: int = 0
    published_bytes: int = 0
    delivered: int = 0
    redelivered: int = 0
    acknowledged: int = 0


def add_counts(total: Counts, more: Counts, sign: int = 1) -> None:
    total.published += sign * more.published
    total.published_bytes += sign * more.published_bytes
    total.delivered += sign * more.delivered
    total.redelivered += sign * more.redelivered
    total.acknowledged += sign * more.acknowledged


class TopicRow(Struct, gc=False):
    """What can be said of a topic in any state. Messages count at its slowest subscription."""

    id: int
    vhost: str
    name: str
    state: TopicState
    cause: str  # Why it is not ACTIVE.
    epoch: int
    owner: str
    ready: int
    ready_bytes: int
    unacknowledged: int
    consumers: int
    idle_since_ms: int
    counts: Counts
    unacknowledged_bytes: int = 0


class SubscriptionStats(Struct):
    name: str
    type: str
    durable: bool
    compacted: bool
    lagging: bool
    ready: int
    unacknowledged: int
    backlog_bytes: int
    oldest_ms: int | None  # When its oldest ready message arrived.
    consumers: int
    idle_since_ms: int


class TopicStats(Struct):
    row: TopicRow
    policy: TopicPolicy
    subscriptions: list[SubscriptionStats]
    stored: int  # Messages that the log holds, retained ones included.
    stored_bytes: int
    uncompacted_bytes: int
    producers: int
    unsnapshotted_entries: int
    throttle: str  # "hold" or "reject" while over its backlog quota.
    rejections: dict[str, int]
    discards: dict[str, int]
    sealed: bool = False


class StoredRun(Struct, array_like=True, gc=False):
    """Consecutive messages, as a peek shows them."""

    position: int
    time_ms: int
    batch: Batch


class DelayedMessage(Struct):
    id: str
    due_ms: int
    batch: Batch


class Hop(Struct):
    """A binding on a message's way, or the step to an alternate exchange."""

    source: str
    type: str  # Of the source.
    destination: str
    destination_type: str  # "queue" or "exchange".
    routing_key: str
    arguments: dict[str, Any]
    alternate: bool = False
    matched: bool = True
    why: str = ""  # It did not match.


class Event(Struct):
    """Something that explains a missing message, queue or exchange."""

    time_ms: int
    vhost: str
    kind: str  # Of the subject: "queue" or "exchange".
    name: str
    fate: str
    detail: str = ""
    count: int = 0  # Of messages. Without any, the subject itself was removed.
    sample: Batch | None = None  # Some of the messages, without their bodies.


class StoreStatus(Struct):
    name: str
    now_ms: int
    started_ms: int
    boot: int  # The id of its node, which only the tree's store has.
    engine: str
    alarms: list[str]
    peers: list[tuple[str, str]]  # Roles and names.
    states: dict[str, int]
    ready: int
    unacknowledged: int
    counts: Counts
    rejections: dict[str, int]
    discards: dict[str, int]
    gauges: dict[str, Any]  # Commits, cache and disk use, and the like.
    ready_bytes: int = 0
    unacknowledged_bytes: int = 0
    topics_created: int = 0
    topics_deleted: int = 0


SAMPLE_MESSAGES_MAX = 256
_SAMPLE_BYTES_MAX = 64 * 1024


def sample_of(messages: Messages) -> Batch:
    """The first few messages without their bodies: enough to find one by its id."""
    count = size = 0
    for properties in messages.properties[:SAMPLE_MESSAGES_MAX]:
        count += 1
        size += len(properties)
        if size > _SAMPLE_BYTES_MAX:
            break
    sample = messages.slice(0, count)
    sample.bodies, sample.facts = [b""] * count, None
    return sample.pack()
