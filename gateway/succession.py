"""A gateway's retirement: its successor takes the listening sockets, and it keeps its clients.

Closing the last copy of a listener resets the connections that wait in its queue. So a successor
accepts from the very sockets that its predecessor did, and no client falls between the two.
"""

import asyncio
import logging
import socket
from contextlib import suppress
from pathlib import Path

import psutil

from keepwhile.actors.host import control, runtime
from keepwhile.actors.host.settings import Settings
from keepwhile.gateway.core.core import Core

log = logging.getLogger(__name__)

_SOCKETS_MAX = 64
_WATCH_SECONDS = 0.5


def offer(settings: Settings, name: str, listeners: list[socket.socket]) -> None:
    def give(successor: socket.socket) -> None:
        descriptors = [each.fileno() for each in listeners if each.fileno() >= 0]
        socket.send_fds(successor, [b"\0"], descriptors)

    control.serve_in_thread(control.listen_at(_path(settings, name)), give)


def inherit(settings: Settings, predecessor: str, own: list[socket.socket]) -> list[socket.socket]:
    """Returns `own`, with the predecessor's socket in place of each that has the same address."""
    descriptors: list[int] = []
    # If it has died, its sockets have gone with it.
    with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(control.PATIENCE_SECONDS / 4)
        connection.connect(str(_path(settings, predecessor)))
        descriptors = socket.recv_fds(connection, 1, _SOCKETS_MAX)[1]
    given = [socket.socket(fileno=descriptor) for descriptor in descriptors]
    by_address = {each.getsockname(): each for each in given}
    chosen = [by_address.get(each.getsockname(), each) for each in own]
    for each in (*own, *given):
        if each in chosen:
            each.setblocking(False)
        else:
            each.close()
    return chosen


async def outlast_clients(core: Core, listeners: list[socket.socket]) -> None:
    """Takes no more clients, and returns when the last has left."""
    addresses = [each.getsockname() for each in listeners if each.fileno() >= 0]
    places = {each if isinstance(each, str) else each[1] for each in addresses}
    core.retired.set_result(None)
    log.info("draining: serving %d connections until they end", len(core.transports.open))
    while True:
        await asyncio.sleep(_WATCH_SECONDS)
        idle = {each.fileno() for each in listeners}
        if not core.transports.open and not await asyncio.to_thread(_has_clients, places, idle):
            return


def _has_clients(places: set[int | str], listeners: set[int]) -> bool:
    """Only the system knows of them all: an HTTP client or a TLS handshake has no transport."""
    sockets = psutil.Process().net_connections("all")
    addresses = [each.laddr for each in sockets if each.fd not in listeners]
    return any(getattr(each, "port", each) in places for each in addresses)


def _path(settings: Settings, name: str) -> Path:
    return runtime.runtime_dir(settings) / f"{name}.listeners"
