"""Starts and stops replicators to other clusters, to match each topic's policy."""

from keepwhile.actors.link.commands import Step
from keepwhile.actors.model.reports import TopicStats
from keepwhile.actors.model.vocabulary import REPLICATOR_PREFIX

INTERVAL_SECONDS = 1.0


def decide(topic: TopicStats, now_ms: int) -> list[Step]:
    wanted = set(topic.policy.replicate_to)
    present = {
        each.name.removeprefix(REPLICATOR_PREFIX)
        for each in topic.subscriptions
        if each.name.startswith(REPLICATOR_PREFIX)
    }
    starts = [Step("start", cluster) for cluster in sorted(wanted - present)]
    return starts + [Step("stop", cluster) for cluster in sorted(present - wanted)]
