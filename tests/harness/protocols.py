"""Each protocol's stock client behind one interface, for tests that must hold for all of them.

All publish to amq.topic and subscribe through a queue of their own.
"""

import base64
import json
import queue
import ssl
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPSConnection
from urllib.parse import quote

import paho.mqtt.client as mqtt
import pika
import pytest
import stomp
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.subscribeoptions import SubscribeOptions

from keepwhile import client as native
from tests.harness.stomp import PATIENCE_SECONDS, Inbox
from tests.harness.support import unique

EXCHANGE = "amq.topic"


class Denied(Exception):
    """The broker refused, or sent the client away."""


@dataclass
class Letter:
    """What every protocol can carry."""

    body: bytes
    key: str = "a.b"
    headers: dict = field(default_factory=dict)
    content_type: str | None = None
    correlation_id: str | None = None
    persistent: bool = True
    ttl_ms: int | None = None
    # MQTT has none of these.
    message_id: str | None = None
    reply_to: str | None = None
    priority: int | None = None
    timestamp_seconds: int | None = None


@dataclass(frozen=True)
class Tls:
    ca_file: str
    cert_file: str | None = None  # With its key.

    def context(self):
        context = ssl.create_default_context(cafile=self.ca_file)
        if self.cert_file:
            context.load_cert_chain(self.cert_file)
        return context


@dataclass(frozen=True)
class Login:
    """Without a user the client is anonymous, or goes by its certificate."""

    user: str | None = "guest"
    password: str = "guest"
    vhost: str = "/"
    tls: Tls | None = None
    host: str = "127.0.0.1"
    curve: dict = field(default_factory=dict)


@contextmanager
def denied_by(*errors):
    try:
        yield
    except errors as error:
        raise Denied(repr(error)) from error


def scaled(number, factor):
    return None if number is None else round(float(number) * factor)


class Endpoint:
    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


class _Sasl:
    """What pika needs of credentials, for a mechanism that it lacks."""

    erase_on_connect = False

    def response_for(self, _start):
        return "ANONYMOUS", b""

    def erase_credentials(self):
        pass


class Amqp091(Endpoint):
    ERRORS = (pika.exceptions.AMQPError, OSError)

    def __init__(self, broker, login):
        parameters = pika.ConnectionParameters(login.host, broker.amqp_port, login.vhost)
        if login.user is not None:
            parameters.credentials = pika.PlainCredentials(login.user, login.password)
        elif login.tls and login.tls.cert_file:
            parameters.credentials = pika.credentials.ExternalCredentials()
        else:
            if _Sasl not in pika.credentials.VALID_TYPES:
                pika.credentials.VALID_TYPES.append(_Sasl)
            parameters.credentials = _Sasl()
        if login.tls:
            parameters.port = broker.amqps_port
            parameters.ssl_options = pika.SSLOptions(login.tls.context(), login.host)
        with denied_by(*self.ERRORS):
            self.connection = pika.BlockingConnection(parameters)
        self.channel = self.connection.channel()
        self.channel.confirm_delivery()

    def publish(self, letter):
        properties = pika.BasicProperties(
            headers=letter.headers,
            content_type=letter.content_type,
            correlation_id=letter.correlation_id,
            delivery_mode=1 + letter.persistent,
            expiration=letter.ttl_ms and str(letter.ttl_ms),
            message_id=letter.message_id,
            reply_to=letter.reply_to,
            priority=letter.priority,
            timestamp=letter.timestamp_seconds,
        )
        with denied_by(*self.ERRORS):
            self.channel.basic_publish(EXCHANGE, letter.key, letter.body, properties)

    def subscribe(self, key):
        with denied_by(*self.ERRORS):
            name = self.channel.queue_declare("", exclusive=True).method.queue
            self.channel.queue_bind(name, EXCHANGE, key)
            self.inbox = []
            self.channel.add_on_cancel_callback(lambda _: self.inbox.append(None))
            self.channel.basic_consume(name, lambda _, *parts: self.inbox.append(parts), True)

    def receive(self):
        with denied_by(*self.ERRORS):
            for _ in range(PATIENCE_SECONDS * 10):
                if self.inbox or self.channel.is_closed:
                    break
                self.connection.process_data_events(0.1)
            else:
                raise AssertionError("nothing arrived")
        if not self.inbox or self.inbox[0] is None:
            raise Denied("the consumer was cancelled")
        method, found, body = self.inbox.pop(0)
        return Letter(
            body,
            method.routing_key,
            found.headers or {},
            found.content_type,
            found.correlation_id,
            found.delivery_mode == 2,
            scaled(found.expiration, 1),
            found.message_id,
            found.reply_to,
            found.priority,
            found.timestamp,
        )

    def close(self):
        with suppress(*self.ERRORS):
            self.connection.close()


