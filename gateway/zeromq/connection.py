"""One ZeroMQ client: its hello, its numbered requests, and its publishers' credit."""

from typing import TYPE_CHECKING, Any

from msgspec import Raw, Struct, msgpack

from keepwhile.actors.model import native
from keepwhile.actors.model.records import User
from keepwhile.actors.model.vocabulary import Code, Refused
from keepwhile.gateway.core.connection import Connection
from keepwhile.gateway.core.publisher import Publisher, Receipt
from keepwhile.gateway.core.session import Session
from keepwhile.gateway.zeromq import columns
from keepwhile.gateway.zeromq.consumers import Consumers
from keepwhile.gateway.zeromq.content import UNDECODABLE
from keepwhile.gateway.zeromq.operations import perform
from keepwhile.gateway.zeromq.zmtp import Mechanism, Null, Stream, malformed

if TYPE_CHECKING:
    from asyncio import BaseTransport

    from keepwhile.gateway.core.core import Core

CREDIT_BYTES = 4 * 1024 * 1024
_FRAME_BYTES_BEFORE_LOGIN_MAX = 16 * 1024
# Room in a frame for all but one body.
_FRAME_SLACK_BYTES = 2 * 1024 * 1024
_HANDSHAKE_SECONDS_WHEN_FULL = 1.0
_SHOWN_CHARACTERS_MAX = 300


class _Envelope(Struct):
    """What every request of every version has."""

    op: str
    n: int
    version: int = native.VERSION


_decode_request = msgpack.Decoder(native.AnyRequest).decode
_decode_envelope = msgpack.Decoder(_Envelope).decode
_encode = msgpack.Encoder().encode


