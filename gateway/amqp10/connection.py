"""An AMQP 1.0 connection: protocol headers, SASL, open and close, and frames to their sessions."""

import asyncio
from enum import Enum
from struct import Struct
from typing import TYPE_CHECKING, Any

from keepwhile.actors.model.vocabulary import Code, Refused
from keepwhile.gateway.amqp10.codec import Decoder
from keepwhile.gateway.amqp10.composites import (
    AMQP_FRAME,
    SASL_FRAME,
    Attach,
    Begin,
    Close,
    Detach,
    Disposition,
    End,
    Flow,
    Open,
    SaslChallenge,
    SaslInit,
    SaslMechanisms,
    SaslOutcome,
    SaslResponse,
    Transfer,
    frame,
    name_of,
    recognise,
)
from keepwhile.gateway.amqp10.errors import Violation, closing_error, shortened
from keepwhile.gateway.amqp10.intake import Intake
from keepwhile.gateway.amqp10.link import Link
from keepwhile.gateway.amqp10.session import Channel
from keepwhile.gateway.amqp10.values import plain, symbol_keyed, symbols
from keepwhile.gateway.core.connection import Connection
from keepwhile.gateway.core.message import storable
from keepwhile.gateway.core.product import product_and_version

if TYPE_CHECKING:
    from keepwhile.gateway.core.core import Core

SASL_HEADER, AMQP_HEADER = b"AMQP\3\1\0\0", b"AMQP\0\1\0\0"
FRAME_BYTES_MAX = 128 * 1024
FRAME_BYTES_MIN = 512
CHANNEL_MAX = 2047
# The gateway's clock ticks four times a second.
IDLE_TIME_OUT_MS_MIN = 500

_FRAME_HEADER = Struct(">IBBH")
_EMPTY_FRAME = _FRAME_HEADER.pack(8, 2, AMQP_FRAME, 0)
_SASL_OK, _SASL_REFUSED = 0, 1


class _Stage(Enum):
    """What must come next."""

    FIRST_HEADER = "a protocol header"
    SASL_INIT = "sasl-init"
    SASL_RESPONSE = "sasl-response"
    SECOND_HEADER = "the AMQP header"
    OPEN = "open"
    ANYTHING = "a frame of an open connection"


def _framing_error(text: str) -> Violation:
    return Violation("amqp:connection:framing-error", text)


