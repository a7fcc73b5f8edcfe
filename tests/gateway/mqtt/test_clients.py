"""Stock clients, unmodified: paho-mqtt, Mosquitto's tools, and pika on the other side."""

import queue
import shutil
import subprocess
from contextlib import ExitStack

import paho.mqtt.client as paho
import pytest
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties

from tests.harness.amqp091 import connect_pika
from tests.harness.support import eventually, unique


class Paho:
    def __init__(self, broker, protocol=paho.MQTTv5, transport="tcp", prepare=None):
        self.messages, self._answers = queue.Queue(), queue.Queue()
        client = self.client = paho.Client(
            paho.CallbackAPIVersion.VERSION2, unique("paho"), protocol=protocol, transport=transport
        )
        client.on_message = lambda _client, _data, message: self.messages.put(message)
        client.on_connect = client.on_subscribe = lambda *given: self._answers.put(given[3])
        if prepare:
            prepare(client)
        client.connect(broker.host, broker.mqtt_port if transport == "tcp" else broker.http_port)
        client.loop_start()
        assert self._answers.get(timeout=15) == 0

    def subscribe(self, *filters, qos=1):
        self.client.subscribe([(each, qos) for each in filters])
        assert [code.value for code in self._answers.get(timeout=15)] == [qos] * len(filters)

    def publish(self, *given, **options):
        sent = self.client.publish(*given, **options)
        sent.wait_for_publish(15)
        assert sent.is_published()

    def receive(self):
        return self.messages.get(timeout=15)

    def close(self):
        self.client.disconnect()
        self.client.loop_stop()


@pytest.fixture
def stock(broker):
    with ExitStack() as stack:

        def make(*given, **options):
            client = Paho(broker, *given, **options)
            stack.callback(client.close)
            return client

        yield make


@pytest.mark.parametrize("transport", ["tcp", "websockets"])
@pytest.mark.parametrize("protocol", [paho.MQTTv31, paho.MQTTv311, paho.MQTTv5])
def test_paho_exchanges_messages_at_each_qos(stock, topic, protocol, transport):
    subscriber, publisher = stock(protocol, transport), stock(protocol, transport)
    subscriber.subscribe(f"{topic}/#", qos=2)
    for qos in range(3):
        sent = [(f"{topic}/{qos}", b"%d" % number, qos) for number in range(50)]
        for message in sent:
            publisher.client.publish(*message)
        received = [subscriber.receive() for _ in sent]
        assert [(each.topic, each.payload, each.qos) for each in received] == sent


def test_paho_asks_and_answers(stock, topic):
    asker, service = stock(), stock()
    asker.subscribe(f"{topic}/reply")
    service.subscribe(f"$share/service/{topic}/ask")
    asking = Properties(PacketTypes.PUBLISH)
    asking.ResponseTopic, asking.CorrelationData = f"{topic}/reply", b"42"
    asker.publish(f"{topic}/ask", b"ping", 1, properties=asking)
    request = service.receive().properties
    answering = Properties(PacketTypes.PUBLISH)
    answering.CorrelationData = request.CorrelationData
    service.publish(request.ResponseTopic, b"pong", 1, properties=answering)
    reply = asker.receive()
    assert (reply.payload, reply.properties.CorrelationData) == (b"pong", b"42")


def test_home_assistant_discovers_devices_that_came_before_it(stock, connect, topic):
    device = connect(version=4)
    configs = {f"{topic}/c7/lamp/config", f"{topic}/c249/bridge/plug/config"}
    for name in [*configs, f"{topic}/c7/lamp/state"]:
        device.publish(name, b"{}", retain=True)
    device.subscribe(f"{topic}/status")
    hub = stock(paho.MQTTv311, prepare=lambda client: client.will_set(f"{topic}/status", "offline"))
    shapes = ("+/config", "+/+/config")
    hub.subscribe(*(f"{topic}/c{n}/{shape}" for n in range(250) for shape in shapes), qos=0)
    hub.publish(f"{topic}/status", "online")
    found = [hub.receive() for _ in configs]
    assert {(each.topic, each.retain) for each in found} == {(name, True) for name in configs}
    assert device.receive().payload == b"online"
    hub.client.socket().shutdown(2)
    assert device.receive().payload == b"offline"


@pytest.mark.skipif(not shutil.which("mosquitto_pub"), reason="Mosquitto's clients are missing")
def test_mosquittos_tools_work_without_credentials(broker, topic):
    where = ["-h", broker.host, "-p", str(broker.mqtt_port), "-t", topic]
    subprocess.run(["mosquitto_pub", *where, "-m", "21.5", "-r", "-q", "2"], check=True, timeout=15)
    command = ["mosquitto_sub", *where, "-C", "1", "-V", "5", "-q", "1"]
    assert subprocess.check_output(command, timeout=15) == b"21.5\n"


def test_messages_cross_to_and_from_amqp(broker, connect, topic):
    client = connect()
    client.subscribe(f"{topic}/down/#")
    with connect_pika(broker) as connection:
        channel = connection.channel()
        name = channel.queue_declare("", exclusive=True).method.queue
        channel.queue_bind(name, "amq.topic", f"{topic}.up.*")
        given = {
            "ContentType": "text/plain",
            "CorrelationData": b"id",
            "UserProperty": [("n", "1")],
        }
        client.publish(f"{topic}/up/a", b"up", **given)
        method, properties, body = eventually(lambda: (got := channel.basic_get(name))[0] and got)
        assert (method.routing_key, body, properties.delivery_mode) == (f"{topic}.up.a", b"up", 2)
        assert (properties.correlation_id, properties.headers["n"]) == ("id", "1")
        properties.headers = {"n": 1, "table": {}}
        channel.basic_publish("amq.topic", f"{topic}.down.a", b"down", properties)
        channel.basic_publish("amq.topic", f"{topic}.down.#\n", b"odd key")
    message = client.receive()
    assert (message.topic, message.payload, message.qos) == (f"{topic}/down/a", b"down", 1)
    assert message.properties == given
    odd = client.receive()
    assert (odd.topic, odd.qos) == (f"{topic}/down/\ufffd\ufffd", 0)
