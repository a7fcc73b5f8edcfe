"""The store's end of links between machines: a libzmq ROUTER over TCP, with CURVE."""

from collections.abc import Sequence
from typing import Any, cast

import zmq

from keepwhile.actors.host.settings import StartupError
from keepwhile.actors.link import curve
from keepwhile.actors.link.frames import Buffer
from keepwhile.actors.link.sockets import open_socket, readable, receive_parts, send_parts
from keepwhile.store.peers import Address
from keepwhile.store.routers import Incoming


def tcp_endpoint(host: str, port: int | str) -> str:
    return f"tcp://[{host.strip('[]')}]:{port}" if ":" in host else f"tcp://{host}:{port}"


class CurveRouter:
    def __init__(self, host: str, port: int, keys: curve.KeyPair) -> None:
        """Lets in only those who have the same key. Port 0 is any free one."""
        self._socket = socket = open_socket(zmq.ROUTER)
        curve.secure_server(socket, curve.ServerKeys(keys, frozenset({keys.public})))
        # Else the connections of a host that vanished would stay for ever.
        socket.tcp_keepalive, socket.tcp_keepalive_idle = 1, 30
        socket.ipv6 = ":" in host
        try:
            socket.bind(tcp_endpoint(host, port or "*"))
        except zmq.ZMQError as error:
            raise StartupError(
                f"cannot listen on {host} port {port} (store_port): {error}"
            ) from None
        self.port = int(socket.get_string(zmq.LAST_ENDPOINT).rpartition(":")[2])

    def wait(self, timeout_ms: int, also: int | None) -> None:
        watched: list[Any] = [each for each in (self._socket, also) if each is not None]
        zmq.zmq_poll([(each, zmq.POLLIN) for each in watched], timeout_ms)

    def receive(self) -> Incoming:
        while readable(self._socket):
            address, *parts = receive_parts(self._socket, copied=2)
            yield address, parts

    def send(self, address: Address, parts: Sequence[Buffer]) -> bool:
        try:
            send_parts(self._socket, [cast(bytes, address), *parts])
        except zmq.ZMQError:
            return False
        return True
