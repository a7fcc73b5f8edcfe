"""The gateway process: a core, and a listener for each protocol."""

import asyncio
import importlib
import logging
import signal
import socket
import ssl
from typing import Any

import uvloop

from keepwhile.actors.cluster.discovery import Discovery, fixed_dial
from keepwhile.actors.cluster.map import process_name
from keepwhile.actors.host import runtime
from keepwhile.actors.host.clock import Clock
from keepwhile.actors.host.logs import configure_logging
from keepwhile.actors.host.settings import Settings
from keepwhile.actors.host.tuning import freeze_heap, tune_interpreter
from keepwhile.gateway import addresses
from keepwhile.gateway.core.core import Core
from keepwhile.gateway.core.listening import Stop
from keepwhile.gateway.replication.remote import MakeClient
from keepwhile.gateway.replication.replicators import Replicators
from keepwhile.gateway.tls import tls_context

log = logging.getLogger(__name__)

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
    tune_interpreter()
    wanted = [listener for listener in _LISTENERS if getattr(settings, listener[0])]
    tls = tls_context(settings) if any(secure for _, _, secure in wanted) else None
    listeners = [
        (folder, runtime.listen(settings, port), tls if secure else None)
        for port, folder, secure in wanted
    ]
    slot = runtime.claim_slot(settings, "gateway")
    configure_logging(settings, slot.name)
    uvloop.run(_serve(settings, slot, listeners, make_client))


async def _serve(
    settings: Settings,
    slot: runtime.Slot,
    listeners: list[tuple[str, socket.socket, ssl.SSLContext | None]],
    make_client: MakeClient,
) -> None:
    loop = asyncio.get_running_loop()
    signalled = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, signalled.set)
    dial = fixed_dial(settings)
    core = Core(settings, process_name(settings, slot), dial, Clock())
    if dial is None:
        core.spawn(Discovery(settings).follow(lambda: core.stores))
    # Loading the protocols now overlaps with the store's start.
    modules = [
        importlib.import_module(f"keepwhile.gateway.{each[0]}.listener") for each in listeners
    ]
    ends: list[asyncio.Future[Any]] = [loop.create_task(signalled.wait()), core.refused]
    await asyncio.wait([core.ready, *ends], return_when=asyncio.FIRST_COMPLETED)
    stops: list[Stop] = []
    if core.ready.done():
        if settings.definitions_file:
            from keepwhile.gateway.http.definitions.startup import import_at_start

            await import_at_start(core)
        for module, (_, bound, tls) in zip(modules, listeners, strict=True):
            stops.append(await module.serve(core, bound, tls))
        stops.append(Replicators(core, make_client).stop)
        addresses.note(settings, slot.name)
        freeze_heap()
        slot.mark_ready()
        log.info("serving clients")
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
    await asyncio.gather(core.stop(), *(stop() for stop in stops))
    if core.refused.done():
        raise core.refused.result()
