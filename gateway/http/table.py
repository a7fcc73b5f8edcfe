"""The route table. Dispatch, access checks and the OpenAPI description are all made from it."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple, TypeVar

from keepwhile.actors.host.settings import MIB

Json = dict[str, Any]
Handler = TypeVar("Handler", bound=Callable[..., Awaitable[Any]])


class Role(Enum):
    """Who may call a route. A value lists the user tags that will do."""

    ANYONE = ()
    MANAGEMENT = ("management", "policymaker", "monitoring", "administrator")
    POLICYMAKER = ("policymaker", "administrator")
    MONITORING = ("monitoring", "administrator")
    ADMINISTRATOR = ("administrator",)


class Answer(NamedTuple):
    """For a status other than the route's first. A handler may also return just the JSON value."""

    status: int
    value: Any = None
    location: str = ""


class Text(NamedTuple):
    content_type: str
    data: bytes


class HttpError(Exception):
    def __init__(self, status: int, error: str, reason: str, /, **more: Any) -> None:
        super().__init__(reason)
        self.status = status
        self.value = {"error": error, "reason": reason, **more}


def bad_request(reason: str, **more: Any) -> HttpError:
    return HttpError(400, "bad_request", reason, **more)


def missing(what: str) -> HttpError:
    return HttpError(404, "not_found", f"no {what}")


def created(is_new: bool) -> Answer:
    return Answer(201 if is_new else 204)


@dataclass(frozen=True)
class Route:
    """A handler takes a `Context`, the path's names, and optionally a typed `query` and `body`."""

    method: str
    path: str
    handler: Callable[..., Awaitable[Any]]
    role: Role
    statuses: tuple[int, ...]  # Beside those that any route can give; the usual one first.
    body_bytes_max: int
    slow: bool  # Whether it may keep the store or the scheduler busy for long.

    @property
    def query(self) -> Any:
        return self.handler.__annotations__.get("query")

    @property
    def body(self) -> Any:
        return self.handler.__annotations__.get("body")

    def match(self, segments: list[str]) -> dict[str, str] | None:
        names = {}
        for pattern, segment in zip(self.path.split("/"), segments, strict=True):
            if pattern.startswith("{"):
                names[pattern[1:-1]] = segment
            elif pattern != segment:
                return None
        return names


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


def find(segments: list[str]) -> dict[str, tuple[Route, dict[str, str]]]:
    """The routes for a path, by method, each with the names that it reads from the path."""
    found: dict[str, tuple[Route, dict[str, str]]] = {}
    for each in ROUTES:
        if each.path.count("/") == len(segments) - 1:
            names = each.match(segments)
            rival = found.get(each.method)
            if names is not None and (rival is None or len(names) < len(rival[1])):
                found[each.method] = (each, names)
    return found
