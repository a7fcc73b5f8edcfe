"""Each protocol's way to and from the neutral form: the module `content` in its folder."""

import functools
import importlib
import logging
from typing import Any, Protocol, cast

from keepwhile.actors.model.messages import Messages
from keepwhile.actors.model.vocabulary import Encoding
from keepwhile.gateway.core.message import Message, added_headers

log = logging.getLogger(__name__)

_FOLDERS = {
    Encoding.AMQP091: "amqp091",
    Encoding.AMQP10: "amqp10",
    Encoding.MQTT: "mqtt",
    Encoding.STOMP: "stomp",
    Encoding.NATIVE: "zeromq",
}


class Content(Protocol):
    def decode(self, properties: bytes, body: bytes) -> Message: ...

    def encode(self, message: Message) -> tuple[bytes, bytes]:
        """Properties and body. Never fails: what the protocol cannot carry is left out."""


@functools.cache
def content(encoding: Encoding) -> Content:
    return cast(Content, importlib.import_module(f"keepwhile.gateway.{_FOLDERS[encoding]}.content"))


def decode(encoding: Encoding, properties: bytes, body: bytes) -> Message:
    try:
        return content(encoding).decode(properties, body)
    except Exception as error:
        # One publisher's message must not cost a consumer its connection.
        log.warning("a message's %s properties are unreadable: %r", encoding.name, error)
        return Message(body, headers={"x-unreadable-properties": properties})


def neutral(messages: Messages, index: int) -> Message:
    """One message, with what the broker has added to it."""
    message = decode(messages.encoding, messages.properties[index], messages.bodies[index])
    message.persistent = messages.persistent
    message.headers.pop("BCC", None)
    facts = messages.facts_at(index)
    if facts.deaths:
        message.ttl_ms = None
    message.headers.update(added_headers(facts))
    return message


def read_headers(encoding: int, properties: bytes, body: bytes) -> dict[str, Any]:
    """What exchanges may route on: the headers, and hashable properties behind a NUL."""
    message = decode(Encoding(encoding), properties, body)
    return message.headers | {
        "\0message_id": message.message_id,
        "\0correlation_id": message.correlation_id,
        "\0timestamp": message.timestamp_ms,
    }
