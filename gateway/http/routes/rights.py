"""What the caller may do, so that a console offers nothing else."""

from typing import Annotated, get_args

from msgspec import Meta, Struct

from keepwhile.actors.model.records import Permission
from keepwhile.gateway.core.access import Right
from keepwhile.gateway.http.context import Context
from keepwhile.gateway.http.table import Json, route

# The usual ways to grant nothing.
_NO_NAME = ("", "^$")


class RightsQuery(Struct):
    name: Annotated[str, Meta(max_length=1000)] = ""


@route("GET", "/api/rights/{vhost}")
async def get_rights(context: Context, vhost: str, query: RightsQuery) -> Json:
    """Which of configure, write and read you have on the thing `name`, and on `any` name."""
    rights = context.rights(context.vhost(vhost).name)
    granted = context.replica.at(Permission, "permission", context.user.name, vhost)
    some = {right for right in get_args(Right) if getattr(granted, right, "") not in _NO_NAME}
    if rights.visitor is not None:
        some = rights.visitor.rights_in(vhost)
    return {
        "named": [right for right in get_args(Right) if rights.allows(right, query.name)],
        "any": [right for right in get_args(Right) if right in some],
    }
