"""An MQTT session, while a connection holds it. All that must last is in the store.

| Session state               | Is                                                |
|-----------------------------|---------------------------------------------------|
| its existence and expiry    | a queue: exclusive, or durable with `x-expires`   |
| subscriptions               | bindings to that queue, and memberships           |
| messages pending, in flight | the queue's messages                              |
| QoS 2 progress              | the queue's keyed table                           |
| the will                    | a node that the store publishes when it goes      |
"""

import asyncio
import re
from collections.abc import Callable
from typing import TYPE_CHECKING

from keepwhile.actors.model.messages import Messages, split_route
from keepwhile.actors.model.policy import TTL_MS_MAX
from keepwhile.actors.model.records import CellWrite, Topic
from keepwhile.actors.model.vocabulary import Code, Encoding, Refused
from keepwhile.gateway.core.consumer import Consumer
from keepwhile.gateway.core.session import Session
from keepwhile.gateway.mqtt import cells, content, queues
from keepwhile.gateway.mqtt.flights import IN_FLIGHT_MAX
from keepwhile.gateway.mqtt.grants import Grants
from keepwhile.gateway.mqtt.inbound import Inbound
from keepwhile.gateway.mqtt.names import EXCHANGE, ROUTES
from keepwhile.gateway.mqtt.outbound import Outbound
from keepwhile.gateway.mqtt.packets import Connect, Will
from keepwhile.gateway.mqtt.properties import P
from keepwhile.gateway.mqtt.subscriptions import Subscriptions
from keepwhile.gateway.mqtt.wire import RETAIN, V5, protocol_error

if TYPE_CHECKING:
    from keepwhile.gateway.mqtt.connection import MqttConnection

# MQTT 3 cannot say how many unacknowledged messages it takes.
_RECEIVE_MAXIMUM_OF_V3 = 1024
_CELL_OVERHEAD_BYTES = 256
_NOTHING = re.compile("(?!)")