class NativeConnection(Connection):
    _session: Session
    _publisher: Publisher
    _consumers: Consumers

    def __init__(self, core: "Core", mechanism: Mechanism | None = None) -> None:
        super().__init__(core)
        self._mechanism = mechanism or Null()
        self._stream = Stream(self._mechanism, self.write, _FRAME_BYTES_BEFORE_LOGIN_MAX)
        self._number = 0
        self._unconfirmed_bytes = 0
        self._hold = False
        self._turned_away: Refused | None = None
        self._name = ""
        self._heartbeat_seconds = 0.0
        self._anonymous = False

    def connection_made(self, transport: "BaseTransport") -> None:
        super().connection_made(transport)
        self._stream.greet()

    def close_with(self, error: Refused) -> None:
        if error.code is Code.LIMIT and not self._stream.ready and self._turned_away is None:
            # ZMTP cannot carry the reason before its handshake is over.
            self._turned_away = error
            self.core.loop.call_later(_HANDSHAKE_SECONDS_WHEN_FULL, self.close_with, error)
        else:
            super().close_with(error)

    def parse(self, data: bytes) -> int:
        stream, at = self._stream, 0
        while at < len(data) and not self.busy:
            message, end = stream.read(data, at)
            if end == at:
                self.wanted = stream.wanted
                break
            at = end
            if self._turned_away is not None and stream.ready:
                raise self._turned_away
            if message is not None:
                self._receive(message)
        return at

    def _receive(self, frame: memoryview) -> None:
        request = self._decode(frame)
        if request is None:
            return
        if self.session is None:
            assert isinstance(request, native.Hello)
            self.run(self._log_in(request))
            return
        spent = self._unconfirmed_bytes >= CREDIT_BYTES
        if spent and isinstance(request, native.Publish | native.Replicate):
            text = f"a publish came without credit: {CREDIT_BYTES} bytes were unconfirmed"
            raise Refused(Code.LIMIT, text)
        try:
            self._dispatch(request, len(frame) + native.PUBLISH_COST_BYTES)
        except Refused as error:
            self._refuse(request.n, error)

    def _decode(self, frame: memoryview) -> native.Request[Any] | None:
        """The request, or None if it was refused. What has no usable number ends the link."""
        if self.session is not None and len(frame) <= native.REQUEST_BYTES_MAX:
            try:
                request: native.Request[Any] = _decode_request(frame)
            except UNDECODABLE:
                pass  # Worded below.
            else:
                self._count(request.n)
                return request
        try:
            envelope = _decode_envelope(frame)
        except UNDECODABLE as error:
            raise malformed(f"expected a msgpack map with 'op' and 'n': {_short(error)}") from None
        if self.session is None:
            _check_first(envelope)
        self._count(envelope.n)
        try:
            return self._decode_with_care(frame, envelope.op)
        except Refused as error:
            if self.session is None:
                raise
            self._refuse(envelope.n, error)
            return None

    def _decode_with_care(self, frame: memoryview, op: str) -> native.Request[Any]:
        if op == "replicate":
            self._check_administrator()
        elif op != "publish" and len(frame) > native.REQUEST_BYTES_MAX:
            text = f"only a publish may be larger than {native.REQUEST_BYTES_MAX} bytes"
            raise Refused(Code.TOO_LARGE, text)
        try:
            request: native.Request[Any] = _decode_request(frame)
        except UNDECODABLE as error:
            raise Refused(Code.INVALID, f"invalid request: {_short(error)}") from None
        return request

    def _count(self, number: int) -> None:
        self._number += 1
        if number != self._number:
            raise malformed(f"expected message number {self._number}, but {number} came")

    async def _log_in(self, hello: native.Hello) -> None:
        logins, settings = self.core.logins, self.core.settings
        if hello.user is None:
            user = logins.anonymously(self.peer)
        else:
            user = await logins.by_password(hello.user, hello.password.encode(), self.peer)
        self._session = session = self.open_session(user, hello.vhost)
        self._publisher = session.publisher(self._confirm)
        self._consumers = Consumers(session, self._send)
        self._name, self._anonymous = hello.name, hello.user is None
        seconds = hello.heartbeat_seconds
        self._heartbeat_seconds = seconds = (
            settings.heartbeat_seconds if seconds is None else seconds
        )
        self.set_heartbeats(seconds, 3 * seconds)
        body_bytes = settings.message_bytes_max
        self._stream.frame_bytes_max = frame_bytes = body_bytes + _FRAME_SLACK_BYTES
        self._answer(
            hello.n,
            native.Welcome(
                native.VERSION, settings.cluster_name, CREDIT_BYTES, body_bytes, frame_bytes
            ),
        )

    def _dispatch(self, request: native.Request[Any], cost: int) -> None:
        match request:
            case native.Publish():
                messages = columns.published(request, self._session)
                self._unconfirmed_bytes += cost
                self._publisher.publish(messages, (request.n, cost))
            case native.Settle():
                self._consumers.settle(request)
            case native.Credit():
                self._consumers.add_credit(request)
            case native.Ping():
                self._answer(request.n, None)
            case native.Replicate():
                self._check_administrator()
                self._session.rights.check("write", "queue", request.queue)
                queue_id, _ = self._session.topology.find_queue(request.queue)
                messages = columns.replicated(request, self._session)
                self._unconfirmed_bytes += cost
                self._publisher.publish_to(queue_id, messages, (request.n, cost))
            case native.Hello():
                raise Refused(Code.INVALID, "this connection has logged in already")
            case native.Close():
                self.run(self._leave(request.n))
            case _:
                self.run(self._perform(request))

    def _check_administrator(self) -> None:
        name = self._session.user
        user = self.core.replica.at(User, "user", name)
        if user is None or "administrator" not in user.tags:
            text = f"replicate needs the administrator tag, which user '{name}' lacks"
            raise Refused(Code.ACCESS_REFUSED, text)

    async def _perform(self, request: native.Request[Any]) -> None:
        try:
            match request:
                case native.Consume():
                    consumer = await self._consumers.consume(request)
                    position = min(
                        (early.position for early in consumer.early or ()), default=consumer.reached
                    )
                    subscription = consumer.reader.subscription
                    self._answer(
                        request.n, native.Attached(subscription, position, consumer.active)
                    )
                    consumer.start()
                case native.Get():
                    self._answer(request.n, await self._consumers.get(request))
                case native.Cancel():
                    await self._consumers.cancel(request.consumer)
                    self._answer(request.n, None)
                case _:
                    self._answer(request.n, await perform(self._session, request))
        except Refused as error:
            if error.code is Code.MOVED:
                raise
            self._refuse(request.n, error)

    async def _leave(self, number: int) -> None:
        gone = self._session.close()
        await self._session.sync()
        await gone
        self._answer(number, None)
        self.close()

    def _confirm(self, receipt: Receipt) -> None:
        number, cost = receipt.token
        self._unconfirmed_bytes -= cost
        self._answer(
            number, columns.problems(receipt) if receipt.problems or receipt.duplicates else []
        )

    def _answer(self, number: int, result: Any) -> None:
        self._send(native.Ok(number, Raw(_encode(result))))

    def _refuse(self, number: int, error: Refused) -> None:
        self._send(native.Error(number, native.Fault.of(error)))

    def _send(self, notice: native.Notice) -> None:
        self._stream.send(_encode(notice))

    def hold_input(self, held: bool) -> None:
        """An alarm can last, and it takes acks to clear it. So a blocked client is still read:
        it gets no confirms, and with them no credit, which bounds what it can publish."""
        self._hold = held
        super().hold_input(held and not self._session.blocked)

    def on_blocked(self, reason: str | None) -> None:
        self._send(native.Blocked(reason))
        self.hold_input(self._hold)

    def send_heartbeat(self) -> None:
        self._send(native.Beat())

    def say_goodbye(self, error: Refused) -> None:
        if self._stream.ready:
            self._send(native.Goodbye(native.Fault.of(error)))

    def describe(self) -> dict[str, Any]:
        login = "ANONYMOUS" if self._anonymous else "PLAIN"
        return {
            "protocol": f"ZeroMQ {native.VERSION}",
            "client_properties": {"connection_name": self._name} if self._name else {},
            "auth_mechanism": login if isinstance(self._mechanism, Null) else f"CURVE, {login}",
            "timeout": self._heartbeat_seconds,
            "frame_max": self._stream.frame_bytes_max,
            "channel_max": 0,
            "channels": [],
        }


def _check_first(envelope: _Envelope) -> None:
    if envelope.op != "hello":
        # Also what a DEALER gets that reconnected by itself, and went on where it was.
        raise malformed("expected hello: this is a new connection")
    if envelope.version != native.VERSION:
        text = f"this broker speaks protocol version {native.VERSION}, not {envelope.version}"
        raise Refused(Code.NOT_IMPLEMENTED, text)


def _short(error: Exception) -> str:
    """A decoder's complaint can quote any amount of the input."""
    return str(error)[:_SHOWN_CHARACTERS_MAX]
