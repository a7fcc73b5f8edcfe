"""Operator policies: bounds on queues that no argument or other policy can loosen."""

from typing import Any

import msgspec
from msgspec import Struct, field

from keepwhile.actors.model.records import Parameter, Policy
from keepwhile.actors.model.vocabulary import Code, Refused

# They are kept as RabbitMQ exports them: as parameters of this component.
COMPONENT = "operator_policy"

_BOUNDS = ("delivery-limit", "expires", "max-length", "max-length-bytes", "message-ttl")
_HINTS = ("max-in-memory-bytes", "max-in-memory-length", "queue-version", "target-group-size")
KEYS = (*_BOUNDS, "overflow", *_HINTS)


class _Value(Struct):
    pattern: str
    definition: dict[str, Any]
    apply_to: str = field(default="all", name="apply-to")
    priority: int = 0


def as_parameter(policy: Policy) -> Parameter:
    value = _Value(policy.pattern, policy.definition, policy.apply_to, policy.priority)
    return Parameter(policy.vhost, COMPONENT, policy.name, msgspec.to_builtins(value))


def as_policy(parameter: Parameter) -> Policy:
    """Refuses a value that is no operator policy."""
    try:
        value = msgspec.convert(parameter.value, _Value, strict=False)
    except msgspec.ValidationError as error:
        raise Refused(Code.INVALID, f"invalid operator policy: {error}") from None
    for key in value.definition:
        if key not in KEYS:
            text = f"an operator policy cannot set '{key}', only {', '.join(KEYS)}"
            raise Refused(Code.INVALID, text)
    scope = parameter.vhost, parameter.name, value.pattern
    return Policy(*scope, value.definition, value.apply_to, value.priority)


def tightened(values: dict[str, Any], imposed: dict[str, Any]) -> dict[str, Any]:
    """The stricter of two bounds wins, and for any other key the operator's value."""
    merged = dict(values)
    for key, value in imposed.items():
        if key in _BOUNDS or key == "retention-bytes":
            bounds = [each for each in (values.get(key), value) if each is not None and each >= 0]
            value = min(bounds, default=value)
        if value is not None:
            merged[key] = value
    return merged
