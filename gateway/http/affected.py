"""What a delete harms besides the nodes that it removes."""

from contextlib import suppress

from keepwhile.actors.link.commands import Stats
from keepwhile.actors.model.records import Exchange, Removal, Topic, User, Vhost
from keepwhile.actors.model.vocabulary import DEFAULT_SUBSCRIPTION, Refused
from keepwhile.gateway.http import pacing
from keepwhile.gateway.http.context import Context
from keepwhile.gateway.http.table import Json

# Each costs a question to its store.
_TOPICS_ASKED_MAX = 100


async def affected_by(context: Context, removals: list[Removal]) -> list[Json]:
    if not removals:
        return []
    target = removals[0].node.record
    if isinstance(target, User | Vhost):
        rows = await _connections(context, target)
    else:
        rows = await _forwarders(context, removals)
    return rows + await _subscriptions(context, removals)


def _row(kind: str, name: str, effect: str, **counts: int) -> Json:
    return {
        "kind": kind,
        "name": name,
        "messages": None,
        "consumers": None,
        "effect": effect,
    } | counts


async def _connections(context: Context, target: User | Vhost) -> list[Json]:
    rows = await context.from_gateways("connections", {str(target.path[0]): target.name})
    return [_row("connection", row["name"], "is closed") for row in rows]


async def _subscriptions(context: Context, removals: list[Removal]) -> list[Json]:
    topics = [(each.node.id, r) for each in removals if isinstance(r := each.node.record, Topic)]
    rows = []
    for topic_id, topic in topics[:_TOPICS_ASKED_MAX]:
        # A topic that is not ACTIVE has no stats, and can still be deleted.
        with suppress(Refused):
            for each in (await context.core.ask(Stats(topic_id))).subscriptions:
                counts = {"messages": each.ready + each.unacknowledged, "consumers": each.consumers}
                if each.name != DEFAULT_SUBSCRIPTION or any(counts.values()):
                    name = each.name or "(a private cursor)"
                    rows.append(_row("subscription", name, f"goes with '{topic.name}'", **counts))
    return rows


async def _forwarders(context: Context, removals: list[Removal]) -> list[Json]:
    """The exchanges and queues that stay, and pass messages on to something that goes."""
    gone = [r for each in removals if isinstance(r := each.node.record, Topic | Exchange)]
    paths, vhosts = {each.path for each in gone}, sorted({each.vhost for each in gone})
    policies, rows = context.replica.policies, []
    async for exchanges in pacing.slices(await context.catalogue.of(Exchange, vhosts)):
        for exchange in exchanges:
            name = policies.alternate_exchange(exchange)
            if ("exchange", exchange.vhost, name) in paths and exchange.path not in paths:
                rows.append(
                    _row("exchange", exchange.name, f"loses its alternate exchange '{name}'")
                )
    async for topics in pacing.slices(await context.catalogue.of(Topic, vhosts), 200):
        for topic in topics:
            policy = policies.of(topic)
            kind, name = "exchange", policy.dead_letter_exchange
            if name == "":
                kind, name = "topic", policy.dead_letter_routing_key
            if (kind, topic.vhost, name) in paths and topic.path not in paths:
                rows.append(_row("queue", topic.name, f"can no longer dead-letter to '{name}'"))
    return rows
