"""Declaring, binding and deleting, on behalf of one session."""

# Compiled by mypyc.

import asyncio
import secrets
from typing import TYPE_CHECKING, Any, NamedTuple

from keepwhile.actors.link.commands import Amend, Delete, Purge, Put, Touch
from keepwhile.actors.model.matchers import MQTT_FILTER
from keepwhile.actors.model.records import Binding, Exchange, Topic
from keepwhile.actors.model.vocabulary import Code, Refused, locked
from keepwhile.gateway.core.message import storable

if TYPE_CHECKING:
    from keepwhile.gateway.core.session import Session

# Publishing with this as reply-to stands for the publisher's own reply queue.
DIRECT_REPLY_TO = "amq.rabbitmq.reply-to"


class QueueInfo(NamedTuple):
    id: int
    queue: Topic
    created: bool
    messages: int
    consumers: int


def generated_name(prefix: str = "amq.gen-") -> str:
    return prefix + secrets.token_urlsafe(16)


class Topology:
    """Every method checks permissions, and raises `Refused`."""

    __slots__ = ("_session",)

    def __init__(self, session: "Session") -> None:
        self._session = session

    def find_queue(self, name: str) -> tuple[int, Topic]:
        """A queue that is not another connection's own. Checks no permission."""
        session = self._session
        queue_id, queue = session.core.replica.topic(session.vhost, name)
        if queue.owner is not None and queue.owner != session.connection:
            raise locked(name, session.vhost)
        return queue_id, queue

    async def declare_queue(
        self,
        name: str,
        *,
        durable: bool = True,
        exclusive: bool = False,
        auto_delete: bool = False,
        arguments: dict[str, Any] | None = None,
        ours: bool = False,
    ) -> QueueInfo:
        """An empty name gets a generated one. `ours` is a name that the broker chose."""
        session = self._session
        if not name:
            name, ours = generated_name(), True
        if not name.startswith(DIRECT_REPLY_TO) or not ours:
            session.rights.check("configure", "queue", name)
        if not ours:
            self._check_not_reserved("queue", "topic", name)
        arguments = storable(arguments) if arguments else {}
        self._check_forwarding("queue", name, arguments.get("x-dead-letter-exchange"))
        owner = session.own() if exclusive else None
        queue = Topic(session.vhost, name, "classic", durable, auto_delete, owner, arguments)
        while True:
            declared = await session.core.stores.tree.ask(Put(queue))
            stored = session.core.replica.get(Topic, declared.id) or queue
            if declared.created:
                return QueueInfo(declared.id, stored, True, 0, 0)
            try:
                return await self._touch(declared.id, stored)
            except Refused as error:
                if error.code is not Code.NOT_FOUND:
                    raise
            # Its owner has deleted it, and the tree may not know yet.
            await session.core.stores.tree.ask(Delete(declared.id, "it expired"))

    async def inspect_queue(self, name: str) -> QueueInfo:
        """A passive declare."""
        self._check_any_right("queue", name)
        return await self._touch(*self.find_queue(name))

    async def _touch(self, queue_id: int, queue: Topic) -> QueueInfo:
        messages, consumers = await self._session.core.ask(Touch(queue_id))
        return QueueInfo(queue_id, queue, False, messages, consumers)

    async def change_arguments(self, name: str, arguments: dict[str, Any]) -> None:
        """For queues that the broker made itself, such as a session's, whose expiry can change."""
        self._session.rights.check("configure", "queue", name)
        amend = Amend(self.find_queue(name)[0], arguments=storable(arguments))
        await self._session.core.stores.tree.ask(amend)

    async def delete_queue(self, name: str, if_unused: bool = False, if_empty: bool = False) -> int:
        """Returns how many messages were ready in it. Deleting a missing queue succeeds."""
        session = self._session
        if not name.startswith(DIRECT_REPLY_TO):
            session.rights.check("configure", "queue", name)
        if not session.core.replica.id_at("topic", session.vhost, name):
            return 0
        why = f"user '{session.user}' deleted it"
        delete = Delete(self.find_queue(name)[0], why, if_unused, if_empty)
        return (await session.core.ask(delete)).messages

    async def purge_queue(self, name: str) -> int:
        self._session.rights.check("read", "queue", name)
        return await self._session.core.ask_patiently(Purge(self.find_queue(name)[0]))

    async def declare_exchange(
        self,
        name: str,
        type: str = "direct",
        *,
        durable: bool = True,
        auto_delete: bool = False,
        internal: bool = False,
        arguments: dict[str, Any] | None = None,
    ) -> bool:
        """Returns whether it is new."""
        session = self._session
        _check_not_default(name)
        session.rights.check("configure", "exchange", name)
        self._check_not_reserved("exchange", "exchange", name)
        arguments = storable(arguments) if arguments else {}
        self._check_forwarding("exchange", name, arguments.get("alternate-exchange"))
        exchange = Exchange(session.vhost, name, type, durable, auto_delete, internal, arguments)
        return (await session.core.stores.tree.ask(Put(exchange))).created

    def inspect_exchange(self, name: str) -> Exchange:
        """A passive declare."""
        self._check_any_right("exchange", name or "amq.default")
        return self._session.core.replica.exchange(self._session.vhost, name)[1]

    async def delete_exchange(self, name: str, if_unused: bool = False) -> None:
        session = self._session
        _check_not_default(name)
        if name.startswith("amq."):
            text = f"deletion of system exchange '{name}' in vhost '{session.vhost}' not allowed"
            raise Refused(Code.ACCESS_REFUSED, text)
        session.rights.check("configure", "exchange", name)
        if exchange_id := session.core.replica.id_at("exchange", session.vhost, name):
            why = f"user '{session.user}' deleted it"
            await session.core.stores.tree.ask(Delete(exchange_id, why, if_unused))

    def bind(
        self,
        source: str,
        destination: str,
        key: str = "",
        arguments: dict[str, Any] | None = None,
        *,
        to_exchange: bool = False,
    ) -> "asyncio.Future[Any]":
        """Is sent at once, so that many binds can share one commit before any is awaited."""
        binding = self._binding(source, destination, key, arguments, to_exchange)
        return self._session.core.stores.tree.ask(Put(binding))

    def unbind(
        self,
        source: str,
        destination: str,
        key: str = "",
        arguments: dict[str, Any] | None = None,
        *,
        to_exchange: bool = False,
    ) -> "asyncio.Future[Any]":
        """Unbinding what is not bound, or does not exist, succeeds."""
        core = self._session.core
        try:
            binding = self._binding(source, destination, key, arguments, to_exchange)
        except Refused as error:
            if error.code is Code.NOT_FOUND:
                return core.done
            raise
        return core.stores.tree.ask(Delete(binding.path, "it was unbound"))

    def _binding(
        self,
        source: str,
        destination: str,
        key: str,
        arguments: dict[str, Any] | None,
        to_exchange: bool,
    ) -> Binding:
        session = self._session
        replica = session.core.replica
        _check_not_default(source)
        session.rights.check("write", "exchange" if to_exchange else "queue", destination)
        arguments = storable(arguments) if arguments else {}
        self.check_may_read(source, key, arguments)
        source_id = replica.exchange(session.vhost, source)[0]
        if to_exchange:
            _check_not_default(destination)
            destination_id = replica.exchange(session.vhost, destination)[0]
        else:
            destination_id = self.find_queue(destination)[0]
        return Binding(source_id, destination_id, key, arguments)

    def check_bindings(self, queue_id: int) -> None:
        """Raises unless the user could make each of a queue's bindings now."""
        replica = self._session.core.replica
        for binding in replica.router.bindings_to(queue_id).values():
            if source := replica.get(Exchange, binding.source):
                self.check_may_read(source.name, binding.key, binding.arguments)

    def check_may_read(self, exchange: str, key: str, arguments: dict[str, Any]) -> None:
        """Call it before declaring a queue to bind, so that a refusal leaves no queue behind."""
        self._session.rights.check("read", "exchange", exchange)
        self._session.rights.check_key("read", exchange, _as_routing_pattern(key, arguments))

    def _check_not_reserved(self, kind: str, path: str, name: str) -> None:
        session = self._session
        if name.startswith("amq.") and not session.core.replica.id_at(path, session.vhost, name):
            text = f"{kind} name '{name}' contains reserved prefix 'amq.*'"
            raise Refused(Code.ACCESS_REFUSED, text)

    def _check_forwarding(self, kind: str, name: str, onward_exchange: Any) -> None:
        if isinstance(onward_exchange, str):
            self._session.rights.check("read", kind, name)
            self._session.rights.check("write", "exchange", onward_exchange)

    def _check_any_right(self, kind: str, name: str) -> None:
        rights = self._session.rights
        if not rights.allows("read", name) and not rights.allows("write", name):
            rights.check("configure", kind, name)


def _as_routing_pattern(key: str, arguments: dict[str, Any]) -> str:
    """Topic permissions are written for routing keys, also where the binding is MQTT's."""
    return key.replace("/", ".").replace("+", "*") if MQTT_FILTER in arguments else key


def _check_not_default(exchange: str) -> None:
    if not exchange:
        raise Refused(Code.ACCESS_REFUSED, "operation not permitted on the default exchange")
