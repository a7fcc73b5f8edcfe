"""RabbitMQ's dynamic shovel: from a queue or an exchange to a queue or an exchange."""

import hashlib
import sys

from keepwhile.actors.link.commands import Delete
from keepwhile.actors.model.messages import make_route, split_route
from keepwhile.gateway.bridges import amqp_content, values
from keepwhile.gateway.bridges.amqp import RemoteEnd
from keepwhile.gateway.bridges.bridge import Bridge, Identity
from keepwhile.gateway.bridges.ends import BATCH_MESSAGES_MAX, Broken, Parcel, QueueEnd, Table
from keepwhile.gateway.bridges.local import AMQP, LocalEnd
from keepwhile.gateway.bridges.uris import Uri
from keepwhile.gateway.bridges.wanted import own_queue_name
from keepwhile.gateway.core.core import Core

_HISTORY = "x-shovelled"
_OFFSET = "x-stream-offset"


class Shovel(Bridge):
    def __init__(self, core: Core, identity: Identity, value: values.Shovel) -> None:
        super().__init__(core, identity, value.reconnect_delay or 5)
        self._value = value
        self._fields = amqp_content.overrides(value.dest_publish_properties)
        self._found: int | None = None  # What its source held when it first connected.
        # Only between exchanges can a message come round again with no consumer's help.
        self._may_loop = value.src_exchange is not None and value.dest_queue is None
        asked = value.dest_add_forward_headers
        self._stamps = self._may_loop if asked is None else asked
        self._stamp: Table = {}
        self._parameter_id = core.replica.id_at("parameter", *identity)
        # A stream forgets its reader, so the shovel remembers where to go on.
        self._stream = ""
        self._next_offset: int | None = None
        self._offset_after_batch: int | None = None
        self._local: LocalEnd | None = None  # The destination, if it is here.

    async def report(self) -> Table:
        return await super().report() | {"found": self._found, "next_offset": self._next_offset}

    async def _work(self) -> None:
        value = self._value
        here, there = (self._in_turn(value.uris(key)) for key in ("src-uri", "dest-uri"))
        self._describe(here, there)
        source = await self._end(here)
        # First, so that an exchange's messages are kept while the destination is away.
        queue = await self._source_queue(source)
        self._reading = source, queue
        destination = await self._end(there)
        self._local = destination if isinstance(destination, LocalEnd) else None
        if value.dest_queue is not None:
            await _ensure(
                destination,
                "destination",
                value.dest_queue,
                value.dest_queue_args,
                value.dest_predeclared,
            )
            if self._local is not None:
                self._local.session.routes.check_exchange("")
        if self._found is None:
            self._found = await source.backlog(queue)
        prefetch = value.src_prefetch_count or BATCH_MESSAGES_MAX
        if value.src_poll and isinstance(source, RemoteEnd):
            polling = source.poll(queue, prefetch)
            await self._until(self._failure, polling, self._move(source, destination))
        else:
            resumed = {} if self._next_offset is None else {_OFFSET: self._next_offset}
            await source.consume(queue, prefetch, value.src_consumer_args | resumed)
            await self._move(source, destination)

    async def _end(self, uri: Uri) -> QueueEnd:
        if uri.host:
            name = f"Shovel {self.identity.name}"
            return await self._open(RemoteEnd(self._failure, uri, name), uri)
        own = own_queue_name(self.identity)
        return await self._open(LocalEnd(self._core, self._failure, uri, AMQP, own), uri)

    async def _source_queue(self, source: QueueEnd) -> str:
        value = self._value
        if value.src_queue is not None:
            await _ensure(
                source, "source", value.src_queue, value.src_queue_args, value.src_predeclared
            )
            return value.src_queue
        queue = await source.own_queue()
        await source.subscribe(queue, value.src_exchange or "", [value.src_exchange_key or ""], {})
        return queue

    async def _move(self, source: QueueEnd, destination: QueueEnd) -> None:
        after = self._value.src_delete_after
        totals = {"never": sys.maxsize, "queue-length": self._found or 0}
        total = totals[after] if isinstance(after, str) else after
        await self._begin(source)
        while self._moved < total:
            await self._move_batch(source, destination, self._convert, total - self._moved)
            self._next_offset = self._offset_after_batch
        await self._core.ask(Delete(self._parameter_id, "it has finished"))

    def _describe(self, here: Uri, there: Uri) -> None:
        value = self._value
        stamp = {
            "shovelled-by": self._core.settings.cluster_name,
            "shovel-type": "dynamic",
            "shovel-name": self.identity.name,
            "shovel-vhost": self.identity.vhost,
            "src-queue": value.src_queue,
            "src-exchange": value.src_exchange,
            "src-exchange-key": value.src_exchange_key,
            "dest-queue": value.dest_queue,
            "dest-exchange": value.dest_exchange,
            "dest-exchange-key": value.dest_exchange_key,
            "src-uri": here.shown,
            "dest-uri": there.shown,
        }
        self._stamp = {key: text for key, text in stamp.items() if text is not None}
        if _OFFSET in value.src_consumer_args:
            source = repr((value.uris("src-uri")[0].host, here.vhost, value.src_queue))
            self._stream = f"shovel/{hashlib.sha256(source.encode()).hexdigest()[:16]}"

    def _convert(self, parcel: Parcel) -> bool:
        if self._stream and isinstance(offset := amqp_content.headers_of(parcel).get(_OFFSET), int):
            self._offset_after_batch = offset + 1
        added: Table = {}
        if self._stamps:
            history = amqp_content.tables_in(amqp_content.headers_of(parcel), _HISTORY)
            if self._may_loop and self._stamp in history:
                return False
            added[_HISTORY] = [self._stamp, *history]
        if self._value.dest_add_timestamp_header:
            added["x-shovelled-timestamp"] = self._core.clock.now_ms() // 1000
        if added or self._fields:
            amqp_content.amend(parcel, added, (), self._fields)
        session = self._local and self._local.session
        if session and session.user and (claimed := amqp_content.user_of(parcel)):
            session.check_user_id(claimed)
        self._address(parcel)
        return True

    def _address(self, parcel: Parcel) -> None:
        value = self._value
        if value.dest_queue is None:
            exchange, key = split_route(parcel.route)
            if value.dest_exchange is not None:
                exchange = value.dest_exchange.encode()
            if value.dest_exchange_key is not None:
                key = value.dest_exchange_key.encode()
            parcel.route = make_route(exchange, key)
            return
        parcel.queues = (value.dest_queue,)
        if not value.dest_keep_history:
            parcel.route = make_route(b"", value.dest_queue.encode())
        elif self._local is not None:
            amqp_content.adopt(parcel, self._stream)
        else:
            amqp_content.route_into_headers(parcel)


async def _ensure(
    end: QueueEnd, role: str, queue: str, arguments: Table, predeclared: bool
) -> None:
    if await end.backlog(queue) is None:
        if predeclared:
            raise Broken(f"the {role} queue '{queue}' does not exist")
        await end.declare_queue(queue, arguments)
