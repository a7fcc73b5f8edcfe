"""What makes a record valid, and a declaration equivalent to an earlier one."""

# Compiled by mypyc.

from typing import Any, get_args

from msgspec.structs import replace

from keepwhile.actors.model import mqtt_rules, operator_policies, passwords, policy, records
from keepwhile.actors.model.matchers import (
    DELAYED,
    HASH_WEIGHT_MAX,
    MATCHERS,
    MQTT_FILTER,
    matching_type,
)
from keepwhile.actors.model.messages import pack
from keepwhile.actors.model.nodes import Nodes
from keepwhile.actors.model.patterns import Pattern
from keepwhile.actors.model.records import Binding, Exchange, Record, Topic
from keepwhile.actors.model.vocabulary import Code, QueueType, Refused, locked

NAME_BYTES_MAX = 255
_ARGUMENT_BYTES_MAX = 128 * 1024
_MATCH_MODES = ("all", "any", "all-with-x", "any-with-x")
_HASH_PROPERTIES = ("message_id", "correlation_id", "timestamp")


def _invalid(text: str) -> Refused:
    return Refused(Code.INVALID, text)


def check_name(kind: str, name: str, bytes_max: int = NAME_BYTES_MAX) -> None:
    if not 0 < len(name.encode()) <= bytes_max:
        raise _invalid(f"a {kind}'s name must have 1 to {bytes_max} bytes")


def validated(record: Record, nodes: Nodes, amended: bool = False) -> Record:
    """Refuses a bad record, and returns a good one in the form in which it is stored.

    An `amended` topic keeps its type, whatever its vhost's default has become.
    """
    arguments = getattr(record, "arguments", None)
    if arguments and len(pack(arguments)) > _ARGUMENT_BYTES_MAX:
        raise Refused(Code.TOO_LARGE, f"arguments take more than {_ARGUMENT_BYTES_MAX} bytes")
    match record:
        case Topic():
            return _topic(record, nodes, amended)
        case Binding():
            _check_binding(record, nodes.get(Exchange, record.source))
        case Exchange():
            _check_exchange(record)
        case records.Vhost():
            check_name("vhost", record.name)
        case records.User():
            check_name("user", record.name)
            if record.algorithm not in passwords.ALGORITHMS:
                raise _invalid(f"unknown hashing algorithm '{record.algorithm}'")
        case records.Permission() | records.TopicPermission():
            for right in ("configure", "write", "read"):
                Pattern(getattr(record, right, ""), f"{right} permission")
        case records.Policy():
            check_name("policy", record.name)
            Pattern(record.pattern, "policy pattern")
            policy.check_definition(record.definition)
            if record.apply_to not in policy.APPLY_TO:
                raise _invalid(f"apply-to must be one of {', '.join(policy.APPLY_TO)}")
        case records.Parameter(component=operator_policies.COMPONENT):
            validated(operator_policies.as_policy(record), nodes)
        case records.Parameter() if record.component == mqtt_rules.COMPONENT:
            return mqtt_rules.record_of(record.vhost, record.name, record.value)
        case records.Parameter() if record.path == records.DEFAULT_POLICY_PATH:
            if not isinstance(record.value, dict):
                raise _invalid("the default policy must be a map")
            policy.check_definition(record.value)
    return record


def _topic(topic: Topic, nodes: Nodes, amended: bool) -> Topic:
    check_name("queue", topic.name)
    lasting = topic.durable and not topic.auto_delete and topic.owner is None
    kind = topic.type if amended else topic.arguments.get("x-queue-type")
    if kind is None:
        vhost = nodes.at(records.Vhost, "vhost", topic.vhost)
        kind = (
            vhost.default_queue_type
            if vhost and lasting and topic.type == "classic"
            else topic.type
        )
    where = f"queue '{topic.name}' in vhost '{topic.vhost}'"
    if kind not in get_args(QueueType):
        raise _invalid(f"invalid arg 'x-queue-type' for {where}: unsupported queue type '{kind}'")
    if kind in ("quorum", "stream") and not lasting:
        flaw = (
            "exclusive-owner" if topic.owner else "auto-delete" if topic.durable else "non-durable"
        )
        raise _invalid(f"invalid property '{flaw}' for {where}")
    if topic.arguments:
        policy.check_arguments(topic)
    policy.check_definition(topic.policy)
    if kind != topic.type:
        topic = replace(topic, type=kind)
    if topic.arguments or topic.policy:
        policy.check_suits_type(topic)
    return topic


