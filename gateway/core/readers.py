"""What a consumer's arguments ask for."""

# Compiled by mypyc.

from datetime import datetime
from typing import Any, Final, get_args

from keepwhile.actors.link.commands import Reader, Start
from keepwhile.actors.model.policy import interval_ms
from keepwhile.actors.model.records import Topic
from keepwhile.actors.model.vocabulary import (
    DEFAULT_SUBSCRIPTION,
    REPLICATOR_PREFIX,
    Code,
    Refused,
    SubscriptionType,
)
from keepwhile.gateway.core.message import storable

_TYPES: Final = get_args(SubscriptionType)


def parse_start(value: Any) -> Start:
    """Reads an `x-stream-offset`: first, last, next, an offset, a time, or an age such as `7D`."""
    if isinstance(value, datetime):
        return Start("time", int(value.timestamp() * 1000))
    value = storable(value)
    if value in ("first", "last", "next"):
        return Start(value)
    if isinstance(value, int) and not isinstance(value, bool):
        return Start("position", min(max(value, 0), 1 << 62))
    if isinstance(value, str) and (age_ms := interval_ms(value)) is not None:
        return Start("age", age_ms)
    raise Refused(Code.INVALID, f"invalid arg 'x-stream-offset': {value!r}")


def make_reader(
    number: int,
    connection: int,
    queue_id: int,
    queue: Topic,
    given: dict[str, Any],
    exclusive: bool,
) -> Reader:
    arguments = storable(given)
    offset = given.get("x-stream-offset")
    compacted = bool(argument(arguments, "x-read-compacted", bool))
    subscription = argument(arguments, "x-subscription", str)
    if subscription is not None and subscription.startswith(REPLICATOR_PREFIX):
        raise Refused(Code.INVALID, f"subscription names with '{REPLICATOR_PREFIX}' are reserved")
    private = queue.type == "stream" or compacted or (offset is not None and queue.type == "log")
    if subscription is None and not private:
        if offset is not None:
            text = f"invalid arg 'x-stream-offset' for {queue.type} queue '{queue.name}'"
            raise Refused(Code.INVALID, f"{text}: it needs a stream, a log or a subscription")
        subscription = DEFAULT_SUBSCRIPTION
    kind: SubscriptionType = argument(arguments, "x-subscription-type", str) or "shared"
    if kind not in _TYPES:
        text = f"invalid arg 'x-subscription-type': not one of {', '.join(_TYPES)}"
        raise Refused(Code.INVALID, text)
    return Reader(
        number,
        connection,
        queue_id,
        subscription,
        "exclusive" if exclusive else kind,
        None if offset is None else parse_start(offset),
        compacted,
        argument(arguments, "x-priority", int) or 0,
    )


def argument(arguments: dict[str, Any], name: str, kind: type) -> Any:
    value = arguments.get(name)
    if value is not None and (
        type(value) is not kind or (isinstance(value, int) and value >> 62 > 0)
    ):
        expected = {int: "a whole number", bool: "true or false", str: "text"}[kind]
        raise Refused(Code.INVALID, f"invalid arg '{name}': expected {expected}")
    return value
