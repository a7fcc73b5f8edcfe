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
from keepwhile.actors.host.mqtt_listeners import mqtt_listeners
from keepwhile.actors.host.reloading import LiveSettings
from keepwhile.actors.host.settings import Settings
from keepwhile.gateway import addresses, owner, succession
from keepwhile.gateway.bridges.bridges import Bridges
from keepwhile.gateway.contents import register_contents
from keepwhile.gateway.core.core import Core
from keepwhile.gateway.core.listening import Stop
from keepwhile.gateway.core.memory import watch_memory
from keepwhile.gateway.mqtt.listener import answer_counts, sweep_retained
from keepwhile.gateway.replication.remote import MakeClient
from keepwhile.gateway.replication.replicators import Replicators
from keepwhile.gateway.tls import listener_context, reloadable_context, wants_tls
from keepwhile.gateway.zeromq.listener import keep_on_loopback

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


def run(live: LiveSettings, make_client: MakeClient, predecessor: str | None) -> None:
    settings = live.settings
    wanted = [listener for listener in _LISTENERS if getattr(settings, listener[0])]
    tls = reloadable_context(live) if wants_tls(settings) else None
    bound = {port: runtime.listen(settings, port) for port, _, _ in wanted}
    actor = Actor(live, "gateway")
    if "zmq_port" in bound and not settings.curve_key_file:
        bound["zmq_port"] = keep_on_loopback(settings, bound["zmq_port"])
    kinds = [(f"{folder}.listener", tls if secure else None) for _, folder, secure in wanted]
    sockets = list(bound.values())
    for own in mqtt_listeners(settings):
        module = "http.mqtt_only" if own.is_websocket else "mqtt.listener"
        kinds.append((module, listener_context(live, own) if own.is_secure else None))
        sockets.append(runtime.listen(own.settings, "mqtt_listeners", own.port))
    if predecessor:
        sockets = succession.inherit(settings, predecessor, sockets)
    succession.offer(settings, actor.slot.name, sockets)
    listeners = [
        (module, each, context) for (module, context), each in zip(kinds, sockets, strict=True)
    ]
    listeners.append(("http.listener", owner.listen(settings, actor.slot.name), None))
    uvloop.run(_serve(settings, actor, listeners, make_client))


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
    modules = [importlib.import_module(f"keepwhile.gateway.{each[0]}") for each in listeners]
    stops: list[Stop] = []
    stops_first: list[Stop] = []  # These need the core to finish their work.

    async def start() -> str:
        if settings.definitions_file:
            from keepwhile.gateway.http.definitions.startup import import_at_start

            await import_at_start(core)
        for module, (_, bound, tls) in zip(modules, listeners, strict=True):
            stops.append(await module.serve(core, bound, tls))
        answer_counts(core)
        core.spawn(sweep_retained(core))
        stops.append(Replicators(core, make_client).stop)
        stops_first.append(Bridges(core).stop)
        core.spawn(watch_memory(settings, actor.name, core.all_alarms.set_own))
        addresses.note(settings, actor.slot.name)
        actor.on_retire = lambda: core.loop.call_soon_threadsafe(core.spawn, retire())
        return "serving clients"

    async def retire() -> None:
        await succession.outlast_clients(core, [each for _, each, _ in listeners])
        actor.stop()

    async def drain() -> None:
        await asyncio.gather(*(stop() for stop in stops_first))
        await asyncio.gather(core.stop(), *(stop() for stop in stops))

    await actor.live(core.ready, core.refused, start, drain)
