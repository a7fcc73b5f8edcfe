"""Policies by name pattern, the broker's defaults, remote clusters and global parameters."""

from operator import itemgetter
from typing import Any

from msgspec import Struct, field

from keepwhile.actors.model.policy import check_definition
from keepwhile.actors.model.records import DEFAULT_POLICY_PATH, Parameter, Policy
from keepwhile.gateway.http import shapes
from keepwhile.gateway.http.context import Context
from keepwhile.gateway.http.definitions.schema import ClusterSettings, check_global_parameter
from keepwhile.gateway.http.removals import remove
from keepwhile.gateway.http.routes.topics import PolicyQuery
from keepwhile.gateway.http.table import Answer, Json, Role, route

P = "/api/policies/{vhost}/{name}"


class PolicyBody(Struct):
    pattern: str
    definition: dict[str, Any]
    apply_to: str = field(default="all", name="apply-to")
    priority: int = 0


class ValueBody(Struct):
    value: Any


@route("GET", "/api/policies")
@route("GET", "/api/policies/{vhost}")
async def list_policies(context: Context, vhost: str | None = None) -> list[Json]:
    """Policies that apply by name pattern."""
    vhosts = set(context.vhosts(vhost))
    rows = (shapes.policy(each) for _, each in context.replica.all(Policy) if each.vhost in vhosts)
    return sorted(rows, key=itemgetter("vhost", "name"))


@route("GET", P)
async def get_policy(context: Context, vhost: str, name: str) -> Json:
    """One policy."""
    what = f"policy '{name}' in vhost '{context.vhost(vhost).name}'"
    return shapes.policy(context.find(Policy, what, "policy", vhost, name))


@route("PUT", P, 201, 204, role=Role.POLICYMAKER)
async def put_policy(context: Context, vhost: str, name: str, body: PolicyBody) -> Answer:
    """Create or replace a policy. It takes effect at once."""
    context.check_policymaker(vhost)
    policy = Policy(vhost, name, body.pattern, body.definition, body.apply_to, body.priority)
    return await context.put(policy)


@route("DELETE", P, 204, role=Role.POLICYMAKER)
async def delete_policy(context: Context, vhost: str, name: str) -> None:
    """Delete a policy."""
    context.check_policymaker(vhost)
    await get_policy(context, vhost, name)
    await remove(context, ("policy", vhost, name), False)


@route("GET", "/api/default-policy")
async def get_default_policy(context: Context, query: PolicyQuery) -> Any:
    """The defaults for all topics that were set here or, with `applied`, those in force."""
    if query.applied:
        return context.replica.policies.defaults
    live = context.replica.at(Parameter, *DEFAULT_POLICY_PATH)
    return live.value if live else {}


@route("PUT", "/api/default-policy", 204, role=Role.ADMINISTRATOR)
async def put_default_policy(context: Context, body: dict[str, Any]) -> None:
    """Replace the defaults for all topics. They override the setting `default_policy`."""
    check_definition(body)
    await context.put(shapes.default_policy(body))


@route("DELETE", "/api/default-policy", 204, role=Role.ADMINISTRATOR)
async def delete_default_policy(context: Context) -> None:
    """Go back to the setting `default_policy`."""
    await remove(context, DEFAULT_POLICY_PATH, False)


def _parameter(context: Context, component: str, name: str) -> Parameter:
    what = f"{'cluster' if component == shapes.CLUSTER else 'parameter'} '{name}'"
    return context.find(Parameter, what, "parameter", "", component, name)


@route("GET", "/api/clusters", role=Role.ADMINISTRATOR)
async def list_clusters(context: Context) -> list[Json]:
    """The remote clusters that policies may replicate or migrate to, without passwords."""
    return [shapes.cluster(each) for each in shapes.parameters(context.replica, shapes.CLUSTER)]


@route("GET", "/api/clusters/{name}", role=Role.ADMINISTRATOR)
async def get_cluster(context: Context, name: str) -> Json:
    """One remote cluster."""
    return shapes.cluster(_parameter(context, shapes.CLUSTER, name))


@route("PUT", "/api/clusters/{name}", 201, 204, role=Role.ADMINISTRATOR)
async def put_cluster(context: Context, name: str, body: ClusterSettings) -> Answer:
    """Add or change a remote cluster."""
    return await context.put(body.record(context.replica, name))


@route("DELETE", "/api/clusters/{name}", 204, role=Role.ADMINISTRATOR)
async def delete_cluster(context: Context, name: str) -> None:
    """Forget a remote cluster."""
    await remove(context, _parameter(context, shapes.CLUSTER, name).path, False)


@route("GET", "/api/global-parameters", role=Role.POLICYMAKER)
async def list_global_parameters(context: Context) -> list[Json]:
    """Named values that the broker keeps for its users."""
    found = shapes.parameters(context.replica, shapes.GLOBAL)
    return [{"name": each.name, "value": each.value} for each in found]


@route("GET", "/api/global-parameters/{name}", role=Role.POLICYMAKER)
async def get_global_parameter(context: Context, name: str) -> Json:
    """One global parameter."""
    return {"name": name, "value": _parameter(context, shapes.GLOBAL, name).value}


@route("PUT", "/api/global-parameters/{name}", 201, 204, role=Role.ADMINISTRATOR)
async def put_global_parameter(context: Context, name: str, body: ValueBody) -> Answer:
    """Set a global parameter."""
    check_global_parameter(name)
    return await context.put(Parameter("", shapes.GLOBAL, name, body.value))


@route("DELETE", "/api/global-parameters/{name}", 204, role=Role.ADMINISTRATOR)
async def delete_global_parameter(context: Context, name: str) -> None:
    """Delete a global parameter."""
    await remove(context, _parameter(context, shapes.GLOBAL, name).path, False)
