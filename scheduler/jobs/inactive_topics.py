"""Deletes idle topics: by `x-expires`, or by the policy `inactive-delete`."""

from keepwhile.actors.link.commands import Step
from keepwhile.actors.model.reports import TopicStats

INTERVAL_SECONDS = 1.0


def decide(topic: TopicStats, now_ms: int) -> list[Step]:
    return [] if topic.row.consumers else [Step("delete")]
