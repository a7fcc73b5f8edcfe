"""Delayed messages: rows of their exchange in order of due time, which cost no memory."""

import logging
import struct
from bisect import bisect_left

from msgspec.structs import replace

from keepwhile.actors.model.matchers import DELAYED
from keepwhile.actors.model.messages import Batch, Messages
from keepwhile.actors.model.nodes import Nodes
from keepwhile.actors.model.ranges import ENDLESS
from keepwhile.actors.model.records import Exchange
from keepwhile.actors.model.reports import SAMPLE_MESSAGES_MAX, DelayedMessage, Event, sample_of
from keepwhile.actors.model.vocabulary import Code, Refused
from keepwhile.store.disk import Key
from keepwhile.store.placement import Placement
from keepwhile.store.storage import Damaged
from keepwhile.store.turn import Forward, Turn

log = logging.getLogger(__name__)

# The due time, then the store's epoch and a counter, which keep equal times in order.
_KEY = struct.Struct(">cqqq")
_RELEASED_PER_STEP = 500


def _due_ms(key: bytes) -> int:
    # No checksum has vouched for this key yet.
    if len(key) != _KEY.size:
        raise Damaged(f"the key {key!r} is not that of a delayed message")
    return int(_KEY.unpack(key)[1])


class Delays:
    def __init__(self, turn: Turn, placement: Placement, nodes: Nodes) -> None:
        self._turn = turn
        self._disk = turn.disk
        self._placement = placement
        self._nodes = nodes
        self._counts: dict[int, int] = {}  # Each is counted when first asked for.
        self._next_due: dict[int, int] = {
            exchange_id: 0
            for exchange_id, exchange in nodes.all(Exchange)
            if exchange.type == DELAYED
            and exchange_id in turn.disk.owners
            and placement.owns(exchange_id)
        }

    def add(self, exchange_id: int, messages: Messages) -> None:
        for index in range(len(messages)):
            facts = messages.facts_at(index)
            one = messages.slice(index, index + 1)
            one.facts = [replace(facts, delay_ms=0)]
            self._put(exchange_id, self._turn.now_ms + facts.delay_ms, one.pack())

    def _put(self, exchange_id: int, due_ms: int, batch: Batch) -> bytes:
        key = _KEY.pack(Key.DELAYED, due_ms, *self._turn.epoch.unique_key())
        self._disk.put(exchange_id, key, batch)
        if self._placement.owns(exchange_id):
            self._next_due[exchange_id] = min(due_ms, self._next_due.get(exchange_id, ENDLESS))
        if exchange_id in self._counts:
            self._counts[exchange_id] += 1
        return key

    def _delete(self, exchange_id: int, key: bytes) -> None:
        self._disk.delete(exchange_id, key)
        if exchange_id in self._counts:
            self._counts[exchange_id] -= 1

    def look_again(self, exchange_id: int) -> None:
        """Another store has added to it."""
        self._next_due[exchange_id] = 0
        self._counts.pop(exchange_id, None)

    def waiting(self, exchange_id: int) -> int:
        """How many this store will release, for any node."""
        return self.count(exchange_id) if exchange_id in self._next_due else 0

    def drop_all(self, exchange_id: int, exchange: Exchange, why: str) -> None:
        """The exchange has gone. Its rows are reclaimed like any deleted node's."""
        try:
            count = self.waiting(exchange_id)
        except Damaged:
            count = 0  # The delete must go on, and reclaiming its rows reports the damage.
        if count:
            where = (exchange.vhost, "exchange", exchange.name)
            detail = f"the exchange that delayed it went: {why}"
            self._turn.record(Event(0, *where, "dropped", detail, count, self._sample(exchange_id)))
        self._next_due.pop(exchange_id, None)
        self._counts.pop(exchange_id, None)

    def _sample(self, exchange_id: int) -> Batch | None:
        try:
            rows = self._disk.page(exchange_id, Key.DELAYED, Batch, SAMPLE_MESSAGES_MAX)
        except Damaged:
            return None
        if not rows:
            return None
        run = rows[0][1].unpack()
        for one in (batch.unpack() for _, batch in rows[1:] if batch.encoding == run.encoding):
            run.routes += one.routes
            run.properties += one.properties
        return sample_of(run)

    def work(self) -> int:
        """Releases some that are due. Returns when the next is."""
        if not self._next_due:
            return ENDLESS
        for exchange_id, due_ms in list(self._next_due.items()):
            if due_ms <= self._turn.now_ms:
                try:
                    self._release(exchange_id)
                except Damaged as damage:
                    log.error("delayed messages are stuck: %s; see `keepwhile check`", damage)
                    self._next_due[exchange_id] = self._turn.now_ms + 60_000
        return min(self._next_due.values(), default=ENDLESS)

    def _release(self, exchange_id: int) -> None:
        exchange = self._nodes.get(Exchange, exchange_id)
        keys = self._disk.keys(exchange_id, Key.DELAYED, _RELEASED_PER_STEP)
        if exchange is None or not keys:
            del self._next_due[exchange_id]
            return
        # Only what is due is read, since a message that has to wait may be large.
        due = bisect_left(keys, _KEY.pack(Key.DELAYED, self._turn.now_ms + 1, 0, 0))
        rows = self._disk.page(exchange_id, Key.DELAYED, Batch, due) if due else []
        self._next_due[exchange_id] = _due_ms(keys[min(len(rows), len(keys) - 1)])
        run: Messages | None = None
        for key, batch in rows:
            self._delete(exchange_id, key)
            one = batch.unpack()
            if run is None or (run.encoding, run.persistent) != (one.encoding, one.persistent):
                run = Messages(one.encoding, one.persistent, [], [], [], [])
                self._turn.forwards.append(Forward(exchange.vhost, exchange.name, run))
            run.routes += one.routes
            run.properties += one.properties
            run.bodies += one.bodies
            run.facts = (run.facts or []) + [one.facts_at(0)]

    def count(self, exchange_id: int) -> int:
        if exchange_id not in self._counts:
            self._counts[exchange_id] = self._disk.count(exchange_id, Key.DELAYED)
        return self._counts[exchange_id]

    def total(self) -> int:
        return sum(map(self.count, self._next_due))

    def page(self, exchange_id: int, after: str, limit: int) -> list[DelayedMessage]:
        start = _key_of(after) if after else None
        rows = self._disk.page(exchange_id, Key.DELAYED, Batch, limit, start)
        return [DelayedMessage(_id_of(key), _KEY.unpack(key)[1], batch) for key, batch in rows]

    def reschedule(self, exchange_id: int, message_id: str, due_ms: int | None) -> str:
        key = _key_of(message_id)
        exchange = self._nodes.get(Exchange, exchange_id)
        batch = self._disk.get(exchange_id, key, Batch)
        if exchange is None or batch is None:
            raise Refused(Code.NOT_FOUND, f"no delayed message '{message_id}'")
        self._delete(exchange_id, key)
        if due_ms is not None:
            return _id_of(self._put(exchange_id, min(max(due_ms, 0), ENDLESS - 1), batch))
        where = (exchange.vhost, "exchange", exchange.name)
        sample = sample_of(batch.unpack())
        self._turn.record(
            Event(0, *where, "cancelled", "an operator cancelled its delay", 1, sample)
        )
        return ""


def _id_of(key: bytes) -> str:
    return "-".join(map(str, _KEY.unpack(key)[1:]))


def _key_of(message_id: str) -> bytes:
    try:
        return _KEY.pack(Key.DELAYED, *map(int, message_id.split("-")))
    except (ValueError, struct.error):
        raise Refused(Code.NOT_FOUND, f"no delayed message '{message_id}'") from None
