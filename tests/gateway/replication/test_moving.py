"""A blue-green move, as each protocol's clients see it."""

import queue

import paho.mqtt.client as mqtt
import pika
import proton
import pytest
from proton.utils import BlockingConnection, ConnectionClosed

from tests.gateway.replication.clusters import numbers
from tests.gateway.replication.test_crashes import publishing
from tests.harness.amqp091 import connect_pika
from tests.harness.stomp import Client as StompClient
from tests.harness.support import eventually


def address(cluster, protocol):
    return f"{cluster.broker.host}:{getattr(cluster.broker, f'{protocol}_port')}"


def pika_to(cluster):
    return connect_pika(cluster.broker, cluster.vhost)


def test_amqp_1_0_is_redirected(blue, green):
    blue.declare()
    connection = BlockingConnection(
        f"amqp://guest:guest@{address(blue, 'amqp')}",
        virtual_host=f"vhost:{blue.vhost}",
        allow_insecure_mechs=True,
        timeout=15,
    )
    sender = connection.create_sender("/queues/q")
    sender.send(proton.Message(body=b"early", inferred=True))
    blue.seal()
    with pytest.raises(ConnectionClosed) as closed:
        sender.send(proton.Message(body=b"late", inferred=True))
    condition = closed.value.connection.remote_condition
    assert condition.name == "amqp:connection:redirect"
    assert f"{condition.info['network-host']}:{int(condition.info['port'])}" == address(
        green, "amqp"
    )
    assert condition.info["hostname"] == f"vhost:{blue.vhost}"
    connection.close()
    assert blue.bodies() == [b"early"]


def test_mqtt_5_is_told_that_the_server_moved_and_leaves_no_will(blue, green):
    blue.declare()
    blue.client.bind("amq.topic", "q", "#")
    blue.seal()
    events = queue.Queue()
    client = mqtt.Client(
        mqtt.CallbackAPIVersion.VERSION2, protocol=mqtt.MQTTv5, reconnect_on_failure=False
    )
    client.username_pw_set(f"{blue.vhost}:guest", "guest")
    client.will_set("a/status", b"offline", qos=1)
    client.on_connect = lambda *_: client.publish("a/b", b"late", qos=1)
    client.on_publish = lambda *_: events.put("confirmed")
    client.on_disconnect = lambda _c, _u, _f, reason, properties: events.put((reason, properties))
    client.connect(blue.broker.host, blue.broker.mqtt_port)
    client.loop_start()
    try:
        reason, properties = events.get(timeout=15)
    finally:
        client.loop_stop()
    assert (str(reason), properties.ServerReference) == ("Server moved", address(green, "mqtt"))
    # The session's queue goes with its connection, in the step that would publish the will.
    eventually(lambda: len(blue.broker.http("GET", f"/api/queues/{blue.vhost}").json) == 1)
    assert blue.bodies() == []


@pytest.mark.parametrize("transactional", [False, True])
def test_amqp_0_9_1_gets_a_close_reason_and_no_confirm(blue, green, transactional):
    blue.declare()
    channel = pika_to(blue).channel()
    channel.tx_select() if transactional else channel.confirm_delivery()
    blue.seal()
    with pytest.raises(pika.exceptions.ConnectionClosedByBroker) as closed:
        channel.basic_publish("", "q", b"late")
        assert transactional
        channel.tx_commit()
    assert closed.value.reply_code == 320
    assert f"moved to cluster 'green' at {address(green, 'amqp')}" in closed.value.reply_text
    assert blue.bodies() == []


def test_stomp_gets_an_error_and_no_receipt(blue, green):
    blue.declare()
    blue.seal()
    with StompClient.over_tcp(blue.broker, blue.vhost) as client:
        client.connection.send("/amq/queue/q", b"late", headers={"receipt": "r"})
        answer = client.answer()
    assert (answer.cmd, answer.headers["x-location"]) == ("ERROR", address(green, "stomp"))


def test_http_is_told_where_the_queue_moved(blue):
    blue.declare()
    blue.seal()
    message = {"routing_key": "q", "payload": "x", "payload_encoding": "string", "properties": {}}
    answer = blue.broker.http("POST", f"/api/exchanges/{blue.vhost}/amq.default/publish", message)
    assert (answer.status, answer.json["error"]) == (503, "rejected"), answer
    assert [rejection["queue"] for rejection in answer.json["rejections"]] == ["q"]
    assert "moved to cluster 'green'" in answer.json["reason"]
    assert blue.bodies() == []


