"""Limits, operator policies and protection from deletion, as RabbitMQ's definitions spell them."""

from typing import Any

import msgspec

from keepwhile.actors.model import limits, operator_policies, records
from keepwhile.actors.model.nodes import Nodes
from keepwhile.gateway.http import shapes
from keepwhile.gateway.http.definitions.document import Mistake
from keepwhile.gateway.http.table import Json


def limit_records(component: str, owner: str, given: Any) -> list[records.Parameter]:
    """RabbitMQ writes no limits as an empty list, and a vhost's own as a list of one map."""
    made = []
    for values in given if isinstance(given, list) else [given or {}]:
        try:
            numbers = msgspec.convert(values, dict[str, int], strict=False)
        except msgspec.ValidationError:
            raise Mistake('limits should look like {"max-connections": 10}') from None
        made += [limits.checked(component, owner, *each) for each in numbers.items()]
    return made


def vhost(nodes: Nodes, record: records.Vhost) -> Json:
    row = shapes.vhost(record)
    if limits.is_protected(nodes, record.name):
        row["metadata"] = row["metadata"] | {"protected_from_deletion": True}
    return row


def parameters(nodes: Nodes, only: str | None) -> list[Json]:
    """Those of one vhost do not name it."""
    found = [
        records.Parameter(each.name, limits.OF_VHOST, "limits", values)
        for _, each in nodes.all(records.Vhost)
        if (values := limits.stated(nodes, limits.OF_VHOST, each.name))
    ]
    found += shapes.parameters(nodes, operator_policies.COMPONENT)
    return [
        ({"vhost": each.vhost} if only is None else {})
        | {"component": each.component, "name": each.name, "value": each.value}
        for each in found
        if only in (None, each.vhost)
    ]
