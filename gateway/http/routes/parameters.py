"""The parameters of a vhost, which define its shovels, upstreams and MQTT bridges."""

from typing import Any

from msgspec import Struct

from keepwhile.actors.model.records import Parameter
from keepwhile.gateway.bridges import values
from keepwhile.gateway.core.message import storable
from keepwhile.gateway.http.context import Context
from keepwhile.gateway.http.removals import remove
from keepwhile.gateway.http.table import Answer, Json, Role, missing, route

P = "/api/parameters/{component}/{vhost}/{name}"


class ParameterBody(Struct):
    value: Any


def _find(context: Context, component: str, vhost: str, name: str) -> Parameter:
    context.check_policymaker(vhost)
    what = f"{component} '{name}' in vhost '{vhost}'"
    if component not in values.COMPONENTS:
        raise missing(what)
    return context.find(Parameter, what, "parameter", vhost, component, name)


@route("GET", "/api/parameters")
@route("GET", "/api/parameters/{component}")
@route("GET", "/api/parameters/{component}/{vhost}")
async def list_parameters(
    context: Context, component: str | None = None, vhost: str | None = None
) -> list[Json]:
    """Parameters, without their passwords. Only a policymaker sees any."""
    vhosts = context.vhosts(vhost) if context.has(Role.POLICYMAKER) else []
    return [
        values.shown(each)
        for each in values.defined(context.replica)
        if each.vhost in vhosts and component in (None, each.component)
    ]


@route("GET", P, role=Role.POLICYMAKER)
async def get_parameter(context: Context, component: str, vhost: str, name: str) -> Json:
    """One parameter, without its passwords."""
    return values.shown(_find(context, component, vhost, name))


@route("PUT", P, 201, 204, role=Role.POLICYMAKER)
async def put_parameter(
    context: Context, component: str, vhost: str, name: str, body: ParameterBody
) -> Answer:
    """Create or replace a shovel, an upstream, a set of upstreams or an MQTT bridge."""
    context.check_policymaker(vhost)
    record = values.record(context.replica, vhost, component, name, storable(body.value))
    for uri in values.uris_of(record):
        if not uri.host:
            context.check_policymaker(uri.vhost)
    return await context.put(record)


@route("DELETE", P, 204, role=Role.POLICYMAKER)
async def delete_parameter(context: Context, component: str, vhost: str, name: str) -> None:
    """Delete a parameter, which stops its bridges."""
    await remove(context, _find(context, component, vhost, name).path, False)
