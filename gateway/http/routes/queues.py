"""Queues, as RabbitMQ's API shows them. Every topic appears here."""

from datetime import UTC, datetime
from operator import attrgetter
from typing import Any

from msgspec import Struct

from keepwhile.actors.model.operator_policies import tightened
from keepwhile.actors.model.policy import FOREVER
from keepwhile.actors.model.records import Topic, Vhost
from keepwhile.actors.model.reports import TopicRow
from keepwhile.actors.model.vocabulary import TopicState
from keepwhile.gateway.http import counters, shapes
from keepwhile.gateway.http.context import Context
from keepwhile.gateway.http.listing import Listing, listed
from keepwhile.gateway.http.removals import Deletion, remove
from keepwhile.gateway.http.table import Answer, Json, LooseTable, Role, created, route

Q = "/api/queues/{vhost}/{name}"

_IDLE_MS = 5000


class QueueBody(Struct):
    durable: bool = True
    auto_delete: bool = False
    arguments: LooseTable = None


class QueueDeletion(Deletion, rename={"if_unused": "if-unused", "if_empty": "if-empty"}):
    if_unused: bool = False
    if_empty: bool = False


def _row(context: Context, topic: Topic, row: TopicRow) -> Json:
    policy = context.replica.policies.matching(topic)
    imposed = context.replica.policies.imposed(topic)
    definition = (policy.definition if policy else {}) | topic.policy
    shown = shapes.queue(topic) | {
        "exclusive": topic.owner is not None,
        "internal": False,
        "node": row.owner,
        "state": "running" if row.state is TopicState.ACTIVE else row.state.lower(),
        "policy": policy and policy.name,
        "operator_policy": imposed and imposed.name,
        "effective_policy_definition": tightened(definition, imposed.definition if imposed else {}),
        **counters.activity(context, row),
    }
    if topic.type in ("quorum", "stream"):
        shown |= {"leader": row.owner, "members": [row.owner], "online": [row.owner]}
    if topic.type == "quorum":
        limit = context.replica.policies.of(topic).delivery_limit
        shown["delivery_limit"] = "unlimited" if limit == FOREVER else limit
    if row.idle_since_ms and context.core.clock.now_ms() - row.idle_since_ms > _IDLE_MS:
        since = datetime.fromtimestamp(row.idle_since_ms / 1000, UTC)
        shown["idle_since"] = since.isoformat(timespec="milliseconds")
    return shown


@route("GET", "/api/queues")
@route("GET", "/api/queues/{vhost}")
async def list_queues(context: Context, query: Listing, vhost: str | None = None) -> Any:
    """Queues, with their counts and rates."""
    topics = await context.catalogue.of(Topic, context.vhosts(vhost))
    render, keys = counters.rendered(context, _row), counters.sort_keys(context, query.sort)
    return await listed(query, topics, attrgetter("name"), render, vhost is not None, keys)


@route("GET", "/api/queues/detailed")
async def list_queues_in_detail(context: Context, query: Listing) -> Any:
    """All queues or, if there is a vhost called `detailed`, that one's."""
    vhost = context.replica.at(Vhost, "vhost", "detailed")
    return await list_queues(context, query, vhost.name if vhost else None)


@route("GET", Q)
async def get_queue(context: Context, vhost: str, name: str) -> Json:
    """One queue, with its consumers."""
    topic_id, topic = context.topic(vhost, name)
    row = await counters.describe_one(context, topic)
    consumers = []
    if row.consumers:
        whose = {} if context.has(Role.MONITORING) else {"user": context.user.name}
        found = await context.from_gateways("consumers", whose | {"topic": topic_id})
        consumers = [each for each in found if each["queue"]["name"] == name]
    return _row(context, topic, row) | {"consumer_details": consumers}


@route("PUT", Q, 201, 204)
async def put_queue(context: Context, vhost: str, name: str, body: QueueBody) -> Answer:
    """Declare a queue."""
    info = await context.session(vhost).topology.declare_queue(
        name, durable=body.durable, auto_delete=body.auto_delete, arguments=body.arguments or None
    )
    return created(info.created)


@route("DELETE", Q, 204, 200)
async def delete_queue(context: Context, vhost: str, name: str, query: QueueDeletion) -> Answer:
    """Delete a queue, even one that is in use, unless `if-unused` or `if-empty` forbids it."""
    topic_id = context.topic(vhost, name, "configure")[0]
    return await remove(context, topic_id, query.dry_run, query.if_unused, query.if_empty)


@route("DELETE", Q + "/contents", 204)
async def purge_queue(context: Context, vhost: str, name: str) -> None:
    """Discard a queue's ready messages."""
    await context.session(vhost).topology.purge_queue(name)
