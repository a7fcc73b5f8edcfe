"""The exchanges `amq.rabbitmq.event` and `amq.rabbitmq.trace`."""

import pika
import pytest

from keepwhile.testing import Broker
from tests.harness.amqp091 import connect_pika, declare, ready, refused, send, take
from tests.harness.http import Api
from tests.harness.support import quick_hash, unique

EVENT, TRACE = "amq.rabbitmq.event", "amq.rabbitmq.trace"


@pytest.fixture(scope="module")
def broker():
    """The event exchange stays in the vhost `/`, where other tests do not expect it."""
    with Broker(gateways=2) as private:
        yield private


@pytest.fixture
def events(broker, vhost):
    """Takes the next event that concerns this test's vhost."""
    with connect_pika(broker) as connection:
        channel = connection.channel()
        queue = channel.queue_declare("", exclusive=True).method.queue
        channel.queue_bind(queue, EVENT, "#")

        def following():
            while True:
                method, properties, _ = take(channel, queue, auto_ack=True)
                if properties.headers.get("vhost") == vhost:
                    return method.routing_key, properties.headers

        yield following


def test_each_change_is_told_once_by_two_gateways(broker, vhost, channel, events):
    declare(channel, max_length=5)
    declare(channel, max_length=5)
    channel.queue_bind("q", "amq.topic", "k")
    channel.queue_delete("q")
    key, headers = events()
    assert (key, headers["name"], headers["arguments"]) == (
        "queue.created",
        "q",
        {"x-max-length": 5},
    )
    key, headers = events()
    assert (key, headers["source_name"]) == ("binding.created", "amq.topic")
    removed = dict([events(), events()])
    assert removed["binding.deleted"]["destination_name"] == removed["queue.deleted"]["name"] == "q"
    connect_pika(broker, vhost).close()
    assert [events()[0], events()[0]] == ["connection.created", "connection.closed"]


def test_events_tell_of_all_vhosts_and_so_need_a_tag(broker):
    api, user = Api(broker), unique("user")
    api.put(f"/api/users/{user}", {"password_hash": quick_hash("pw"), "tags": ""})
    api.put(f"/api/permissions/~/{user}", dict.fromkeys(("configure", "write", "read"), ".*"))
    credentials = pika.PlainCredentials(user, "pw")
    parameters = pika.ConnectionParameters("127.0.0.1", broker.amqp_port, "/", credentials)
    with pika.BlockingConnection(parameters) as connection:
        channel = connection.channel()
        queue = channel.queue_declare("", exclusive=True).method.queue
        with refused(403, "monitoring"):
            channel.queue_bind(queue, EVENT, "#")
    api.delete(f"/api/users/{user}")


def test_a_traced_vhost_copies_publishes_and_deliveries_but_not_the_copies(api, channel):
    declare(channel)
    declare(channel, "copies")
    channel.exchange_declare(TRACE, passive=True)
    channel.queue_bind("copies", TRACE, "#")
    send(channel, "nowhere", "before")
    api.put("/api/vhosts/~", {"tracing": True})
    assert api.get("/api/vhosts/~")["tracing"] is True
    send(channel, "q", "body", headers={"a": 1})
    take(channel, auto_ack=True)
    published, delivered = take(channel, "copies", True), take(channel, "copies", True)
    assert (published[0].routing_key, published[2]) == ("publish.", b"body")
    assert published[1].headers["routed_queues"] == ["q"]
    assert published[1].headers["properties"]["headers"] == {"a": 1}
    assert (delivered[0].routing_key, delivered[2]) == ("deliver.q", b"body")
    api.put("/api/vhosts/~", {"tracing": False})
    send(channel, "q", "after")
    assert ready(channel, "copies") == 0
    with refused(403, "internal"):
        send(channel, "k", "forged", exchange=TRACE)
