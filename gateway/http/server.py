"""The web server: its connections, the dispatch to routes, and the wording of errors."""

import asyncio
import logging
import socket
import ssl
from functools import partial
from typing import Any

import msgspec
from aiohttp import web

from keepwhile.actors.model.vocabulary import Code, Refused, TopicState
from keepwhile.gateway.core.core import Core
from keepwhile.gateway.core.listening import Stop, serve_stream
from keepwhile.gateway.http import guards, pages, routes, table, websocket
from keepwhile.gateway.http.context import NOBODY, Context, Shared
from keepwhile.gateway.http.table import Answer, HttpError, Role, Route, Text

log = logging.getLogger(__name__)
# aiohttp logs each malformed request as an error, quoting it, credentials and all.
_server_log = logging.getLogger(f"{__name__}.aiohttp")
_server_log.disabled = True

_IDLE_SECONDS = 75
_RETRY_AFTER_SECONDS = 1

# As in RabbitMQ, a missing permission is 401 and a conflicting declaration 400.
_ERRORS = {
    Code.NOT_FOUND: (404, "not_found"),
    Code.LOGIN_FAILED: (401, "not_authorized"),
    Code.ACCESS_REFUSED: (401, "access_refused"),
    Code.NO_VHOST: (401, "access_refused"),
    Code.TOO_LARGE: (413, "too_large"),
    **dict.fromkeys(
        (Code.UNAVAILABLE, Code.SHUTDOWN, Code.TIMEOUT, Code.FORCED, Code.INTERNAL),
        (503, "unavailable"),
    ),
}
_HEADERS = {
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
    "Content-Security-Policy": "default-src 'none'; frame-ancestors 'none'",
}


class _Doorman:
    """Hangs up on connections that send no request in time, or that are too many."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._silent: dict[web.RequestHandler, asyncio.TimerHandle] = {}

    def admit(self, server: web.Server) -> web.RequestHandler:
        core, connection = self._core, server()
        crowded = len(server.connections) >= core.connections_max
        seconds = 0 if crowded else core.settings.login_timeout_seconds
        self._silent[connection] = core.loop.call_later(seconds, self._expel, connection)
        return connection

    def _expel(self, connection: web.RequestHandler) -> None:
        del self._silent[connection]
        connection.force_close()

    @web.middleware
    async def heard(self, request: web.Request, handler: Any) -> Any:
        if timer := self._silent.pop(request.protocol, None):
            timer.cancel()
        return await handler(request)


async def serve(core: Core, bound: socket.socket, tls: ssl.SSLContext | None) -> Stop:
    doorman = _Doorman(core)
    app = web.Application(middlewares=[doorman.heard])
    websocket.add_routes(app, core)
    app.router.add_route("*", r"/{path:[\s\S]*}", _Api(core).answer)
    app.on_response_prepare.append(_name_server)
    runner = web.AppRunner(
        app,
        access_log=None,
        logger=_server_log,
        auto_decompress=False,
        keepalive_timeout=_IDLE_SECONDS,
        shutdown_timeout=0.5,
    )
    await runner.setup()
    assert runner.server is not None
    stop_listening = await serve_stream(core, partial(doorman.admit, runner.server), bound, tls)

    async def stop() -> None:
        await stop_listening()
        await runner.cleanup()

    return stop


async def _name_server(_request: web.Request, response: web.StreamResponse) -> None:
    response.headers["Server"] = "Keepwhile"


class _Api:
    def __init__(self, core: Core) -> None:
        self._shared = Shared(core)

    async def answer(self, request: web.Request) -> web.StreamResponse:
        try:
            return await self._dispatch(request)
        except Refused as refusal:
            error = _worded(refusal)
        except HttpError as raised:
            error = raised
        except ConnectionError:
            error = table.bad_request("the connection was lost")
        except Exception:
            log.exception("a fault while answering %s %r", request.method, request.path)
            error = HttpError(500, "internal", "internal error; the broker's log has the details")
        response = _response(Answer(error.status, error.value))
        # A script with a login form of its own does not want the browser's dialogue.
        if error.value["error"] == "not_authorized" and "X-Requested-With" not in request.headers:
            response.headers["WWW-Authenticate"] = 'Basic realm="Keepwhile", charset="UTF-8"'
        if "allowed" in error.value:
            response.headers["Allow"] = ", ".join(error.value["allowed"])
        return response

    async def _dispatch(self, request: web.Request) -> web.StreamResponse:
        segments = guards.path_segments(request)
        method = "GET" if request.method == "HEAD" else request.method
        if len(segments) > 2 and not segments[-1]:
            segments.pop()
        found = table.find(segments)
        if not found:
            page = pages.find(request, "/".join(segments)) if method == "GET" else None
            if page is None:
                raise table.missing("such route")
            return page
        if method not in found:
            reason = f"this route does not take {method}"
            raise HttpError(405, "method_not_allowed", reason, allowed=sorted(found))
        if method != "GET":
            guards.check_same_origin(request)
        route, names = found[method]
        result = await self._run(request, route, names)
        return _response(
            result if isinstance(result, Answer) else Answer(route.statuses[0], result)
        )

    async def _run(self, request: web.Request, route: Route, arguments: dict[str, Any]) -> Any:
        core = self._shared.core
        peer = guards.peer(core, request)
        public = route.role is Role.ANYONE
        user = NOBODY if public else await guards.authenticate(core, request, peer)
        context = Context(self._shared, user, peer, request.headers)
        context.require(route.role)
        if route.query is not None:
            arguments["query"] = guards.read_query(request, route.query)
        if route.body is not None:
            arguments["body"] = await guards.read_body(request, route)
        try:
            async with guards.time_limit(core, route):
                if not public:
                    await core.leased()  # Else the replica may be stale.
                return await route.handler(context, **arguments)
        finally:
            context.close()


def _worded(refusal: Refused) -> HttpError:
    status, error = _ERRORS.get(refusal.code, (400, "bad_request"))
    if refusal.state in (None, TopicState.ACTIVE):
        return HttpError(status, error, refusal.text)
    return HttpError(status, error, refusal.text, state=refusal.state)


def _response(answer: Answer) -> web.Response:
    response = web.Response(status=answer.status, headers=_HEADERS)
    if isinstance(answer.value, Text):
        response.body = answer.value.data
        response.headers["Content-Type"] = answer.value.content_type
    elif answer.value is not None:
        response.body = msgspec.json.encode(answer.value)
        response.content_type = "application/json"
    if answer.location:
        response.headers["Location"] = answer.location
    if answer.status == 503:
        response.headers["Retry-After"] = str(_RETRY_AFTER_SECONDS)
    return response


routes.load()
