"""The OpenAPI description, made from the route table."""

import functools
import re
from http import HTTPStatus

import msgspec

from keepwhile import __version__
from keepwhile.gateway.http.table import ROUTES, Json, Role, Route

_ERROR = {
    "type": "object",
    "required": ["error", "reason"],
    "properties": {name: {"type": "string"} for name in ("error", "reason", "state")},
}
_ERROR_REFERENCE = {"$ref": "#/components/schemas/Error"}


def _json(schema: Json) -> Json:
    return {"content": {"application/json": {"schema": schema}}}


def _responses(route: Route) -> Json:
    statuses = set(route.statuses)
    if route.role is not Role.ANYONE:
        statuses |= {400, 401, 503}
    if "{" in route.path:
        statuses.add(404)
    if route.method != "GET":
        statuses.add(403)
    if route.body is not None:
        statuses.add(413)
    responses: Json = {}
    for status in sorted(statuses):
        response = responses[str(status)] = {"description": HTTPStatus(status).phrase}
        if status >= 400:
            response |= _json(_ERROR_REFERENCE)
        elif status in (200, 202):
            text: Json = {"content": {"text/plain": {}}}
            response |= text if route.path.startswith("/metrics") else _json({})
    return responses


def _parameters(route: Route) -> list[Json]:
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in re.findall(r"\{(\w+)\}", route.path)
    ]
    if route.query is not None:
        fields = msgspec.json.schema(route.query)["$defs"][route.query.__name__]["properties"]
        parameters += ({"name": n, "in": "query", "schema": each} for n, each in fields.items())
    return parameters


@functools.cache
def description() -> Json:
    shapes = [dict if route.body is bytes else route.body for route in ROUTES]
    bodies, schemas = msgspec.json.schema_components(
        shapes, ref_template="#/components/schemas/{name}"
    )
    paths: dict[str, Json] = {}
    for route, body in zip(ROUTES, bodies, strict=True):
        operation = paths.setdefault(route.path, {})[route.method.lower()] = {
            "operationId": "_".join([route.method.lower(), *_words(route.path)]),
            "summary": route.handler.__doc__,
            "tags": [route.handler.__module__.rpartition(".")[2]],
            "x-user-tags": route.role.value,
            "parameters": _parameters(route),
            "responses": _responses(route),
        }
        if route.body is not None:
            operation["requestBody"] = _json(body)
        if route.role is Role.ANYONE:
            operation["security"] = []
    return {
        "openapi": "3.1.0",
        "info": {"title": "Keepwhile", "version": __version__},
        "security": [{"basic": []}],
        "paths": dict(sorted(paths.items())),
        "components": {
            "schemas": schemas | {"Error": _ERROR},
            "securitySchemes": {"basic": {"type": "http", "scheme": "basic"}},
        },
    }


def _words(path: str) -> list[str]:
    return re.findall(r"[a-z]+", path.removeprefix("/api").replace("{", "by_"))
