"""The route table. Dispatch, access checks and the OpenAPI description are all made from it."""

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple, TypeVar

from keepwhile.actors.host.settings import MIB

Json = dict[str, Any]
# Erlang's tools write an empty table as an empty list.
LooseTable = dict[str, Any] | tuple[()] | None
Handler = TypeVar("Handler", bound=Callable[..., Awaitable[Any]])


class Role(Enum):
    """A role says who may call a route. Its value lists the user tags that will do."""

    ANYONE = ()
    MANAGEMENT = ("management", "policymaker", "monitoring", "administrator")
    POLICYMAKER = ("policymaker", "administrator")
    MONITORING = ("monitoring", "administrator")
    ADMINISTRATOR = ("administrator",)


class Answer(NamedTuple):
    """A handler returns this, or just the JSON value if the status is its route's usual one."""

    status: int
    value: Any = None
    location: str = ""


class Text(NamedTuple):
    """Its parts are sent one at a time, so that a large one is never copied whole."""

    content_type: str
    parts: list[bytes]


class HttpError(Exception):
    def __init__(self, status: int, error: str, reason: str, /, **more: Any) -> None:
        super().__init__(reason)
        self.status = status
        self.value = {"error": error, "reason": reason, **more}


def bad_request(reason: str, **more: Any) -> HttpError:
    return HttpError(400, "bad_request", reason, **more)


def missing(what: str) -> HttpError:
    return HttpError(404, "not_found", f"no {what}")


def named(rows: Iterable[Json], name: str, kind: str) -> Json:
    for row in rows:
        if row["name"] == name:
            return row
    raise missing(f"{kind} '{name}'")


def created(is_new: bool) -> Answer:
    return Answer(201 if is_new else 204)


@dataclass(frozen=True)
class Route:
    """A handler takes a `Context`, the path's names, and optionally a typed `query` and `body`.

    `statuses` has the usual one first, and leaves out those that any route can give. A `slow`
    route may keep the store or the scheduler busy for long.
    """

    method: str
    path: str
    handler: Callable[..., Awaitable[Any]]
    role: Role
    statuses: tuple[int, ...]
    body_bytes_max: int
    slow: bool

    @property
    def query(self) -> Any:
        return self.handler.__annotations__.get("query")

    @property
    def body(self) -> Any:
        return self.handler.__annotations__.get("body")


ROUTES: list[Route] = []


def route(
    method: str,
    path: str,
    *statuses: int,
    role: Role = Role.MANAGEMENT,
    body_bytes_max: int = MIB,
    slow: bool = False,
) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        ROUTES.append(Route(method, path, handler, role, statuses or (200,), body_bytes_max, slow))
        return handler

    return register
