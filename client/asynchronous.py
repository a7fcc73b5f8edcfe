"""The asyncio client. The blocking one runs it on a thread."""

import asyncio
import math
import os
import secrets
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Any, Self, TypeVar, Unpack

from keepwhile.actors.link.curve import KeyPair, key_bytes, read_key_file
from keepwhile.actors.model import native
from keepwhile.actors.model.messages import Messages
from keepwhile.actors.model.native import Properties, QueueInfo
from keepwhile.actors.model.vocabulary import QueueType, SubscriptionType
from keepwhile.client import publishing
from keepwhile.client.engine import ConnectionLost, Engine
from keepwhile.client.link import Link
from keepwhile.client.messages import Batch, Inbox, Message, peeked
from keepwhile.client.publishing import BatchResult, Place, PropertyOptions, PublishResult

R = TypeVar("R")

DEFAULT_ADDRESS = "tcp://127.0.0.1:5570"


class AsyncConsumer:
    """Made by `AsyncClient.consume`. Iterate over it for messages, or over `batches()`."""

    def __init__(self, link: Link, inbox: Inbox, idle_seconds: float | None) -> None:
        self._link = link
        self._inbox = inbox
        self._idle_seconds = idle_seconds
        self._changed = asyncio.Event()
        inbox.on_change = self._changed.set

    @property
    def active(self) -> bool:
        """False while it stands by in a failover subscription."""
        return self._inbox.active

    async def receive(self, timeout: float | None = None) -> Message | None:
        """The next message, or None after `timeout` seconds, or once it is cancelled."""
        return self._inbox.take_message() if await self._wait(timeout) else None

    async def receive_batch(self, timeout: float | None = None) -> Batch | None:
        """As `receive`, with all the messages that arrived together with the next one."""
        return self._inbox.take_batch() if await self._wait(timeout) else None

    async def _wait(self, timeout: float | None) -> bool:
        inbox = self._inbox
        if not inbox.has_ready:
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    while not inbox.has_ready and not inbox.ended:
                        self._changed.clear()
                        await self._changed.wait()
            if inbox.error is not None:
                raise inbox.error
        return inbox.has_ready

    async def __aiter__(self) -> AsyncIterator[Message]:
        while message := self._inbox.take_message() or await self.receive(self._idle_seconds):
            yield message

    async def batches(self) -> AsyncIterator[Batch]:
        while batch := await self.receive_batch(self._idle_seconds):
            yield batch

    async def cancel(self) -> None:
        """Stops it. Messages that it has handed out can still be settled; the rest go back."""
        if not self._inbox.ended:
            await self._link.wait(self._link.cancel(self._inbox))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.cancel()


