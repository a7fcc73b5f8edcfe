"""One logged-in client in one vhost: all that a protocol needs of the broker."""

# Compiled by mypyc.

import asyncio
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol, get_args

from mypy_extensions import mypyc_attr

from keepwhile.actors.link.commands import (
    Attach,
    Delete,
    Fetch,
    Put,
    ReadCells,
    Reader,
    Sync,
    WriteCells,
)
from keepwhile.actors.model import records
from keepwhile.actors.model.messages import Messages
from keepwhile.actors.model.records import CellWrite, Topic
from keepwhile.actors.model.vocabulary import (
    DEFAULT_SUBSCRIPTION,
    REPLICATOR_PREFIX,
    TAKEN_OVER,
    Code,
    Refused,
    SubscriptionType,
)
from keepwhile.gateway.core.access import Peer, Rights
from keepwhile.gateway.core.consumer import Consumer, Delivery, Pool, Sink, parse_start
from keepwhile.gateway.core.message import storable
from keepwhile.gateway.core.publisher import Publisher, Receipt
from keepwhile.gateway.core.topology import DIRECT_REPLY_TO, Topology, generated_name

if TYPE_CHECKING:
    from keepwhile.gateway.core.core import Core

log = logging.getLogger(__name__)

# A publisher's byte credit: its socket is not read while this much is unanswered.
UNANSWERED_BYTES_MAX = 8 * 1024 * 1024
CONSUMERS_MAX = 10_000


class Client(Protocol):
    """What a session needs of its connection. `Connection` is the usual one."""

    peer: Peer

    def close_with(self, error: Refused) -> None:
        """Tells the client why, in its own protocol, and hangs up."""

    def hold_input(self, held: bool) -> None:
        """Stops, or goes on, taking publishes."""

    def on_blocked(self, reason: str | None) -> None:
        """An alarm holds this publisher up or, with None, no longer does."""

    def describe(self) -> dict[str, Any]:
        """Facts for the admin API: `protocol`, `client_properties`, `channels` and so on."""


