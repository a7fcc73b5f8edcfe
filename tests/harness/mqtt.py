"""An MQTT client that sends exactly the packets a test asks for, with none of our own code."""

import itertools
import socket
from dataclasses import dataclass, field

import psutil
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties

from tests.harness.support import eventually, unique

CONNACK, PUBLISH, PUBACK, PUBREC, PUBREL, PUBCOMP = 2, 3, 4, 5, 6, 7
SUBACK, UNSUBACK, PINGRESP, DISCONNECT = 9, 11, 13, 14
NO_LOCAL, RETAIN_AS_PUBLISHED, RETAINED_IF_NEW, RETAINED_NEVER = 0x04, 0x08, 0x10, 0x20


def varint(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def string(text):
    data = text.encode() if isinstance(text, str) else text
    return len(data).to_bytes(2) + data


def packet(first, content=b""):
    return bytes([first]) + varint(len(content)) + content


def properties(kind, **values):
    encoded = Properties(kind)
    for name, value in values.items():
        setattr(encoded, name, value)
    return bytes(encoded.pack())


@dataclass
class Will:
    topic: str
    payload: bytes = b"gone"
    qos: int = 1
    retain: bool = False
    properties: dict = field(default_factory=dict)


def connect_packet(
    client_id, version=5, *, clean=True, keep_alive=0, will=None, user=None, password=None, **given
):
    flags, payload = clean << 1, string(client_id)
    if will:
        flags |= 4 | will.qos << 3 | will.retain << 5
        payload += properties(PacketTypes.WILLMESSAGE, **will.properties) if version == 5 else b""
        payload += string(will.topic) + string(will.payload)
    for flag, value in ((0x80, user), (0x40, password)):
        if value is not None:
            flags |= flag
            payload += string(value)
    head = string("MQIsdp" if version == 3 else "MQTT") + bytes([version, flags])
    head += keep_alive.to_bytes(2)
    head += properties(PacketTypes.CONNECT, **given) if version == 5 else b""
    return packet(0x10, head + payload)


@dataclass
class Packet:
    kind: int
    flags: int
    size: int
    id: int = 0
    reason: int = 0
    present: bool = False
    codes: list = field(default_factory=list)
    topic: str = ""
    payload: bytes = b""
    properties: dict = field(default_factory=dict)

    @property
    def qos(self):
        return self.flags >> 1 & 3

    @property
    def retain(self):
        return bool(self.flags & 1)

    @property
    def dup(self):
        return bool(self.flags & 8)


def _decode(first, size, data, version):
    found = Packet(first >> 4, first & 15, size)

    def after_properties(rest):
        if version != 5 or not rest:
            return rest
        given, length = Properties(found.kind).unpack(rest)
        found.properties = {name: v for name, v in vars(given).items() if name[0].isupper()}
        return rest[length:]

    if found.kind == CONNACK:
        found.present, found.reason = bool(data[0]), data[1]
        assert not after_properties(data[2:])
    elif found.kind == PUBLISH:
        end = 2 + int.from_bytes(data[:2])
        found.topic = data[2:end].decode()
        if found.qos:
            found.id, end = int.from_bytes(data[end : end + 2]), end + 2
        found.payload = after_properties(data[end:])
    elif found.kind in (SUBACK, UNSUBACK):
        found.id, found.codes = int.from_bytes(data[:2]), list(after_properties(data[2:]))
    elif found.kind == DISCONNECT:
        found.reason = data[0]
        assert not after_properties(data[1:])
    elif found.kind != PINGRESP:
        assert version == 5 or len(data) == 2
        found.id, found.reason = int.from_bytes(data[:2]), int.from_bytes(data[2:3])
        assert not after_properties(data[3:])
    return found


class Raw:
    def __init__(self, port, version=5):
        self.version = version
        self.socket = socket.create_connection(("127.0.0.1", port), timeout=15)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.local_port = self.socket.getsockname()[1]
        self.connack = None
        self._input = self.socket.makefile("rb")
        self._ids = itertools.cycle(range(1, 65536))
        self._skipped = []

    def close(self):
        self._input.close()
        self.socket.close()

    def send(self, data):
        self.socket.sendall(data)

    def read(self):
        """The next packet, or None once the broker has hung up."""
        if self._skipped:
            return self._skipped.pop(0)
        try:
            head = self._input.read(2)
        except ConnectionResetError:
            return None
        if not head:
            return None
        while head[-1] > 127:
            head += self._input.read(1)
        length = sum((byte & 127) << 7 * place for place, byte in enumerate(head[1:]))
        return _decode(head[0], len(head) + length, self._input.read(length), self.version)

    def expect(self, kind):
        """The next packet of a kind. Those of other kinds are kept for later."""
        others = []
        while (found := self.read()) is not None and found.kind != kind:
            others.append(found)
        assert found is not None, f"the broker hung up after {others}"
        self._skipped[:0] = others
        return found

    def last_words(self):
        """All that comes before the broker hangs up."""
        return list(iter(self.read, None))

    def unsent(self):
        """What has come by the time that a ping is answered."""
        self.send(packet(0xC0))
        self.expect(PINGRESP)
        skipped, self._skipped = self._skipped, []
        return skipped

    def _properties(self, kind, given):
        return properties(kind, **given) if self.version == 5 else b""

    def publish_packet(self, topic, payload, qos=0, id=None, retain=False, dup=False, **given):
        packet_id = (next(self._ids) if id is None else id).to_bytes(2) if qos else b""
        content = string(topic) + packet_id + self._properties(PUBLISH, given) + payload
        return packet(0x30 | dup << 3 | qos << 1 | retain, content)

    def publish(self, topic, payload=b"x", qos=1, **options):
        """Goes through the whole exchange, and returns the PUBACK or PUBREC."""
        self.send(self.publish_packet(topic, payload, qos, **options))
        if qos == 0:
            return None
        answer = self.expect(PUBACK if qos == 1 else PUBREC)
        if qos == 2 and answer.reason < 0x80:
            self.ack(PUBREL, answer.id)
            assert self.expect(PUBCOMP).reason == 0
        return answer

    def ack(self, kind, packet_id, reason=b""):
        self.send(packet(kind << 4 | (2 if kind == PUBREL else 0), packet_id.to_bytes(2) + reason))

    def subscribe(self, *filters, options=1, **given):
        content = next(self._ids).to_bytes(2) + self._properties(PacketTypes.SUBSCRIBE, given)
        self.send(packet(0x82, content + b"".join(string(f) + bytes([options]) for f in filters)))
        return self.expect(SUBACK).codes

    def unsubscribe(self, *filters):
        content = next(self._ids).to_bytes(2) + self._properties(PacketTypes.UNSUBSCRIBE, {})
        self.send(packet(0xA2, content + b"".join(map(string, filters))))
        return self.expect(UNSUBACK).codes

    def receive(self):
        """The next message, acknowledged in full."""
        message = self.expect(PUBLISH)
        if message.qos:
            self.ack(PUBACK if message.qos == 1 else PUBREC, message.id)
        if message.qos == 2:
            assert self.expect(PUBREL).id == message.id
            self.ack(PUBCOMP, message.id)
        return message

    def receive_until(self, payload):
        """The messages before the one with this payload. It shows that nothing else is coming."""
        messages = []
        while (message := self.receive()).payload != payload:
            messages.append(message)
        return messages

    def disconnect(self, reason=0, **given):
        content = bytes([reason]) + properties(DISCONNECT, **given) if self.version == 5 else b""
        self.send(packet(0xE0, content))
        words = self.last_words()
        self.close()
        return words


def payloads(messages):
    return [message.payload for message in messages]


class Clients:
    """Connects raw clients to one broker. They are closed with the test."""

    def __init__(self, broker, stack):
        self.broker = broker
        self._stack = stack

    def socket(self, version=5, gateway=None):
        """A connection that has sent nothing yet, to any gateway or to the named one."""
        while True:
            client = Raw(self.broker.mqtt_port, version)
            self._stack.callback(client.close)
            if gateway is None or eventually(lambda c=client: self._gateway_of(c)) == gateway:
                return client
            client.close()

    def __call__(self, client_id=None, version=5, *, gateway=None, reason=0, **options):
        client = self.socket(version, gateway)
        client_id = unique("client") if client_id is None else client_id
        client.send(connect_packet(client_id, version, **options))
        client.connack = client.read()
        assert (client.connack.kind, client.connack.reason) == (CONNACK, reason), client.connack
        return client

    def lasting(self, client_id, version=5, **options):
        """A client that resumes its session, and leaves it behind."""
        expiry = {"SessionExpiryInterval": 3600} if version == 5 else {}
        return self(client_id, version, **{"clean": False} | expiry | options)

    def _gateway_of(self, client):
        for name, pid in self.broker.processes().items():
            if name.startswith("gateway"):
                connections = psutil.Process(pid).net_connections("tcp4")
                if any(each.raddr and each.raddr.port == client.local_port for each in connections):
                    return name
        return None
