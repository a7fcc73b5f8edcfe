"""The methods of the exchange and queue classes."""

# Compiled by mypyc.

import asyncio
from typing import TYPE_CHECKING, Any

from keepwhile.gateway.amqp091.methods import Method
from keepwhile.gateway.core.topology import DIRECT_REPLY_TO

if TYPE_CHECKING:
    from keepwhile.gateway.amqp091.channel import Channel

Table = dict[str, Any]

# Those that need not wait for each other, and their replies.
BINDING_REPLIES = {
    Method.QUEUE_BIND: Method.QUEUE_BIND_OK,
    Method.QUEUE_UNBIND: Method.QUEUE_UNBIND_OK,
    Method.EXCHANGE_BIND: Method.EXCHANGE_BIND_OK,
    Method.EXCHANGE_UNBIND: Method.EXCHANGE_UNBIND_OK,
}


def _one_line(name: str) -> str:
    """RabbitMQ drops line breaks from names."""
    return name.replace("\n", "").replace("\r", "")


async def declare_exchange(
    channel: "Channel",
    name: str,
    kind: str,
    passive: bool,
    durable: bool,
    auto_delete: bool,
    internal: bool,
    nowait: bool,
    arguments: Table,
) -> None:
    topology = channel.session.topology
    if passive:
        topology.inspect_exchange(_one_line(name))
    else:
        await topology.declare_exchange(
            _one_line(name),
            kind,
            durable=durable,
            auto_delete=auto_delete,
            internal=internal,
            arguments=arguments,
        )
    if not nowait:
        channel.send(Method.EXCHANGE_DECLARE_OK)


async def delete_exchange(channel: "Channel", name: str, if_unused: bool, nowait: bool) -> None:
    await channel.session.topology.delete_exchange(_one_line(name), if_unused)
    if not nowait:
        channel.send(Method.EXCHANGE_DELETE_OK)


async def declare_queue(
    channel: "Channel",
    name: str,
    passive: bool,
    durable: bool,
    exclusive: bool,
    auto_delete: bool,
    nowait: bool,
    arguments: Table,
) -> None:
    session = channel.session
    name = _one_line(name)
    if name == DIRECT_REPLY_TO or name.startswith(DIRECT_REPLY_TO + "."):
        # Clients probe for the feature, and responders for a requester that is still there.
        if name != DIRECT_REPLY_TO:
            session.core.replica.topic(session.vhost, name)
        messages, consumers = 0, 1
    else:
        if passive:
            info = await session.topology.inspect_queue(name)
        else:
            info = await session.topology.declare_queue(
                name,
                durable=durable,
                exclusive=exclusive,
                auto_delete=auto_delete,
                arguments=arguments,
            )
        name, messages, consumers = info.queue.name, info.messages, info.consumers
        channel.last_queue = name
    if not nowait:
        channel.send(Method.QUEUE_DECLARE_OK, name, messages, consumers)


async def purge_queue(channel: "Channel", name: str, nowait: bool) -> None:
    count = await channel.session.topology.purge_queue(channel.queue_or_last(name))
    if not nowait:
        channel.send(Method.QUEUE_PURGE_OK, count)


async def delete_queue(
    channel: "Channel", name: str, if_unused: bool, if_empty: bool, nowait: bool
) -> None:
    name = _one_line(channel.queue_or_last(name))
    count = await channel.session.topology.delete_queue(name, if_unused, if_empty)
    if not nowait:
        channel.send(Method.QUEUE_DELETE_OK, count)


def change_binding(
    channel: "Channel", method: Method, arguments: list[Any]
) -> "tuple[asyncio.Future[Any], Method | None]":
    """Starts a bind or an unbind. Returns its outcome, and the reply that the client expects."""
    destination, source, key, *nowait, table = arguments
    to_exchange = method in (Method.EXCHANGE_BIND, Method.EXCHANGE_UNBIND)
    if not to_exchange and not destination:
        destination = channel.queue_or_last("")
        key = key or destination
    topology = channel.session.topology
    change = (
        topology.bind if method in (Method.QUEUE_BIND, Method.EXCHANGE_BIND) else topology.unbind
    )
    done = change(_one_line(source), _one_line(destination), key, table, to_exchange=to_exchange)
    return channel.session.core.quietly(done), None if any(nowait) else BINDING_REPLIES[method]
