"""What a vhost or a user may use. Limits are `Parameter` records, so they change live."""

from typing import Any

from keepwhile.actors.model.nodes import Nodes
from keepwhile.actors.model.records import Parameter
from keepwhile.actors.model.spelling import did_you_mean
from keepwhile.actors.model.vocabulary import Code, Refused

# The components of the parameters. RabbitMQ's definitions use the first under the same name.
OF_VHOST = "vhost-limits"
OF_USER = "user-limits"
PROTECTION = "vhost-protection"

MAX_CONNECTIONS = "max-connections"
MAX_CHANNELS = "max-channels"
MAX_QUEUES = "max-queues"
MAX_STORED_BYTES = "max-stored-bytes"
MAX_PUBLISH_RATE = "max-publish-rate"
NAMES = {
    OF_VHOST: (MAX_CONNECTIONS, MAX_QUEUES, MAX_STORED_BYTES, MAX_PUBLISH_RATE),
    OF_USER: (MAX_CONNECTIONS, MAX_CHANNELS),
}
_VALUE_MAX = 1 << 62


def record(component: str, owner: str, name: str, value: Any = None) -> Parameter:
    """Each limit is a record of its own, so that setting one cannot undo the setting of another."""
    if component == OF_VHOST:
        return Parameter(owner, OF_VHOST, name, value)
    return Parameter("", OF_USER, f"{name} {owner}", value)


def user_of(parameter: Parameter) -> str:
    return parameter.name.partition(" ")[2]


def stated(nodes: Nodes, component: str, owner: str) -> dict[str, int]:
    """All the limits of one vhost or one user."""
    paths = {name: record(component, owner, name).path for name in NAMES[component]}
    return {name: each.value for name, at in paths.items() if (each := nodes.at(Parameter, *at))}


def limit(nodes: Nodes, component: str, owner: str, name: str) -> int | None:
    """As in RabbitMQ, 0 allows nothing and a negative value is no limit."""
    found = nodes.at(Parameter, *record(component, owner, name).path)
    return None if found is None or found.value < 0 else int(found.value)


def check_name(component: str, name: str) -> None:
    if name not in (names := NAMES[component]):
        hint = did_you_mean(name, names) or f"; expected one of {', '.join(names)}"
        raise Refused(Code.INVALID, f"unknown limit '{name}'{hint}")


def checked(component: str, owner: str, name: str, value: Any) -> Parameter:
    check_name(component, name)
    if type(value) is not int or abs(value) > _VALUE_MAX:
        raise Refused(Code.INVALID, f"invalid limit '{name}': expected a whole number")
    return record(component, owner, name, value)


def protection(vhost: str) -> Parameter:
    """While this record exists, the vhost cannot be deleted."""
    return Parameter(vhost, PROTECTION, "deletion", True)


def is_protected(nodes: Nodes, vhost: str) -> bool:
    return protection(vhost).path in nodes.by_path
