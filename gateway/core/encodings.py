"""The way to and from the neutral form. `gateway/contents.py` hands it each protocol's codec."""

# Compiled by mypyc.

import logging
from collections.abc import Callable
from typing import Any, Final

from keepwhile.actors.model.messages import Messages
from keepwhile.actors.model.vocabulary import Encoding
from keepwhile.gateway.core.message import Message, added_headers

log = logging.getLogger(__name__)


class Content:
    """`encode` gives properties and body, and leaves out what its protocol cannot carry."""

    def __init__(
        self,
        decode: Callable[[bytes, bytes], Message],
        encode: Callable[[Message], tuple[bytes, bytes]],
    ) -> None:
        self.decode = decode
        self.encode = encode


_CONTENTS: Final[dict[int, Content]] = {}


def register(encoding: Encoding, codec: Content) -> None:
    _CONTENTS[encoding] = codec


def content(encoding: Encoding) -> Content:
    return _CONTENTS[encoding]


def decode(encoding: Encoding, properties: bytes, body: bytes) -> Message:
    codec = content(encoding)
    try:
        return codec.decode(properties, body)
    except Exception as error:
        # One publisher's message must not cost a consumer its connection.
        log.warning("a message's %s properties are unreadable: %r", encoding.name, error)
        return Message(body, headers={"x-unreadable-properties": properties})


def neutral(messages: Messages, index: int) -> Message:
    """One message, with what the broker has added to it."""
    message = decode(messages.encoding, messages.properties[index], messages.bodies[index])
    message.persistent = messages.persistent
    if "BCC" in message.headers:
        del message.headers["BCC"]
    facts = None if messages.facts is None else messages.facts[index]
    if facts is not None and (facts.deaths or facts.annotations):
        message.headers.update(added_headers(facts))
        if facts.deaths:
            message.ttl_ms = None
    return message


def read_headers(encoding: int, properties: bytes, body: bytes) -> dict[str, Any]:
    """What exchanges may route on: the headers, and hashable properties behind a NUL."""
    message = decode(Encoding(encoding), properties, body)
    return message.headers | {
        "\0message_id": message.message_id,
        "\0correlation_id": message.correlation_id,
        "\0timestamp": message.timestamp_ms,
    }
