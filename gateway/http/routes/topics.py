"""Topics: their lifecycle, their logs and their own policies."""

from operator import attrgetter
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, field

from keepwhile.actors.link import commands
from keepwhile.actors.model.policy import TopicPolicy, check_definition
from keepwhile.actors.model.records import Topic
from keepwhile.actors.model.reports import TopicRow, TopicStats
from keepwhile.actors.model.vocabulary import Code, QueueType, Refused, TopicState
from keepwhile.gateway.http import counters, pacing, shapes
from keepwhile.gateway.http.context import Context
from keepwhile.gateway.http.listing import Listing, listed
from keepwhile.gateway.http.removals import Deletion, remove
from keepwhile.gateway.http.table import Answer, HttpError, Json, Role, created, route
from keepwhile.gateway.replication.status import replication_of

T = "/api/topics/{vhost}/{name}"


class TopicListing(Listing):
    state: Literal[
        "", "ACTIVE", "FENCED", "CLOSING", "DELETING", "active", "fenced", "closing", "deleting"
    ] = ""


class TopicBody(Struct, forbid_unknown_fields=True):
    type: QueueType | None = None
    durable: bool = True
    auto_delete: bool = False
    arguments: dict[str, Any] = field(default_factory=dict)
    policy: dict[str, Any] | None = None


class Forced(Deletion):
    force: bool = False


class UnloadBody(Struct, forbid_unknown_fields=True):
    drain_seconds: Annotated[float, Meta(ge=0, le=3600)] = 0


class TransferBody(Struct, forbid_unknown_fields=True):
    to: Annotated[str, Meta(max_length=255)] = ""


class FenceBody(Struct, forbid_unknown_fields=True):
    reason: Annotated[str, Meta(max_length=1000)] = ""


class PolicyQuery(Struct):
    applied: bool = False


def in_use(refusal: Refused) -> Exception:
    if refusal.code not in (Code.PRECONDITION_FAILED, Code.EXCLUSIVE):
        return refusal
    return HttpError(412, "in_use", f"{refusal.text}; add ?force=true to delete it anyway")


def _row(context: Context, topic: Topic, row: TopicRow) -> Json:
    return shapes.queue(topic) | {
        "exclusive": topic.owner is not None,
        "id": row.id,
        "state": row.state,
        "cause": row.cause,
        "epoch": row.epoch,
        "owner": row.owner,
        "idle_since_ms": row.idle_since_ms,
        **counters.activity(context, row),
    }


def _operated(context: Context, vhost: str, name: str) -> int:
    """Administrators run any topic; others those that they may configure."""
    return context.topic(vhost, name, None if context.has(Role.ADMINISTRATOR) else "configure")[0]


def _spelled_out(policy: TopicPolicy) -> Json:
    fields = msgspec.structs.fields(policy)
    return {each.encode_name: getattr(policy, each.name) for each in fields}


async def _in_state(context: Context, topics: list[Topic], wanted: TopicState) -> list[Topic]:
    states = {
        topic.path: state
        for part in await context.core.ask_all(commands.ListAbnormal())
        for topic_id, state in part.items()
        if (topic := context.replica.get(Topic, topic_id))
    }
    if not states:
        return topics if wanted is TopicState.ACTIVE else []
    return await pacing.select(topics, lambda t: states.get(t.path, TopicState.ACTIVE) is wanted)


async def stats_of(context: Context, vhost: str, name: str) -> TopicStats:
    return await context.core.ask(commands.Stats(context.topic(vhost, name)[0]))


@route("GET", "/api/topics")
@route("GET", "/api/topics/{vhost}")
async def list_topics(context: Context, query: TopicListing, vhost: str | None = None) -> Any:
    """A page of topics, in any state or in the one named."""
    topics = await context.catalogue.of(Topic, context.vhosts(vhost))
    if query.state:
        topics = await _in_state(context, topics, TopicState(query.state.upper()))
    render = counters.rendered(context, _row)
    query.page = query.page or 1
    return await listed(query, topics, attrgetter("name"), render, vhost is not None)


@route("GET", T)
async def get_topic(context: Context, vhost: str, name: str) -> Json:
    """A topic's state, epoch, owner and counts, also while it is FENCED or CLOSING."""
    topic = context.topic(vhost, name)[1]
    return _row(context, topic, await counters.describe_one(context, topic))


@route("PUT", T, 201, 204)
async def put_topic(context: Context, vhost: str, name: str, body: TopicBody) -> Answer:
    """Create a topic. Without a `type` it is a queue, with the subscription `default`."""
    session = context.session(vhost)
    if body.policy is not None:
        context.require(Role.POLICYMAKER)
        check_definition(body.policy)
    if body == TopicBody() and context.replica.id_at("topic", vhost, name):
        context.topic(vhost, name, "configure")
        return created(False)
    arguments = body.arguments | ({"x-queue-type": body.type} if body.type else {})
    info = await session.topology.declare_queue(
        name, durable=body.durable, auto_delete=body.auto_delete, arguments=arguments
    )
    if body.policy is not None:
        await context.core.ask(commands.Amend(info.id, policy=body.policy))
    return created(info.created)


