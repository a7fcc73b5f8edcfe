"""STOMP's stored form, and its way to and from the neutral one.

Properties are header lines, each behind a line feed and escaped as in STOMP 1.2, without those
in `FRAME_HEADERS`.
"""

# Compiled by mypyc.

import json
from datetime import datetime
from typing import Any, Final

from librt.strings import BytesWriter

from keepwhile.actors.model.vocabulary import Refused
from keepwhile.gateway.core.addresses import escape_v1, parse_destination
from keepwhile.gateway.core.message import AMQP_BODY_CONTENT_TYPE, TOPIC_EXCHANGE, Message
from keepwhile.gateway.stomp.wire import Headers, escape, unescape, whole_number, write_header

# These describe one frame, not the message, and the broker writes its own.
FRAME_HEADERS: Final = frozenset(
    b"ack content-length destination message-id persistent receipt redelivered subscription"
    b" transaction".split()
)


def read(properties: bytes) -> dict[str, str]:
    headers: dict[str, str] = {}
    for line in properties.decode().split("\n")[1:]:
        name, _, value = line.partition(":")
        headers.setdefault(unescape(name), unescape(value))
    return headers


def write(headers: Headers) -> bytes:
    out = BytesWriter()
    for name, value in headers.items():
        if name not in FRAME_HEADERS:
            write_header(out, name, value)
    return out.getvalue()


def decode(properties: bytes, body: bytes) -> Message:
    headers = read(properties)
    message = Message(body, headers=headers)
    priority = _number(headers.pop("priority", None))
    message.priority = None if priority is None else min(priority, 255)
    message.ttl_ms = _number(headers.pop("expiration", None))
    message.message_id = headers.pop("amqp-message-id", None)
    message.correlation_id = headers.pop("correlation-id", None)
    message.content_type = headers.pop("content-type", None)
    message.content_encoding = headers.pop("content-encoding", None)
    message.type = headers.pop("type", None)
    message.app_id = headers.pop("app-id", None)
    message.user_id = headers.pop("user-id", None)
    seconds = _number(headers.get("timestamp"))
    if seconds is not None and seconds * 1000 < 1 << 63:
        message.timestamp_ms = seconds * 1000
        del headers["timestamp"]
    if (reply_to := headers.pop("reply-to", None)) is not None:
        _read_reply_to(reply_to, message)
    return message


def _number(text: str | None) -> int | None:
    return None if text is None else whole_number(text.encode())


def _read_reply_to(text: str, message: Message) -> None:
    try:
        address = parse_destination(text)
    except Refused:
        message.reply_to = text
        return
    if address.exchange == TOPIC_EXCHANGE:
        message.reply_topic = address.key.replace(".", "/")
    else:
        message.reply_to = text if address.exchange else address.key


def encode(message: Message) -> tuple[bytes, bytes]:
    headers = as_headers(message.headers)
    # Only the property was checked against the publisher's login, so no header may pose as it.
    headers.pop(b"user-id", None)
    opaque, timestamp_ms = message.body_kind == "amqp", message.timestamp_ms
    _put(headers, b"content-type", AMQP_BODY_CONTENT_TYPE if opaque else message.content_type)
    _put(headers, b"content-encoding", message.content_encoding)
    _put(headers, b"priority", message.priority)
    _put(headers, b"expiration", message.ttl_ms)
    _put(headers, b"amqp-message-id", message.message_id)
    _put(headers, b"correlation-id", message.correlation_id)
    _put(headers, b"reply-to", _reply_to(message))
    _put(headers, b"timestamp", None if timestamp_ms is None else timestamp_ms // 1000)
    _put(headers, b"type", message.type)
    _put(headers, b"app-id", message.app_id)
    _put(headers, b"user-id", message.user_id)
    return write(headers), message.body


def _reply_to(message: Message) -> str | None:
    if queue := message.reply_to:
        return queue if queue.startswith("/") else f"/reply-queue/{escape_v1(queue)}"
    return "/topic/" + message.reply_topic.replace("/", ".") if message.reply_topic else None


def as_headers(values: dict[Any, Any]) -> Headers:
    headers: Headers = {}
    for name, value in values.items():
        if isinstance(name, str) and name and "\0" not in name:
            _put(headers, escape(name), value)
    return headers


def _put(headers: Headers, name: bytes, value: object) -> None:
    """Leaves out nulls, and what is not text: bytes that are not UTF-8, and anything with NUL."""
    text = value if value is None or isinstance(value, str) else _text(value)
    if text is not None and "\0" not in text:
        headers[name] = escape(text)


def _text(value: object) -> str | None:
    try:
        if isinstance(value, (bytes, bytearray)):
            return value.decode()
        if isinstance(value, bool):
            return "true" if value else "false"
        return _to_json(value) if isinstance(value, (list, dict)) else str(_nested(value))
    except (ValueError, OverflowError):
        return None


def _nested(value: object) -> int | str:
    if isinstance(value, datetime):
        return int(value.timestamp())
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


_to_json: Final = json.JSONEncoder(separators=(",", ":"), default=_nested, skipkeys=True).encode
