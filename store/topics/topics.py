"""All topics of a store: their ways through the lifecycle, and their upkeep between commands."""

# Compiled by mypyc.

import itertools
import logging
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from keepwhile.actors.cluster.map import EPOCHS_PER_TERM
from keepwhile.actors.model import records
from keepwhile.actors.model.ranges import ENDLESS, RangeSet
from keepwhile.actors.model.reports import Counts
from keepwhile.actors.model.vocabulary import LANE_SHIFT, Code, Refused, TopicState
from keepwhile.store.disk import STORE_OWNER, Key
from keepwhile.store.storage import Damaged
from keepwhile.store.topics import compaction, contents, intake
from keepwhile.store.topics.lifecycle import Transition, Use
from keepwhile.store.topics.log import Entry, Log, Memory, forget_unpacked
from keepwhile.store.topics.topic import Topic

if TYPE_CHECKING:
    from keepwhile.store.store import Store

log = logging.getLogger(__name__)

# Acknowledgements reach the disk within this time, if no other commit takes them along.
TIDY_SECONDS = 0.05
# Deleting costs much the same for one entry as for many, so a small log waits for more.
_SMALL_LOG_BYTES = 256 * 1024
_SMALL_TIDY_SECONDS = 1.0
_TOPICS_PER_TURN = 200
_GRAVES_PER_TURN = 50


class Transients(NamedTuple):
    """A topic's transient messages, carried over a failed write."""

    entries: list[Entry]
    gone: RangeSet


