"""Lists the ACTIVE topics for which a job is due, and guards every step of every job."""

import functools
import heapq
import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from keepwhile.actors.link.commands import DuePage, Effect, ListDue, RunStep, Step
from keepwhile.actors.model.policy import TopicPolicy
from keepwhile.actors.model.ranges import ENDLESS
from keepwhile.actors.model.vocabulary import Code, Refused
from keepwhile.store.chores import backlog, clusters, idleness, logs
from keepwhile.store.topics import describe
from keepwhile.store.topics.lifecycle import Use
from keepwhile.store.topics.topic import Topic

if TYPE_CHECKING:
    from keepwhile.store.store import Store


class Chore(NamedTuple):
    # When the job's premise starts to hold, or ENDLESS. Asked again whenever the topic changes.
    due_ms: Callable[[Topic], int]
    run: Callable[[Topic, Step], Effect]


CHORES: dict[str, Chore] = {
    "backlog_quota": Chore(backlog.quota_due_ms, backlog.enforce_quota),
    "backlogged_cursors": Chore(backlog.lag_due_ms, backlog.mark_lagging),
    "inactive_topics": Chore(idleness.topic_due_ms, idleness.delete_topic),
    "inactive_subscriptions": Chore(idleness.subscription_due_ms, idleness.delete_subscription),
    "dedup_producers": Chore(idleness.producer_due_ms, idleness.forget_producers),
    "message_expiry": Chore(logs.expiry_due_ms, logs.expire),
    "compaction": Chore(logs.compaction_due_ms, logs.compact),
    "consumed_ledgers": Chore(logs.trim_due_ms, logs.trim),
    "dedup_snapshot": Chore(logs.snapshot_due_ms, logs.snapshot),
    "replication": Chore(clusters.replication_due_ms, clusters.reconcile_replicator),
    "cluster_migration": Chore(clusters.migration_due_ms, clusters.migrate),
}

_TOPICS_EXAMINED_PER_PAGE = 2000
_TOPICS_SIFTED_MAX = 10_000
_DEFAULT_POLICY = TopicPolicy()


@functools.lru_cache(1024)
def _calls_for_jobs(policy: TopicPolicy) -> bool:
    """Any key does, but for those named here, so a new job is asked without doing anything."""
    harmless = (
        "consumer_timeout",
        "dead_letter_exchange",
        "dead_letter_routing_key",
        "dead_letter_strategy",
        "delivery_limit",
        "expires",  # While it has a consumer.
        "max_length",
        "max_length_bytes",
        "max_priority",
        "overflow",
        "single_active_consumer",
    )
    defaults = {key: getattr(_DEFAULT_POLICY, key) for key in harmless}
    return replace(policy, **defaults) != _DEFAULT_POLICY


def _is_plain(topic: Topic) -> bool:
    """One look that rules out every job, as it does for most busy topics."""
    data, policy = topic.data, topic.policy
    if data is None or topic.throttle or data.evicting or data.producers or _calls_for_jobs(policy):
        return False
    if data.log.state.has_ttl or data.log.state.sealed:
        return False
    for each in data.readers():
        if each.lagging or each.replicates or each.cursor.ready >= policy.lagging_messages:
            return False
    return policy.expires is None or topic.attached_count() > 0


class _Agenda:
    """One job's due times, so that a topic with nothing due costs nothing."""

    def __init__(self) -> None:
        self.unexamined: dict[Topic, None] = {}
        self.due_ms: dict[int, int] = {}
        self.earliest_ms = ENDLESS
        self.backlog = ENDLESS  # How many were unexamined at the last request.