def _check_exchange(exchange: Exchange) -> None:
    if exchange.name:
        check_name("exchange", exchange.name)
    if matching_type(exchange) not in MATCHERS:
        if exchange.type == DELAYED:
            raise _invalid("Invalid argument, 'x-delayed-type' must be an existing exchange type")
        raise _invalid(f"unknown exchange type '{exchange.type}'")
    arguments = exchange.arguments
    for name in ("alternate-exchange", "hash-header", "hash-property"):
        if not isinstance(arguments.get(name) or "", str):
            raise _invalid(f"invalid arg '{name}' for exchange '{exchange.name}': expected text")
    if (arguments.get("hash-property") or _HASH_PROPERTIES[0]) not in _HASH_PROPERTIES:
        raise _invalid(f"'hash-property' must be one of {', '.join(_HASH_PROPERTIES)}")
    if arguments.get("hash-header") and arguments.get("hash-property"):
        raise _invalid("'hash-header' and 'hash-property' are mutually exclusive")


def _check_binding(binding: Binding, source: Exchange | None) -> None:
    kind = matching_type(source) if source else None
    key_bytes_max = 65535 if MQTT_FILTER in binding.arguments else NAME_BYTES_MAX
    if len(binding.key.encode()) > key_bytes_max:
        raise _invalid(f"a binding key may have {key_bytes_max} bytes at most")
    if source is not None and not source.name:
        raise Refused(Code.ACCESS_REFUSED, "operation not permitted on the default exchange")
    if kind == "headers" and binding.arguments.get("x-match", "all") not in _MATCH_MODES:
        raise _invalid(f"invalid x-match field value: expected one of {', '.join(_MATCH_MODES)}")
    weight = int(binding.key) if binding.key.isascii() and binding.key.isdigit() else 0
    if kind == "x-consistent-hash" and not 0 < weight <= HASH_WEIGHT_MAX:
        raise _invalid(
            f"the binding key must be a weight from 1 to {HASH_WEIGHT_MAX}: '{binding.key}'"
        )


def check_equivalent(new: Topic | Exchange, current: Topic | Exchange) -> None:
    """Unknown arguments are kept, but not compared."""
    compared: list[tuple[str, Any, Any]] = [("auto_delete", new.auto_delete, current.auto_delete)]
    if isinstance(new, Topic) and isinstance(current, Topic):
        if new.owner != current.owner:
            raise locked(new.name, new.vhost)
        kind, type_name = "queue", "x-queue-type"
        names = [
            name for name in new.arguments | current.arguments if name[2:] in policy.TOPIC_KEYS
        ]
        # As in RabbitMQ 4.2 these are not compared, and the first values stay in force.
        uncompared = {"consumer-timeout", *policy.RETRY_KEYS}
        names = [each for each in names if each[2:] not in uncompared]
        if new.owner is None:
            compared.insert(0, ("durable", new.durable, current.durable))
    else:
        assert isinstance(new, Exchange) and isinstance(current, Exchange)
        kind, type_name = "exchange", "type"
        names = ["alternate-exchange", "x-delayed-type", "hash-header", "hash-property"]
        compared.insert(0, ("durable", new.durable, current.durable))
        compared.append(("internal", new.internal, current.internal))
    compared.insert(0, (type_name, new.type, current.type))
    compared += [(name, new.arguments.get(name), current.arguments.get(name)) for name in names]
    for name, received, present in compared:
        if received != present:
            raise Refused(
                Code.INEQUIVALENT,
                f"inequivalent arg '{name}' for {kind} '{new.name}' in vhost '{new.vhost}': "
                f"received {_shown(received)} but current is {_shown(present)}",
            )


def _shown(value: Any) -> str:
    if value is None:
        return "none"
    return f"'{str(value).lower() if isinstance(value, bool) else value}'"
