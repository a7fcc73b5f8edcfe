"""Consumers as the store sees them: their limits, and the deliveries that they hold."""

# Compiled by mypyc.

from typing import Final

from keepwhile.actors.link.commands import UNLIMITED, Flow, Reader
from keepwhile.actors.link.frames import Activity, Dismiss
from keepwhile.actors.model.ranges import RangeSet
from keepwhile.actors.model.vocabulary import REPLICATOR_PREFIX, Code
from keepwhile.store.topic.outbox import Outbox

_ANY_NUMBER: Final = 1 << 40


class Pool:
    """A prefetch limit that several consumers share."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.prefetch = 0
        self.held = 0
        self.members: dict[Consumer, None] = {}


class Consumer:
    """`held` has the deliveries that it has yet to settle, and `held_count` their number."""

    def __init__(self, reader: Reader, gateway: str, outbox: Outbox) -> None:
        self.reader = reader
        self.number: int = reader.number
        self.topic_id: int = reader.topic
        self.gateway = gateway  # Its incarnation.
        self.outbox = outbox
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
        room = self.prefetch - self.held_count if self.prefetch else _ANY_NUMBER
        if self.total != UNLIMITED:
            room = min(room, self.total - self.delivered)
        if self.pool is not None:
            room = min(room, self.pool.prefetch - self.pool.held)
        return room

    def count_held(self, change: int) -> None:
        self.held_count += change
        if self.pool is not None:
            self.pool.held += change

    def tell_active(self, active: bool) -> None:
        if self.active is not active:
            self.active = active
            self.outbox.notify(Activity(self.number, active))

    def dismiss(self, code: Code, text: str) -> None:
        self.outbox.notify(Dismiss(self.number, code, text))


class Consumers:
    """One gateway's consumers, by number, by connection and by pool."""

    def __init__(self) -> None:
        self.by_number: dict[int, Consumer] = {}
        self._by_connection: dict[int, dict[int, Consumer]] = {}
        self._pools: dict[int, Pool] = {}

    def of_connection(self, number: int) -> list[Consumer]:
        return list(self._by_connection.get(number, {}).values())

    def add(self, consumer: Consumer) -> None:
        self.by_number[consumer.number] = consumer
        self._by_connection.setdefault(consumer.reader.connection, {})[consumer.number] = consumer

    def remove(self, consumer: Consumer) -> None:
        siblings = self._by_connection[consumer.reader.connection]
        del self.by_number[consumer.number], siblings[consumer.number]
        if not siblings:
            del self._by_connection[consumer.reader.connection]
        self._leave_pool(consumer)

    def set_flow(self, consumer: Consumer, flow: Flow) -> None:
        consumer.byte_credit += flow.bytes
        consumer.prefetch, consumer.total = flow.prefetch, flow.total
        if flow.pool != (consumer.pool.number if consumer.pool else 0):
            self._leave_pool(consumer)
            if flow.pool:
                pool = consumer.pool = self._pools.setdefault(flow.pool, Pool(flow.pool))
                pool.members[consumer] = None
                pool.held += consumer.held_count
        if consumer.pool is not None:
            consumer.pool.prefetch = flow.pool_prefetch

    def _leave_pool(self, consumer: Consumer) -> None:
        pool, consumer.pool = consumer.pool, None
        if pool is not None:
            pool.held -= consumer.held_count
            del pool.members[consumer]
            if not pool.members:
                del self._pools[pool.number]