@mypyc_attr(allow_interpreted_subclasses=True, weakrefs=True)
class Session:
    """Made by `Core.open_session`. Methods raise `Refused`."""

    def __init__(self, core: "Core", client: Client, rights: Rights) -> None:
        self.core = core
        self.client = client
        self.rights = rights
        self.user = rights.user
        self.vhost = rights.vhost
        self.connection = records.Connection(core.incarnation, core.next_number())
        self.connected_ms = core.clock.now_ms()
        self.topology = Topology(self)
        self.routes = core.routes_for(rights)
        self.consumers: dict[int, Consumer] = {}
        self.published = 0
        self.delivered = 0
        self.transaction_bytes = 0
        self.congested = False
        self.blocked = False
        self.closed = False
        self.unanswered_bytes = 0
        self._owns = False
        self._held = False
        self._gone: asyncio.Future[Any] = core.done

    def own(self) -> records.Connection:
        """Names this connection as an owner, so that its end gets reported to the store."""
        if self.closed:
            raise Refused(Code.FORCED, "the connection is closed")
        self._owns = True
        return self.connection

    def close(self) -> "asyncio.Future[Any]":
        """The future is done once all that the connection kept alive has gone."""
        if not self.closed:
            self.closed = True
            for consumer in list(self.consumers.values()):
                consumer.close()
            self._gone = self.core.session_closed(self, self._owns)
        return self._gone

    def end(self, error: Refused) -> None:
        """The broker sends the client away."""
        if not self.closed:
            try:
                self.client.close_with(error)
            finally:
                self.close()

    def fault(self, error: Exception) -> None:
        """A mistake of ours costs only the connection on which it showed."""
        log.error("a fault on the connection from %s", self.client.peer.host, exc_info=error)
        self.end(Refused(Code.INTERNAL, "internal error; the broker's log has the details"))

    def recheck_rights(self) -> None:
        # First, as the end of the session would publish a will. Only MQTT's clients have one.
        if changed := getattr(self.client, "on_rights_changed", None):
            changed()
        try:
            self.rights.check_vhost()
        except Refused as error:
            self.end(Refused(Code.FORCED, error.text))
        for consumer in list(self.consumers.values()):
            try:
                self._check_read(consumer.queue.name)
                if consumer.subscribes or consumer.queue.owner == self.connection:
                    self.topology.check_bindings(consumer.reader.topic)
            except Refused as error:
                consumer.dismiss(error)

    # Publishing.

    def publisher(
        self, on_receipt: Callable[[Receipt], None] | None, stop_at_error: bool = False
    ) -> Publisher:
        return Publisher(self, self.routes, on_receipt, stop_at_error)

    async def publish(self, messages: Messages) -> Receipt:
        """For cold paths, which can wait for one answer at a time."""
        answered: asyncio.Future[Receipt] = asyncio.get_running_loop().create_future()
        self.publisher(lambda r: None if answered.done() else answered.set_result(r)).publish(
            messages
        )
        return await answered

    def check_size(self, body_bytes: int) -> None:
        """Call it with a declared length, before buffering that much."""
        limit = self.core.settings.message_bytes_max
        if body_bytes > limit:
            text = f"message size {body_bytes} is larger than configured max size {limit}"
            raise Refused(Code.TOO_LARGE, text)

    def check_user_id(self, user_id: str) -> None:
        user = self.core.replica.at(records.User, "user", self.user)
        if user_id != self.user and not (user and "impersonator" in user.tags):
            text = f"user_id property set to '{user_id}' but authenticated user was '{self.user}'"
            raise Refused(Code.PRECONDITION_FAILED, text)

    def charge(self, weight: int) -> None:
        self.unanswered_bytes += weight
        if weight > 0 or self._held:
            self.update_hold()

    def update_hold(self) -> None:
        core = self.core
        blocked = bool(core.alarms) and self.unanswered_bytes > 0
        held = (
            blocked
            or core.stopping
            or self.unanswered_bytes > UNANSWERED_BYTES_MAX
            or (self.unanswered_bytes > 0 and core.appends.over_credit)
        )
        if self.closed:
            return
        if blocked != self.blocked:
            self.blocked = blocked
            self.client.on_blocked("; ".join(core.alarms) if blocked else None)
        if held != self._held:
            self._held = held
            core.session_held(self, held)
            self.client.hold_input(held)

    # Consuming.

    def pool(self) -> Pool:
        return Pool(self.core.next_number())

    async def consume(
        self,
        queue: str,
        sink: Sink,
        *,
        arguments: dict[str, Any] | None = None,
        auto_ack: bool = False,
        exclusive: bool = False,
        prefetch: int = 0,
        pool: Pool | None = None,
        credit: int | None = None,
    ) -> Consumer:
        """Attaches a consumer. Its sink gets nothing until `start` is called.

        `arguments` may hold x-subscription, x-subscription-type, x-stream-offset,
        x-read-compacted, x-priority and x-consumer-timeout. With `credit` it gets that many
        messages, and more only by `set_credit`.
        """
        consumer = self._new_consumer(queue, sink, arguments or {}, exclusive)
        consumer.auto_ack, consumer.prefetch, consumer.pool = auto_ack, prefetch, pool
        if credit is not None:
            consumer.limit_first_credit(credit)
        if pool is not None:
            pool.consumers[consumer] = None
        reader = consumer.reader

        def attached(start: int) -> None:
            consumer.reached = max(consumer.reached, start)
            consumer.known_to_store = True
            consumer.attached = reader.number in self.consumers

        try:
            await self.core.ask_patiently(Attach(reader, consumer.first_flow()), attached)
            node = Put(records.Consumer(self.own(), reader.number, reader.topic))
            if consumer.queue.auto_delete:
                await self.core.stores.tree.ask(node)
            else:
                self.core.stores.tree.send(node)
        except BaseException:
            consumer.close()
            raise
        return consumer

    def getter(self, queue: str, subscription: str | None = None) -> Consumer:
        """A holder of messages that are fetched with `get`. Close it to requeue them."""
        arguments = {} if subscription is None else {"x-subscription": subscription}
        if subscription is None and self.topology.find_queue(queue)[1].type == "stream":
            text = f"basic.get is not supported by stream queue '{queue}' in vhost '{self.vhost}'"
            raise Refused(Code.NOT_IMPLEMENTED, text)
        return self._new_consumer(queue, None, arguments, False)

    async def get(self, getter: Consumer, count: int = 1) -> tuple[list[Delivery], int]:
        """Up to `count` messages, which the caller must settle, and how many remain ready.

        Raises NOT_FOUND if the getter's queue has gone, even if it has a successor.
        """
        self._check_read(getter.queue.name)
        self.consumers[getter.reader.number] = getter
        self.core.consumer_added(getter)

        def fetched(_remaining: int) -> None:
            getter.known_to_store = True

        remaining = await self.core.ask_patiently(Fetch(getter.reader, count), fetched)
        deliveries, getter.early = getter.early or [], []
        for delivery in deliveries:
            getter.start_timeout(delivery.position, delivery.position + len(delivery.messages))
        return deliveries, remaining

    async def reply_queue(self) -> str:
        """A private queue for direct reply-to, which needs no permission. Consume it next."""
        name = generated_name(DIRECT_REPLY_TO + ".")
        await self.topology.declare_queue(
            name, durable=False, exclusive=True, auto_delete=True, ours=True
        )
        return name

    def _check_read(self, queue: str) -> None:
        if not queue.startswith(DIRECT_REPLY_TO + "."):
            self.rights.check("read", "queue", queue)

    def _new_consumer(
        self, name: str, sink: Sink | None, arguments: dict[str, Any], exclusive: bool
    ) -> Consumer:
        self._check_read(name)
        queue_id, queue = self.topology.find_queue(name)
        if self.closed:
            raise Refused(Code.FORCED, "the connection is closed")
        if len(self.consumers) >= CONSUMERS_MAX:
            raise Refused(Code.LIMIT, f"a connection may have {CONSUMERS_MAX} consumers at most")
        consumer = Consumer(self, self._reader(queue_id, queue, arguments, exclusive), queue, sink)
        consumer.arguments = storable(arguments)
        timeout_ms = _argument(consumer.arguments, "x-consumer-timeout", int)
        if timeout_ms is None:
            timeout_ms = self.core.replica.policies.of(queue).consumer_timeout
        if timeout_ms is None and queue.type != "stream":
            timeout_ms = int(self.core.settings.consumer_timeout_seconds * 1000)
        consumer.timeout_ms = timeout_ms
        self.consumers[consumer.reader.number] = consumer
        self.core.consumer_added(consumer)
        return consumer

    def _reader(
        self, queue_id: int, queue: Topic, given: dict[str, Any], exclusive: bool
    ) -> Reader:
        arguments = storable(given)
        for name in ("x-stream-filter", "x-stream-match-unfiltered"):
            if name in arguments:
                raise Refused(Code.NOT_IMPLEMENTED, f"consumer argument '{name}' is not supported")
        offset = given.get("x-stream-offset")
        compacted = bool(_argument(arguments, "x-read-compacted", bool))
        subscription = _argument(arguments, "x-subscription", str)
        if subscription is not None and subscription.startswith(REPLICATOR_PREFIX):
            text = f"subscription names with '{REPLICATOR_PREFIX}' are reserved"
            raise Refused(Code.INVALID, text)
        private = (
            queue.type == "stream" or compacted or (offset is not None and queue.type == "log")
        )
        if subscription is None and not private:
            if offset is not None:
                text = f"invalid arg 'x-stream-offset' for {queue.type} queue '{queue.name}'"
                raise Refused(Code.INVALID, f"{text}: it needs a stream, a log or a subscription")
            subscription = DEFAULT_SUBSCRIPTION
        kind: SubscriptionType = _argument(arguments, "x-subscription-type", str) or "shared"
        if kind not in get_args(SubscriptionType):
            choices = ", ".join(get_args(SubscriptionType))
            raise Refused(Code.INVALID, f"invalid arg 'x-subscription-type': not one of {choices}")
        return Reader(
            self.core.next_number(),
            self.connection.number,
            queue_id,
            subscription,
            "exclusive" if exclusive else kind,
            None if offset is None else parse_start(offset),
            compacted,
            _argument(arguments, "x-priority", int) or 0,
        )

    def forget(self, consumer: Consumer) -> bool:
        if self.consumers.pop(consumer.reader.number, None) is None:
            return False
        self.core.consumer_removed(consumer)
        return True

    def set_congested(self, congested: bool) -> None:
        """While the client's socket is full, its consumers get no more credit."""
        self.congested = congested
        for consumer in list(self.consumers.values()):
            consumer.grant_bytes()

    async def sync(self) -> None:
        """Returns once this session's settlements so far are on disk."""
        self.core.flush_acks()
        await asyncio.gather(*(link.ask(Sync()) for link in self.core.stores.links))

    # State that outlives a connection.

    async def claim(self, name: str) -> None:
        """Takes a name over. Its holder, on any gateway, is closed with TAKEN_OVER.

        By the time this returns, what that one kept alive has gone and its deliveries are back.
        """
        claim = records.Claim(self.vhost, name, self.own())
        # A holder on this gateway ends first, so that nothing of it follows the claim on the link.
        if (holder := self.core.claims.get(claim.path)) and holder is not self:
            holder.end(Refused(Code.TAKEN_OVER, f"the connection was closed: {TAKEN_OVER}"))
        self.core.claims[claim.path] = self
        await self.core.stores.tree.ask(Put(claim))

    def set_will(
        self, queue_id: int, message: Messages, delay_ms: int = 0, cell: CellWrite | None = None
    ) -> "asyncio.Future[Any]":
        """Has `message` published `delay_ms` after this connection ends, however it ends, or
        sooner if the queue goes. Call `claim` first. It replaces the queue's earlier will."""
        self.routes.check(message)
        will = records.Will(self.vhost, queue_id, message.pack(), delay_ms, cell, self.own())
        return self.core.stores.tree.ask(Put(will))

    def clear_will(self, queue_id: int) -> "asyncio.Future[Any]":
        return self.core.quietly(self.core.stores.tree.ask(Delete(("will", queue_id))))

    def write_cells(
        self, writes: list[CellWrite], if_accepted: bool = False
    ) -> "asyncio.Future[None]":
        """Writes to keyed tables that live as long as their owner, a queue or a vhost.

        They commit together with all publishes and settlements made before control returns to the
        event loop. Writes for an owner that has gone are dropped.
        """
        self.core.flush_acks()
        return self.core.quietly(self.core.ask(WriteCells(writes, if_accepted)))

    async def read_cells(self, owner: int) -> list[tuple[bytes, bytes]]:
        cells: list[tuple[bytes, bytes]] = []
        while page := await self.core.ask(ReadCells(owner, b"", cells[-1][0] if cells else None)):
            cells += page
        return cells


def _argument(arguments: dict[str, Any], name: str, kind: type) -> Any:
    value = arguments.get(name)
    if value is not None and (
        type(value) is not kind or (isinstance(value, int) and value >> 62 > 0)
    ):
        expected = {int: "a whole number", bool: "true or false", str: "text"}[kind]
        raise Refused(Code.INVALID, f"invalid arg '{name}': expected {expected}")
    return value
