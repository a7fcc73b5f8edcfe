"""One connection of each protocol's stock client. None of them reconnects or resends.

A publisher's `send(messages, answer)` takes pairs of a body and headers, and calls
`answer(index, fate)` for each answer. It returns once all have one. A consumer's `poll()` passes
what has come to `deliver(body, redelivered, headers)`, and then acknowledges it. Whatever they
raise ends the connection.
"""

import queue
import time
from functools import partial

import amqp
import paho.mqtt.client as mqtt
import stomp
from paho.mqtt.packettypes import PacketTypes

from keepwhile.client import Client, Properties
from tests.harness.amqp091 import connect_pika
from tests.harness.support import unique
from tests.system.chaos.ledger import Fate

EXCHANGE = "amq.topic"
PATIENCE_SECONDS = 90
_POLL_SECONDS = 0.1
_PREFETCH = 1000


def _fate(accepted):
    return Fate.CONFIRMED if accepted else Fate.REFUSED


class _ZeroMq:
    def __init__(self, broker):
        self.client = Client(broker.zmq_url, reconnect_seconds=0, timeout=PATIENCE_SECONDS)

    def close(self):
        self.client.close()


class ZeroMqPublisher(_ZeroMq):
    def __init__(self, broker, name):
        super().__init__(broker)
        self.name = name

    def send(self, messages, answer):
        starts, futures = range(0, len(messages), 100), []
        for at in starts:
            bodies, headers = zip(*messages[at : at + 100], strict=True)
            properties = [Properties(headers=own) for own in headers] if any(headers) else None
            futures.append(
                self.client.submit(self.name, bodies, exchange=EXCHANGE, properties=properties)
            )
        for at, future in zip(starts, futures, strict=True):
            for index, result in enumerate(future.result(PATIENCE_SECONDS), at):
                if result.accepted or result.rejections:
                    answer(index, _fate(result.accepted))


class ZeroMqConsumer(_ZeroMq):
    def __init__(self, broker, name, deliver):
        super().__init__(broker)
        self.deliver = deliver
        try:
            self.consumer = self.client.consume(name, prefetch=_PREFETCH)
        except BaseException:
            self.close()
            raise

    def poll(self):
        if batch := self.consumer.receive_batch(_POLL_SECONDS):
            for message in batch:
                self.deliver(message.body, message.redelivered, message.properties.headers)
            batch.ack()


class Amqp091Publisher:
    """py-amqp, since pika's blocking channel waits for each confirm."""

    def __init__(self, broker, name):
        self.name = name
        self.connection = amqp.Connection(f"{broker.host}:{broker.amqp_port}")
        self.connection.connect()
        self.channel = self.connection.channel()
        self.channel.confirm_select()
        self.channel.events["basic_ack"].add(lambda *given: self._answered(True, *given))
        self.channel.events["basic_nack"].add(lambda *given: self._answered(False, *given))
        self.sent = 0

    def _answered(self, accepted, tag, multiple):
        for each in [each for each in self.waiting if each <= tag] if multiple else [tag]:
            self.answer(self.waiting.pop(each), _fate(accepted))

    def send(self, messages, answer):
        self.answer = answer
        self.waiting = {self.sent + 1 + index: index for index in range(len(messages))}
        self.sent += len(messages)
        for body, headers in messages:
            message = amqp.Message(body, delivery_mode=2, application_headers=headers or None)
            self.channel.basic_publish(message, EXCHANGE, self.name)
        while self.waiting:
            self.connection.drain_events(PATIENCE_SECONDS)

    def close(self):
        self.connection.collect()


class Amqp091Consumer:
    def __init__(self, broker, name, deliver):
        def on_message(channel, method, properties, body):
            deliver(body, method.redelivered, properties.headers)
            self.tag = method.delivery_tag

        self.tag = 0
        self.connection = connect_pika(broker)
        self.channel = self.connection.channel()
        self.channel.basic_qos(prefetch_count=_PREFETCH)
        self.channel.basic_consume(name, on_message)

    def poll(self):
        self.connection.process_data_events(_POLL_SECONDS)
        if self.tag:
            self.channel.basic_ack(self.tag, multiple=True)
            self.tag = 0
        if not self.channel.consumer_tags:
            raise ConnectionError("the consumer was cancelled")

    def close(self):
        self.connection.close()


class _Amqp10:
    def __init__(self, broker):
        import proton.utils

        self.proton = proton
        self.connection = proton.utils.BlockingConnection(
            f"amqp://{broker.host}:{broker.amqp_port}", PATIENCE_SECONDS, allowed_mechs="ANONYMOUS"
        )

    def close(self):
        self.connection.timeout = 1
        self.connection.close()