class Topics:
    def __init__(self, store: "Store", transients: dict[int, Transients]) -> None:
        self._store = store
        self._transients = transients
        self.memory = Memory(store.settings.cache_bytes)
        self._epoch: int = store.disk.get(STORE_OWNER, Key.EPOCH, int) or 0
        self.by_id: dict[int, Topic] = {}
        # Dictionaries serve as ordered sets, so that a seeded run repeats exactly.
        self.loaded: dict[Topic, None] = {}
        self.abnormal: dict[Topic, None] = {}
        self.migrating: dict[Topic, None] = {}  # Those with `migrate-to`.
        self.changed: dict[Topic, None] = {}  # Since the last commit.
        self.postponed: dict[Topic, None] = {}
        self.held_back: dict[Topic, None] = {}
        # By peer and getter. Each is called with whether it is still wanted.
        self.fetches_held_back: dict[tuple[object, int], list[Callable[[bool], None]]] = {}
        self._untidy: dict[Topic, None] = {}
        self._tidying: dict[Topic, None] = {}
        self._small: dict[Topic, None] = {}  # Untidy, but in no hurry.
        self._tidy_at = self._tidy_small_at = 0.0
        self._cold: list[int] = []
        self._deleted_in_turn = 0
        self.counts_unloaded = Counts()  # Of deleted topics too.
        self._reopen_at: dict[Topic, float] = {}
        # Deleted nodes that still have cells. As ids are never reused, that needs no record.
        self.graves: dict[int, None] = {}
        self.damaged: dict[int, Damaged] = {}  # Topics and graves that must not be read again.
        self.condemned: set[int] = set()  # Deleted here, while another store has the tree.

    def recover(self, epoch_floor: int) -> None:
        store = self._store
        self._epoch = max(self._epoch, epoch_floor, store.share.term * EPOCHS_PER_TERM) + 1
        self.condemned = set(store.mail.condemned())
        for topic_id, record in store.metadata.tree.all(records.Topic):
            self.put(topic_id, record)
        owners = sorted(filter(store.share.owns, store.disk.owners - {STORE_OWNER}))
        self.graves = dict.fromkeys(
            each for each in owners if each not in store.metadata.tree.by_id
        )
        self._cold = [each for each in reversed(owners) if each in self.by_id]

    @property
    def epoch(self) -> int:
        return self._epoch

    def save_epoch(self) -> None:
        if not self._store.share.term:  # In a cluster, terms keep epochs rising.
            self._store.disk.put(STORE_OWNER, Key.EPOCH, self._epoch)

    def use(self, topic_id: int, use: Use) -> Topic:
        """The gate."""
        topic = self.by_id.get(topic_id)
        if topic is None:
            state = TopicState.DELETING if topic_id in self.graves else None
            raise Refused(Code.NOT_FOUND, "the queue was deleted", state)
        topic.check(use)
        return topic

    def guarded(self, topic: Topic, work: Callable[..., Any], *arguments: Any) -> Any:
        """Damage fences the topic in which it is found, and goes no further."""
        try:
            return work(*arguments)
        except Damaged as damage:
            self.fence_damaged(topic, damage)
            return None

    # Following the tree.

    def put(self, topic_id: int, record: records.Topic) -> None:
        topic = self.by_id.get(topic_id)
        if topic_id in self.condemned or not self._store.share.owns(topic_id):
            return
        if topic is None:
            topic = self.by_id[topic_id] = Topic(self._store, topic_id, record, self._epoch)
            self._policy_set(topic)
        else:
            topic.record = record
            self.refresh_policy(topic)
        if record.fence:
            self._reopen_at.pop(topic, None)
            topic.move(Transition.FENCE, record.fence)
        elif topic.state is TopicState.FENCED and topic not in self._reopen_at:
            self._reopen(topic)

    def refresh_policy(self, topic: Topic) -> None:
        policy = self._store.metadata.policies.of(topic.record)
        if policy != topic.policy:
            if topic.data is not None:
                # Tidying is lazy, and a new policy must not bring back what the old one let go.
                self.guarded(topic, topic.data.release_acknowledged)
            topic.policy = policy
            self._policy_set(topic)
            if topic.data is not None:
                topic.changed()
                topic.postpone()

    def _policy_set(self, topic: Topic) -> None:
        self._store.chores.look_at(topic)
        if topic.policy.migrate_to is not None:
            self.migrating[topic] = None
        elif self.migrating:
            self.migrating.pop(topic, None)

    def delete(self, topic_id: int, why: str, may_read: bool = True) -> None:
        """Its node has gone. Gateways learn that from the tree, and cancel its consumers."""
        topic = self.by_id.pop(topic_id)
        if self.damaged.pop(topic_id, None) is None and not topic.untouched:
            self._deleted_in_turn += 1
            read = may_read and self._deleted_in_turn <= contents.TOPICS_READ_MAX
            self.guarded(topic, contents.note_deleted, topic, why, read)
        self.migrating.pop(topic, None)
        topic.move(Transition.DELETE, "it was deleted")
        for consumer in list(topic.consumers):
            consumer.peer.forget(consumer)
        topic.drop_data()
        self._store.chores.forget(topic)
        self._transients.pop(topic_id, None)
        self._reopen_at.pop(topic, None)
        self._small.pop(topic, None)
        for waiting in (self.changed, self.postponed, self.held_back, self._untidy, self._tidying):
            waiting.pop(topic, None)

    # The lifecycle.

    def state_changed(self, topic: Topic) -> None:
        if topic.state in (TopicState.FENCED, TopicState.CLOSING):
            self.abnormal[topic] = None
        else:
            self.abnormal.pop(topic, None)

    def fence_damaged(self, topic: Topic, damage: Damaged) -> None:
        """It stays fenced until an operator has looked: reloading would find the same."""
        self.damaged[topic.id] = damage
        if topic.state is not TopicState.FENCED:
            log.error("%s is fenced: %s; see `keepwhile check`", topic.label, damage)
            self._reopen_at.pop(topic, None)
            topic.move(Transition.FENCE, f"damaged data: {damage}")

    def inherit_damage(self, damaged: dict[int, Damaged]) -> None:
        """Reading a damaged page fails SQLite's open transaction, so a reload must avoid it."""
        self.damaged = damaged
        for owner, damage in damaged.items():
            self.graves.pop(owner, None)
            if topic := self.by_id.get(owner):
                self.fence_damaged(topic, damage)

    def fence_for(self, topic_id: int, cause: str, seconds: float) -> None:
        topic = self.by_id.get(topic_id)
        if topic is not None and topic.state is TopicState.ACTIVE:
            topic.move(Transition.FENCE, cause)
            self._reopen_at[topic] = self._store.clock.monotonic() + seconds

    def close(self, topic: Topic, drain_seconds: float) -> None:
        """A second close joins the first."""
        topic.move(Transition.CLOSE, "it is being unloaded")
        self._reopen_at.setdefault(topic, self._store.clock.monotonic() + drain_seconds)

    def hand_over(self, topic: Topic) -> None:
        """It stays CLOSING until this store's term ends."""
        topic.move(Transition.CLOSE, "it is moving to another store")
        self._reopen_at.pop(topic, None)

    def _reopen(self, topic: Topic) -> None:
        self.damaged.pop(topic.id, None)
        self._reopen_at.pop(topic, None)
        if topic.data is not None:
            topic.data.spill(ENDLESS)
            topic.data.save_exactly()
        topic.drop_data()
        self._epoch += 1
        self.save_epoch()
        topic.epoch = self._epoch
        topic.move(Transition.OPEN)
        self._store.chores.look_at(topic)
        if topic.consumers:
            topic.postpone()

    # Upkeep.

    def work(self, now: float) -> float:
        """One bounded round. Returns when the next is due."""
        self._deleted_in_turn = 0
        due = self._reopen_due(now) if self._reopen_at else math.inf
        while self.fetches_held_back and not self._store.peers.resyncing:
            for fetch in self.fetches_held_back.pop(next(iter(self.fetches_held_back))):
                fetch(True)
        if self.postponed:
            for topic in _take(self.postponed):
                self.guarded(topic, self.pump, topic)
        if now >= self._tidy_at and (self.changed or self._untidy or self._small):
            self._plan_tidying(now)
        if self._tidying:
            for topic in _take(self._tidying):
                self.guarded(topic, self.tidy, topic)
        if self.memory.squeezed:
            self.memory.squeezed = False
            self.free_memory(0)
        elif self.memory.used_bytes > self.memory.budget_bytes:
            self.free_memory(self.memory.budget_bytes * 3 // 4)
        if self.graves:
            self._reclaim_graves()
        if self._cold:
            self._warm()
        if self.postponed or self._tidying or self.graves or self._cold:
            return now
        if self.changed or self._untidy:
            return min(due, self._tidy_at)
        return min(due, max(self._tidy_at, self._tidy_small_at)) if self._small else due

    def _reopen_due(self, now: float) -> float:
        """Returns when the next is due."""
        for topic, reopen_at in list(self._reopen_at.items()):
            drained = topic.state is TopicState.CLOSING and not any(
                consumer.held_count for consumer in topic.consumers
            )
            if drained or now >= reopen_at:
                self._reopen(topic)
        return min(self._reopen_at.values(), default=math.inf)

    def _plan_tidying(self, now: float) -> None:
        self._tidy_at = now + TIDY_SECONDS
        self.save()
        for topic in self._untidy:
            if data := topic.data:
                in_memory = data.log.cached_bytes + data.log.transient_bytes
                pressing = data.parked or max(data.log.size, in_memory) >= _SMALL_LOG_BYTES
                (self._tidying if pressing else self._small)[topic] = None
        self._untidy = {}
        if now >= self._tidy_small_at:
            self._tidy_small_at = now + _SMALL_TIDY_SECONDS
            self._tidying |= self._small
            self._small = {}

    def pump(self, topic: Topic) -> None:
        """Delivers what can be delivered, and restores the topic's limits."""
        if topic.state is not TopicState.ACTIVE:
            return
        data = topic.open()
        if data.parked:
            self._store.forwarder.unpark(topic)
        intake.drop_heads(topic)
        for subscription in data.readers():
            subscription.elect()
            subscription.dispatch()

    def release_held_back(self) -> None:
        held_back, self.held_back = self.held_back, {}
        self.postponed |= held_back

    def save(self) -> None:
        """Adds the cursors that moved to this turn's commit."""
        changed, self.changed = self.changed, {}
        for topic in changed:
            if topic.data is not None:
                topic.data.save()
        self._untidy |= changed
        self._store.chores.look_at_all(changed)

    def tidy(self, topic: Topic) -> None:
        data = topic.data
        if data is None:
            return
        data.release_acknowledged()
        if not data.delete_released() or (
            data.stale_view and not compaction.delete_stale_view(topic)
        ):
            self._tidying[topic] = None
        data.shed_cache()
        if data.parked:
            topic.postpone()

    def free_memory(self, target_bytes: int) -> None:
        """First drops what is on disk anyway, and only then writes transient messages there."""
        forget_unpacked()
        memory = self.memory
        holders = [
            (topic, data)
            for topic in self.loaded
            if (data := topic.data) and (data.log.cached_bytes or data.log.transient_bytes)
        ]
        for topic, data in sorted(holders, key=lambda pair: -pair[1].log.cached_bytes):
            if memory.used_bytes <= target_bytes:
                return
            self.guarded(topic, self.tidy, topic)
            if memory.used_bytes > target_bytes:
                data.log.uncache()
        for _, data in sorted(holders, key=lambda pair: -pair[1].log.transient_bytes):
            if memory.used_bytes <= target_bytes:
                return
            data.spill(memory.used_bytes - target_bytes)

    def _reclaim_graves(self) -> None:
        disk = self._store.disk
        deleted = 0
        for owner in list(itertools.islice(self.graves, _GRAVES_PER_TURN)):
            try:
                count, _, finished = disk.delete_entries(owner, 0, ENDLESS)
            except Damaged as damage:
                log.error("a deleted queue's space is stuck: %s; see `keepwhile check`", damage)
                self.damaged[owner] = damage
                del self.graves[owner]
                return
            deleted += count
            # The cells go last: they are how a restart finds a delete that was under way.
            if not finished or not disk.delete_cells(owner):
                return
            del self.graves[owner]
            if deleted > 10_000:
                return

    def _warm(self) -> None:
        """Loads stored topics bit by bit after a start, so that counts and deadlines are known."""
        for _ in range(min(20, len(self._cold))):
            if topic := self.by_id.get(self._cold.pop()):
                self.guarded(topic, topic.open)

    def save_exactly(self) -> None:
        for topic in self.loaded:
            if topic.data is not None:
                topic.data.save_exactly()

    # Across a failed write.

    def salvage_transients(self) -> dict[int, Transients]:
        """Those of earlier turns. This turn's are unanswered, and will be sent again."""
        salvaged = dict(self._transients)
        unanswered = set(self.memory.unanswered)
        for topic in self.loaded:
            data = topic.data
            entries = (
                [e for e in data.log.transient_entries() if e not in unanswered] if data else []
            )
            if data and entries:
                gone = RangeSet()
                for entry in entries:
                    for first, end in data.acknowledged_by_all(entry.first, entry.end):
                        gone.add(first, end)
                salvaged[topic.id] = Transients(entries, gone)
        return salvaged

    def restore_transients(self, into: Log) -> None:
        if transients := self._transients.pop(into.topic, None):
            for entry in transients.entries:
                if entry.first >> LANE_SHIFT in into.ends:
                    into.keep(entry)
                    into.count += entry.batch.count
                    into.size += entry.batch.size
            for first, end in transients.gone.ranges():
                into.released.add(first, end)


def _take(waiting: dict[Topic, None]) -> list[Topic]:
    taken = list(itertools.islice(waiting, _TOPICS_PER_TURN))
    for topic in taken:
        del waiting[topic]
    return taken
