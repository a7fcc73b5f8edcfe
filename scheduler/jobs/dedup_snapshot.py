"""Stores the producers' sequence numbers whole, so that a load replays little."""

from keepwhile.actors.link.commands import Step
from keepwhile.actors.model.reports import TopicStats

INTERVAL_SECONDS = 5.0


def decide(topic: TopicStats, now_ms: int) -> list[Step]:
    due = topic.unsnapshotted_entries >= topic.policy.dedup_snapshot_entries
    return [Step("snapshot")] if due else []
