"""Forgets the sequence numbers of producers that have long been silent."""

from keepwhile.actors.link.commands import Step
from keepwhile.actors.model.reports import TopicStats

INTERVAL_SECONDS = 60.0


def decide(topic: TopicStats, now_ms: int) -> list[Step]:
    return [Step("forget", before_ms=now_ms - topic.policy.producer_expiry_ms)]
