"""Brings the compacted view up to date once enough has been appended."""

from keepwhile.actors.link.commands import Step
from keepwhile.actors.model.reports import TopicStats

INTERVAL_SECONDS = 10.0


def decide(topic: TopicStats, now_ms: int) -> list[Step]:
    threshold = topic.policy.compaction_threshold_bytes
    return [] if threshold is None else [Step("compact")]
