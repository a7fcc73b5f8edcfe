"""Trims what every cursor has passed and retention has released."""

from keepwhile.actors.link.commands import Step
from keepwhile.actors.model.reports import TopicStats

INTERVAL_SECONDS = 5.0


def decide(topic: TopicStats, now_ms: int) -> list[Step]:
    return [Step("trim")] if topic.stored else []
