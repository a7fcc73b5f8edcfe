"""The connection under a gateway's or scheduler's link to a store."""

# Compiled by mypyc.

from collections.abc import Callable, Sequence

import zmq

from keepwhile.actors.link import curve
from keepwhile.actors.link.frames import SIGN_OF_LIFE, Buffer
from keepwhile.actors.link.pieces import Joiner, cut
from keepwhile.actors.link.sockets import Dealer, open_socket

_RECONNECT_MS = 25


class Dialer:
    """It keeps trying until a store accepts it, and then lasts as long as that one connection.

    libzmq would reconnect and leave a silent hole, so the end is reported, as a message without
    parts. With `keys`, which are the cluster's, the store may be on another host.
    """

    def __init__(
        self,
        endpoint: str,
        on_message: Callable[[list[Buffer]], None],
        keys: curve.KeyPair | None = None,
    ) -> None:
        self._on_message = on_message
        self._joiner = Joiner() if keys else None
        self._accepted = False
        socket = open_socket(zmq.DEALER)
        socket.reconnect_ivl = _RECONNECT_MS
        socket.ipv6 = "[" in endpoint
        if keys:
            curve.secure_client(socket, keys, keys.public)
        events = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
        self._dealer = Dealer(socket, events, self._receive, self._on_event)
        socket.connect(endpoint)

    def send(self, parts: Sequence[Buffer]) -> None:
        for message in cut(parts) if self._joiner else (parts,):
            self._dealer.send(message)

    def _receive(self, message: list[Buffer]) -> None:
        parts = self._joiner.add(message) if self._joiner else message
        self._on_message(parts or SIGN_OF_LIFE)

    def _on_event(self, event: int) -> None:
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self._accepted = True
        elif self._accepted:
            self.close()
            self._on_message([])

    def close(self) -> None:
        self._dealer.close()