class Amqp10(Endpoint):
    def __init__(self, broker, login):
        self.proton = proton = pytest.importorskip("proton")
        from proton.utils import BlockingConnection

        options = {"allowed_mechs": "ANONYMOUS", "virtual_host": f"vhost:{login.vhost}"}
        url = f"amqp://{login.host}:{broker.amqp_port}"
        if login.tls:
            url = f"amqps://{login.host}:{broker.amqps_port}"
            domain = options["ssl_domain"] = proton.SSLDomain(proton.SSLDomain.MODE_CLIENT)
            domain.set_trusted_ca_db(login.tls.ca_file)
            domain.set_peer_authentication(proton.SSLDomain.VERIFY_PEER)
            if login.tls.cert_file:
                domain.set_credentials(login.tls.cert_file, login.tls.cert_file, None)
                options["allowed_mechs"] = "EXTERNAL"
        if login.user is not None:
            options |= {"allowed_mechs": "PLAIN", "user": login.user, "password": login.password}
        with self.refusals():
            self.connection = BlockingConnection(
                url, timeout=PATIENCE_SECONDS, allow_insecure_mechs=True, **options
            )

    @contextmanager
    def refusals(self):
        try:
            yield
        except self.proton.Timeout:
            raise
        except self.proton.ProtonException as error:
            raise Denied(str(error)) from None

    def publish(self, letter):
        message = self.proton.Message(
            letter.body,
            inferred=True,
            properties=letter.headers,
            correlation_id=letter.correlation_id,
            durable=letter.persistent,
            ttl=(letter.ttl_ms or 0) / 1000,
            id=letter.message_id,
            reply_to=letter.reply_to and f"/queues/{letter.reply_to}",
            creation_time=letter.timestamp_seconds or 0,
        )
        if letter.content_type:
            message.content_type = letter.content_type
        if letter.priority is not None:
            message.priority = letter.priority
        with self.refusals():
            address = f"/exchanges/{EXCHANGE}/{letter.key}"
            sender = self.connection.create_sender(address, name=unique())
            sender.send(message, error_states=[self.proton.Delivery.REJECTED])

    def subscribe(self, key):
        with self.refusals():
            self.receiver = self.connection.create_receiver(f"/topic/{key}", credit=10_000)

    def receive(self):
        with self.refusals():
            message = self.receiver.receive()
            self.receiver.accept()
        return Letter(
            bytes(message.body or b""),
            message.annotations["x-routing-key"],
            message.properties or {},
            None if message.content_type in (None, "None") else message.content_type,
            message.correlation_id,
            message.durable,
            scaled(message.ttl or None, 1000),
            message.id,
            message.reply_to and message.reply_to.removeprefix("/queues/"),
            None if message.priority == message.DEFAULT_PRIORITY else message.priority,
            scaled(message.creation_time or None, 1),
        )

    def close(self):
        with suppress(self.proton.ProtonException):
            self.connection.close()