@route("DELETE", T, 204, 200, 412)
async def delete_topic(context: Context, vhost: str, name: str, query: Forced) -> Answer:
    """Delete a topic. One that is in use needs `force`."""
    topic_id = context.topic(vhost, name, "configure")[0]
    try:
        return await remove(context, topic_id, query.dry_run, not (query.force or query.dry_run))
    except Refused as refusal:
        raise in_use(refusal) from None


@route("GET", T + "/stats")
async def get_stats(context: Context, vhost: str, name: str) -> Json:
    """Counts, rates, subscriptions, rejections, discards and replication."""
    topic = context.topic(vhost, name)[1]
    stats = await stats_of(context, vhost, name)
    details = msgspec.structs.asdict(stats)
    del details["row"]
    details["replication"] = await replication_of(context.core, stats)
    return _row(context, topic, stats.row) | details


@route("GET", T + "/internal-stats")
async def get_internal_stats(context: Context, vhost: str, name: str) -> Json:
    """The log's and the cursors' inner state. Its fields may change between versions."""
    return await context.core.ask(commands.InternalStats(context.topic(vhost, name)[0]))


@route("GET", T + "/backlog")
async def get_backlog(context: Context, vhost: str, name: str) -> Json:
    """What each subscription has yet to acknowledge, and the most of any."""
    stats = await stats_of(context, vhost, name)
    backlogs: list[Json] = [
        {
            "name": each.name,
            "bytes": each.backlog_bytes,
            "oldest_ms": each.oldest_ms,
            **counters.totals(each.ready, each.unacknowledged),
        }
        for each in stats.subscriptions
    ]
    return counters.totals(stats.row.ready, stats.row.unacknowledged) | {
        "bytes": max((each.backlog_bytes for each in stats.subscriptions), default=0),
        "stored": stats.stored,
        "stored_bytes": stats.stored_bytes,
        "subscriptions": backlogs,
    }


@route("POST", T + "/unload", 202)
async def unload_topic(context: Context, vhost: str, name: str, body: UnloadBody) -> Json:
    """Close a topic, which then opens under a new epoch. The answer comes once it is CLOSING."""
    topic_id = _operated(context, vhost, name)
    await context.core.ask(commands.Unload(topic_id, round(body.drain_seconds * 1000)))
    return {"state": TopicState.CLOSING}


@route("POST", T + "/transfer", 202, 412, role=Role.ADMINISTRATOR)
async def transfer_topic(context: Context, vhost: str, name: str, body: TransferBody) -> Json:
    """Move a topic and the rest of its bundle to another store. Answers once it is CLOSING."""
    topic_id = context.topic(vhost, name)[0]
    try:
        return {"to": await context.core.ask(commands.Transfer(topic_id, body.to))}
    except Refused as refusal:
        if refusal.code is not Code.PRECONDITION_FAILED:
            raise
        raise HttpError(412, "no_other_store", refusal.text) from None


@route("POST", T + "/fence", 204)
async def fence_topic(context: Context, vhost: str, name: str, body: FenceBody) -> None:
    """Reject publishes as unavailable, and stop jobs, until the fence is lifted."""
    reason = body.reason or f"user '{context.user.name}' fenced it"
    await context.core.ask(commands.Amend(_operated(context, vhost, name), fence=reason))


@route("POST", T + "/unfence", 204)
async def unfence_topic(context: Context, vhost: str, name: str) -> None:
    """Lift an operator's fence."""
    await context.core.ask(commands.Amend(_operated(context, vhost, name), fence=""))


@route("POST", T + "/compact", slow=True)
async def compact_topic(context: Context, vhost: str, name: str) -> Json:
    """Keep only the newest message of each key. The answer comes when it is done."""
    step = commands.Compact(_operated(context, vhost, name))
    count, more = 0, True
    while more:
        effect = await context.core.ask(step)
        count, more = count + effect.count, effect.more
    return {"count": count}


@route("GET", T + "/policy")
async def get_topic_policy(context: Context, vhost: str, name: str, query: PolicyQuery) -> Json:
    """The topic's own policy or, with `applied`, every value that governs it."""
    topic = context.topic(vhost, name)[1]
    return _spelled_out(context.replica.policies.of(topic)) if query.applied else topic.policy


@route("PUT", T + "/policy", 204, role=Role.POLICYMAKER)
async def put_topic_policy(context: Context, vhost: str, name: str, body: dict[str, Any]) -> None:
    """Replace the topic's own policy."""
    topic_id = _operated(context, vhost, name)
    check_definition(body)
    await context.core.ask(commands.Amend(topic_id, policy=body))


@route("DELETE", T + "/policy", 204, role=Role.POLICYMAKER)
async def delete_topic_policy(context: Context, vhost: str, name: str) -> None:
    """Remove the topic's own policy."""
    await put_topic_policy(context, vhost, name, {})
