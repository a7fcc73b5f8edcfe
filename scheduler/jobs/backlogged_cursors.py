"""Stops lagging cursors from holding the cache, and readmits those that caught up."""

from keepwhile.actors.link.commands import Step
from keepwhile.actors.model.reports import TopicStats

INTERVAL_SECONDS = 1.0


def decide(topic: TopicStats, now_ms: int) -> list[Step]:
    threshold = topic.policy.lagging_messages
    return [
        Step("readmit" if each.lagging else "lag", each.name)
        for each in topic.subscriptions
        if (2 * each.ready < threshold if each.lagging else each.ready >= threshold)
    ]