class Chores:
    def __init__(self, store: "Store") -> None:
        self._store = store
        self._changed: dict[Topic, None] = {}
        self._agendas: dict[str, _Agenda] = {job: _Agenda() for job in CHORES}

    def look_at(self, topic: Topic) -> None:
        # With the default policy, nothing is ever due on a topic that has never had data.
        if not topic.untouched or topic.policy != _DEFAULT_POLICY:
            self._changed[topic] = None

    def look_at_all(self, topics: dict[Topic, None]) -> None:
        self._changed |= topics

    def forget(self, topic: Topic) -> None:
        self._changed.pop(topic, None)
        for agenda in self._agendas.values():
            if agenda.unexamined or agenda.due_ms:
                agenda.unexamined.pop(topic, None)
                agenda.due_ms.pop(topic.id, None)

    def _chore(self, job: str) -> Chore:
        if job not in CHORES:
            raise Refused(Code.NOT_IMPLEMENTED, f"this store has no job '{job}'")
        return CHORES[job]

    def list_due(self, command: ListDue) -> DuePage:
        store, chore = self._store, self._chore(command.job)
        topics, agenda = store.topics, self._agendas[command.job]
        if store.peers.resyncing:
            return DuePage(store.now_ms, [], False)  # Busy topics may look idle until then.
        self._changed |= topics.changed
        if self._changed:
            self._share_out_changes()
        if not command.after:
            before = len(agenda.unexamined)
            self._examine(agenda, chore)
            # Under constant change it never catches up, and then lists what it knows.
            if agenda.unexamined and before < agenda.backlog:
                agenda.backlog = before
                return DuePage(store.now_ms, [], True)
            agenda.backlog = ENDLESS
        if agenda.earliest_ms > store.now_ms:
            return DuePage(store.now_ms, [], False)
        agenda.earliest_ms = min(agenda.due_ms.values(), default=ENDLESS)
        due = [
            topic_id
            for topic_id, due_ms in agenda.due_ms.items()
            if due_ms <= store.now_ms and topic_id > command.after
        ]
        active = (each for each in due if topics.by_id[each].admits(Use.JOB))
        page = [topics.by_id[each] for each in heapq.nsmallest(command.limit, active)]
        reports = [topics.guarded(topic, describe.stats, topic) for topic in page]
        more = len(page) == command.limit
        return DuePage(store.now_ms, list(filter(None, reports)), more)

    def _share_out_changes(self) -> None:
        changed, self._changed = self._changed, {}
        # After a start all topics have changed, and agendas go through them in pages.
        few = len(changed) <= _TOPICS_SIFTED_MAX
        doubtful = {topic: None for topic in changed if not _is_plain(topic)} if few else changed
        for agenda in self._agendas.values():
            agenda.unexamined |= doubtful
            if agenda.due_ms:  # What was due may have lapsed.
                agenda.unexamined |= {each: None for each in changed if each.id in agenda.due_ms}

    def _examine(self, agenda: _Agenda, chore: Chore) -> None:
        for topic in list(itertools.islice(agenda.unexamined, _TOPICS_EXAMINED_PER_PAGE)):
            del agenda.unexamined[topic]
            # One that is not ACTIVE is looked at again when it opens.
            active = topic.admits(Use.JOB)
            due_ms = self._store.topics.guarded(topic, chore.due_ms, topic) if active else None
            if due_ms is None or due_ms == ENDLESS:
                agenda.due_ms.pop(topic.id, None)
            else:
                agenda.due_ms[topic.id] = due_ms
                agenda.earliest_ms = min(agenda.earliest_ms, due_ms)

    def run(self, command: RunStep) -> Effect:
        """The listing is stale by now, so state, epoch and premise are all checked again."""
        store, chore = self._store, self._chore(command.job)
        topic = store.topics.use(command.topic, Use.JOB)
        if topic.epoch != command.epoch:
            raise Refused(Code.PRECONDITION_FAILED, f"{topic.label} has been opened again")
        if store.peers.resyncing:
            raise Refused(Code.PRECONDITION_FAILED, "gateways have yet to report their consumers")
        self._changed[topic] = None
        if chore.due_ms(topic) > store.now_ms:
            raise Refused(Code.PRECONDITION_FAILED, f"{command.job} is not due for {topic.label}")
        store.must_commit = True
        return chore.run(topic, command.step)
