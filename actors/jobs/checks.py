"""Each job's check: the steps that a topic needs, and when each falls due.

A check's docstring is how the admin API describes its job.
"""

from collections.abc import Callable
from typing import NamedTuple

from keepwhile.actors.jobs.snapshot import Step, TopicSnapshot
from keepwhile.actors.model.policy import FOREVER
from keepwhile.actors.model.ranges import ENDLESS
from keepwhile.actors.model.vocabulary import DEFAULT_SUBSCRIPTION, REPLICATOR_PREFIX

# Sealing makes publishers wait for the replicator, so it waits until that one is this close.
_SEAL_LAG_MS_MAX = 2000

Check = Callable[[TopicSnapshot, int], list[Step]]


class Job(NamedTuple):
    check: Check
    interval_seconds: float

    def steps_due(self, topic: TopicSnapshot, now_ms: int) -> list[Step]:
        return [step for step in self.check(topic, now_ms) if step.due_ms <= now_ms]


def over_quota_ms(topic: TopicSnapshot) -> int:
    """When the topic is, or will be, over its backlog quota."""
    policy = topic.policy
    bytes_max, age_ms = policy.backlog_quota_bytes, policy.backlog_quota_ms
    due_ms = ENDLESS
    for each in () if bytes_max is None and age_ms is None else topic.subscriptions:
        # What consumers hold cannot be evicted.
        if each.name is None or (policy.backlog_quota_action == "evict" and not each.ready):
            continue
        if bytes_max is not None and each.backlog_bytes >= max(bytes_max, 1):
            return 0
        if age_ms is not None:
            due_ms = min(due_ms, each.oldest_ms + age_ms)
    return due_ms


def backlog_quota(topic: TopicSnapshot, now_ms: int) -> list[Step]:
    """Holds or rejects the publishers of a topic that is over its quota, or evicts its oldest."""
    over_ms, action = over_quota_ms(topic), topic.policy.backlog_quota_action
    if topic.evicting:
        return [Step("evict" if action == "evict" else "lift")]
    if not topic.throttle:
        return [Step(action, due_ms=over_ms)]
    if over_ms > now_ms:
        return [Step("lift")]
    return [] if topic.throttle == action else [Step(action)]


def inactive_topics(topic: TopicSnapshot, now_ms: int) -> list[Step]:
    """Deletes idle topics: by `x-expires`, or by the policy `inactive-delete`."""
    return [Step("delete", due_ms=min(topic.expires_ms, _inactive_ms(topic)))]


def _inactive_ms(topic: TopicSnapshot) -> int:
    policy = topic.policy
    if policy.inactive_delete == "off" or topic.in_use or topic.parked:
        return ENDLESS
    for each in topic.subscriptions:
        forbidden = policy.inactive_delete == "no-subscriptions" and not each.replicates
        if forbidden or each.ready or each.held:
            return ENDLESS
    due_ms = max(topic.used_ms, topic.published_ms) + policy.inactive_after_ms
    if not policy.retains or policy.retention_ms is None or not topic.stored:
        return due_ms
    # Retention promises to keep its messages for this long.
    if policy.retention_ms == FOREVER:
        return ENDLESS
    return max(due_ms, topic.published_ms + policy.retention_ms)


def message_expiry(topic: TopicSnapshot, now_ms: int) -> list[Step]:
    """Drops or dead-letters the messages whose TTL has run out."""
    due_ms = topic.next_deadline_ms
    return [] if due_ms == ENDLESS else [Step("expire", due_ms=due_ms)]


def compaction(topic: TopicSnapshot, now_ms: int) -> list[Step]:
    """Brings the compacted view up to date once enough has been appended."""
    threshold = topic.policy.compaction_threshold_bytes
    if threshold is None:
        return []
    behind = topic.uncompacted_bytes
    due = topic.compacting or (behind is not None and behind >= threshold)
    return [Step("compact")] if due else []


def consumed_ledgers(topic: TopicSnapshot, now_ms: int) -> list[Step]:
    """Trims what every cursor has passed and retention has released."""
    return [Step("trim", due_ms=topic.next_trim_ms)]


def dedup_producers(topic: TopicSnapshot, now_ms: int) -> list[Step]:
    """Forgets the sequence numbers of producers that have long been silent."""
    due_ms = topic.silent_since_ms + topic.policy.producer_expiry_ms
    return [Step("forget", due_ms=min(due_ms, ENDLESS))]


def dedup_snapshot(topic: TopicSnapshot, now_ms: int) -> list[Step]:
    """Stores the producers' sequence numbers whole, so that a load replays little."""
    due = topic.unsnapshotted_entries >= topic.policy.dedup_snapshot_entries
    return [Step("snapshot")] if due else []


def inactive_subscriptions(topic: TopicSnapshot, now_ms: int) -> list[Step]:
    """Removes subscriptions that nobody has used for long, with their backlog."""
    expiry_ms = topic.policy.subscription_expiry_ms
    if expiry_ms is None:
        return []
    return [
        Step("unsubscribe", each.name, each.idle_since_ms + expiry_ms)
        for each in topic.subscriptions
        if each.name is not None
        and not (each.in_use or each.replicates)
        and not (each.name == DEFAULT_SUBSCRIPTION and topic.is_queue)
    ]


def backlogged_cursors(topic: TopicSnapshot, now_ms: int) -> list[Step]:
    """Stops lagging cursors from holding the cache, and readmits those that caught up."""
    threshold = topic.policy.lagging_messages
    # A cursor is readmitted only well below the threshold, so that it does not flap.
    return [
        Step("readmit" if each.lagging else "lag", each.name or "")
        for each in topic.subscriptions
        if (2 * each.ready < threshold if each.lagging else each.ready >= threshold)
    ]


def replication(topic: TopicSnapshot, now_ms: int) -> list[Step]:
    """Starts and stops replicators to other clusters, to match each topic's policy."""
    wanted = set(topic.replicators_wanted)
    present = {each.name for each in topic.subscriptions if each.name and each.replicates}
    return [
        Step("start" if name in wanted else "stop", name.removeprefix(REPLICATOR_PREFIX))
        for name in sorted(wanted ^ present)
    ]


def cluster_migration(topic: TopicSnapshot, now_ms: int) -> list[Step]:
    """Seals topics that move to another cluster, and sends their drained consumers there."""
    cluster = topic.policy.migrate_to
    if cluster is None:
        return [Step("unseal")] if topic.sealed else []
    if not topic.has_destination:
        return [Step("complain", cluster)]
    if topic.sealed:
        return [Step("dismiss", cluster)] if topic.has_drained_consumers else []
    unstarted = any(step.name == cluster for step in replication(topic, now_ms))
    close = topic.uncopied_since_ms >= now_ms - _SEAL_LAG_MS_MAX
    return [Step("seal", cluster)] if close and not unstarted else []


JOBS: dict[str, Job] = {
    job.check.__name__: job
    for job in (
        Job(backlog_quota, 1.0),
        Job(inactive_topics, 1.0),
        Job(message_expiry, 0.1),
        Job(compaction, 10.0),
        Job(consumed_ledgers, 5.0),
        Job(dedup_producers, 60.0),
        Job(dedup_snapshot, 5.0),
        Job(inactive_subscriptions, 10.0),
        Job(backlogged_cursors, 1.0),
        Job(replication, 1.0),
        Job(cluster_migration, 1.0),
    )
}
