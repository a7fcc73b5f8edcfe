"""A consumer as the store sees it: its limits, and the deliveries that it holds."""

# Compiled by mypyc.

from typing import TYPE_CHECKING

from keepwhile.actors.link.commands import UNLIMITED, Flow, Reader
from keepwhile.actors.link.frames import Activity
from keepwhile.actors.model.ranges import ENDLESS, RangeSet
from keepwhile.actors.model.vocabulary import REPLICATOR_PREFIX, Outcome

if TYPE_CHECKING:
    from keepwhile.store.peers import Peer
    from keepwhile.store.topics.subscription import Subscription
    from keepwhile.store.topics.topic import Topic


class Pool:
    """A prefetch limit that several consumers share."""

    __slots__ = ("held", "members", "number", "prefetch")

    def __init__(self, number: int) -> None:
        self.number = number
        self.prefetch = 0
        self.held = 0
        self.members: dict[Consumer, None] = {}


class Consumer:
    __slots__ = (
        "active",
        "attached",
        "byte_credit",
        "delivered",
        "held",
        "held_count",
        "peer",
        "pool",
        "prefetch",
        "reached",
        "reader",
        "subscription",
        "topic",
        "total",
    )

    def __init__(self, peer: "Peer", reader: Reader, topic: "Topic") -> None:
        self.peer = peer
        self.reader = reader
        self.topic = topic
        self.subscription: Subscription | None = None  # None while its topic is not loaded.
        self.attached = False  # A getter, or a cancelled consumer, only holds.
        self.active: bool | None = None  # What it was last told, as a failover consumer.
        self.held = RangeSet()
        self.held_count = 0
        self.reached: int | None = None  # Where its private cursor resumes.
        self.delivered = 0
        self.byte_credit = 0
        self.prefetch = 0
        self.total = UNLIMITED
        self.pool: Pool | None = None

    @property
    def replicates(self) -> bool:
        return (self.reader.subscription or "").startswith(REPLICATOR_PREFIX)

    def room(self) -> int:
        """How many more messages it may be sent."""
        if self.byte_credit <= 0:
            return 0
        room = self.prefetch - self.held_count if self.prefetch else ENDLESS
        if self.total != UNLIMITED:
            room = min(room, self.total - self.delivered)
        if self.pool is not None:
            room = min(room, self.pool.prefetch - self.pool.held)
        return room

    def tell_active(self, active: bool) -> None:
        if self.active is not active:
            self.active = active
            self.peer.notify(Activity(self.reader.number, active))

    def count_held(self, change: int) -> None:
        self.held_count += change
        if self.pool is not None:
            self.pool.held += change

    def set_flow(self, flow: Flow) -> None:
        self.byte_credit += flow.bytes
        self.prefetch, self.total = flow.prefetch, flow.total
        if flow.pool != (self.pool.number if self.pool else 0):
            self.leave_pool()
            if flow.pool:
                self.pool = self.peer.pools.setdefault(flow.pool, Pool(flow.pool))
                self.pool.members[self] = None
                self.pool.held += self.held_count
        if self.pool is not None:
            self.pool.prefetch = flow.pool_prefetch

    def leave_pool(self) -> None:
        pool, self.pool = self.pool, None
        if pool is not None:
            pool.held -= self.held_count
            del pool.members[self]
            if not pool.members:
                del self.peer.pools[pool.number]

    def stop(self) -> None:
        """It gets no more deliveries, but keeps those that it holds."""
        self.attached = False
        if self.subscription is not None:
            self.subscription.detach(self)
            self.topic.postpone()

    def give_back(self, outcome: Outcome) -> None:
        """Before it is forgotten."""
        subscription, data = self.subscription, self.topic.data
        if subscription is None or data is None:
            return
        if subscription.name is None:
            data.private.remove(subscription)
        elif self.held_count:
            subscription.settle(self, 0, ENDLESS, outcome)

    def wake_later(self) -> None:
        if self.subscription is not None:
            self.subscription.want(self)
            self.topic.postpone()

    def wake(self) -> None:
        """Its room, or its pool's, may have grown."""
        pool = self.pool
        if pool is not None and len(pool.members) > 1:
            # In turns, or the first member's queue would starve the others.
            first = next(iter(pool.members))
            pool.members[first] = pool.members.pop(first)
        for consumer in list(pool.members) if pool is not None else (self,):
            if consumer.subscription is not None:
                consumer.subscription.wake(consumer)
