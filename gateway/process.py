"""The gateway process: a core, and a listener for each protocol."""

import asyncio
import importlib
import socket
import ssl

import uvloop

from keepwhile.actors.actor import Actor
from keepwhile.actors.cluster.discovery import Discovery, fixed_dial
from keepwhile.actors.host import runtime
from keepwhile.actors.host.clock import Clock
from keepwhile.actors.host.settings import Settings
from keepwhile.gateway import addresses
from keepwhile.gateway.bridges.bridges import Bridges
from keepwhile.gateway.contents import register_contents
from keepwhile.gateway.core.core import Core
from keepwhile.gateway.core.listening import Stop
from keepwhile.gateway.core.memory import watch_memory
from keepwhile.gateway.mqtt.listener import sweep_retained
from keepwhile.gateway.replication.remote import MakeClient
from keepwhile.gateway.replication.replicators import Replicators
from keepwhile.gateway.tls import tls_context

# A protocol's folder has a module `listener` with `async def serve(core, socket, tls) -> Stop`.
# The port's setting, the protocol's folder, and whether it speaks TLS.
_LISTENERS = (
    ("amqp_port", "amqp091", False),
    ("amqps_port", "amqp091", True),
    ("mqtt_port", "mqtt", False),
    ("mqtts_port", "mqtt", True),
    ("stomp_port", "stomp", False),
    ("stomps_port", "stomp", True),
    ("zmq_port", "zeromq", False),
    ("http_port", "http", False),
    ("https_port", "http", True),
)


def run(settings: Settings, make_client: MakeClient) -> None:
    wanted = [listener for listener in _LISTENERS if getattr(settings, listener[0])]
    tls = tls_context(settings) if any(secure for _, _, secure in wanted) else None
    listeners = [
        (folder, runtime.listen(settings, port), tls if secure else None)
        for port, folder, secure in wanted
    ]
    uvloop.run(_serve(settings, Actor(settings, "gateway"), listeners, make_client))


async def _serve(
    settings: Settings,
    actor: Actor,
    listeners: list[tuple[str, socket.socket, ssl.SSLContext | None]],
    make_client: MakeClient,
) -> None:
    register_contents()
    dial = fixed_dial(settings)
    core = Core(settings, actor.name, dial, Clock())
    if dial is None:
        core.spawn(Discovery(settings).follow(core.stores))
    # Loading the protocols now overlaps with the store's start.
    modules = [
        importlib.import_module(f"keepwhile.gateway.{each[0]}.listener") for each in listeners
    ]
    stops: list[Stop] = []
    stops_first: list[Stop] = []  # These need the core to finish their work.

    async def start() -> str:
        if settings.definitions_file:
            from keepwhile.gateway.http.definitions.startup import import_at_start

            await import_at_start(core)
        for module, (_, bound, tls) in zip(modules, listeners, strict=True):
            stops.append(await module.serve(core, bound, tls))
        core.spawn(sweep_retained(core))
        stops.append(Replicators(core, make_client).stop)
        stops_first.append(Bridges(core).stop)
        core.spawn(watch_memory(settings, actor.name, core.all_alarms.set_own))
        addresses.note(settings, actor.slot.name)
        return "serving clients"

    async def drain() -> None:
        await asyncio.gather(*(stop() for stop in stops_first))
        await asyncio.gather(core.stop(), *(stop() for stop in stops))

    await actor.live(core.ready, core.refused, start, drain)
