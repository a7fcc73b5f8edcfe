"""Holds or rejects the publishers of a topic that is over its quota, or evicts its oldest."""

from keepwhile.actors.link.commands import Step
from keepwhile.actors.model.reports import TopicStats

INTERVAL_SECONDS = 1.0

# Eviction goes below the quota, so that it is not due again with the next message.
_EVICT_TO = 0.9


def decide(topic: TopicStats, now_ms: int) -> list[Step]:
    policy = topic.policy
    bytes_max, age_ms = policy.backlog_quota_bytes, policy.backlog_quota_ms
    over = any(
        (bytes_max is not None and each.backlog_bytes >= max(bytes_max, 1))
        or (age_ms is not None and each.oldest_ms is not None and each.oldest_ms + age_ms <= now_ms)
        for each in topic.subscriptions
        if each.durable
    )
    if not over:
        return [Step("lift")]
    if policy.backlog_quota_action != "evict":
        return [Step(policy.backlog_quota_action)]
    amount = None if bytes_max is None else int(bytes_max * _EVICT_TO)
    before_ms = None if age_ms is None else now_ms - int(age_ms * _EVICT_TO)
    return [Step("evict", amount=amount, before_ms=before_ms)]
