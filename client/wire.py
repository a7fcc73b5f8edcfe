"""One DEALER socket for one TCP connection, on the running event loop."""

import functools
import os
from collections.abc import Callable

import zmq

from keepwhile.actors.link.curve import KeyPair, secure_client
from keepwhile.actors.link.sockets import Dealer, Socket, open_socket
from keepwhile.actors.model.vocabulary import Code, Refused
from keepwhile.client.engine import ConnectionLost

_SOCKETS_MAX = 65_535
# libzmq's own reconnect would leave a silent hole, and switching it off would discard the broker's
# last words unread. So it is put off for longer than this socket lives.
_NEVER_MS = 86_400_000
_ENDINGS = (
    zmq.EVENT_DISCONNECTED
    | zmq.EVENT_CONNECT_RETRIED
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
)


@functools.cache
def _context(_pid: int) -> "zmq.Context[Socket]":
    """Our own, so that the program may end its, and a new one after a fork."""
    context = zmq.Context()
    context.set(zmq.MAX_SOCKETS, min(_SOCKETS_MAX, int(context.get(zmq.SOCKET_LIMIT))))
    context.linger = 0
    return context


class Wire:
    def __init__(
        self,
        address: str,
        curve: tuple[KeyPair, str] | None,
        on_frame: Callable[[bytes], None],
        on_lost: Callable[[Exception], None],
    ) -> None:
        self._address = address
        socket = open_socket(zmq.DEALER, _context(os.getpid()))
        socket.reconnect_ivl = _NEVER_MS
        socket.ipv6 = "[" in address
        self._dealer = Dealer(
            socket,
            _ENDINGS,
            on_message=lambda parts: on_frame(bytes(parts[0])),
            on_event=lambda event: on_lost(self._cause(event)),
        )
        try:
            if curve is not None:
                secure_client(socket, *curve)
            socket.connect(address)
        except zmq.ZMQError as error:
            self.close()
            raise ConnectionLost(f"cannot connect to {address!r}: {error.strerror}") from None

    def send(self, frame: bytes) -> None:
        self._dealer.send((frame,))

    def _cause(self, event: int) -> Exception:
        if event == zmq.EVENT_CONNECT_RETRIED:
            return ConnectionLost(f"cannot connect to {self._address}: is the broker running?")
        if event == zmq.EVENT_DISCONNECTED:
            return ConnectionLost(f"the connection to {self._address} was lost")
        if event == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
            return Refused(Code.LOGIN_FAILED, f"{self._address} does not allow this CURVE key")
        return ConnectionLost(
            f"the handshake with {self._address} failed: it is not a zmq_port, "
            "only one side uses CURVE, or server_key is wrong"
        )

    def close(self) -> None:
        self._dealer.close()
