"""An HTTP client's socket, from its acceptance until it closes or becomes a WebSocket."""

import asyncio
from typing import Any, cast

from aiohttp import web


class HttpSocket(asyncio.Protocol):
    """Lends a new socket to aiohttp, which sees this object as its transport.

    It hangs up unless a request comes within `seconds`. aiohttp closes a transport when it is done
    with it, so a socket can only be taken back through an object that stands in between.
    """

    def __init__(self, http: web.RequestHandler, seconds: float) -> None:
        self._http = http
        self._seconds = seconds
        self._taken_back = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._socket = cast(asyncio.Transport, transport)
        self._deadline = asyncio.get_running_loop().call_later(self._seconds, self.close)
        transport.set_protocol(self._http)
        self._http.connection_made(cast(asyncio.Transport, self))

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_socket"), name)

    def close(self) -> None:
        if not self._taken_back:
            self._socket.close()

    def request_came(self) -> None:
        self._deadline.cancel()

    def take_back(self) -> asyncio.Transport:
        """To aiohttp the client has then hung up, so it drops its state and writes nothing more."""
        self._taken_back = True
        self._http.connection_lost(None)
        return self._socket


def socket_of(request: web.Request) -> HttpSocket:
    if request.transport is None:
        raise ConnectionResetError
    return cast(HttpSocket, request.transport)
