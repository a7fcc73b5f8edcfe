"""Serving zmq_port: with CURVE wherever `host` says, and without it on loopback only."""

import logging
import socket
import ssl

from msgspec.structs import replace

from keepwhile.actors.host import runtime
from keepwhile.actors.host.settings import Settings
from keepwhile.actors.link.curve import server_keys
from keepwhile.gateway.core.access import Peer
from keepwhile.gateway.core.core import Core
from keepwhile.gateway.core.listening import Stop, serve_stream
from keepwhile.gateway.zeromq.connection import NativeConnection

log = logging.getLogger(__name__)


async def serve(core: Core, bound: socket.socket, tls: ssl.SSLContext | None) -> Stop:
    keys = server_keys(core.settings)
    if keys is None:
        return await serve_stream(core, lambda: NativeConnection(core.front), bound, None)

    from keepwhile.gateway.zeromq.curve import Curve

    return await serve_stream(core, lambda: NativeConnection(core.front, Curve(keys)), bound, None)


def keep_on_loopback(settings: Settings, bound: socket.socket) -> socket.socket:
    if Peer(bound.getsockname()[0]).loopback:
        return bound
    bound.close()
    log.warning(
        "zmq_port stays on 127.0.0.1: serving it on %s needs curve_key_file and curve_allowed_keys",
        settings.host,
    )
    return runtime.listen(replace(settings, host="127.0.0.1"), "zmq_port")
