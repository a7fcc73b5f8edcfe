"""Drops or dead-letters the messages whose TTL has run out."""

from keepwhile.actors.link.commands import Step
from keepwhile.actors.model.reports import TopicStats

INTERVAL_SECONDS = 0.1


def decide(topic: TopicStats, now_ms: int) -> list[Step]:
    return [Step("expire")]
