"""Accepting TCP connections for a stream protocol."""

import asyncio
import socket
import ssl
from collections.abc import Awaitable, Callable

from keepwhile.gateway.core.core import Core
from keepwhile.gateway.core.engine import Engine

BACKLOG = 4096

Stop = Callable[[], Awaitable[None]]


async def serve_stream(
    core: Core,
    make_engine: Callable[[], Engine | asyncio.Protocol],
    bound: socket.socket,
    tls: ssl.SSLContext | None,
) -> Stop:
    """Starts listening, and returns what stops it."""

    def make_connection() -> asyncio.Protocol:
        engine = make_engine()
        return core.transport(engine) if isinstance(engine, Engine) else engine

    server = await core.loop.create_server(
        make_connection,
        sock=bound,
        backlog=BACKLOG,
        ssl=tls,
        ssl_handshake_timeout=core.settings.login_timeout_seconds if tls else None,
    )

    async def stop() -> None:
        server.close()

    return stop
