"""To and from the neutral form, for messages that cross protocols."""

# Compiled by mypyc.

from typing import Any, Final

from keepwhile.gateway.amqp091 import properties as basic
from keepwhile.gateway.amqp091 import tables
from keepwhile.gateway.core.message import AMQP_BODY_TYPE, Message

_REPLY_TOPIC: Final = "x-reply-to-topic"
_TIMESTAMP_MS_MAX: Final = (1 << 63) - 1


def decode(properties: bytes, body: bytes) -> Message:
    message = Message(body)
    for flag, raw in basic.split(properties).items():
        if flag == basic.CONTENT_TYPE:
            message.content_type = raw.decode()
        elif flag == basic.CONTENT_ENCODING:
            message.content_encoding = raw.decode()
        elif flag == basic.HEADERS:
            message.headers = headers = tables.read_table(raw, 0, len(raw))
            if isinstance(headers.get(_REPLY_TOPIC), str):
                message.reply_topic = headers.pop(_REPLY_TOPIC).replace(".", "/")
        elif flag == basic.DELIVERY_MODE:
            message.persistent = raw[0] == basic.PERSISTENT
        elif flag == basic.PRIORITY:
            message.priority = raw[0]
        elif flag == basic.CORRELATION_ID:
            message.correlation_id = tables.text_or_bytes(raw)
        elif flag == basic.REPLY_TO:
            message.reply_to = raw.decode()
        elif flag == basic.EXPIRATION:
            message.ttl_ms = int(raw)
        elif flag == basic.MESSAGE_ID:
            message.message_id = tables.text_or_bytes(raw)
        elif flag == basic.TIMESTAMP:
            message.timestamp_ms = min(int.from_bytes(raw) * 1000, _TIMESTAMP_MS_MAX)
        elif flag == basic.TYPE:
            message.type = raw.decode()
            if message.type == AMQP_BODY_TYPE:
                message.body_kind = "amqp"
        elif flag == basic.USER_ID:
            message.user_id = raw.decode()
        elif flag == basic.APP_ID:
            message.app_id = raw.decode()
    return message


def encode(message: Message) -> tuple[bytes, bytes]:
    fields: basic.Fields = {basic.DELIVERY_MODE: b"\2" if message.persistent else b"\1"}
    headers = message.headers.copy()
    _put_text(fields, basic.CONTENT_TYPE, message.content_type)
    _put_text(fields, basic.CONTENT_ENCODING, message.content_encoding)
    _put_text(fields, basic.REPLY_TO, message.reply_to)
    _put_text(fields, basic.TYPE, AMQP_BODY_TYPE if message.body_kind == "amqp" else message.type)
    _put_text(fields, basic.USER_ID, message.user_id)
    _put_text(fields, basic.APP_ID, message.app_id)
    _put_id(fields, basic.MESSAGE_ID, message.message_id, headers, "x-message-id")
    _put_id(fields, basic.CORRELATION_ID, message.correlation_id, headers, "x-correlation-id")
    if message.priority is not None:
        fields[basic.PRIORITY] = min(max(message.priority, 0), 255).to_bytes(1, "big")
    if message.ttl_ms is not None:
        fields[basic.EXPIRATION] = str(message.ttl_ms).encode()
    if message.timestamp_ms is not None and 0 <= message.timestamp_ms <= _TIMESTAMP_MS_MAX:
        fields[basic.TIMESTAMP] = (message.timestamp_ms // 1000).to_bytes(8, "big")
    if message.reply_topic is not None:
        headers[_REPLY_TOPIC] = message.reply_topic.replace("/", ".")
    if headers:
        fields[basic.HEADERS] = tables.encode_table(headers)
    return basic.join(fields), message.body


def _put_text(fields: basic.Fields, flag: int, text: str | None) -> None:
    """Text that is too long for its property is left out."""
    if text is not None:
        raw = text.encode("utf-8", "replace")
        if len(raw) <= tables.SHORT_STRING_BYTES_MAX:
            fields[flag] = raw


def _put_id(
    fields: basic.Fields, flag: int, value: str | bytes | None, headers: dict[str, Any], name: str
) -> None:
    """An id that is binary, or too long for its property, travels in the header `name`."""
    if isinstance(value, bytes):
        value = tables.text_or_bytes(value)
    if isinstance(value, str):
        _put_text(fields, flag, value)
    if value is not None and flag not in fields:
        headers[name] = value
