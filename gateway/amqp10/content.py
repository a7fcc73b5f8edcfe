"""To and from the neutral form. docs/amqp-1-0.md has the table."""

from typing import Any
from uuid import UUID

from keepwhile.actors.model.vocabulary import Refused
from keepwhile.gateway.amqp10 import codec, sections
from keepwhile.gateway.amqp10.composites import (
    SERIAL_MASK,
    Header,
    MessageId,
    Properties,
    encoded,
)
from keepwhile.gateway.amqp10.values import Symbol, plain
from keepwhile.gateway.core import addresses
from keepwhile.gateway.core.message import AMQP_BODY_TYPE, TOPIC_EXCHANGE, Message

_TYPE_ANNOTATION = "x-basic-type"


def decode(properties: bytes, body: bytes) -> Message:
    head = sections.read_head(properties, len(properties) + len(body))
    fields = head.properties
    headers = {str(key): plain(value) for key, value in head.application.items()}
    for key, value in head.annotations.items():
        if isinstance(key, str) and key.startswith("x-"):
            headers[str(key)] = plain(value)
    message = Message(
        body,
        headers=headers,
        persistent=head.header.durable,
        priority=plain(head.header.priority),
        ttl_ms=plain(head.header.ttl),
        message_id=_neutral_id(fields.message_id),
        correlation_id=_neutral_id(fields.correlation_id),
        content_type=plain(fields.content_type),
        content_encoding=plain(fields.content_encoding),
        timestamp_ms=None if fields.creation_time is None else int(fields.creation_time),
        app_id=plain(fields.group_id),
        user_id=fields.user_id.decode(errors="replace") if fields.user_id else None,
    )
    if isinstance(headers.get(_TYPE_ANNOTATION), str):
        message.type = headers.pop(_TYPE_ANNOTATION)
    if fields.reply_to:
        message.reply_to, message.reply_topic = _neutral_reply(str(fields.reply_to))
    if head.kind == "text":
        message.body_kind = "text"
    elif head.kind == "binary":
        message.body, message.body_kind = properties[head.end :] + body, "amqp"
    elif head.kind == "sections":
        parts = [part for part in sections.read_body(body) if part[0] != sections.FOOTER]
        if len(parts) == 1 and parts[0][0] == sections.DATA:
            message.body = parts[0][1]
        elif parts in ([], [(sections.VALUE, None)]):
            message.body = b""
        else:
            message.body_kind = "amqp"
    return message


def _neutral_id(value: MessageId | None) -> str | bytes | None:
    if value is None or isinstance(value, bytes):
        return value and bytes(value)
    return value.urn if isinstance(value, UUID) else str(value)


def _neutral_reply(address: str) -> tuple[str | None, str | None]:
    try:
        parsed = addresses.parse_v2(address)
    except Refused:
        return address, None
    if parsed.exchange == TOPIC_EXCHANGE and parsed.key:
        return None, parsed.key.replace(".", "/")
    return parsed.queue or address, None


def encode(message: Message) -> tuple[bytes, bytes]:
    annotations: dict[Any, Any] = {}
    application: dict[str, Any] = {}
    for key, value in message.headers.items():
        if key.startswith("x-") and key.isascii():
            annotations[Symbol(key)] = value
        elif not isinstance(value, list | dict):
            application[key] = value
    body_is_encoded = (
        message.body_kind == "amqp" or message.type == AMQP_BODY_TYPE
    ) and _holds_sections(message.body)
    if message.type is not None and not (body_is_encoded and message.type == AMQP_BODY_TYPE):
        annotations[Symbol(_TYPE_ANNOTATION)] = message.type
    header = Header(
        message.persistent, _clamped(message.priority, 255), _clamped(message.ttl_ms, SERIAL_MASK)
    )
    parts: list[bytes] = [encoded(header)]
    if annotations:
        parts += (b"\0\x53\x72", codec.encode(annotations))
    parts.append(encoded(_properties(message)))
    if application:
        parts += (b"\0\x53\x74", codec.encode(application))
    if message.body_kind == "text":
        parts += (b"\0\x53\x77", codec.size_prefix(0xA1, len(message.body)))
    elif not body_is_encoded:
        parts += (b"\0\x53\x75", codec.size_prefix(0xA0, len(message.body)))
    return b"".join(parts), message.body


def _properties(message: Message) -> Properties:
    reply_to = None
    if message.reply_to:
        is_address = message.reply_to.startswith(("/queues/", "/exchanges/"))
        reply_to = message.reply_to if is_address else addresses.queue_address(message.reply_to)
    elif message.reply_topic:
        key = addresses.escape(message.reply_topic.replace("/", "."))
        reply_to = f"/exchanges/{TOPIC_EXCHANGE}/{key}"
    created = message.timestamp_ms
    return Properties(
        message_id=_own_id(message.message_id),
        user_id=None if message.user_id is None else message.user_id.encode(errors="replace"),
        reply_to=reply_to,
        correlation_id=_own_id(message.correlation_id),
        content_type=_ascii(message.content_type),
        content_encoding=_ascii(message.content_encoding),
        creation_time=created if created is not None and abs(created) < 1 << 63 else None,
        group_id=message.app_id,
    )


def _holds_sections(body: bytes) -> bool:
    try:
        return bool(sections.read_body(body))
    except Refused:
        return False


def _clamped(number: int | None, most: int) -> int | None:
    return None if number is None else min(max(number, 0), most)


def _ascii(text: str | None) -> str | None:
    return text if text is not None and text.isascii() else None


def _own_id(value: str | bytes | None) -> MessageId | None:
    if isinstance(value, str) and value.startswith("urn:uuid:"):
        try:
            if (parsed := UUID(value)).urn == value:
                return parsed
        except ValueError:
            pass
    return value
