"""One blocking TCP connection. After its set-up, an `Endpoint` may take it over."""

import socket

from bench.errors import BenchError

LOOPBACK = "127.0.0.1"
_SETUP_TIMEOUT_SECONDS = 300
_IP_BIND_ADDRESS_NO_PORT = 24  # Linux's. Python names it from 3.12 on.
_READ_BYTES = 65536


class Link:
    def __init__(self, port: int, source: str | None = None) -> None:
        self.socket = socket.socket()
        self.socket.settimeout(_SETUP_TIMEOUT_SECONDS)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.unread = bytearray()
        try:
            if source:
                # Else the port is taken from every address, also for a minute after the close.
                self.socket.setsockopt(socket.IPPROTO_IP, _IP_BIND_ADDRESS_NO_PORT, 1)
                self.socket.bind((source, 0))
            self.socket.connect((LOOPBACK, port))
        except OSError:
            self.socket.close()
            raise

    def read(self) -> None:
        """Add one socket read to `unread`."""
        data = self.socket.recv(_READ_BYTES)
        if not data:
            raise BenchError("the broker closed the connection")
        self.unread += data

    def peek(self, size: int) -> bytes:
        while len(self.unread) < size:
            self.read()
        return bytes(self.unread[:size])

    def take(self, size: int) -> bytes:
        data = self.peek(size)
        del self.unread[:size]
        return data

    def take_through(self, terminator: bytes) -> bytes:
        while (end := self.unread.find(terminator)) < 0:
            self.read()
        return self.take(end + len(terminator))

    def send_all(self, data: bytes) -> None:
        self.socket.sendall(data)

    def close(self) -> None:
        self.socket.close()
