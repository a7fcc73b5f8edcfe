"""One DEALER socket for one TCP connection, on the running event loop."""

import asyncio
import functools
import itertools
import os
from collections.abc import Callable

import zmq
from zmq.utils.monitor import parse_monitor_message

from keepwhile.actors.link.curve import KeyPair, secure_client
from keepwhile.actors.link.sockets import Socket, readable, send_parts
from keepwhile.actors.model.vocabulary import Code, Refused
from keepwhile.client.engine import ConnectionLost

_FRAMES_PER_TURN_MAX = 32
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
_serials = itertools.count()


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
        self._on_frame = on_frame
        self._on_lost = on_lost
        self._loop = asyncio.get_running_loop()
        self._open = True
        self._socket = socket = _context(os.getpid()).socket(zmq.DEALER)
        # Credit and prefetch bound the queues; a high-water mark would block or drop instead.
        socket.sndhwm = socket.rcvhwm = 0
        socket.reconnect_ivl = _NEVER_MS
        socket.ipv6 = "[" in address
        self._monitor = socket.get_monitor_socket(_ENDINGS, f"inproc://monitor-{next(_serials)}")
        self._loop.add_reader(socket.fileno(), self._read)
        self._loop.add_reader(self._monitor.fileno(), self._watch)
        try:
            if curve is not None:
                secure_client(socket, *curve)
            socket.connect(address)
        except zmq.ZMQError as error:
            self.close()
            raise ConnectionLost(f"cannot connect to {address!r}: {error.strerror}") from None
        self._loop.call_soon(self._watch)

    def send(self, frame: bytes) -> None:
        try:
            send_parts(self._socket, (frame,))
        except zmq.Again:
            return  # libzmq has given the connection up, as the monitor is about to say.
        # The descriptor signals edges only, and a send can swallow one.
        if readable(self._socket):
            self._loop.call_soon(self._read)

    def _read(self) -> None:
        for _ in range(_FRAMES_PER_TURN_MAX):
            if not self._read_one():
                return
        self._loop.call_soon(self._read)

    def _read_one(self) -> bool:
        if not self._open or not readable(self._socket):
            return False
        self._on_frame(self._socket.recv())
        return True

    def _watch(self) -> None:
        if not self._open or not readable(self._monitor):
            return
        event = parse_monitor_message(self._monitor.recv_multipart())["event"]
        while self._read_one():
            pass
        if self._open:
            self._on_lost(self._cause(event))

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
        if self._open:
            self._open = False
            self._loop.remove_reader(self._socket.fileno())
            self._loop.remove_reader(self._monitor.fileno())
            self._socket.disable_monitor()
            self._monitor.close()
            self._socket.close()