class Mqtt(Endpoint):
    def __init__(self, broker, login, transport="tcp"):
        self.answers, self.inbox = queue.Queue(), queue.Queue()
        self.client = client = mqtt.Client(
            mqtt.CallbackAPIVersion.VERSION2,
            unique("client"),
            protocol=mqtt.MQTTv5,
            transport=transport,
            reconnect_on_failure=False,
        )
        client.on_connect = client.on_publish = lambda *given: self.answers.put(given[3])
        client.on_subscribe = lambda *given: self.answers.put(given[3][0])
        client.on_message = lambda *given: self.inbox.put(given[2])
        client.on_disconnect = lambda *_: (self.answers.put(None), self.inbox.put(None))
        if login.user is not None:
            prefix = "" if login.vhost == "/" else f"{login.vhost}:"
            client.username_pw_set(prefix + login.user, login.password)
        if login.tls:
            client.tls_set_context(login.tls.context())
        ports = {"tcp": ("mqtt_port", "mqtts_port"), "websockets": ("http_port", "https_port")}
        with denied_by(OSError):
            client.connect(login.host, getattr(broker, ports[transport][bool(login.tls)]))
        client.loop_start()
        try:
            self.wait()
        except Denied:
            self.close()
            raise

    def wait(self):
        reason = self.answers.get(timeout=PATIENCE_SECONDS)
        if reason is None or reason.is_failure:
            raise Denied(str(reason))

    def publish(self, letter):
        properties = Properties(PacketTypes.PUBLISH)
        given = {
            "UserProperty": list(letter.headers.items()),
            "ContentType": letter.content_type,
            "CorrelationData": letter.correlation_id and letter.correlation_id.encode(),
            "MessageExpiryInterval": scaled(letter.ttl_ms, 0.001),
        }
        for name, value in given.items():
            if value:
                setattr(properties, name, value)
        topic = letter.key.replace(".", "/")
        self.client.publish(topic, letter.body, int(letter.persistent), properties=properties)
        self.wait()

    def subscribe(self, key):
        self.client.subscribe(key.replace(".", "/").replace("*", "+"), options=SubscribeOptions(1))
        self.wait()

    def receive(self):
        message = self.inbox.get(timeout=PATIENCE_SECONDS)
        if message is None:
            raise Denied("disconnected")
        found = vars(message.properties)
        return Letter(
            message.payload,
            message.topic.replace("/", "."),
            dict(found.get("UserProperty", ())),
            found.get("ContentType"),
            found.get("CorrelationData", b"").decode() or None,
            message.qos == 1,
            scaled(found.get("MessageExpiryInterval"), 1000),
        )

    def close(self):
        self.client.disconnect()
        self.client.loop_stop()


class MqttOverWebSocket(Mqtt):
    def __init__(self, broker, login):
        super().__init__(broker, login, "websockets")


class _StompInbox(Inbox):
    def on_connected(self, frame):
        self.answers.put(frame)

    def on_receiver_loop_completed(self, frame):
        self.answers.put(None)
        self.messages.put(None)


def _stop_at_the_end_of_tls(transport):
    """stomp.py takes the end of a TLS stream for "nothing yet", and spins on it for ever."""

    def receive():
        try:
            data = transport.socket.recv(65536)
        except (ssl.SSLWantReadError, ssl.SSLWantWriteError):
            raise
        except OSError:
            data = b""
        if not data:
            transport.running = False
        return data

    transport.receive = receive


class Stomp(Endpoint):
    def __init__(self, broker, login):
        address = [(login.host, broker.stomps_port if login.tls else broker.stomp_port)]
        self.connection = stomp.Connection12(
            address, vhost=login.vhost, auto_decode=False, reconnect_attempts_max=1
        )
        if login.tls:
            self.connection.set_ssl(address, None, login.tls.cert_file, login.tls.ca_file)
            _stop_at_the_end_of_tls(self.connection.transport)
        self.inbox = _StompInbox()
        self.connection.set_listener("inbox", self.inbox)
        self.ask("connect", login.user, login.user and login.password)

    def ask(self, method, *arguments, **headers):
        with denied_by(stomp.exception.StompException, OSError):
            getattr(self.connection, method)(*arguments, **headers)
        answer = self.inbox.answers.get(timeout=PATIENCE_SECONDS)
        if answer is None or answer.cmd == "ERROR":
            raise Denied(answer and answer.headers["message"])

    def publish(self, letter):
        given = {
            "content-type": letter.content_type,
            "correlation-id": letter.correlation_id,
            "persistent": str(letter.persistent).lower(),
            "expiration": letter.ttl_ms,
            "amqp-message-id": letter.message_id,
            "reply-to": letter.reply_to and f"/reply-queue/{letter.reply_to}",
            "priority": letter.priority,
            "timestamp": letter.timestamp_seconds,
        }
        headers = {name: str(value) for name, value in given.items() if value is not None}
        destination = f"/topic/{letter.key}"
        self.ask("send", destination, letter.body, headers=headers | letter.headers, receipt="r")

    def subscribe(self, key):
        self.ask("subscribe", f"/topic/{key}", unique(), receipt="r")

    def receive(self):
        frame = self.inbox.messages.get(timeout=PATIENCE_SECONDS)
        if frame is None:
            raise Denied("disconnected")
        headers = frame.headers
        for name in ("subscription", "message-id", "redelivered", "content-length"):
            del headers[name]
        return Letter(
            frame.body,
            headers.pop("destination").removeprefix("/topic/"),
            headers,
            headers.pop("content-type", None),
            headers.pop("correlation-id", None),
            headers.pop("persistent", None) == "true",
            scaled(headers.pop("expiration", None), 1),
            headers.pop("amqp-message-id", None),
            headers.pop("reply-to", "").removeprefix("/reply-queue/") or None,
            scaled(headers.pop("priority", None), 1),
            scaled(headers.pop("timestamp", None), 1),
        )

    def close(self):
        with suppress(Denied):
            self.ask("disconnect", receipt="bye")


