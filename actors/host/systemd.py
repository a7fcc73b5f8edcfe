"""Tells systemd how the broker is doing, as sd_notify(3) describes."""

import os
import socket
import time
from contextlib import suppress


class Notifier:
    """Does nothing outside a unit of `Type=notify`."""

    def __init__(self) -> None:
        # Children must not speak for the service, so they do not inherit the address.
        address = os.environ.pop("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address

    def ready(self) -> None:
        self._send("READY=1")

    def reloading(self) -> None:
        self._send(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}")

    def _send(self, state: str) -> None:
        if self._address:
            with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                sender.sendto(state.encode(), socket.MSG_DONTWAIT, self._address)
