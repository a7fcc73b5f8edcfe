"""The names and arguments of the queues and bindings that MQTT makes. They are stored."""

import hashlib
from typing import Any

from keepwhile.actors.model.matchers import MQTT_FILTER
from keepwhile.actors.model.policy import TTL_MS_MAX
from keepwhile.actors.model.records import Binding, Topic
from keepwhile.actors.model.vocabulary import MQTT_SESSION_PREFIX, MQTT_SHARED_PREFIX
from keepwhile.gateway.mqtt.packets import (
    NO_LOCAL,
    QOS,
    RETAIN_AS_PUBLISHED,
    Subscription,
)

MESSAGES_MAX = 1_000_000
BYTES_MAX = 256 * 1024 * 1024

_NAME_BYTES_MAX = 255
# A resumed session that is to end with its connection. A queue cannot become exclusive.
_AT_ONCE_MS = 1
_QOS, _IDENTIFIER = "x-mqtt-qos", "x-mqtt-identifier"
_SWITCHES = {"x-mqtt-no-local": NO_LOCAL, "x-mqtt-retain-as-published": RETAIN_AS_PUBLISHED}


def _fitted(name: str) -> str:
    """A long name ends in a hash, and is longer than any that does not."""
    encoded = name.encode()
    if len(encoded) <= _NAME_BYTES_MAX - 4:
        return name
    start = encoded[: _NAME_BYTES_MAX - 65].decode(errors="ignore")
    return f"{start}~{hashlib.sha256(encoded).hexdigest()}"


def session_queue(client_id: str) -> str:
    return _fitted(MQTT_SESSION_PREFIX + client_id)


def shared_queue(topic_filter: str) -> str:
    return _fitted(MQTT_SHARED_PREFIX + topic_filter.partition("/")[2])


def queue_arguments(expiry_seconds: int | None = None) -> dict[str, Any]:
    arguments = {
        "x-queue-type": "classic",
        "x-max-length": MESSAGES_MAX,
        "x-max-length-bytes": BYTES_MAX,
    }
    if expiry_seconds is not None and expiry_seconds * 1000 <= TTL_MS_MAX:
        arguments["x-expires"] = expiry_seconds * 1000 or _AT_ONCE_MS
    return arguments


def ends_with_connection(queue: Topic) -> bool:
    return queue.owner is not None or queue.arguments.get("x-expires") == _AT_ONCE_MS


def binding_arguments(subscription: Subscription) -> dict[str, Any]:
    arguments: dict[str, Any] = {MQTT_FILTER: True, _QOS: subscription.options & QOS}
    arguments |= {name: True for name, bit in _SWITCHES.items() if subscription.options & bit}
    if subscription.identifier:
        arguments[_IDENTIFIER] = subscription.identifier
    return arguments


def subscription_of(binding: Binding) -> Subscription | None:
    """None for a binding that someone else made, through AMQP or HTTP."""
    arguments = binding.arguments
    qos, identifier = arguments.get(_QOS), arguments.get(_IDENTIFIER, 0)
    if type(qos) is not int or type(identifier) is not int:
        return None
    if MQTT_FILTER not in arguments or not 0 <= qos <= 2 or not 0 <= identifier < 1 << 28:
        return None
    options = qos | sum(bit for name, bit in _SWITCHES.items() if arguments.get(name))
    return Subscription(binding.key, options, identifier)