class AsyncClient:
    """A connection to a broker that mends itself. It connects when entered, or at its first use.

    Methods raise `Refused` when the broker says no, and `ConnectionLost` when it is out of reach.
    """

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        user: str = "guest",
        password: str = "guest",
        vhost: str = "/",
        name: str = "",
        key: KeyPair | str | os.PathLike[str] | None = None,
        server_key: str | None = None,
        timeout: float | None = None,
        reconnect_seconds: float | None = 60,
        heartbeat_seconds: float = 20,
        on_blocked: Callable[[str | None], None] | None = None,
    ) -> None:
        self._curve: tuple[KeyPair, str] | None = None
        if key is not None and server_key is not None:
            key_bytes(server_key)
            self._curve = (key if isinstance(key, KeyPair) else read_key_file(key), server_key)
        elif key is not None or server_key is not None:
            raise ValueError("CURVE needs both key and server_key")
        hello = native.Hello(native.VERSION, user, password, vhost, name, heartbeat_seconds)
        self._engine = Engine(
            address if "://" in address else f"tcp://{address}",
            hello,
            math.inf if reconnect_seconds is None else reconnect_seconds,
        )
        if on_blocked is not None:
            # It is called from the loop, so that its mistakes cannot upset the engine.
            self._engine.on_blocked = lambda why: self._call_soon(partial(on_blocked, why))
        self._timeout = timeout
        self._link: Link | None = None
        self._unconfirmed: set[asyncio.Future[Any]] = set()

    @staticmethod
    def _call_soon(callback: Callable[[], None]) -> None:
        asyncio.get_running_loop().call_soon(callback)

    @property
    def address(self) -> str:
        """Where it connects to. That changes when the broker says that a queue has moved."""
        return self._engine.address

    @property
    def blocked(self) -> str | None:
        """Why the broker holds this client's publishes back, if it does."""
        return self._engine.blocked

    @property
    def reconnects(self) -> int:
        return self._engine.reconnects

    async def connect(self) -> None:
        await self._connected()

    async def close(self) -> None:
        """Waits briefly for confirms and for acks to be stored. Unsettled messages go back."""
        if self._link is None:
            self._engine.close(ConnectionLost("the client is closed"))
        else:
            await self._link.close(self._unconfirmed)

    async def __aenter__(self) -> Self:
        try:
            await self.connect()
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _connected(self) -> Link:
        if self._engine.error is not None:
            raise self._engine.error.with_traceback(None)
        if self._link is None:
            self._link = Link(self._engine, self._curve, self._timeout)
        await self._link.connected()
        return self._link

    async def _ask(self, request: native.Request[R]) -> R:
        return await (await self._connected()).ask(request)

    async def ping(self) -> None:
        """One round trip to the gateway."""
        await self._ask(native.Ping())

    async def sync(self) -> None:
        """Returns once the acks made so far are on disk."""
        await self._ask(native.Sync())

    # Queues and exchanges.

    async def declare_queue(
        self,
        queue: str = "",
        *,
        type: QueueType | None = None,
        durable: bool = True,
        exclusive: bool = False,
        auto_delete: bool = False,
        arguments: dict[str, Any] | None = None,
    ) -> QueueInfo:
        """Creates a queue, unless an equivalent one exists. Without a name it gets a random one."""
        arguments = {**(arguments or {}), **({"x-queue-type": type} if type else {})}
        # The broker's generated names cannot be declared again after a reconnect.
        queue = queue or f"client.gen-{secrets.token_urlsafe(16)}"
        return await self._ask(
            native.DeclareQueue(queue, durable, exclusive, auto_delete, arguments)
        )

    async def inspect_queue(self, queue: str) -> QueueInfo:
        return await self._ask(native.InspectQueue(queue))

    async def delete_queue(
        self, queue: str, *, if_unused: bool = False, if_empty: bool = False
    ) -> int:
        """Returns how many messages were ready in it."""
        return await self._ask(native.DeleteQueue(queue, if_unused, if_empty))

    async def purge(self, queue: str) -> int:
        """Drops the ready messages, and returns how many there were."""
        return await self._ask(native.Purge(queue))

    async def declare_exchange(
        self,
        exchange: str,
        type: str = "direct",
        *,
        durable: bool = True,
        auto_delete: bool = False,
        internal: bool = False,
        arguments: dict[str, Any] | None = None,
    ) -> bool:
        """Returns whether it is new."""
        options = (durable, auto_delete, internal, dict(arguments or {}))
        return await self._ask(native.DeclareExchange(exchange, type, *options))

    async def delete_exchange(self, exchange: str, *, if_unused: bool = False) -> None:
        await self._ask(native.DeleteExchange(exchange, if_unused))

    async def bind(
        self,
        exchange: str,
        destination: str,
        routing_key: str = "",
        *,
        arguments: dict[str, Any] | None = None,
        to_exchange: bool = False,
    ) -> None:
        """Routes from an exchange to a queue or, with `to_exchange`, to another exchange."""
        options = (routing_key, dict(arguments or {}), to_exchange)
        await self._ask(native.Bind(exchange, destination, *options))

    async def unbind(
        self,
        exchange: str,
        destination: str,
        routing_key: str = "",
        *,
        arguments: dict[str, Any] | None = None,
        to_exchange: bool = False,
    ) -> None:
        options = (routing_key, dict(arguments or {}), to_exchange)
        await self._ask(native.Unbind(exchange, destination, *options))

    # Publishing.

    async def publish(
        self,
        routing_key: str,
        body: bytes | str,
        *,
        exchange: str = "",
        persistent: bool = True,
        key: str | None = None,
        producer: str | None = None,
        sequence: int | None = None,
        **properties: Unpack[PropertyOptions],
    ) -> PublishResult:
        """Publishes one message and waits for the answer. With no exchange, the key is a queue."""
        results = await self.publish_batch(
            routing_key,
            [body],
            exchange=exchange,
            persistent=persistent,
            properties=Properties(**properties) if properties else None,
            keys=None if key is None else [key],
            producer=producer,
            sequence=sequence,
        )
        return results[0]

    async def publish_batch(
        self,
        routing_key: str | Sequence[str],
        bodies: Sequence[bytes | str],
        *,
        exchange: str = "",
        persistent: bool = True,
        properties: Properties | Sequence[Properties | None] | None = None,
        keys: Sequence[str | None] | None = None,
        producer: str | None = None,
        sequence: int | None = None,
    ) -> BatchResult:
        """Publishes messages in order and waits for all answers. `sequence` is the first one's."""
        answered = await self.submit(
            routing_key,
            bodies,
            exchange=exchange,
            persistent=persistent,
            properties=properties,
            keys=keys,
            producer=producer,
            sequence=sequence,
        )
        assert self._link is not None
        return await self._link.wait(answered)

    async def submit(
        self,
        routing_key: str | Sequence[str],
        bodies: Sequence[bytes | str],
        *,
        exchange: str = "",
        persistent: bool = True,
        properties: Properties | Sequence[Properties | None] | None = None,
        keys: Sequence[str | None] | None = None,
        producer: str | None = None,
        sequence: int | None = None,
    ) -> "asyncio.Future[BatchResult]":
        """As `publish_batch`, but waits only for credit to send. The future gives the result."""
        link = await self._connected()
        assert self._engine.welcome is not None
        column = publishing.as_bytes(bodies)
        packed = publishing.property_column(len(column), properties, keys, producer, sequence)
        limit = self._engine.welcome.message_bytes_max
        parts = publishing.requests(exchange, routing_key, column, packed, persistent, limit)
        return await self._submit(link, len(column), parts)

    async def _replicate(
        self, queue: str, origin: str, messages: Messages
    ) -> "asyncio.Future[BatchResult]":
        """For the broker's own replicators: copies stored messages as they are into one queue."""
        parts = []
        for span in publishing.spans(messages.bodies, messages.properties, range(len(messages))):
            part = messages.slice(span.start, span.stop)
            columns = (part.routes, part.properties, part.bodies, part.facts or None)
            request = native.Replicate(queue, origin, part.encoding, part.persistent, *columns)
            parts.append((span, request))
        return await self._submit(await self._connected(), len(messages), parts)

    async def _submit(
        self, link: Link, count: int, parts: Sequence[tuple[range, native.Request[Any]]]
    ) -> "asyncio.Future[BatchResult]":
        pending = publishing.PendingBatch(link.loop, count, parts)
        self._unconfirmed.add(pending.answered)
        pending.answered.add_done_callback(self._unconfirmed.discard)
        for call in pending.calls:
            self._engine.submit(call)
        if not pending.sent.done():
            try:
                await link.wait(pending.sent)
            except BaseException:
                pending.abandon()
                raise
        return pending.answered

    # Consuming.

    async def consume(
        self,
        queue: str,
        *,
        prefetch: int = 256,
        idle_seconds: float | None = None,
        subscription: str | None = None,
        subscription_type: SubscriptionType = "shared",
        start: Place | None = None,
        compacted: bool = False,
        priority: int = 0,
        ack_timeout_seconds: float | None = None,
    ) -> AsyncConsumer:
        """Starts a consumer. Iterating over it ends after `idle_seconds` without a message."""
        link = await self._connected()
        request = native.Consume(
            self._engine.next_consumer(),
            queue,
            prefetch,
            subscription=subscription,
            subscription_type=subscription_type,
            start=_place(start),
            compacted=compacted,
            priority=priority,
            timeout_ms=None if ack_timeout_seconds is None else int(ack_timeout_seconds * 1000),
        )
        inbox = Inbox(request.consumer, request, link.settled)
        await link.ask(request, inbox)
        return AsyncConsumer(link, inbox, idle_seconds)

    async def get(self, queue: str, *, subscription: str | None = None) -> Message | None:
        """One ready message, which must be settled, or None."""
        messages = await self.get_many(queue, 1, subscription=subscription)
        return messages[0] if messages else None

    async def get_many(
        self, queue: str, count: int, *, subscription: str | None = None
    ) -> list[Message]:
        """Up to `count` ready messages, which must be settled."""
        link = await self._connected()
        inbox = Inbox(self._engine.next_consumer(), None, link.settled)
        await link.ask(native.Get(inbox.number, queue, count, subscription), inbox)
        return list(iter(inbox.take_message, None))

    # Topics as logs.

    async def subscribe(
        self, queue: str, subscription: str, *, start: Place = "first", compacted: bool = False
    ) -> bool:
        """Creates a subscription, which holds messages from now on. Returns whether it is new."""
        return await self._ask(native.Subscribe(queue, subscription, _place(start), compacted))

    async def unsubscribe(self, queue: str, subscription: str, *, force: bool = False) -> None:
        """Deletes a subscription. One that has consumers needs `force`."""
        await self._ask(native.Unsubscribe(queue, subscription, force))

    async def seek(self, queue: str, subscription: str, to: Place) -> None:
        await self._ask(native.Seek(queue, subscription, _place(to)))

    async def skip(self, queue: str, subscription: str, count: int | None) -> int:
        """Acknowledges the next `count` ready messages unread, or all. Returns how many."""
        return await self._ask(native.Skip(queue, subscription, count))

    async def peek(
        self,
        queue: str,
        count: int = 10,
        *,
        subscription: str | None = None,
        start: Place | None = None,
    ) -> list[Message]:
        """Reads what a subscription would get next, or the log from `start`. Changes nothing."""
        return peeked(await self._ask(native.Peek(queue, subscription, _place(start), count)))


def _place(place: Place | None) -> Place | None:
    """A time without a zone is local time, as elsewhere in Python."""
    return place.astimezone() if isinstance(place, datetime) else place
