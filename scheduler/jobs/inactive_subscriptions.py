"""Removes subscriptions that nobody has used for long, with their backlog."""

from keepwhile.actors.link.commands import Step
from keepwhile.actors.model.reports import TopicStats

INTERVAL_SECONDS = 10.0


def decide(topic: TopicStats, now_ms: int) -> list[Step]:
    expiry_ms = topic.policy.subscription_expiry_ms
    return [
        Step("unsubscribe", each.name)
        for each in topic.subscriptions
        if expiry_ms is not None
        and each.durable
        and not each.consumers
        and each.idle_since_ms + expiry_ms <= now_ms
    ]
