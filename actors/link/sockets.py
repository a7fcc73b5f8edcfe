"""ZeroMQ sockets, set up so that they neither lose messages silently nor abort the process."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

import zmq

from keepwhile.actors.link.frames import Buffer

Socket = zmq.Socket[bytes]

# Plain integers: combining pyzmq's enums costs more than the send itself.
_DONTWAIT = int(zmq.DONTWAIT)
_MORE = int(zmq.DONTWAIT | zmq.SNDMORE)
_EVENTS = int(zmq.EVENTS)
_RCVMORE = int(zmq.RCVMORE)
_POLLIN = int(zmq.POLLIN)
# The compiled base class, without the Python wrappers' work per call.
_backend: Any = zmq.backend.Socket
_send, _recv, _get = _backend.send, _backend.recv, _backend.get

_MESSAGES_PER_TURN_MAX = 32


def open_socket(kind: int) -> Socket:
    socket: Socket = zmq.Context.instance().socket(kind)
    socket.linger = 0
    # A full queue drops messages or blocks. Our own byte credit bounds memory instead.
    socket.sndhwm = socket.rcvhwm = 0
    socket.sndbuf = socket.rcvbuf = 4 * 1024 * 1024
    socket.reconnect_ivl = 25
    if kind == zmq.ROUTER:
        socket.router_mandatory = 1
    return socket


def send_parts(socket: Socket, parts: Sequence[Buffer]) -> None:
    """pyzmq copies small parts whatever we ask, and shares large ones."""
    for part in parts[:-1]:
        _send(socket, part, _MORE, False)
    _send(socket, parts[-1], _DONTWAIT, False)


def readable(socket: Socket) -> bool:
    return bool(_get(socket, _EVENTS) & _POLLIN)


def receive_parts(socket: Socket, copied: int = 1) -> list[Buffer]:
    """One message from a readable socket. Parts after the first `copied` are not copied."""
    parts: list[Buffer] = [_recv(socket, _DONTWAIT) for _ in range(copied)]
    while _get(socket, _RCVMORE):
        parts.append(_recv(socket, _DONTWAIT, False).buffer)
    return parts


class Dialer:
    """One connection to a store on another machine, on the running event loop."""

    def __init__(
        self,
        endpoint: str,
        on_message: Callable[[list[Buffer]], None],
        secure: Callable[[Socket], None] | None = None,
    ) -> None:
        self._on_message = on_message
        self._loop = asyncio.get_running_loop()
        self._socket = open_socket(zmq.DEALER)
        if secure:
            secure(self._socket)
        self._socket.connect(endpoint)
        self._descriptor = self._socket.fileno()
        self._open = True
        self._loop.add_reader(self._descriptor, self._drain)

    def send(self, parts: Sequence[Buffer]) -> None:
        send_parts(self._socket, parts)
        # The descriptor signals edges only, and a send can swallow one.
        if readable(self._socket):
            self._loop.call_soon(self._drain)

    def _drain(self) -> None:
        for _ in range(_MESSAGES_PER_TURN_MAX):
            if not self._open or not readable(self._socket):
                return
            self._on_message(receive_parts(self._socket))
        self._loop.call_soon(self._drain)

    def close(self) -> None:
        self._open = False
        self._loop.remove_reader(self._descriptor)
        self._socket.close()
