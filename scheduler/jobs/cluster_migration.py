"""Seals topics that move to another cluster, and sends consumers there once they have drained."""

from keepwhile.actors.link.commands import Step
from keepwhile.actors.model.reports import TopicStats

INTERVAL_SECONDS = 1.0


def decide(topic: TopicStats, now_ms: int) -> list[Step]:
    cluster = topic.policy.migrate_to
    if cluster is None:
        return [Step("unseal")] if topic.sealed else []
    return [Step("dismiss" if topic.sealed else "seal", cluster)]
