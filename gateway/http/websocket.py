"""WebSocket messages, between a socket and a protocol's connection.

aiohttp's reader would buffer each message whole, before any login. wsproto passes payload on as
it arrives, so the protocol's own limits and back-pressure apply just as they do over TCP.
"""

import asyncio
from collections.abc import Callable, Iterable
from typing import Any

from wsproto.connection import SERVER, Connection, ConnectionState
from wsproto.events import BytesMessage, CloseConnection, Event, Ping, Pong, TextMessage
from wsproto.frame_protocol import CloseReason

_NORMAL = CloseConnection(CloseReason.NORMAL_CLOSURE)
_BINARY_ONLY = CloseConnection(CloseReason.UNSUPPORTED_DATA, "this protocol takes binary only")


def _text_if_possible(payload: bytes) -> Event:
    try:
        return TextMessage(payload.decode())
    except UnicodeDecodeError:
        return BytesMessage(payload)


class WebSocket(asyncio.Transport, asyncio.Protocol):
    """The protocol of an upgraded socket, and the transport of a connection.

    With `split`, each piece of a write is a message of its own, as text where it is UTF-8.
    Without it, all messages are binary, both ways. `peer` differs from the socket's own behind a
    proxy, whose clients must not pass for loopback.
    """

    def __init__(
        self,
        socket: asyncio.Transport,
        connection: asyncio.Protocol,
        split: Callable[[bytes], Iterable[bytes]] | None,
        peer: tuple[str, int],
    ) -> None:
        self._socket = socket
        self._connection = connection
        self._split = split
        self._peer = peer
        self._framing = Connection(SERVER)
        self._congested = False
        self._pong: Pong | None = None

    # The socket calls these.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._connection.connection_made(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._framing.receive_data(None)
        self._connection.connection_lost(exc)

    def pause_writing(self) -> None:
        self._congested = True
        self._connection.pause_writing()

    def resume_writing(self) -> None:
        self._congested = False
        self._answer_ping()
        self._connection.resume_writing()

    def data_received(self, data: bytes) -> None:
        if self._framing.state is ConnectionState.CLOSED:
            return
        self._framing.receive_data(data)
        payloads: list[bytes | bytearray] = []
        closing = None
        for event in self._framing.events():
            if isinstance(event, BytesMessage):
                payloads.append(event.data)
            elif isinstance(event, TextMessage) and self._split is not None:
                payloads.append(event.data.encode())
            elif isinstance(event, Ping):
                self._pong = event.response()
            elif not isinstance(event, Pong):
                # wsproto reports a bad frame as a close, but leaves the state open.
                closing = event if isinstance(event, CloseConnection) else _BINARY_ONLY
                break
        if payload := b"".join(payloads):
            self._connection.data_received(payload)
        self._answer_ping()
        if closing is not None:
            self._send_close(closing if self._framing.state is ConnectionState.OPEN else _NORMAL)
            self._socket.close()

    def _answer_ping(self) -> None:
        # Only the latest ping needs an answer, so a client that never reads cannot pile them up.
        if self._pong is not None and not self._congested:
            pong, self._pong = self._pong, None
            self._send([pong])

    def _send(self, events: Iterable[Event]) -> None:
        if self._framing.state is ConnectionState.OPEN and not self._socket.is_closing():
            self._socket.write(b"".join(map(self._framing.send, events)))

    def _send_close(self, close: CloseConnection) -> None:
        due = self._framing.state in (ConnectionState.OPEN, ConnectionState.REMOTE_CLOSING)
        if due and not self._socket.is_closing():
            self._socket.write(self._framing.send(close))

    # The connection calls these.

    def write(self, data: "bytes | bytearray | memoryview[Any]") -> None:
        if self._split is None:
            self._send([BytesMessage(bytes(data))])
        else:
            # Many STOMP clients expect one frame in each message.
            self._send(map(_text_if_possible, self._split(bytes(data))))

    def can_write_eof(self) -> bool:
        return True

    def write_eof(self) -> None:
        """The client's own close frame then ends the connection."""
        self._send_close(_NORMAL)
        if self._socket.can_write_eof() and not self._socket.is_closing():
            self._socket.write_eof()

    def close(self) -> None:
        self._send_close(_NORMAL)
        self._socket.close()

    def abort(self) -> None:
        self._socket.abort()

    def is_closing(self) -> bool:
        return self._socket.is_closing()

    def pause_reading(self) -> None:
        self._socket.pause_reading()

    def resume_reading(self) -> None:
        self._socket.resume_reading()

    def set_write_buffer_limits(self, high: int | None = None, low: int | None = None) -> None:
        self._socket.set_write_buffer_limits(high, low)

    def get_write_buffer_size(self) -> int:
        return self._socket.get_write_buffer_size()

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        return self._peer if name == "peername" else self._socket.get_extra_info(name, default)