class ZeroMq(Endpoint):
    ERRORS = (native.Refused, native.ConnectionLost)

    def __init__(self, broker, login):
        with denied_by(*self.ERRORS):
            self.client = native.Client(
                f"tcp://{login.host}:{broker.zmq_port}",
                user=login.user,
                password=login.password,
                vhost=login.vhost,
                **login.curve,
            )

    def publish(self, letter):
        with denied_by(*self.ERRORS):
            result = self.client.publish(
                letter.key,
                letter.body,
                exchange=EXCHANGE,
                persistent=letter.persistent,
                headers=letter.headers,
                content_type=letter.content_type,
                correlation_id=letter.correlation_id,
                ttl_ms=letter.ttl_ms,
                message_id=letter.message_id,
                reply_to=letter.reply_to,
                priority=letter.priority,
                timestamp_ms=scaled(letter.timestamp_seconds, 1000),
            )
            if result.error:
                raise result.error

    def subscribe(self, key):
        with denied_by(*self.ERRORS):
            name = self.client.declare_queue(exclusive=True, durable=False).name
            self.client.bind(EXCHANGE, name, key)
            self.consumer = self.client.consume(name)

    def receive(self):
        with denied_by(*self.ERRORS):
            message = self.consumer.receive(PATIENCE_SECONDS)
        message.ack()
        found = message.properties
        return Letter(
            message.body,
            message.routing_key,
            found.headers,
            found.content_type,
            found.correlation_id,
            message.persistent,
            found.ttl_ms,
            found.message_id,
            found.reply_to,
            found.priority,
            scaled(found.timestamp_ms, 0.001),
        )

    def close(self):
        self.client.close()


class Http(Endpoint):
    """It can only publish. It needs the `management` tag, and has no anonymous login."""

    def __init__(self, broker, login):
        self.broker, self.login = broker, login
        self.request("GET", "/api/whoami")

    def request(self, method, path, body=None):
        login, context = self.login, self.login.tls and self.login.tls.context()
        if context:
            connection = HTTPSConnection(login.host, self.broker.https_port, context=context)
        else:
            connection = HTTPConnection(login.host, self.broker.http_port)
        secret = base64.b64encode(f"{login.user}:{login.password}".encode()).decode()
        headers = {"Authorization": f"Basic {secret}"} if login.user else {}
        with closing(connection), denied_by(OSError):
            connection.request(method, path, body and json.dumps(body), headers)
            answer = connection.getresponse()
            text = answer.read().decode()
        if answer.status in (401, 403):
            raise Denied(text)
        assert answer.status == 200, text

    def publish(self, letter):
        body = {"routing_key": letter.key, "payload": letter.body.decode(), "properties": {}}
        path = f"/api/exchanges/{quote(self.login.vhost, safe='')}/{EXCHANGE}/publish"
        self.request("POST", path, body | {"payload_encoding": "string"})

    def close(self):
        pass


PROTOCOLS = [Amqp091, Amqp10, Mqtt, Stomp, ZeroMq]
