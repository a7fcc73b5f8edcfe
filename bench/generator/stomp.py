"""STOMP 1.2: SENDs with receipts, and one ACK per message.

A frame:  command LF | name:value LF ... | LF | body | NUL
"""

# Compiled by mypyc.

from collections.abc import Sequence
from typing import Final

from librt.strings import BytesWriter
from mypy_extensions import i64

from bench.generator.contents import Content
from bench.generator.endpoints import Consumer, Publisher, Template, unexpected
from bench.generator.ledger import Ledger
from bench.generator.link import Link

_LINE_FEED: Final = 10


def headers_and_body(content: Content) -> bytes:
    headers: dict[str, object] = {
        "persistent": "true" if content.persistent else None,
        "content-length": len(content.body),
        "amqp-message-id": content.message_id,
        "correlation-id": content.correlation_id,
        "content-type": content.content_type,
        "content-encoding": content.content_encoding,
        **content.headers,
    }
    lines = [f"{name}:{value}\n" for name, value in headers.items() if isinstance(value, str | int)]
    return "".join(lines).encode() + b"\n" + content.body + b"\0"


def _call(link: Link, request: str, answer: bytes) -> None:
    link.send_all(request.encode() + b"\n\n\0")
    frame = link.take_through(b"\0").lstrip(b"\n")
    if not frame.startswith(answer):
        raise unexpected(frame)


def _connect(port: int) -> Link:
    link = Link(port)
    request = "CONNECT\naccept-version:1.2\nhost:/\nlogin:guest\npasscode:guest\nheart-beat:0,0"
    _call(link, request, b"CONNECTED")
    return link


def _header(data: bytes, start: i64, end: i64, opening: bytes) -> bytes:
    found: i64 = data.find(opening, start, end)
    if found < 0:
        raise unexpected(data[start:])
    found += len(opening)
    return data[found : data.find(b"\n", found)]


class StompPublisher(Publisher):
    def __init__(
        self,
        link: Link,
        queue: str,
        templates: list[Template],
        window: int,
        first: int,
        stride: int,
    ) -> None:
        super().__init__(link, templates, window, first, stride)
        self._head = f"SEND\ndestination:/amq/queue/{queue}\nreceipt:".encode()

    def write_head(self, out: BytesWriter, stamp: bytes, content_bytes: i64) -> None:
        out.write(self._head)
        out.write(b"%x\n" % self.sent)

    def digest(self, data: bytes) -> i64:
        end = data.rfind(b"\0") + 1
        receipts = data.count(b"RECEIPT\n", 0, end)
        if receipts != data.count(b"\0", 0, end):
            raise unexpected(data[max(data.find(b"ERROR"), 0) :])
        self.confirmed += receipts
        return end


class StompConsumer(Consumer):
    def take(self, data: bytes, start: i64, answers: BytesWriter) -> i64:
        if data[start] == _LINE_FEED:
            return start + 1
        body: i64 = data.find(b"\n\n", start) + 2
        if body == 1:
            return start
        if not data.startswith(b"MESSAGE\n", start):
            raise unexpected(data[start:])
        end = body + int(_header(data, start, body, b"\ncontent-length:"))
        if end >= len(data):
            return start
        self.accept(data, start, body, end)
        answers.write(b"ACK\nid:")
        answers.write(_header(data, start, body, b"\nack:"))
        answers.write(b"\n\n\0")
        return end + 1


def publishers(
    port: int, queues: Sequence[str], contents: Sequence[Content], window: int
) -> list[Publisher]:
    """One for each item of `queues`. Its index there is its lane."""
    templates = [Template(headers_and_body(content)) for content in contents]
    return [
        StompPublisher(_connect(port), queue, templates, window, lane, len(queues))
        for lane, queue in enumerate(queues)
    ]


def consumer(port: int, queue: str, ledger: Ledger, prefetch: int) -> Consumer:
    link = _connect(port)
    request = f"SUBSCRIBE\nid:0\ndestination:/amq/queue/{queue}\nack:client-individual\n"
    _call(link, request + f"prefetch-count:{prefetch}\nreceipt:0", b"RECEIPT")
    return StompConsumer(link, ledger)
