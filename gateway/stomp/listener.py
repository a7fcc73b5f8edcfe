"""The STOMP port."""

import socket
import ssl

from keepwhile.gateway.core.core import Core
from keepwhile.gateway.core.listening import Stop, serve_stream
from keepwhile.gateway.stomp.connection import StompConnection


async def serve(core: Core, bound: socket.socket, tls: ssl.SSLContext | None) -> Stop:
    return await serve_stream(core, lambda: StompConnection(core.front), bound, tls)
