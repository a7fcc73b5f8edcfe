"""One client's connection: cuts its input into frames, and hands them to its channels."""

# Compiled by mypyc.

import asyncio
from typing import TYPE_CHECKING, Any

from keepwhile.actors.model.messages import make_route
from keepwhile.actors.model.vocabulary import Code, Outcome, Refused
from keepwhile.gateway.amqp091.assembling import Assembler, Partial
from keepwhile.gateway.amqp091.channel import CLOSE_PATIENCE_SECONDS, Channel
from keepwhile.gateway.amqp091.codec import decode, encode, frame
from keepwhile.gateway.amqp091.declaring import BINDING_REPLIES, change_binding
from keepwhile.gateway.amqp091.deliveries import Buffer
from keepwhile.gateway.amqp091.handshake import Handshake
from keepwhile.gateway.amqp091.methods import (
    BODY_FRAME,
    FRAME_END,
    FRAME_HEAD,
    HEADER_FRAME,
    HEARTBEAT_FRAME,
    METHOD_FRAME,
    PROTOCOL_HEADER,
    Method,
)
from keepwhile.gateway.amqp091.replies import Reply, Violation, connection_close
from keepwhile.gateway.amqp091.scanning import PUBLISH_ID, Run, scan_acks, scan_publishes
from keepwhile.gateway.amqp091.tables import Malformed
from keepwhile.gateway.core.connection import Connection

if TYPE_CHECKING:
    from keepwhile.gateway.core.core import Core

_AMQP10_HEADERS = (b"AMQP\x03\x01\x00\x00", b"AMQP\x00\x01\x00\x00")
_FRAME_TYPES = (METHOD_FRAME, HEADER_FRAME, BODY_FRAME, HEARTBEAT_FRAME)
_HEARTBEAT = frame(HEARTBEAT_FRAME, 0, b"")
_ACK_ID = Method.BASIC_ACK.to_bytes(4)
_ACK_BYTES = 13
_BINDING_IDS = tuple(method.to_bytes(4) for method in BINDING_REPLIES)
_CONNECTION_CLASS = 10
_UNSENT_BYTES_MAX = 128 * 1024
_frame_head = FRAME_HEAD.unpack_from

# A bind or unbind under way: its channel, its method, its outcome and its reply.
_Binding = tuple[Channel, Method, "asyncio.Future[Any]", Method | None]


