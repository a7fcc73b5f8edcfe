"""What the admin API says of a topic's replication."""

from typing import Any

from keepwhile.actors.link.commands import Call
from keepwhile.actors.model.reports import TopicStats
from keepwhile.actors.model.vocabulary import REPLICATOR_PREFIX
from keepwhile.gateway.core.core import Core

# Gateways take turns while it fails, and all but one wait while it runs.
_TELLING = ("waiting", "retrying", "running")


async def replication_of(core: Core, stats: TopicStats) -> list[dict[str, Any]]:
    """One item for each cluster in the topic's policy."""
    if not stats.policy.replicate_to:
        return []
    answers = await core.ask(Call("gateway", "replicators", {"topic": stats.row.id}))
    reports = [report for each in answers.values() for report in each or ()]
    return [
        _item(core, stats, cluster, [each for each in reports if each["cluster"] == cluster])
        for cluster in dict.fromkeys(stats.policy.replicate_to)
    ]


def _item(
    core: Core, stats: TopicStats, cluster: str, reports: list[dict[str, Any]]
) -> dict[str, Any]:
    telling = max(reports, key=lambda each: _TELLING.index(each["state"]), default={})
    failed = max(reports, key=lambda each: each["last_error_ms"] or 0, default={})
    state, error = telling.get("state", "waiting"), failed.get("last_error")
    if not core.replica.id_at("parameter", "", "cluster", cluster):
        state, error = "waiting", f"cluster '{cluster}' is not defined"
    cursors = [each for each in stats.subscriptions if each.name == REPLICATOR_PREFIX + cluster]
    return {
        "cluster": cluster,
        "state": state,
        "gateway": None if state == "waiting" else telling["gateway"],
        "backlog": sum(each.ready + each.unacknowledged for each in cursors),
        "backlog_bytes": sum(each.backlog_bytes for each in cursors),
        "copied": sum(each["copied"] for each in reports),
        "last_error": error,
        "last_error_ms": failed.get("last_error_ms"),
    }
