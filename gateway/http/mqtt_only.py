"""A WebSocket port for MQTT alone, on any path. The admin API cannot be reached through it."""

import socket
import ssl
from functools import partial

from aiohttp import web

from keepwhile.gateway.core.core import Core
from keepwhile.gateway.core.listening import Stop
from keepwhile.gateway.http import server, upgrade


async def serve(core: Core, bound: socket.socket, tls: ssl.SSLContext | None) -> Stop:
    app = web.Application(middlewares=[server.word_errors])
    app.router.add_route("*", "/{path:.*}", partial(upgrade.upgrade, core, only_path="/mqtt"))
    return await server.serve_application(core, app, bound, tls)
