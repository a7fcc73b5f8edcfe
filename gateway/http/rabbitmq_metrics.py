"""The broker's totals under RabbitMQ's names. What we do not measure is left out.

Counters have the label `process`, since one sum over all would fall when any of them restarts.
"""

from collections.abc import Callable
from operator import attrgetter, itemgetter
from typing import Any

from keepwhile.actors.host.memory import alarm_bytes
from keepwhile.actors.host.settings import Settings
from keepwhile.gateway.core.product import RABBITMQ_VERSION
from keepwhile.gateway.http.exposition import Column, Row, render
from keepwhile.gateway.http.survey import Survey


def _columns(reader: Callable[[str], Any], *rows: tuple[str, str, str]) -> list[Column]:
    return [Column(f"rabbitmq_{name}", text, reader(field)) for name, field, text in rows]


def _traffic(field: str) -> Callable[[Any], int]:
    return lambda facts: facts["traffic"][field]


_GATEWAY_CHURN = [
    *_columns(
        itemgetter,
        ("connections_opened_total", "connections_opened", "Connections that logged in"),
        ("connections_closed_total", "connections_closed", "Those that have ended"),
    ),
    *_columns(
        _traffic,
        ("channels_opened_total", "channels_opened", "AMQP 0-9-1 channels opened"),
        ("channels_closed_total", "channels_closed", "AMQP 0-9-1 channels closed"),
        ("queues_declared_total", "queues_declared", "Declarations of queues"),
    ),
]
_STORE_CHURN = _columns(
    attrgetter,
    ("queues_created_total", "topics_created", "Queues created"),
    ("queues_deleted_total", "topics_deleted", "Queues deleted"),
)
_GATEWAYS = [
    *_columns(
        itemgetter,
        ("connections", "connections", "Open connections"),
        ("channels", "channels", "Open channels"),
        ("consumers", "consumers", "Consumers"),
        ("global_consumers", "consumers", "Consumers"),
        ("global_publishers", "publishers", "Open connections that have published"),
        ("process_open_fds", "descriptors", "Open file descriptors"),
        ("process_max_fds", "descriptors_max", "The limit on file descriptors"),
    ),
    *_columns(
        _traffic,
        *(
            (f"global_messages_{name}_total", field, text)
            for name, field, text in (
                ("received", "received", "Messages from publishers"),
                ("routed", "routed", "Messages routed, once for each queue"),
                ("unroutable_returned", "returned", "Unroutable and mandatory"),
                ("unroutable_dropped", "dropped", "Unroutable and not mandatory"),
                ("received_confirm", "received_to_confirm", "On AMQP 0-9-1 channels that confirm"),
                ("confirmed", "confirmed", "Confirmed on AMQP 0-9-1 channels"),
                ("delivered_consume_auto_ack", "delivered_auto_ack", "Deliveries needing no ack"),
                ("delivered_consume_manual_ack", "delivered_manual_ack", "Deliveries needing one"),
                ("delivered_get_auto_ack", "got_auto_ack", "basic.get needing no ack"),
                ("delivered_get_manual_ack", "got_manual_ack", "basic.get needing one"),
                ("get_empty", "got_nothing", "basic.get that found nothing"),
            )
        ),
    ),
    # RabbitMQ's alert rules and its earlier dashboards use these older names.
    *_columns(
        _traffic,
        ("channel_messages_published_total", "received", "Messages from publishers"),
        ("channel_messages_confirmed_total", "confirmed", "Confirmed on AMQP 0-9-1 channels"),
        ("channel_messages_delivered_total", "delivered_auto_ack", "Deliveries needing no ack"),
        ("channel_messages_delivered_ack_total", "delivered_manual_ack", "Deliveries needing one"),
        ("channel_get_total", "got_auto_ack", "basic.get needing no ack"),
        ("channel_get_ack_total", "got_manual_ack", "basic.get needing one"),
        ("channel_get_empty_total", "got_nothing", "basic.get that found nothing"),
        ("channel_messages_unroutable_returned_total", "returned", "Unroutable and mandatory"),
        ("channel_messages_unroutable_dropped_total", "dropped", "Unroutable and not mandatory"),
    ),
]
_STORES = [
    *_columns(
        attrgetter,
        ("global_messages_delivered_total", "counts.delivered", "Deliveries"),
        ("global_messages_redelivered_total", "counts.redelivered", "Those after the first"),
        ("global_messages_acknowledged_total", "counts.acknowledged", "Acknowledgements"),
        ("channel_messages_redelivered_total", "counts.redelivered", "Deliveries after the first"),
        ("channel_messages_acked_total", "counts.acknowledged", "Acknowledgements"),
    ),
    Column("rabbitmq_queues", "Queues", lambda s: sum(s.states.values()) - s.states["DELETING"]),
]
_BROKER = [
    Column(
        "rabbitmq_alarms_memory_used_watermark",
        "1 during a memory alarm",
        lambda seen: int(any("memory" in alarm for alarm in seen.alarms)),
    ),
    Column(
        "rabbitmq_alarms_free_disk_space_watermark",
        "1 during a disk alarm",
        lambda seen: int(any("disk" in alarm for alarm in seen.alarms)),
    ),
]


def gateway_rows(seen: Survey) -> list[Row]:
    return [({"process": name}, facts) for name, facts in seen.gateways.items()]


def store_rows(seen: Survey) -> list[Row]:
    return [({"process": store.name}, store) for store in seen.stores]


async def identity(cluster: str, endpoint: str) -> list[bytes]:
    """Dashboards join every metric to this. The whole broker is one node, whoever answers."""
    node = {"rabbitmq_node": cluster, "rabbitmq_cluster": cluster, "rabbitmq_endpoint": endpoint}
    version = {"rabbitmq_version": RABBITMQ_VERSION}
    return [
        *await render([Column("rabbitmq_identity_info", "The broker's name", int)], [(node, 1)]),
        *await render([Column("rabbitmq_build_info", "The API's release", int)], [(version, 1)]),
    ]


def churn(seen: Survey) -> list[tuple[list[Column], list[Row]]]:
    with_tree = [(labels, store) for labels, store in store_rows(seen) if store.gauges["tree"]]
    return [(_GATEWAY_CHURN, gateway_rows(seen)), (_STORE_CHURN, with_tree)]


async def totals(settings: Settings, seen: Survey) -> list[bytes]:
    memory_max, disk_min = alarm_bytes(settings), settings.disk_free_min_bytes
    memory = [
        Column("rabbitmq_process_resident_memory_bytes", "Memory", itemgetter("rss_bytes")),
        Column("rabbitmq_resident_memory_limit_bytes", "The alarm's level", lambda _: memory_max),
    ]
    disk = [
        Column("rabbitmq_disk_space_available_bytes", "Free space", itemgetter("disk_free_bytes")),
        Column(
            "rabbitmq_disk_space_available_limit_bytes", "The alarm's level", lambda _: disk_min
        ),
    ]
    stores: list[Row] = [(labels, store.gauges) for labels, store in store_rows(seen)]
    tables: list[tuple[list[Column], list[Row]]] = [
        *churn(seen),
        (_GATEWAYS, gateway_rows(seen)),
        (_STORES, store_rows(seen)),
        (_BROKER, [({}, seen)]),
        (memory, stores + gateway_rows(seen)),
        # A store on PostgreSQL cannot see the disk, and reports 0.
        (disk, [row for row in stores if row[1]["disk_free_bytes"]]),
    ]
    return [part for columns, rows in tables for part in await render(columns, rows)]
