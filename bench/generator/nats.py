"""NATS JetStream: acknowledged publishes to a file stream, and one ack per message."""

# Compiled by mypyc.

import json
from collections.abc import Sequence
from typing import Any

from librt.strings import BytesWriter
from mypy_extensions import i64

from bench.errors import BenchError
from bench.generator.contents import Content
from bench.generator.endpoints import Consumer, Publisher, Template, unexpected
from bench.generator.ledger import Ledger
from bench.generator.link import Link


def _connect(port: int, inbox: str) -> Link:
    link = Link(port)
    link.take_through(b"\r\n")
    link.send_all(f'CONNECT {{"verbose":false}}\r\nSUB {inbox} 1\r\nPING\r\n'.encode())
    link.take_through(b"PONG\r\n")
    return link


def request(port: int, subject: str, payload: dict[str, Any] | None = None) -> None:
    link = _connect(port, "answer")
    try:
        text = json.dumps(payload) if payload else ""
        link.send_all(f"PUB $JS.API.{subject} answer {len(text)}\r\n{text}\r\n".encode())
        link.take_through(b"MSG answer")
        link.take_through(b"\r\n")
        answer = json.loads(link.take_through(b"\r\n"))
    finally:
        link.close()
    if "error" in answer:
        raise BenchError(f"NATS answered {answer['error']}")


class NatsPublisher(Publisher):
    def __init__(self, port: int, stream: str, contents: Sequence[Content], window: int) -> None:
        templates = [Template(b"%d\r\n%b\r\n" % (len(each.body), each.body)) for each in contents]
        super().__init__(_connect(port, "stored"), templates, window, 0, 1)
        self._head = f"PUB {stream} stored ".encode()

    def write_head(self, out: BytesWriter, stamp: bytes, content_bytes: i64) -> None:
        out.write(self._head)

    def digest(self, data: bytes) -> i64:
        end = data.rfind(b"\n") + 1
        if data.find(b'"error"', 0, end) >= 0 or data.find(b"-ERR", 0, end) >= 0:
            raise BenchError(f"NATS refused a publish: {data[-300:]!r}")
        if data.find(b"PING\r\n", 0, end) >= 0:
            self.send(b"PONG\r\n")
        self.confirmed += data.count(b'"seq":', 0, end)
        return end


class NatsConsumer(Consumer):
    def __init__(self, port: int, stream: str, ledger: Ledger, prefetch: int) -> None:
        super().__init__(_connect(port, "deliveries"), ledger)
        config = {
            "durable_name": "bench",
            "deliver_subject": "deliveries",
            "ack_policy": "explicit",
            "max_ack_pending": prefetch,
        }
        subject = f"CONSUMER.DURABLE.CREATE.{stream}.bench"
        request(port, subject, {"stream_name": stream, "config": config})

    def take(self, data: bytes, start: i64, answers: BytesWriter) -> i64:
        body: i64 = data.find(b"\r\n", start) + 2
        if body == 1:
            return start
        words = data[start:body].split()
        if words[0] == b"PING":
            answers.write(b"PONG\r\n")
        if words[0] in (b"PING", b"INFO"):
            return body
        if words[0] != b"MSG":
            raise unexpected(data[start:body])
        end = body + int(words[-1])
        if end + 2 > len(data):
            return start
        self.accept(data, start, body, end)
        answers.write(b"PUB ")
        answers.write(words[-2])
        answers.write(b" 0\r\n\r\n")
        return end + 2
