"""One MQTT client's connection: frames packets, logs in, and hands each packet to its handler."""

import secrets
from typing import Any

from keepwhile.actors.model.vocabulary import Code, Refused
from keepwhile.gateway.core.channels import describe_channel
from keepwhile.gateway.core.connection import Connection
from keepwhile.gateway.core.core import Core
from keepwhile.gateway.mqtt import packets, wire
from keepwhile.gateway.mqtt.flights import IN_FLIGHT_MAX
from keepwhile.gateway.mqtt.inbound import HEADER_BYTES_MAX, TOPIC_ALIASES_MAX
from keepwhile.gateway.mqtt.names import is_shared
from keepwhile.gateway.mqtt.packets import NO_LOCAL, RETAIN_AS_PUBLISHED, Connect
from keepwhile.gateway.mqtt.properties import P, encode_property
from keepwhile.gateway.mqtt.replies import Replies
from keepwhile.gateway.mqtt.runs import read_pubacks
from keepwhile.gateway.mqtt.state import SessionState
from keepwhile.gateway.mqtt.wire import V5, V31, Cursor, malformed, protocol_error, read_varint

_ACKS = (wire.PUBACK, wire.PUBREC, wire.PUBREL, wire.PUBCOMP)
_REQUESTS = (wire.SUBSCRIBE, wire.UNSUBSCRIBE, wire.PINGREQ, wire.DISCONNECT)
_OUT_OF_PLACE = {wire.CONNECT: "a second CONNECT", wire.AUTH: "AUTH without a method"}
_PINGRESP = wire.packet(wire.PINGRESP, b"")


