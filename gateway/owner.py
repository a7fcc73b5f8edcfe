"""The HTTP API on a socket that only the broker's own user can reach. It asks for no password."""

import socket
from pathlib import Path

from keepwhile.actors.host import control, runtime
from keepwhile.actors.host.settings import Settings


def listen(settings: Settings, gateway: str) -> socket.socket:
    listener = control.listen_at(_path(settings, gateway))
    listener.setblocking(False)
    return listener


def find(settings: Settings) -> Path | None:
    """The socket of a gateway that serves this data folder, if there is one."""
    for process in runtime.running_processes(settings):
        path = _path(settings, process.name)
        if process.role == "gateway" and process.ready and not process.draining and path.exists():
            return path
    return None


def _path(settings: Settings, gateway: str) -> Path:
    return runtime.runtime_dir(settings) / f"{gateway}.owner"