class SessionState:
    def __init__(self, connection: "MqttConnection", session: Session, connect: Connect) -> None:
        self.connection = connection
        self.session = session
        self.client_id = connect.client_id
        self.origin = content.origin_of(connect.client_id)
        self.expiry_seconds = connect.expiry_seconds
        self.receive_maximum: int = connect.properties.get(
            P.RECEIVE_MAXIMUM, IN_FLIGHT_MAX if connect.version == V5 else _RECEIVE_MAXIMUM_OF_V3
        )
        self.vhost_id = session.core.replica.id_at("vhost", session.vhost)
        self.queue_name = queues.session_queue(connect.client_id)
        self.queue_id = 0  # A session that ends with its connection has none until it needs one.
        self.durable = False
        self.consumer: Consumer | None = None
        self.grants = Grants()
        self.outbound = Outbound(self, self.receive_maximum)
        self.subscriptions = Subscriptions(self)
        self._inbound: Inbound | None = None
        self._will_key: str | None = None  # The routing key of its will, while it has one.
        self._claim = ""
        self._unfinished: dict[int, cells.Unfinished] = {}
        self._readable: re.Pattern[str] | None = None
        self._access_version = -1

    @property
    def inbound(self) -> Inbound:
        if self._inbound is None:
            self._inbound = Inbound(self, set())
        return self._inbound

    @property
    def unconfirmed(self) -> int:
        return 0 if self._inbound is None else self._inbound.unconfirmed

    async def open(self, connect: Connect, nameless: bool) -> bool:
        """Takes the session over, and returns whether it was resumed. Call `start` next.

        A `nameless` client does not know its identifier, so nobody can contend for it.
        """
        session = self.session
        will = None if connect.will is None else self._checked_will(connect.will)
        if will or self.expiry_seconds or self._stored_queue():
            # Before the claim, so that a client which is refused disconnects nobody.
            session.rights.check("configure", "queue", self.queue_name)
        self.outbound.hold()
        if will or not nameless:
            await self._claim_identifier()
        resumed = await self._resume(connect.clean_start)
        if not resumed and (will or self.expiry_seconds):
            await self.declare_queue()
        if will is not None:
            message, delay_ms, cell = will
            self._will_key = split_route(message.routes[0])[1].decode(errors="replace")
            await session.set_will(self.queue_id, message, delay_ms, cell)
        return resumed

    async def _claim_identifier(self) -> None:
        """A user who may not configure the session's queue contends only with their own clients."""
        name = self.client_id
        if not self.session.rights.allows("configure", self.queue_name):
            name += f"\0{self.session.user}"  # No client identifier has a NUL.
        if name != self._claim:
            self._claim = name
            await self.session.claim(name)

    def recheck_will(self) -> None:
        """The store publishes a will unchecked, so one that is no longer allowed must go now."""
        if self._will_key is None:
            return
        try:
            self.session.rights.check("write", "exchange", EXCHANGE)
            self.session.rights.check_key("write", EXCHANGE, self._will_key)
        except Refused:
            self.cancel_will()

    def cancel_will(self) -> None:
        if self._will_key is not None:
            self._will_key = None
            self.session.clear_will(self.queue_id)

    def start(self) -> None:
        """Lets messages follow the CONNACK."""
        if self._unfinished:
            self.outbound.restore(self._unfinished)
            self._unfinished = {}
        self.outbound.resume()

    def _checked_will(self, will: Will) -> tuple[Messages, int, CellWrite | None]:
        delay_seconds = will.properties.pop(P.WILL_DELAY, 0)
        properties, facts = content.store(will.flags, self.origin, will.properties)
        name = will.name.encode()
        message = Messages(
            Encoding.MQTT, will.flags > 1, [ROUTES[name]], [properties], [will.payload], [facts]
        )
        self.session.check_size(len(will.payload))
        self.session.routes.check(message)
        cell = None
        if will.flags & RETAIN:
            cell = cells.retain(self.vhost_id, name, cells.Retained(0, properties, will.payload))
        return message, min(delay_seconds * 1000, TTL_MS_MAX) if self.expiry_seconds else 0, cell

    def _stored_queue(self) -> Topic | None:
        return self.session.core.replica.at(Topic, "topic", self.session.vhost, self.queue_name)

    async def _resume(self, clean_start: bool) -> bool:
        topology, queue = self.session.topology, self._stored_queue()
        if queue is None:
            return False
        if clean_start or queues.ends_with_connection(queue):
            await topology.delete_queue(self.queue_name)
            return False
        try:
            # This also finds out whether it has expired.
            self.queue_id = (await topology.inspect_queue(self.queue_name)).id
            cleared = self.session.clear_will(self.queue_id)  # [MQTT-3.1.3-9]
            await self.consume()
        except Refused as error:
            if error.code is not Code.NOT_FOUND:
                raise
            self.queue_id = 0
            return False
        self.durable = True
        await cleared
        await self._set_expiry(self.expiry_seconds)
        await self._read_cells()
        await self.subscriptions.restore()
        return True

    async def _set_expiry(self, seconds: int) -> None:
        queue, arguments = self._stored_queue(), queues.queue_arguments(seconds)
        if queue is not None and queue.arguments.get("x-expires") != arguments.get("x-expires"):
            await self.session.topology.change_arguments(self.queue_name, arguments)

    async def _read_cells(self) -> None:
        unreleased = set()
        for key, value in await self.session.read_cells(self.queue_id):
            if key.startswith(cells.INCOMING):
                unreleased.add(key[1:])
            elif key.startswith(cells.OUTGOING):
                self._unfinished[int.from_bytes(key[1:])] = cells.unpack(value, cells.Unfinished)
        if unreleased:
            self._inbound = Inbound(self, unreleased)

    async def declare_queue(self) -> None:
        if self.queue_id:
            return
        if self._claim not in ("", self.client_id):
            await self._claim_identifier()  # Its user may have gained the right since CONNECT.
        durable = self.expiry_seconds > 0
        queue = await self.session.topology.declare_queue(
            self.queue_name,
            durable=durable,
            exclusive=not durable,
            arguments=queues.queue_arguments(self.expiry_seconds or None),
        )
        self.queue_id, self.durable = queue.id, durable
        if durable:
            await self.consume()  # A queue with a consumer does not expire.

    async def consume(self) -> None:
        if self.consumer is None:
            self.consumer = await self.session.consume(
                self.queue_name, self.outbound, prefetch=IN_FLIGHT_MAX
            )
            self.consumer.tag = self.client_id
            self.consumer.start()

    async def end(self, keep_will: bool, expiry_seconds: int | None) -> None:
        """Does what a DISCONNECT asks for."""
        if expiry_seconds and not self.expiry_seconds:
            raise protocol_error("DISCONNECT cannot give an expiry to a session that had none")
        self.outbound.hold()
        if self._will_key is not None and not keep_will:
            self._will_key = None
            await self.session.clear_will(self.queue_id)
        if self.durable and expiry_seconds is not None:
            await self._set_expiry(expiry_seconds)
        if self.durable:
            # A client that waits for us to hang up finds its session settled, on any gateway.
            self.close()
            await self.session.close()

    def close(self) -> None:
        self.subscriptions.close()
        self.outbound.give_back()

    def fail(self, error: BaseException) -> None:
        if isinstance(error, Refused):
            self.connection.close_with(error)
        elif isinstance(error, Exception):
            self.session.fault(error)

    def readable(self) -> re.Pattern[str] | None:
        """What routing keys must match for this client to get them, as of now.

        A lasting session is filtered rather than refused, which would lock its client out.
        """
        version = self.session.core.replica.access_version
        if version != self._access_version:
            self._access_version = version
            rights = self.session.rights
            allowed = rights.allows("read", EXCHANGE)
            self._readable = rights.key_pattern("read", EXCHANGE) if allowed else _NOTHING
        return self._readable

    def save(
        self,
        writes: list[CellWrite],
        then: Callable[[], None] | None = None,
        unless_accepted: Callable[[], None] | None = None,
    ) -> None:
        """Writes cells, which count against the client's byte credit until they are on disk.

        With `unless_accepted`, they are written only if the store accepts what has just been
        published. If it does not, that is called instead of `then`.
        """
        weight = sum(len(w.key) + len(w.value or b"") + _CELL_OVERHEAD_BYTES for w in writes)

        def saved(written: "asyncio.Future[None]") -> None:
            self.session.charge(-weight)
            try:
                refusal = written.exception()
                if isinstance(refusal, Refused) and refusal.code is Code.PRECONDITION_FAILED:
                    assert unless_accepted is not None
                    unless_accepted()
                    return
                written.result()
                if then is not None:
                    then()
            except Exception as error:
                self.fail(error)

        self.session.write_cells(writes, unless_accepted is not None).add_done_callback(saved)
        self.session.charge(weight)