class Amqp091Connection(Connection):
    def __init__(self, core: "Core") -> None:
        super().__init__(core)
        self.handshake = Handshake(self)
        self.assembler = Assembler(core.settings.message_bytes_max)
        self.channels: dict[int, Channel] = {}
        self._greeted = False
        self._cause = 0
        self._unsent: list[Buffer] | None = None
        self._bytes_handed_over = 0
        self._run: Run | None = None
        self._bindings: list[_Binding] = []
        # Body frames are taken as they arrive, so that no large leftover is ever copied.
        self._body_channel = 0
        self._body_bytes_left = 0  # With the frame's end.

    # Output.

    def write(self, data: bytes) -> None:
        self.write_parts([data])

    def write_parts(self, parts: list[Buffer]) -> None:
        """A loop turn's first write leaves at once, and those after it share a system call."""
        if self.closed:
            return
        for part in parts:
            self.bytes_sent += len(part)
        if self._unsent is None:
            self._send(parts)
            self._unsent = []
            self.core.at_end_of_turn(self._end_turn)
        else:
            self._unsent += parts
            if self.bytes_sent - self._bytes_handed_over > _UNSENT_BYTES_MAX:
                unsent, self._unsent = self._unsent, []
                self._send(unsent)

    def _end_turn(self) -> None:
        unsent, self._unsent = self._unsent, None
        if unsent:
            self._send(unsent)

    def _send(self, parts: list[Buffer]) -> None:
        self._bytes_handed_over = self.bytes_sent
        if self.transport.is_closing():
            return
        if len(parts) == 1:
            self.transport.write(parts[0])
        else:
            self.transport.writelines(parts)

    def fail(self, error: Refused, cause: int) -> None:
        """Closes the connection, naming the method that failed."""
        self._cause = cause
        self.close_with(error)

    def say_goodbye(self, error: Refused) -> None:
        self.write(connection_close(error, self._cause) if self._greeted else PROTOCOL_HEADER)

    def send_heartbeat(self) -> None:
        self.write(_HEARTBEAT)

    def on_blocked(self, reason: str | None) -> None:
        if not self.handshake.client_can("connection.blocked"):
            return
        if reason is None:
            self.write(encode(0, Method.CONNECTION_UNBLOCKED))
        else:
            self.write(encode(0, Method.CONNECTION_BLOCKED, reason))

    def on_closed(self) -> None:
        self._end_turn()
        for channel in self.channels.values():
            channel.open = False
        self.channels.clear()
        self.assembler.partials.clear()

    def describe(self) -> dict[str, Any]:
        handshake = self.handshake
        return {
            "protocol": "AMQP 0-9-1",
            "client_properties": handshake.client_properties,
            "auth_mechanism": handshake.mechanism,
            "timeout": handshake.heartbeat_seconds,
            "frame_max": handshake.frame_max,
            "channel_max": handshake.channel_max,
            "channels": [channel.describe() for channel in self.channels.values() if channel.open],
        }

    # Input.

    def parse(self, data: bytes) -> int:
        at = 0
        if not self._greeted:
            if len(data) < len(PROTOCOL_HEADER):
                return 0
            if data.startswith(_AMQP10_HEADERS):
                self._hand_over(data)
                return len(data)
            if not data.startswith(PROTOCOL_HEADER):
                raise Refused(Code.MALFORMED, f"{data[:8]!r} is not an AMQP protocol header")
            self._greeted = True
            self.handshake.greet()
            at = len(PROTOCOL_HEADER)
        try:
            at = self._parse_frames(data, at)
        finally:
            self._publish_run()
        if self._bindings:
            self.run(self._answer_bindings())
        return at

    def _hand_over(self, data: bytes) -> None:
        """The client speaks AMQP 1.0, which shares this port."""
        from keepwhile.gateway.amqp10.connection import Amqp10Connection

        if self.transport.is_closing():
            self.close()
            return
        successor = self.core.transport(Amqp10Connection(self.core.front))
        self._set_reading(True)
        self.closed = self.busy = True
        del self.core.connections[self]
        self.transport.set_protocol(successor)
        successor.connection_made(self.transport)
        successor.data_received(data)

    def _parse_frames(self, data: bytes, at: int) -> int:
        limit = len(data)
        if self._body_bytes_left:
            at = self._take_body(data, at)
        while at + 7 <= limit and not self.busy:
            kind, number, size = _frame_head(data, at)
            end = at + 8 + size
            if self._bindings and not (
                kind == METHOD_FRAME and data.startswith(_BINDING_IDS, at + 7)
            ):
                break
            if size > self.handshake.frame_max or kind not in _FRAME_TYPES:
                raise _bad_frame_head(kind, size, self.handshake.frame_max)
            if kind == BODY_FRAME:
                if self._content_channel(number).open:
                    self.assembler.start_body_frame(number, size)
                self._body_channel, self._body_bytes_left = number, size + 1
                at = self._take_body(data, at + 7)
                continue
            if end > limit:
                self.wanted = end - at
                break
            if data[end - 1] != FRAME_END:
                raise _bad_frame_end(kind, data[end - 1])
            if kind == METHOD_FRAME:
                scanned = self._scan(data, at, end, number)
                if scanned > at:
                    end = scanned
                elif not self._on_method(number, data[at + 7 : end - 1]):
                    break
            elif kind == HEADER_FRAME:
                self._on_header(self._content_channel(number), data[at + 7 : end - 1])
            elif number:
                raise Violation(Reply.UNEXPECTED_FRAME, f"a heartbeat on channel {number}")
            at = end
        return at

    def _scan(self, data: bytes, at: int, end: int, number: int) -> int:
        """Takes a run of publishes or acknowledgements in bulk, if one starts with this frame."""
        channel = self.channels.get(number)
        if channel is None or not channel.open or number in self.assembler.partials:
            return at
        method = data[at + 7 : at + 11]
        if method == PUBLISH_ID:
            run = self._run_for(number, data[end - 2] == 1)
            if self.closed or not channel.open:
                return at
            payload_max = min(self.handshake.frame_max, self.core.settings.message_bytes_max)
            return scan_publishes(data, at, run, payload_max)
        if method != _ACK_ID or end - at != _ACK_BYTES + 8 or data[end - 2]:
            return at
        self._publish_run()
        end, bounds = scan_acks(data, at)
        if channel.open:
            settle = channel.consuming.settle
            try:
                for index in range(0, len(bounds), 2):
                    settle(bounds[index], bounds[index + 1], Outcome.ACK)
            except Refused as error:
                channel.fail(error, Method.BASIC_ACK)
        return end

    def _run_for(self, number: int, mandatory: bool) -> Run:
        run = self._run
        if run is None or run.channel != number or run.mandatory != mandatory:
            self._publish_run()
            run = self._run = Run(number, mandatory)
        return run

    def _publish_run(self) -> None:
        run, self._run = self._run, None
        if run is None or not run.routes:
            return
        channel = self.channels.get(run.channel)
        if channel is not None and channel.open:
            try:
                channel.publishing.publish(run)
            except Refused as error:
                channel.fail(error, Method.BASIC_PUBLISH)

    # Content, frame by frame.

    def _content_channel(self, number: int) -> Channel:
        channel = self.channels.get(number)
        if channel is None:
            raise Violation(
                Reply.UNEXPECTED_FRAME, f"content on channel {number}, which is not open"
            )
        return channel

    def _on_header(self, channel: Channel, payload: bytes) -> None:
        if not channel.open:
            return
        partial = self.assembler.add_header(channel.number, payload)
        try:
            channel.session.check_size(partial.missing)
        except Refused as error:
            self._publish_run()
            channel.fail(error, Method.BASIC_PUBLISH)
            return
        self._finish_if_whole(channel.number)

    def _take_body(self, data: bytes, at: int) -> int:
        end = at + self._body_bytes_left
        if end > len(data):
            self.assembler.add_piece(self._body_channel, data, at, len(data))
            self._body_bytes_left = end - len(data)
            return len(data)
        if data[end - 1] != FRAME_END:
            raise _bad_frame_end(BODY_FRAME, data[end - 1])
        self.assembler.add_piece(self._body_channel, data, at, end - 1)
        self._body_bytes_left = 0
        self._finish_if_whole(self._body_channel)
        return end

    def _finish_if_whole(self, number: int) -> None:
        partial = self.assembler.partials.get(number)
        if partial is None or partial.missing or partial.properties is None:
            return
        self.assembler.forget(number)
        run = self._run_for(number, partial.mandatory)
        run.routes.append(partial.route)
        run.properties.append(partial.properties)
        run.bodies.append(b"".join(partial.pieces))

    # Methods.

    def _on_method(self, number: int, payload: bytes) -> bool:
        """Returns False if the frame must be parsed again, once earlier binds are answered."""
        try:
            method, arguments = decode(payload)
        except Malformed as error:
            raise Violation(Reply.FRAME_ERROR, str(error)) from None
        if method is not Method.BASIC_PUBLISH:
            self._publish_run()
        if self.closed:
            return True
        try:
            channel = self.channels.get(number)
            if not number:
                self._on_connection_method(method, arguments)
            elif channel is None or not channel.open:
                self._on_method_without_channel(number, method, channel is not None)
            elif number in self.assembler.partials:
                raise self.assembler.unexpected(number, method.label)
            elif method in BINDING_REPLIES:
                return self._start_binding(channel, method, arguments)
            elif method is Method.BASIC_PUBLISH:
                exchange, key, mandatory, immediate = arguments
                if immediate:
                    raise Refused(Code.NOT_IMPLEMENTED, "immediate=true")
                route = make_route(exchange.encode(), key.encode())
                self.assembler.partials[number] = Partial(route, mandatory)
            elif method is Method.CHANNEL_OPEN:
                raise Violation(Reply.CHANNEL_ERROR, "second 'channel.open' seen")
            else:
                channel.handle(method, arguments)
        except Refused as error:
            self._publish_run()
            self.fail(error, method)
        return True

    def _on_connection_method(self, method: Method, arguments: list[Any]) -> None:
        if method is Method.CONNECTION_CLOSE:
            self.run(self._close_politely())
        elif self.session is None:
            self.handshake.handle(method, arguments)
        elif method is Method.CONNECTION_UPDATE_SECRET:
            self.run(self.handshake.update_secret(arguments[0]))
        elif method not in (Method.CONNECTION_BLOCKED, Method.CONNECTION_UNBLOCKED):
            raise Violation(Reply.COMMAND_INVALID, f"unexpected method {method.label} on channel 0")

    def _on_method_without_channel(self, number: int, method: Method, closing: bool) -> None:
        if self.session is None or method >> 16 == _CONNECTION_CLASS:
            text = f"unexpected method {method.label} on channel {number}"
            raise Violation(Reply.COMMAND_INVALID, text)
        if method is Method.CHANNEL_CLOSE_OK:
            self.channels.pop(number, None)
        elif closing:
            # What the client sent before it saw our close is dropped. Closes may cross.
            if method is Method.CHANNEL_CLOSE:
                self.write(encode(number, Method.CHANNEL_CLOSE_OK))
        elif method is not Method.CHANNEL_OPEN:
            raise Violation(Reply.CHANNEL_ERROR, "expected 'channel.open'")
        elif len(self.channels) >= self.handshake.channel_max:
            text = f"more channels than the negotiated channel_max ({self.handshake.channel_max})"
            raise Violation(Reply.NOT_ALLOWED, text)
        else:
            channel = self.channels[number] = Channel(self, self.session, number)
            channel.send(Method.CHANNEL_OPEN_OK, b"")

    def _start_binding(self, channel: Channel, method: Method, arguments: list[Any]) -> bool:
        try:
            self._bindings.append((channel, method, *change_binding(channel, method, arguments)))
        except Refused as error:
            if self._bindings:
                return False
            channel.fail(error, method)
        return True

    async def _answer_bindings(self) -> None:
        bindings, self._bindings = self._bindings, []
        for channel, method, done, reply in bindings:
            try:
                await done
            except Refused as error:
                channel.fail(error, method)
            else:
                if reply is not None:
                    channel.send(reply)

    async def _close_politely(self) -> None:
        if self.session is not None:
            await asyncio.gather(*(channel.wind_up() for channel in self.channels.values()))
            await asyncio.wait([self.session.close()], timeout=CLOSE_PATIENCE_SECONDS)
        self.write(encode(0, Method.CONNECTION_CLOSE_OK))
        self.close()


def _bad_frame_head(kind: int, size: int, frame_max: int) -> Violation:
    if kind not in _FRAME_TYPES:
        return Violation(Reply.FRAME_ERROR, f"unknown frame type {kind}")
    return Violation(Reply.FRAME_ERROR, f"a frame of {size} bytes exceeds frame_max ({frame_max})")


def _bad_frame_end(kind: int, end: int) -> Violation:
    return Violation(Reply.FRAME_ERROR, f"a frame of type {kind} ends with {end:#04x}, not 0xce")
