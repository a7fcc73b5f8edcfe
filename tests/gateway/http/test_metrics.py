"""Metrics for each object and under RabbitMQ's names have the values that clients caused."""

from contextlib import suppress
from urllib.parse import quote

import pika
import pytest
from prometheus_client.parser import text_string_to_metric_families

from keepwhile.testing import Broker
from tests.harness.amqp091 import connect_pika
from tests.harness.http import Api
from tests.harness.support import eventually

AWKWARD = 'a"b\\n} 1 köln'


@pytest.fixture(scope="module")
def broker():
    """Totals are the whole broker's, so no other test may use it."""
    with Broker(gateways=2) as private:
        yield private


class Scrape:
    def __init__(self, broker, path):
        families = list(text_string_to_metric_families(Api(broker).call("GET", path).text))
        assert len({family.name for family in families}) == len(families)
        self.samples = [sample for family in families for sample in family.samples]

    def __call__(self, name, **labels):
        found = [s for s in self.samples if s.name == name and labels.items() <= s.labels.items()]
        return sum(sample.value for sample in found) if found else None


def test_totals_count_what_clients_did(broker, vhost):
    before = Scrape(broker, "/metrics")
    connection = connect_pika(broker, vhost)
    channel = connection.channel()
    for _ in range(2):
        channel.queue_declare("q", durable=True)
    channel.basic_publish("", "nowhere", b"m")
    channel.confirm_delivery()
    for _ in range(7):
        channel.basic_publish("", "q", b"m")
    for _ in range(2):
        with suppress(pika.exceptions.UnroutableError):
            channel.basic_publish("", "nowhere", b"m", mandatory=True)
    channel.basic_get("q", auto_ack=True)
    for _ in range(2):
        channel.basic_ack(channel.basic_get("q")[0].delivery_tag)
    deliveries = channel.consume("q", auto_ack=True)
    assert [next(deliveries)[2] for _ in range(4)] == [b"m"] * 4
    channel.cancel()
    assert channel.basic_get("q")[0] is None
    channel.queue_delete("q")
    with pytest.raises(pika.exceptions.ChannelClosedByBroker):
        connection.channel().queue_declare("q", passive=True)
    connection.close()

    expected = {
        "global_messages_received_total": 10,
        "global_messages_routed_total": 7,
        "global_messages_unroutable_dropped_total": 1,
        "global_messages_unroutable_returned_total": 2,
        "global_messages_received_confirm_total": 9,
        "global_messages_confirmed_total": 9,
        "global_messages_delivered_get_auto_ack_total": 1,
        "global_messages_delivered_get_manual_ack_total": 2,
        "global_messages_delivered_consume_auto_ack_total": 4,
        "global_messages_delivered_consume_manual_ack_total": 0,
        "global_messages_delivered_total": 7,
        "global_messages_get_empty_total": 1,
        "channel_messages_published_total": 10,
        "channel_messages_confirmed_total": 9,
        "channel_messages_delivered_total": 4,
        "channel_messages_delivered_ack_total": 0,
        "channel_messages_redelivered_total": 0,
        "channel_get_total": 1,
        "channel_get_ack_total": 2,
        "channel_get_empty_total": 1,
        "queues_declared_total": 2,
        "queues_created_total": 1,
        "queues_deleted_total": 1,
        "channels_opened_total": 2,
        "channels_closed_total": 2,
        "connections_opened_total": 1,
        "connections_closed_total": 1,
    }

    def growth():
        now = Scrape(broker, "/metrics")
        return {name: now(f"rabbitmq_{name}") - before(f"rabbitmq_{name}") for name in expected}

    eventually(lambda: growth()["connections_closed_total"])
    assert growth() == expected
    now = Scrape(broker, "/metrics")
    acknowledged = now("rabbitmq_global_messages_acknowledged_total")
    assert now("rabbitmq_channel_messages_acked_total") == acknowledged >= 2


def test_each_queue_exchange_and_connection_has_its_own_series(broker, vhost, channel):
    channel.queue_declare(AWKWARD, durable=True)
    for exchange in ("one", "two"):
        channel.exchange_declare(exchange)
        channel.queue_bind(AWKWARD, exchange, "k")
    # A commit publishes each run at once, so different exchanges meet in one.
    batching = channel.connection.channel()
    batching.tx_select()
    for exchange, key in (("one", "k"), ("one", "k"), ("two", "k"), ("two", "x"), ("two", "x")):
        batching.basic_publish(exchange, key, b"12345")
    batching.basic_publish("one", "x", b"", mandatory=True)
    batching.tx_commit()
    channel.basic_get(AWKWARD)

    scrape = Scrape(broker, "/metrics/per-object")
    of_queue = ("ready", "unacked", "ready_bytes", "bytes", "published_total")
    queue = {"vhost": vhost, "queue": AWKWARD}
    assert [scrape(f"rabbitmq_queue_messages_{n}", **queue) for n in of_queue] == [2, 1, 10, 15, 3]
    for exchange, counts in {"one": [3, 1, 0], "two": [3, 0, 2]}.items():
        assert counts == [
            scrape(f"rabbitmq_exchange_messages_{name}_total", vhost=vhost, exchange=exchange)
            for name in ("published", "unroutable_returned", "unroutable_dropped")
        ]
    assert scrape("keepwhile_connection_messages_published_total", vhost=vhost) == 6
    assert scrape("rabbitmq_connection_channels", vhost=vhost) == 2
    assert scrape("rabbitmq_connection_incoming_bytes_total", vhost=vhost) > 25

    channel.exchange_delete("one")
    channel.exchange_declare("one")
    published = "rabbitmq_exchange_messages_published_total"
    assert Scrape(broker, "/metrics/per-object")(published, vhost=vhost, exchange="one") is None


def test_details_are_those_of_the_named_families_and_vhosts(api, broker, vhost):
    api.post("/api/definitions/~", {"queues": [{"name": "q"}, {"name": "two\nlines"}]})
    Api(broker).declare("elsewhere")
    api.publish("q", "m")
    families = "family=queue_coarse_metrics&family=queue_metrics&family=queue_consumer_count"
    path = f"/metrics/detailed?{families}&family=ra_metrics&family=exchange_bindings"
    scrape = Scrape(broker, f"{path}&vhost={quote(vhost)}&vhost=absent")
    assert scrape("rabbitmq_detailed_queue_messages", queue="q") == 1
    assert scrape("rabbitmq_detailed_queue_consumers", queue="two\nlines") == 0
    assert scrape("rabbitmq_cluster_exchange_bindings", exchange="amq.topic") == 0
    assert scrape("rabbitmq_detailed_queue_messages", queue="elsewhere") is None
    assert scrape("rabbitmq_detailed_queue_messages_acked_total") is None
    assert Scrape(broker, path)("rabbitmq_detailed_queue_messages", queue="elsewhere") == 0
    assert "'queue_metrics'" in api.refusal(400, "GET", "/metrics/detailed?family=queue_metric")
