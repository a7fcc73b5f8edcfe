"""STOMP's stored form, and its way to and from the neutral one.

Properties are header lines, each behind a line feed and escaped as in STOMP 1.2, without those
in `FRAME_HEADERS`.
"""

import json
from datetime import datetime
from typing import Any

from keepwhile.actors.model.vocabulary import Refused
from keepwhile.gateway.core.addresses import escape_v1, parse_destination
from keepwhile.gateway.core.message import AMQP_BODY_CONTENT_TYPE, TOPIC_EXCHANGE, Message
from keepwhile.gateway.stomp import frames

# These describe one frame, not the message, and the broker writes its own.
FRAME_HEADERS = frozenset(
    {
        "ack",
        "content-length",
        "destination",
        "message-id",
        "persistent",
        "receipt",
        "redelivered",
        "subscription",
        "transaction",
    }
)


def read(properties: bytes) -> dict[str, str]:
    return frames.read_headers(properties.decode().split("\n")[1:], b"\\" in properties)


def write(headers: dict[str, str], version: frames.Version = "1.2") -> bytes:
    kept = (header for header in headers.items() if header[0] not in FRAME_HEADERS)
    return frames.header_lines(kept, version)


def decode(properties: bytes, body: bytes) -> Message:
    headers = read(properties)
    take = headers.pop
    message = Message(
        body,
        headers=headers,
        priority=_take_number(headers, "priority"),
        ttl_ms=_take_number(headers, "expiration"),
        message_id=take("amqp-message-id", None),
        correlation_id=take("correlation-id", None),
        content_type=take("content-type", None),
        content_encoding=take("content-encoding", None),
        type=take("type", None),
        app_id=take("app-id", None),
        user_id=take("user-id", None),
    )
    if message.priority is not None:
        message.priority = min(message.priority, 255)
    seconds = frames.whole_number(headers.get("timestamp", ""))
    if seconds is not None and seconds * 1000 < 1 << 63:
        message.timestamp_ms = seconds * 1000
        del headers["timestamp"]
    if "reply-to" in headers:
        _read_reply_to(take("reply-to"), message)
    return message


def _take_number(headers: dict[str, str], name: str) -> int | None:
    return frames.whole_number(headers.pop(name)) if name in headers else None


def _read_reply_to(text: str, message: Message) -> None:
    try:
        destination = parse_destination(text)
    except Refused:
        message.reply_to = text
        return
    if not destination.exchange:
        message.reply_to = destination.key
    elif destination.exchange == TOPIC_EXCHANGE:
        message.reply_topic = destination.key.replace(".", "/")
    else:
        message.reply_to = text


def encode(message: Message) -> tuple[bytes, bytes]:
    seconds = None if message.timestamp_ms is None else message.timestamp_ms // 1000
    properties = {
        "content-type": AMQP_BODY_CONTENT_TYPE
        if message.body_kind == "amqp"
        else message.content_type,
        "content-encoding": message.content_encoding,
        "priority": message.priority,
        "expiration": message.ttl_ms,
        "amqp-message-id": message.message_id,
        "correlation-id": message.correlation_id,
        "reply-to": _reply_to(message),
        "timestamp": seconds,
        "type": message.type,
        "app-id": message.app_id,
        "user-id": message.user_id,
    }
    # Only the property was checked against the publisher's login, so no header may pose as it.
    headers = {name: value for name, value in message.headers.items() if name != "user-id"}
    return write(as_text(headers) | as_text(properties)), message.body


def _reply_to(message: Message) -> str | None:
    if message.reply_to:
        is_destination = message.reply_to.startswith("/")
        return message.reply_to if is_destination else f"/reply-queue/{escape_v1(message.reply_to)}"
    if message.reply_topic:
        return "/topic/" + message.reply_topic.replace("/", ".")
    return None


def as_text(values: dict[str, Any]) -> dict[str, str]:
    """Leaves out nulls, and what is not text: bytes that are not UTF-8, and anything with NUL."""
    headers = {}
    for name, value in values.items():
        text = value if isinstance(value, str) else _text(value)
        if text is not None and isinstance(name, str) and name and "\0" not in name + text:
            headers[name] = text
    return headers


def _text(value: Any) -> str | None:
    try:
        if value is None:
            return None
        if isinstance(value, bytes | bytearray):
            return value.decode()
        if isinstance(value, bool | list | dict):
            return json.dumps(value, separators=(",", ":"), default=_nested, skipkeys=True)
        return str(_nested(value))
    except (ValueError, OverflowError):
        return None


def _nested(value: Any) -> int | str:
    if isinstance(value, datetime):
        return int(value.timestamp())
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