def test_a_connection_is_sent_away_only_when_all_its_queues_have_drained(blue):
    for name in ("q", "empty"):
        blue.declare(name)
    blue.client.publish("q", b"last").check()
    blue.seal()
    connection, tags = pika_to(blue), []
    channel = connection.channel()
    for name in ("q", "empty"):
        channel.basic_consume(name, lambda _c, method, *_: tags.append(method.delivery_tag))
    blue.seal("empty")
    eventually(lambda: blue.run("cluster_migration")["effects"] == 1)
    eventually(lambda: connection.process_data_events() or tags)
    assert channel.queue_declare("empty", passive=True).method.consumer_count == 1
    channel.basic_ack(tags[0])
    with pytest.raises(pika.exceptions.ConnectionClosedByBroker, match="has moved"):
        eventually(connection.process_data_events)


def test_a_client_that_polls_is_sent_away_once_the_queue_has_drained(blue, green):
    for side, body in ((blue, b"last here"), (green, b"first there")):
        side.declare()
        side.client.publish("q", body).check()
    blue.seal()
    channel = pika_to(blue).channel()
    assert channel.basic_get("q", auto_ack=True)[2] == b"last here"
    with pytest.raises(pika.exceptions.ConnectionClosedByBroker, match="has moved"):
        channel.basic_get("q")
    wanted = {"count": 1, "ackmode": "ack_requeue_false", "encoding": "auto"}
    assert blue.broker.http("POST", f"/api/queues/{blue.vhost}/q/get", wanted).json == []
    assert blue.client.get("q").body == b"first there"


def test_our_client_follows_and_every_message_arrives_once_and_in_order(blue, green):
    blue.declare()
    green.declare()
    reader = blue.connect()
    with publishing(blue) as confirmed:
        eventually(lambda: len(confirmed) > 100)
        blue.seal()
        eventually(lambda: green.stats()["stored"] > 100)
    received = []
    with reader.consume("q") as consumer:
        for _ in confirmed:
            message = consumer.receive(15)
            received.append(message.body)
            message.ack()
    assert received == confirmed
    assert reader.address == green.broker.zmq_url


def test_a_replicated_stream_is_whole_and_in_order_in_its_new_place(blue, green):
    blue.declare(type="stream", replicate_to=["green"])
    with publishing(blue) as confirmed:
        eventually(lambda: green.stats()["stored"] > 100)
        blue.seal(replicate_to=["green"])
        left = blue.stats()["stored"]
        eventually(lambda: green.stats()["stored"] > left + 100)
    assert blue.stats()["stored"] == left
    assert green.bodies() == confirmed


def test_publishers_are_served_while_the_replicator_lags_and_then_wait_for_it(blue, green):
    green.declare()
    green.call("POST", "/fence")
    blue.declare(replicate_to=["green"])
    blue.client.publish("q", b"0").check()
    blue.broker.advance_clock(10)
    blue.set_policy(replicate_to=["green"], migrate_to="green")
    blue.run("cluster_migration")
    blue.client.publish("q", b"1").check()
    assert not blue.stats()["sealed"]
    green.call("POST", "/unfence")
    eventually(lambda: blue.stats()["sealed"])
    blue.client.publish("q", b"2").check()
    assert green.bodies() == numbers(0, 3)


def test_a_replicator_does_not_follow_a_redirect_back_home(blue, green):
    blue.declare()
    blue.seal()
    green.declare(replicate_to=["blue"])
    green.client.publish("q", b"once").check()
    assert "has moved" in green.replicator(state="retrying", backlog=1)["last_error"]
    blue.set_policy()
    green.caught_up()
    assert blue.bodies() == green.bodies() == [b"once"]


def test_the_seal_outlives_an_unload_and_goes_with_the_policy(blue):
    blue.declare()
    blue.seal()
    blue.call("POST", "/unload")
    assert eventually(blue.stats)["sealed"]
    blue.set_policy()
    blue.client.publish("q", b"stays").check()
    assert blue.client.address == blue.broker.zmq_url
    eventually(lambda: not blue.stats()["sealed"])


def test_nothing_is_sealed_for_a_cluster_that_is_not_defined(blue):
    blue.declare(migrate_to="nowhere")
    assert "cluster 'nowhere', which is not defined" in blue.run("cluster_migration")["last_error"]
    blue.client.publish("q", b"stays").check()
