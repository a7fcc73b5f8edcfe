"""Metrics for Prometheus, on the routes that RabbitMQ has them on."""

from msgspec import Struct, field

from keepwhile.actors.link.commands import Call
from keepwhile.actors.model.spelling import did_you_mean
from keepwhile.gateway.http import object_metrics as objects
from keepwhile.gateway.http import rabbitmq_metrics, shapes
from keepwhile.gateway.http.context import Context
from keepwhile.gateway.http.exposition import CONTENT_TYPE, Column, renamed, render
from keepwhile.gateway.http.survey import Survey, survey
from keepwhile.gateway.http.table import Json, Role, Text, bad_request, route

_CHURN = "connection_churn_metrics"
_FAMILIES = (
    *objects.QUEUE_FAMILIES,
    *objects.EXCHANGE_FAMILIES,
    *objects.CONNECTION_FAMILIES,
    *(_CHURN, "vhost_status", "exchange_names", "exchange_bindings"),
    # We have nothing of these, but a scrape that also asks for them must work.
    *("node_coarse_metrics", "node_metrics", "node_persister_metrics", "ra_metrics"),
    *("auth_attempt_metrics", "auth_attempt_detailed_metrics", "stream_consumer_metrics"),
    *("channel_metrics", "channel_exchange_metrics", "channel_process_metrics"),
    *("channel_queue_metrics", "queue_exchange_metrics"),
)


class Details(Struct):
    family: list[str] = field(default_factory=list)
    vhost: list[str] = field(default_factory=list)


async def _identity(context: Context, endpoint: str) -> list[bytes]:
    cluster = shapes.cluster_name(context.replica, context.core.settings)
    return await rabbitmq_metrics.identity(cluster, endpoint)


async def _totals(context: Context, endpoint: str) -> tuple[Survey, list[bytes]]:
    from keepwhile.gateway.http import metrics

    asked = context.core.ask(Call("scheduler", "jobs"))
    seen = await survey(context.core)
    jobs: list[Json] = next(filter(None, (await asked).values()), [])
    return seen, [
        metrics.exposition(context.replica, seen, jobs),
        *await _identity(context, endpoint),
        *await rabbitmq_metrics.totals(context.core.settings, seen),
    ]


@route("GET", "/metrics", role=Role.MONITORING)
async def get_metrics(context: Context) -> Text:
    """All processes' metrics, for Prometheus. No label names a queue or a client."""
    seen, parts = await _totals(context, "aggregated")
    parts += await render(objects.QUEUE_TOTALS, rabbitmq_metrics.store_rows(seen))
    return Text(CONTENT_TYPE, parts)


@route("GET", "/metrics/per-object", role=Role.MONITORING)
async def get_metrics_per_object(context: Context) -> Text:
    """The same, with series for each queue, exchange and connection."""
    parts, vhosts = (await _totals(context, "per-object"))[1], context.vhosts()
    for collect, families, ours in (
        (objects.of_queues, objects.QUEUE_FAMILIES, objects.OUR_QUEUE_COLUMNS),
        (objects.of_exchanges, objects.EXCHANGE_FAMILIES, []),
        (objects.of_connections, objects.CONNECTION_FAMILIES, objects.OUR_CONNECTION_COLUMNS),
    ):
        parts += await collect(context, objects.chosen(families) + ours, vhosts)
    return Text(CONTENT_TYPE, parts)


def _detailed(columns: list[Column]) -> list[Column]:
    return renamed(columns, "rabbitmq_", "rabbitmq_detailed_")


@route("GET", "/metrics/detailed", role=Role.MONITORING)
async def get_metrics_in_detail(context: Context, query: Details) -> Text:
    """Only the families that are named, for all vhosts or for those that are named."""
    for name in query.family:
        if name not in _FAMILIES:
            raise bad_request(f"unknown family '{name}'{did_you_mean(name, _FAMILIES)}")
    vhosts = sorted(set(query.vhost)) or context.vhosts()
    parts = await _identity(context, "detailed")
    for collect, families in (
        (objects.of_queues, objects.QUEUE_FAMILIES),
        (objects.of_exchanges, objects.EXCHANGE_FAMILIES),
        (objects.of_connections, objects.CONNECTION_FAMILIES),
    ):
        parts += await collect(context, _detailed(objects.chosen(families, query.family)), vhosts)
    if _CHURN in query.family:
        for columns, rows in rabbitmq_metrics.churn(await survey(context.core)):
            parts += await render(_detailed(columns), rows)
    return Text(CONTENT_TYPE, parts + await objects.of_topology(context, query.family, vhosts))
