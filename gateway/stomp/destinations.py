"""The headers that describe the queue behind a destination. They are RabbitMQ's."""

import base64
import hashlib
from typing import Any

import msgspec

from keepwhile.actors.model.policy import TOPIC_KEYS, TopicPolicy
from keepwhile.gateway.core.addresses import Address
from keepwhile.gateway.stomp.frames import Frame

_QUEUE_FLAGS = ("durable", "auto-delete", "exclusive")
# A consumer's timeout is its own, so that it does not make the queue inequivalent.
_POLICY_HEADERS = frozenset(f"x-{key}" for key in TOPIC_KEYS - {"consumer-timeout"})
_SIZE_HINTS = ("x-stream-max-segment-size-bytes", "x-stream-filter-size-bytes")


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


def durable_queue_name(destination: Address, subscription_id: str) -> str:
    """The same whenever a client subscribes with the same destination and id."""
    digest = hashlib.sha256(destination.route + subscription_id.encode()).digest()
    return "stomp-subscription-" + base64.urlsafe_b64encode(digest[:16]).decode().rstrip("=")
