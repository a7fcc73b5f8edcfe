"""The AMQP port. A connection that turns out to speak AMQP 1.0 is handed over."""

import socket
import ssl

from keepwhile.gateway.amqp091.connection import Amqp091Connection
from keepwhile.gateway.core.core import Core
from keepwhile.gateway.core.listening import Stop, serve_stream


async def serve(core: Core, bound: socket.socket, tls: ssl.SSLContext | None) -> Stop:
    return await serve_stream(core, lambda: Amqp091Connection(core.front), bound, tls)