class MqttConnection(Connection):
    def __init__(self, core: Core) -> None:
        super().__init__(core)
        self.replies = Replies()
        self._state: SessionState | None = None  # From CONNACK on.
        self._opening: SessionState | None = None  # Until then.
        self._bridge = False
        self._keep_alive_seconds = 0
        self._mechanism = ""

    def parse(self, data: bytes) -> int:
        at, size = 0, len(data)
        while at < size and not self.busy:
            state, first = self._state, data[at]
            if state is not None:
                if first & 0xF0 == wire.PUBLISH:
                    end = state.inbound.read(data, at)
                    if end > at:
                        at = end
                        continue
                elif first == wire.PUBACK and (packet_ids := read_pubacks(data, at)):
                    state.outbound.flights.on_pubacks(packet_ids)
                    at += 4 * len(packet_ids)
                    continue
            first = self._checked_type(first)
            length, start = read_varint(data, at + 1)
            if length < 0:
                break
            end = start + length
            self._check_size(first, end - at, end <= size)
            if end > size:
                self.wanted = end - at
                break
            at = end
            if state is None:
                self._on_connect(Cursor(data[start:end]))
            else:
                self._on_packet(state, first, Cursor(data[start:end]))
        if self._state is not None:
            self._state.outbound.pump()
        return at

    def _checked_type(self, first: int) -> int:
        if self._state is None:
            if first != wire.CONNECT:
                raise protocol_error("the first packet is not CONNECT")
            return first
        if first & 0xF0 == wire.PUBLISH:
            return wire.PUBLISH
        if self.replies.version == V31 and first & 2:
            first &= ~wire.DUP  # 3.1 marks any packet that it repeats.
        if first in _OUT_OF_PLACE:
            raise protocol_error(_OUT_OF_PLACE[first])
        if first not in _ACKS and first not in _REQUESTS:
            raise malformed(f"no packet from a client starts with 0x{first:02X}")
        return first

    def _check_size(self, first: int, size: int, whole: bool) -> None:
        if first != wire.PUBLISH:
            if size > HEADER_BYTES_MAX:
                text = f"a packet of {size} bytes; only PUBLISH may exceed {HEADER_BYTES_MAX}"
                raise Refused(Code.TOO_LARGE, text)
        # `Inbound.read` leaves a whole PUBLISH unread only if its payload is too large.
        elif whole or size > self.core.settings.message_bytes_max + HEADER_BYTES_MAX:
            assert self.session is not None
            self.session.check_size(size)

    def _on_packet(self, state: SessionState, first: int, cursor: Cursor) -> None:
        version = self.replies.version
        if first in _ACKS:
            packet_id, reason = packets.read_ack(cursor, version)
            if first == wire.PUBACK:
                state.outbound.flights.on_pubacks([packet_id])
            elif first == wire.PUBREC:
                state.outbound.flights.on_pubrec(packet_id, reason)
            elif first == wire.PUBCOMP:
                state.outbound.flights.on_pubcomp(packet_id)
            else:
                state.inbound.release(packet_id)
        elif first == wire.PINGREQ:
            cursor.finish()
            self.write(_PINGRESP)
        elif first == wire.SUBSCRIBE:
            packet_id, wanted = packets.read_subscribe(cursor, version)
            if self._bridge:
                wanted = list(map(_as_bridge, wanted))
            self.run(state.subscriptions.subscribe(packet_id, wanted))
        elif first == wire.UNSUBSCRIBE:
            self.run(state.subscriptions.unsubscribe(*packets.read_unsubscribe(cursor, version)))
        else:
            self.run(self._disconnect(state, *packets.read_disconnect(cursor, version)))

    def _on_connect(self, cursor: Cursor) -> None:
        connect = packets.read_protocol(cursor)
        self.replies.version, self._bridge = connect.version, connect.bridge
        try:
            packets.read_connect(cursor, connect)
        finally:
            limit = connect.properties.get(P.MAXIMUM_PACKET_SIZE, wire.PACKET_BYTES_MAX)
            self.replies.packet_bytes_max = min(limit, wire.PACKET_BYTES_MAX)
        self.replies.wants_problems = connect.properties.get(P.REQUEST_PROBLEM_INFORMATION) != 0
        self._keep_alive_seconds = connect.keep_alive_seconds
        self.run(self._connect(connect))

    async def _connect(self, connect: Connect) -> None:
        vhost, user = await self._log_in(connect)
        limit = min(self.core.settings.message_bytes_max, wire.PACKET_BYTES_MAX)
        announced = [
            encode_property(P.MAXIMUM_PACKET_SIZE, limit),
            encode_property(P.TOPIC_ALIAS_MAXIMUM, TOPIC_ALIASES_MAX),
        ]
        assigned = not connect.client_id
        if assigned:
            connect.client_id = "auto" + secrets.token_hex(9)
            announced.insert(0, encode_property(P.ASSIGNED_CLIENT_ID, connect.client_id))
        state = SessionState(self, self.open_session(user, vhost, connect.client_id), connect)
        self._opening = state
        resumed = await state.open(connect, nameless=assigned and connect.version != V5)
        self.write(self.replies.accept(resumed, announced))
        self._state, self._opening = state, None
        self.set_heartbeats(0, 1.5 * connect.keep_alive_seconds)  # [MQTT-3.1.2-22]
        state.start()

    async def _log_in(self, connect: Connect) -> tuple[str, str]:
        """The vhost and the user. A user name may be `vhost:user`."""
        logins, vhost, name = self.core.logins, "/", connect.user
        if ":" in name and not self.core.replica.id_at("user", name):
            vhost, _, name = name.rpartition(":")
        user, self._mechanism = await logins.by_credentials(name, connect.password, self.peer)
        return vhost, user

    async def _disconnect(self, state: SessionState, reason: int, expiry: int | None) -> None:
        await state.end(keep_will=reason != wire.ReasonCode.SUCCESS, expiry_seconds=expiry)
        self.close()

    def say_goodbye(self, error: Refused) -> None:
        if error.code is Code.MOVED and (state := self._state or self._opening):
            state.cancel_will()  # The client has not failed: it goes on in the other cluster.
        replies = self.replies
        words = replies.refuse(error) if self._state is None else replies.disconnect(error)
        if words:
            self.write(words)

    def on_rights_changed(self) -> None:
        if state := self._state or self._opening:
            state.recheck_will()

    def on_closed(self) -> None:
        if self._state is not None:
            self._state.close()

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._state is not None:
            self.core.loop.call_soon(self._state.outbound.pump)

    def describe(self) -> dict[str, Any]:
        state, session = self._state, self.session
        channel = describe_channel(
            1,
            session.consumers.values() if session else (),
            prefetch=min(state.receive_maximum, IN_FLIGHT_MAX) if state else 0,
            unacknowledged=len(state.outbound.flights) if state else 0,
            unconfirmed=state.unconfirmed if state else 0,
        )
        return {
            "protocol": f"MQTT {wire.VERSION_NAMES.get(self.replies.version, '')}".strip(),
            "client_properties": {"client_id": session.rights.client_id} if session else {},
            "auth_mechanism": self._mechanism,
            "timeout": self._keep_alive_seconds,
            "frame_max": 0,
            "channel_max": 0,
            "channels": [channel],
        }


def _as_bridge(subscription: packets.Subscription) -> packets.Subscription:
    if is_shared(subscription.filter):
        return subscription
    return subscription._replace(options=subscription.options | NO_LOCAL | RETAIN_AS_PUBLISHED)
