"""Destinations, and the headers that describe the queue behind one. Both are RabbitMQ's."""

import base64
import hashlib
from typing import Any, Literal, NamedTuple

import msgspec

from keepwhile.actors.model.messages import KEY_BYTES_MAX, make_route, split_route
from keepwhile.actors.model.policy import TOPIC_KEYS, TopicPolicy
from keepwhile.actors.model.vocabulary import Code, Refused
from keepwhile.gateway.core.message import TOPIC_EXCHANGE
from keepwhile.gateway.stomp.frames import Frame

TEMP_QUEUE = "/temp-queue/"

Kind = Literal["queue", "existing", "exchange"]

_FORMS = "/queue/NAME, /amq/queue/NAME, /topic/KEY or /exchange/NAME/KEY"
_QUEUE_FLAGS = ("durable", "auto-delete", "exclusive")
# A consumer's timeout is its own, so that it does not make the queue inequivalent.
_POLICY_HEADERS = frozenset(f"x-{key}" for key in TOPIC_KEYS - {"consumer-timeout"})
_SIZE_HINTS = ("x-stream-max-segment-size-bytes", "x-stream-filter-size-bytes")


class Destination(NamedTuple):
    kind: Kind  # A "queue" is created on demand; an "existing" one is not.
    exchange: str
    key: str  # Or the queue's name.

    @property
    def route(self) -> bytes:
        return make_route(self.exchange.encode(), self.key.encode())


def parse_destination(text: str) -> Destination:
    parts = [part.replace("%2F", "/") for part in text.split("/", 5)]
    match parts:
        case [name] | ["", "queue", name] if name:
            found = Destination("queue", "", name)
        case ["", "amq", "queue", name] | ["", "reply-queue", name] if name:
            found = Destination("existing", "", name)
        case ["", "topic", key] if key:
            found = Destination("exchange", TOPIC_EXCHANGE, key)
        case ["", "exchange", name] if name:
            found = Destination("exchange", name, "")
        case ["", "exchange", name, key] if name:
            found = Destination("exchange", name, key)
        case ["", "temp-queue", *_]:
            raise Refused(Code.INVALID, f"{TEMP_QUEUE}NAME is valid only in a reply-to header")
        case _:
            problem = f"use {_FORMS}, with %2F for a / in a name"
            raise Refused(Code.INVALID, f"'{text[:300]}' is not a valid destination: {problem}")
    if max(len(found.exchange.encode()), len(found.key.encode())) > KEY_BYTES_MAX:
        raise Refused(Code.INVALID, f"a name in a destination exceeds {KEY_BYTES_MAX} bytes")
    return found


def quoted(name: str) -> str:
    return name.replace("/", "%2F")


def destination_of(route: bytes) -> str:
    """Where a message was sent, as a MESSAGE frame says it."""
    exchange, key = (quoted(part.decode(errors="replace")) for part in split_route(route))
    if not exchange:
        return f"/queue/{key}"
    if exchange == TOPIC_EXCHANGE and key:
        return f"/topic/{key}"
    return f"/exchange/{exchange}/{key}" if key else f"/exchange/{exchange}"


def queue_arguments(frame: Frame) -> dict[str, Any]:
    """Headers are text, so each gets its argument's type. The store refuses what has none."""
    arguments: dict[str, Any] = {}
    for name, text in frame.headers.items():
        if name == "x-queue-type":
            arguments[name] = text
        elif name in _SIZE_HINTS:
            arguments[name] = frame.number(name)
        elif name == "x-replicate-to":
            arguments[name] = text.split(",")
        elif name in _POLICY_HEADERS:
            arguments[name] = _typed(name[2:], text)
    return arguments


def _typed(key: str, text: str) -> Any:
    try:
        policy = msgspec.convert({key: text}, TopicPolicy, strict=False)
    except msgspec.ValidationError:
        return text
    value = getattr(policy, key.replace("-", "_"))
    return text if value is None else value


def describes_queue(frame: Frame) -> bool:
    return any(flag in frame.headers for flag in _QUEUE_FLAGS) or bool(queue_arguments(frame))


def asks_for_durable(frame: Frame) -> bool:
    return frame.flag("durable") or frame.flag("persistent")


def durable_queue_name(destination: Destination, subscription_id: str) -> str:
    """The same whenever a client subscribes with the same destination and id."""
    digest = hashlib.sha256(destination.route + subscription_id.encode()).digest()
    return "stomp-subscription-" + base64.urlsafe_b64encode(digest[:16]).decode().rstrip("=")