class Amqp10Publisher(_Amqp10):
    def __init__(self, broker, name):
        super().__init__(broker)
        self.sender = self.connection.create_sender(f"/exchanges/{EXCHANGE}/{name}")

    def send(self, messages, answer):
        make = partial(self.proton.Message, inferred=True, durable=True)
        sent = [self.sender.link.send(make(body, properties=own or None)) for body, own in messages]
        for index, delivery in enumerate(sent):
            self.connection.wait(lambda delivery=delivery: delivery.remote_state)
            answer(index, _fate(delivery.remote_state == delivery.ACCEPTED))


class Amqp10Consumer(_Amqp10):
    def __init__(self, broker, name, deliver):
        super().__init__(broker)
        self.deliver = deliver
        self.receiver = self.connection.create_receiver(f"/queues/{name}", credit=_PREFETCH)

    def poll(self):
        try:
            message = self.receiver.receive(_POLL_SECONDS)
        except self.proton.Timeout:
            return
        self.deliver(bytes(message.body), not message.first_acquirer, message.properties)
        self.receiver.accept()


class _Mqtt:
    def __init__(self, client_id):
        self.client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2, client_id, protocol=mqtt.MQTTv5)
        self.client.max_inflight_messages_set(0)

    def poll(self):
        if code := self.client.loop(_POLL_SECONDS):
            raise ConnectionError(mqtt.error_string(code))

    def wait(self, done):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not done():
            self.poll()
            if time.monotonic() > deadline:
                raise TimeoutError

    def close(self):
        self.client.disconnect()


class MqttPublisher(_Mqtt):
    def __init__(self, broker, name):
        super().__init__(unique("publisher"))
        self.name = name
        self.client.connect(broker.host, broker.mqtt_port)
        self.wait(self.client.is_connected)

    def send(self, messages, answer):
        def on_publish(_client, _data, packet_id, reason, _properties):
            answer(waiting.pop(packet_id), _fate(not reason.is_failure))

        self.client.on_publish = on_publish
        waiting = {}
        for index, (body, headers) in enumerate(messages):
            properties = mqtt.Properties(PacketTypes.PUBLISH) if headers else None
            if headers:
                properties.UserProperty = list(headers.items())
            waiting[self.client.publish(self.name, body, 1, properties=properties).mid] = index
        self.wait(lambda: not waiting)


class MqttConsumer(_Mqtt):
    """Its queue is its session, which the first connection makes."""

    def __init__(self, broker, name, deliver):
        def on_message(_client, _data, message):
            headers = dict(getattr(message.properties, "UserProperty", ()))
            deliver(message.payload, message.dup, headers)

        super().__init__(name)
        answers = []
        self.client.on_connect = lambda _client, _data, flags, *_: answers.append(flags)
        self.client.on_subscribe = lambda *given: answers.append(given[3])
        self.client.on_message = on_message
        lasting = mqtt.Properties(PacketTypes.CONNECT)
        lasting.SessionExpiryInterval = 86400
        self.client.connect(broker.host, broker.mqtt_port, clean_start=False, properties=lasting)
        self.wait(self.client.is_connected)
        if not answers[0].session_present:
            self.client.subscribe(name, 1)
            self.wait(lambda: len(answers) == 2)


class _Stomp(stomp.ConnectionListener):
    def __init__(self, broker):
        self.frames = queue.SimpleQueue()
        self.connection = stomp.Connection12(
            [(broker.host, broker.stomp_port)],
            vhost="/",
            auto_decode=False,
            reconnect_attempts_max=1,
        )
        self.connection.set_listener("frames", self)
        self.connection.connect("guest", "guest")
        self.next_frame(PATIENCE_SECONDS)

    def on_message(self, frame):
        self.frames.put(frame)

    on_connected = on_receipt = on_error = on_message

    def on_disconnected(self):
        self.frames.put(None)

    def next_frame(self, seconds):
        frame = self.frames.get(timeout=seconds)
        if frame is None or frame.cmd == "ERROR":
            raise ConnectionError(frame and frame.headers["message"])
        return frame

    def close(self):
        self.connection.transport.disconnect_socket()


class StompPublisher(_Stomp):
    def __init__(self, broker, name):
        super().__init__(broker)
        self.destination = f"/topic/{name}"

    def send(self, messages, answer):
        for index, (body, own) in enumerate(messages):
            headers = own | {"persistent": "true", "receipt": f"r{index}"}
            self.connection.send(self.destination, body, headers=headers)
        for _ in messages:
            answer(int(self.next_frame(PATIENCE_SECONDS).headers["receipt-id"][1:]), Fate.CONFIRMED)


class StompConsumer(_Stomp):
    def __init__(self, broker, name, deliver):
        super().__init__(broker)
        self.deliver = deliver
        prefetch = {"prefetch-count": str(_PREFETCH)}
        self.connection.subscribe(f"/amq/queue/{name}", "0", "client-individual", prefetch)

    def poll(self):
        try:
            frame = self.next_frame(_POLL_SECONDS)
        except queue.Empty:
            return
        self.deliver(frame.body, frame.headers["redelivered"] == "true", frame.headers)
        self.connection.ack(frame.headers["ack"])
