"""MQTT 3.1.1 or 5 with clean sessions, at QoS 0 or 1.

A packet:   type and flags (1) | remaining length (1 to 4, seven bits each) | the rest
A PUBLISH:  ... | topic's length (2) | topic | packet id (2, at QoS 1) | properties (in 5) | body
"""

# Compiled by mypyc.

import struct
from collections.abc import Sequence
from typing import Final

from librt.strings import BytesWriter
from mypy_extensions import i64, u8

from bench.generator.contents import Content
from bench.generator.endpoints import Consumer, Publisher, Template, unexpected
from bench.generator.ledger import Ledger
from bench.generator.link import Link

CONNECT: Final = 0x10
CONNACK: Final = 0x20
PUBLISH: Final = 0x30
PUBACK: Final = 0x40
SUBSCRIBE: Final = 0x82
SUBACK: Final = 0x90
_RECEIVE_MAXIMUM: Final = 2000


def _write_length(out: BytesWriter, size: i64) -> None:
    while size > 127:
        out.append(u8(size & 127 | 128))
        size >>= 7
    out.append(u8(size))


def packet(kind: int, rest: bytes) -> bytes:
    out = BytesWriter()
    out.append(kind)
    _write_length(out, len(rest))
    return out.getvalue() + rest


def string(text: str) -> bytes:
    return struct.pack(">H", len(text.encode())) + text.encode()


def _sized(data: bytes, start: i64) -> tuple[i64, i64]:
    """The span of what follows the length at `start`. It ends at 0 if it is incomplete."""
    size: i64 = 0
    shift: i64 = 0
    while start < len(data):
        byte: i64 = data[start]
        size |= (byte & 127) << shift
        shift += 7
        start += 1
        if byte < 128:
            return start, start + size if start + size <= len(data) else 0
    return 0, 0


def expect(link: Link, kind: int) -> bytes:
    """Read one packet of this kind, and return what follows its length."""
    while not _sized(bytes(link.unread), 1)[1]:
        link.read()
    rest, end = _sized(bytes(link.unread), 1)
    data = link.take(end)
    if data[0] != kind:
        raise unexpected(data)
    return data[rest:]


class MqttPublisher(Publisher):
    """It uses its topics in turn."""

    def __init__(
        self,
        link: Link,
        topics: Sequence[str],
        qos: int,
        templates: list[Template],
        window: int,
        first: int,
        stride: int,
    ) -> None:
        super().__init__(link, templates, window, first, stride)
        self._topics = [string(topic) for topic in topics]
        self._qos: i64 = qos

    def write_head(self, out: BytesWriter, stamp: bytes, content_bytes: i64) -> None:
        topic = self._topics[self.sent % len(self._topics)]
        out.append(u8(PUBLISH | self._qos << 1))
        _write_length(out, len(topic) + 2 * self._qos + content_bytes)
        out.write(topic)
        if self._qos:
            packet_id = self.sent % 65535 + 1
            out.append(u8(packet_id >> 8))
            out.append(u8(packet_id & 255))
        else:
            self.confirmed += 1

    def digest(self, data: bytes) -> i64:
        start: i64 = 0
        while True:
            rest, end = _sized(data, start + 1)
            if not end:
                return start
            if data[start] != PUBACK or (end > rest + 2 and data[rest + 2] != 0):
                raise unexpected(data[start:end])
            self.confirmed += 1
            start = end


class MqttConsumer(Consumer):
    def __init__(self, link: Link, ledger: Ledger, qos: int, has_properties: bool) -> None:
        super().__init__(link, ledger)
        self._qos: i64 = qos
        self._has_properties = has_properties

    def take(self, data: bytes, start: i64, answers: BytesWriter) -> i64:
        topic, end = _sized(data, start + 1)
        if not end:
            return start
        if data[start] != PUBLISH | self._qos << 1:
            raise unexpected(data[start:end])
        packet_id = topic + 2 + (data[topic] << 8 | data[topic + 1])
        body = packet_id + 2 * self._qos
        if self._has_properties:
            body = _sized(data, body)[1]
        self.accept(data, start, body, end)
        if self._qos:
            answers.append(PUBACK)
            answers.append(2)
            answers.append(u8(data[packet_id]))
            answers.append(u8(data[packet_id + 1]))
        return end


class MqttClients:
    """Connects clients one after another, each with an id of its own that starts with `name`."""

    def __init__(self, port: int, name: str, qos: int = 1, version_5: bool = False) -> None:
        self._port = port
        self._name = name
        self._qos = qos
        self._version_5 = version_5
        self._no_properties = b"\0" if version_5 else b""
        self._count = 0

    def connect(self) -> Link:
        self._count += 1
        with_login_and_clean_start, no_keep_alive = 0xC2, 0
        level = 5 if self._version_5 else 4
        options = struct.pack(">BBH", level, with_login_and_clean_start, no_keep_alive)
        if self._version_5:
            options += struct.pack(">BBH", 3, 0x21, _RECEIVE_MAXIMUM)
        names = string(f"{self._name}-{self._count}") + string("guest") * 2
        link = Link(self._port)
        link.send_all(packet(CONNECT, string("MQTT") + options + names))
        answer = expect(link, CONNACK)
        if answer[1]:
            raise unexpected(answer)
        return link

    def subscribed(self, topic_filter: str) -> Link:
        link = self.connect()
        request = b"\0\x01" + self._no_properties + string(topic_filter) + bytes([self._qos])
        link.send_all(packet(SUBSCRIBE, request))
        answer = expect(link, SUBACK)
        if answer[-1] != self._qos:
            raise unexpected(answer)
        return link

    def consumer(self, topic_filter: str, ledger: Ledger) -> Consumer:
        return MqttConsumer(self.subscribed(topic_filter), ledger, self._qos, self._version_5)

    def publishers(
        self, topics: Sequence[Sequence[str]], contents: Sequence[Content], window: int
    ) -> list[Publisher]:
        """One for each list of topics. Its index is its lane."""
        templates = [Template(self._no_properties + content.body) for content in contents]
        return [
            MqttPublisher(self.connect(), own, self._qos, templates, window, lane, len(topics))
            for lane, own in enumerate(topics)
        ]
