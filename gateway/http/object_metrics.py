"""Metrics for each queue, exchange and connection, grouped in RabbitMQ's families."""

from collections.abc import Collection
from operator import attrgetter, itemgetter

from keepwhile.actors.link.commands import Call
from keepwhile.actors.model.records import Exchange, Topic, Vhost
from keepwhile.actors.model.vocabulary import TopicState
from keepwhile.gateway.http import counters, pacing
from keepwhile.gateway.http.context import Context
from keepwhile.gateway.http.exposition import Column, Row, Table, render

# Each column reads a `TopicRow`. Those in QUEUE_TOTALS can read a whole store's report too.
_COARSE = [
    Column("rabbitmq_queue_messages_ready", "Waiting messages", attrgetter("ready")),
    Column("rabbitmq_queue_messages_unacked", "Unsettled ones", attrgetter("unacknowledged")),
    Column("rabbitmq_queue_messages", "Both together", lambda q: q.ready + q.unacknowledged),
]
_BYTES = [
    Column("rabbitmq_queue_messages_ready_bytes", "Waiting bytes", attrgetter("ready_bytes")),
    Column(
        "rabbitmq_queue_messages_unacked_bytes",
        "Unsettled bytes",
        attrgetter("unacknowledged_bytes"),
    ),
    Column(
        "rabbitmq_queue_messages_bytes",
        "Both together",
        lambda q: q.ready_bytes + q.unacknowledged_bytes,
    ),
]
_DELIVERIES = [
    Column("rabbitmq_queue_messages_acked_total", "Acks", attrgetter("counts.acknowledged")),
    Column(
        "rabbitmq_queue_messages_redelivered_total",
        "Deliveries that were not the first",
        attrgetter("counts.redelivered"),
    ),
]
_PUBLISHED = Column(
    "rabbitmq_queue_messages_published_total", "Accepted", attrgetter("counts.published")
)
_CONSUMERS = Column("rabbitmq_queue_consumers", "Consumers", attrgetter("consumers"))
QUEUE_TOTALS = [*_COARSE, *_BYTES, *_DELIVERIES, _PUBLISHED]
QUEUE_FAMILIES = {
    "queue_coarse_metrics": _COARSE,
    "queue_consumer_count": [_CONSUMERS],
    "queue_metrics": [_CONSUMERS, *_BYTES],
    "queue_delivery_metrics": _DELIVERIES,
    "channel_queue_exchange_metrics": [_PUBLISHED],
}
OUR_QUEUE_COLUMNS = [
    Column(
        "keepwhile_queue_messages_delivered_total", "Deliveries", attrgetter("counts.delivered")
    ),
    Column(
        "keepwhile_queue_messages_published_bytes_total",
        "Body bytes accepted",
        attrgetter("counts.published_bytes"),
    ),
    Column("keepwhile_queue_fenced", "1 if FENCED", lambda q: int(q.state is TopicState.FENCED)),
]

# These read the rows of the probes `exchange_counts` and `connection_counts`.
EXCHANGE_FAMILIES = {
    "exchange_metrics": [
        Column("rabbitmq_exchange_messages_published_total", "Published to it", itemgetter(2)),
        Column("rabbitmq_exchange_messages_unroutable_returned_total", "Returned", itemgetter(3)),
        Column("rabbitmq_exchange_messages_unroutable_dropped_total", "Dropped", itemgetter(4)),
    ]
}
CONNECTION_FAMILIES = {
    "connection_coarse_metrics": [
        Column("rabbitmq_connection_incoming_bytes_total", "Bytes received", itemgetter(3)),
        Column("rabbitmq_connection_outgoing_bytes_total", "Bytes sent", itemgetter(4)),
    ],
    "connection_metrics": [Column("rabbitmq_connection_channels", "Open channels", itemgetter(5))],
}
OUR_CONNECTION_COLUMNS = [
    Column("keepwhile_connection_messages_published_total", "Published", itemgetter(6)),
    Column("keepwhile_connection_messages_delivered_total", "Delivered", itemgetter(7)),
]
# The gateways get this long to list their connections, which they do in steps.
_GATHERING_MS = 20_000


def chosen(families: dict[str, list[Column]], names: Collection[str] | None = None) -> list[Column]:
    wanted = (columns for name, columns in families.items() if names is None or name in names)
    return list(dict.fromkeys(column for columns in wanted for column in columns))


async def of_queues(context: Context, columns: list[Column], vhosts: list[str]) -> list[bytes]:
    if not columns:
        return []
    table = Table(columns)
    async for part in pacing.slices(await context.catalogue.of(Topic, vhosts), 250):
        described = await counters.describe(context, part)
        await table.add(({"vhost": q.vhost, "queue": q.name}, row) for q, row in described)
    return table.parts()


async def of_exchanges(context: Context, columns: list[Column], vhosts: list[str]) -> list[bytes]:
    """An exchange has a series for each gateway through which it has been used."""
    table = Table(columns)
    for process, rows in await _gathered(context, "exchange_counts", vhosts) if columns else ():
        await table.add(
            ({"vhost": row[0], "exchange": row[1], "process": process}, row) for row in rows
        )
    return table.parts()


async def of_connections(context: Context, columns: list[Column], vhosts: list[str]) -> list[bytes]:
    """RabbitMQ calls the label that names a connection `channel`."""
    table = Table(columns)
    for _, rows in await _gathered(context, "connection_counts", vhosts) if columns else ():
        await table.add(({"channel": row[0], "vhost": row[1], "user": row[2]}, row) for row in rows)
    return table.parts()


async def _gathered(
    context: Context, method: str, vhosts: list[str]
) -> list[tuple[str, list[list[object]]]]:
    answers = await context.core.ask(Call("gateway", method, vhosts, _GATHERING_MS))
    return [(process, rows or []) for process, rows in sorted(answers.items())]


async def of_topology(context: Context, names: Collection[str], vhosts: list[str]) -> list[bytes]:
    """These families describe the whole cluster, and have a prefix of their own."""
    replica, parts = context.replica, list[bytes]()
    if "vhost_status" in names:
        present = (({"vhost": v}, 1) for v in vhosts if replica.at(Vhost, "vhost", v))
        parts += await render([Column("rabbitmq_cluster_vhost_status", "Always 1", int)], present)

    def bindings(exchange: Exchange) -> int:
        return len(replica.router.bindings_from(replica.id_at(*exchange.path)))

    families = {
        "exchange_names": [Column("rabbitmq_cluster_exchange_name", "Always 1", lambda _: 1)],
        "exchange_bindings": [Column("rabbitmq_cluster_exchange_bindings", "Bindings", bindings)],
    }
    if columns := chosen(families, names):
        exchanges = await context.catalogue.of(Exchange, vhosts)
        parts += await render(columns, (_exchange_row(each) for each in exchanges if each.name))
    return parts


def _exchange_row(exchange: Exchange) -> Row:
    return {"vhost": exchange.vhost, "exchange": exchange.name, "type": exchange.type}, exchange
