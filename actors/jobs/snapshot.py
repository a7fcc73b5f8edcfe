"""What the jobs may know of a topic. A time that will never come is `ENDLESS`."""

from msgspec import Struct

from keepwhile.actors.model.policy import TopicPolicy


class Step(Struct, array_like=True, omit_defaults=True, frozen=True):
    """One bounded piece of a job's work."""

    action: str
    name: str = ""  # Of the subscription or the cluster that it concerns.
    due_ms: int = 0


class SubscriptionSnapshot(Struct):
    name: str | None  # None is a private cursor.
    replicates: bool
    in_use: bool  # Whether it has a consumer, if only one that holds deliveries.
    idle_since_ms: int
    lagging: bool
    ready: int
    held: int
    backlog_bytes: int
    oldest_ms: int  # When its oldest ready message arrived.


class TopicSnapshot(Struct):
    id: int
    epoch: int
    policy: TopicPolicy
    is_queue: bool
    subscriptions: list[SubscriptionSnapshot]
    # Its use.
    in_use: bool  # Whether it has a consumer other than a replicator.
    used_ms: int
    published_ms: int
    expires_ms: int  # When its `x-expires` runs out.
    # Its messages.
    stored: int
    parked: bool
    throttle: str
    evicting: bool
    next_deadline_ms: int
    next_trim_ms: int
    compacting: bool
    uncompacted_bytes: int | None  # None if its view is up to date.
    # Its producers.
    silent_since_ms: int  # Of the one that has been silent for longest.
    unsnapshotted_entries: int
    # Other clusters.
    replicators_wanted: list[str]
    has_destination: bool
    sealed: bool
    uncopied_since_ms: int
    has_drained_consumers: bool