class Amqp10Connection(Connection):
    def __init__(self, core: "Core") -> None:
        super().__init__(core)
        self.frame_max = FRAME_BYTES_MIN  # Of what it sends.
        self.intake = Intake(min(FRAME_BYTES_MAX, core.settings.message_bytes_max))
        self.ending = False
        self.link_count = 0
        self.partial_bytes = 0
        self._stage = _Stage.FIRST_HEADER
        self._user = self._mechanism = ""
        self._remote = Open()
        self._channels: dict[int, Channel] = {}
        self._deferred: dict[Link, None] = {}
        self._access_version = 0

    def defer(self, link: Link) -> None:
        """Has the link flushed at the end of this read, or before a frame that must follow it."""
        self._deferred[link] = None

    def flush(self) -> None:
        while self._deferred:
            links, self._deferred = self._deferred, {}
            for link in links:
                link.flush()

    def parse(self, data: bytes) -> int:
        if self._access_version != self.core.replica.access_version:
            # A shape stands for a check of the message's user-id too.
            self._access_version = self.core.replica.access_version
            self.intake.forget()
        at = 0
        try:
            while not self.busy:
                at = self.intake.read(data, at)
                if len(data) - at < 8 or not (size := self._read_one(data, at)):
                    break
                at += size
        finally:
            if not self.closed:
                self.flush()
        return at

    def _read_one(self, data: bytes, at: int) -> int:
        """Handles a protocol header or a frame, and returns its size, or 0 if it is incomplete."""
        if self.busy:
            return 0
        if self._stage in (_Stage.FIRST_HEADER, _Stage.SECOND_HEADER):
            self._on_header(data[at : at + 8])
            return 8
        size, words, kind, number = _FRAME_HEADER.unpack_from(data, at)
        in_sasl = self._stage in (_Stage.SASL_INIT, _Stage.SASL_RESPONSE)
        if size > FRAME_BYTES_MAX:
            raise _framing_error(f"a frame of {size} bytes exceeds the limit of {FRAME_BYTES_MAX}")
        if not 8 <= words * 4 <= size or kind != (SASL_FRAME if in_sasl else AMQP_FRAME):
            raise _framing_error(f"a frame has size {size}, data offset {words} and type {kind}")
        if at + size > len(data):
            self.wanted = size
            return 0
        if words * 4 < size:
            decoder = Decoder(data[at : at + size], words * 4)
            performative = recognise(decoder.read())
            if self._stage is _Stage.ANYTHING:
                self._dispatch(number, performative, decoder.data, decoder.at)
            else:
                self._shake_hands(performative)
        return int(size)

    def _unexpected(self, performative: Any) -> Violation:
        text = f"expected {self._stage.value}, but got {name_of(performative)}"
        return Violation("amqp:illegal-state", text)

    # Before the connection is open.

    def _on_header(self, header: bytes) -> None:
        first = self._stage is _Stage.FIRST_HEADER
        if first and header == SASL_HEADER:
            offer = SaslMechanisms(symbols(*self.core.logins.sasl_mechanisms(self.peer)))
            self.write(SASL_HEADER + frame(0, offer, kind=SASL_FRAME))
            self._stage = _Stage.SASL_INIT
        elif header == AMQP_HEADER:
            if first:
                self._user, self._mechanism = self.core.logins.anonymously(self.peer), "ANONYMOUS"
            self.write(AMQP_HEADER)
            self._stage = _Stage.OPEN
        else:
            raise _framing_error(f"unsupported protocol header {header!r}")

    def _shake_hands(self, performative: Any) -> None:
        if self._stage is _Stage.SASL_INIT and isinstance(performative, SaslInit):
            self._mechanism = str(performative.mechanism)
            if self._mechanism == "PLAIN" and not performative.initial_response:
                self.write(frame(0, SaslChallenge(b""), kind=SASL_FRAME))
                self._stage = _Stage.SASL_RESPONSE
            else:
                self.run(self._log_in(performative.initial_response or b""))
        elif self._stage is _Stage.SASL_RESPONSE and isinstance(performative, SaslResponse):
            self.run(self._log_in(performative.response))
        elif self._stage is _Stage.OPEN and isinstance(performative, Open):
            self._on_open(performative)
        else:
            raise self._unexpected(performative)

    async def _log_in(self, response: bytes) -> None:
        self._user = await self.core.logins.by_sasl(self._mechanism, response, self.peer)
        self.write(frame(0, SaslOutcome(_SASL_OK), kind=SASL_FRAME))
        self._stage = _Stage.SECOND_HEADER

    def _on_open(self, remote: Open) -> None:
        self._remote = remote
        if remote.max_frame_size < FRAME_BYTES_MIN:
            raise Refused(Code.INVALID, f"max-frame-size must be {FRAME_BYTES_MIN} or more")
        if 0 < remote.idle_time_out < IDLE_TIME_OUT_MS_MIN:
            raise Refused(Code.INVALID, f"idle-time-out must be {IDLE_TIME_OUT_MS_MIN} ms or more")
        self.frame_max = min(int(remote.max_frame_size), FRAME_BYTES_MAX)
        hostname = remote.hostname or ""
        self.open_session(self._user, hostname[6:] if hostname.startswith("vhost:") else "/")
        self.set_heartbeats(remote.idle_time_out / 2000, self.core.settings.heartbeat_seconds)
        self._send_open()

    def _send_open(self) -> None:
        settings = self.core.settings
        properties = {
            **product_and_version(settings),
            "platform": "Python",
            "cluster_name": settings.cluster_name,
            "node": self.core.name,
        }
        ours = Open(
            settings.cluster_name or "keepwhile",
            max_frame_size=FRAME_BYTES_MAX,
            channel_max=CHANNEL_MAX,
            idle_time_out=settings.heartbeat_seconds * 500,  # Half, as section 2.4.5 advises.
            offered_capabilities=symbols("LINK_PAIR_V1_0", "ANONYMOUS-RELAY"),
            properties=symbol_keyed(properties),
        )
        if self.session is None:
            # Qpid JMS then waits for the close, and reports its error as that of the connect.
            ours = ours._replace(
                properties=symbol_keyed(properties | {"amqp:connection-establishment-failed": True})
            )
        self.write(frame(0, ours))
        self._stage = _Stage.ANYTHING

    # Once it is open.

    def _dispatch(self, number: int, performative: Any, whole: bytes, payload_at: int) -> None:
        if not isinstance(performative, Transfer | Flow | Disposition):
            self.flush()
            if self.closed:
                return
        channel = self._channels.get(number)
        if isinstance(performative, Close):
            self.run(self._answer_close())
        elif isinstance(performative, Begin):
            self._on_begin(number, performative)
        elif not isinstance(performative, Transfer | Flow | Disposition | Attach | Detach | End):
            raise self._unexpected(performative)
        elif channel is None:
            text = f"{name_of(performative)} came on channel {number}, which has no session"
            raise Violation("amqp:illegal-state", text)
        elif isinstance(performative, End):
            self._channels.pop(number).on_end()
        else:
            channel.handle(performative, whole, payload_at)

    def _on_begin(self, number: int, begin: Begin) -> None:
        assert self.session is not None
        if number > CHANNEL_MAX:
            raise _framing_error(f"channel {number} is above the channel-max of {CHANNEL_MAX}")
        if number in self._channels or begin.remote_channel is not None:
            raise Violation("amqp:illegal-state", f"a session cannot begin on channel {number}")
        self._channels[number] = Channel(self, self.session, number, begin)

    async def _answer_close(self) -> None:
        """A client that has its answer finds its exclusive queues gone."""
        assert self.session is not None
        self.set_heartbeats(0, 0)
        self.on_closed()
        await asyncio.shield(self.session.close())
        self.write(frame(0, Close()))
        self.close()

    def say_goodbye(self, error: Refused) -> None:
        if self._stage is _Stage.FIRST_HEADER:
            self.write(SASL_HEADER)
        elif self._stage is _Stage.SECOND_HEADER:
            self.write(AMQP_HEADER)
        elif self._stage in (_Stage.SASL_INIT, _Stage.SASL_RESPONSE):
            self.write(frame(0, SaslOutcome(_SASL_REFUSED), kind=SASL_FRAME))
        else:
            if self._stage is _Stage.OPEN:
                self._send_open()
            why = closing_error(error, self.peer.tls, self._remote.hostname)
            while len(frame(0, Close(why))) > self.frame_max and (shorter := shortened(why)):
                why = shorter
            self.write(frame(0, Close(why)))

    def on_closed(self) -> None:
        self.ending = True
        channels, self._channels, self._deferred = self._channels, {}, {}
        for channel in channels.values():
            channel.close()

    def send_heartbeat(self) -> None:
        self.write(_EMPTY_FRAME)

    def describe(self) -> dict[str, Any]:
        properties = storable(plain(self._remote.properties or {}))
        return {
            "protocol": "AMQP 1.0",
            "client_properties": {"container_id": str(self._remote.container_id)} | properties,
            "auth_mechanism": self._mechanism,
            "timeout": self.core.settings.heartbeat_seconds,
            "frame_max": self.frame_max,
            "channel_max": min(int(self._remote.channel_max), CHANNEL_MAX),
            "channels": [each.describe() for each in self._channels.values() if each.open],
        }
