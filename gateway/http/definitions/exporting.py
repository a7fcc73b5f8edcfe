"""The replica as a definitions document."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import msgspec

from keepwhile import __version__
from keepwhile.actors.model import limits, mqtt_rules, records
from keepwhile.gateway.bridges import values
from keepwhile.gateway.core.replica import Replica
from keepwhile.gateway.http import pacing, shapes
from keepwhile.gateway.http.definitions import schema, tenants
from keepwhile.gateway.http.table import Json

R = TypeVar("R", bound=records.Record)


def _lasting(topic: records.Topic) -> bool:
    return topic.portable and not topic.name.startswith("amq.")


def _user(replica: Replica, user: records.User) -> Json:
    stated = limits.stated(replica, limits.OF_USER, user.name)
    return {
        "name": user.name,
        "password_hash": user.password_hash,
        "hashing_algorithm": user.algorithm,
        "tags": user.tags,
    } | ({"limits": stated} if stated else {})


def _exchange(exchange: records.Exchange) -> Json | None:
    built_in = not exchange.name or exchange.name.startswith("amq.")
    return None if built_in else shapes.exchange(exchange)


def _bridge(parameter: records.Parameter) -> Json | None:
    return values.shown(parameter) if parameter.component in values.COMPONENTS else None


def _mqtt_rules(parameter: records.Parameter) -> Json | None:
    if parameter.component != mqtt_rules.COMPONENT:
        return None
    return {"vhost": parameter.vhost, "name": parameter.name, "rules": parameter.value}


def _queue(topic: records.Topic) -> Json | None:
    if not _lasting(topic):
        return None
    row = shapes.queue(topic)
    # The type is always spelled out, as the default may be another where this is imported.
    row["arguments"] = topic.arguments | {"x-queue-type": row.pop("type")}
    return row | ({"keepwhile_policy": topic.policy} if topic.policy else {})


async def export(replica: Replica, vhost: str | None) -> Json:
    """Exports the whole broker, or one vhost in a form that can be imported into any other."""

    async def section(kind: type[R], shape: Callable[[R], Json | None]) -> list[Any]:
        rows = []
        async for part in pacing.slices(replica.all(kind)):
            for _, record in part:
                row = shape(record)
                if row is not None and (vhost is None or row.pop("vhost") == vhost):
                    rows.append(msgspec.Raw(msgspec.json.encode(row)))
        return rows

    def binding(record: records.Binding) -> Json | None:
        topic = replica.get(records.Topic, record.destination)
        return shapes.binding(replica, record) if topic is None or _lasting(topic) else None

    document: Json = {"product_name": "Keepwhile", "product_version": __version__}
    if vhost is None:
        document |= {
            "users": await section(records.User, partial(_user, replica)),
            "vhosts": await section(records.Vhost, partial(tenants.vhost, replica)),
            "permissions": await section(records.Permission, shapes.permission),
            "topic_permissions": await section(records.TopicPermission, shapes.topic_permission),
            "global_parameters": [
                {"name": each.name, "value": each.value}
                for each in shapes.parameters(replica, shapes.GLOBAL)
            ],
        }
        if clusters := shapes.parameters(replica, shapes.CLUSTER):
            document["keepwhile_clusters"] = [shapes.cluster(each) for each in clusters]
        if defaults := replica.at(records.Parameter, *records.DEFAULT_POLICY_PATH):
            document[schema.DEFAULT_POLICY] = defaults.value
    if rules := await section(records.Parameter, _mqtt_rules):
        document["keepwhile_mqtt_rules"] = rules
    return document | {
        "parameters": await section(records.Parameter, _bridge)
        + tenants.parameters(replica, vhost),
        "policies": await section(records.Policy, shapes.policy),
        "queues": await section(records.Topic, _queue),
        "exchanges": await section(records.Exchange, _exchange),
        "bindings": await section(records.Binding, binding),
    }
