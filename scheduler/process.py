"""The scheduler process."""

import asyncio
import logging
import signal
from typing import Any

import uvloop

from keepwhile.actors.cluster.discovery import Discovery, fixed_dial
from keepwhile.actors.cluster.map import process_name
from keepwhile.actors.host import runtime
from keepwhile.actors.host.logs import configure_logging
from keepwhile.actors.host.settings import Settings
from keepwhile.scheduler.scheduler import Scheduler, check_intervals

log = logging.getLogger(__name__)


def run(settings: Settings) -> None:
    check_intervals(settings)
    slot = runtime.claim_slot(settings, "scheduler")
    configure_logging(settings, slot.name)
    uvloop.run(_serve(settings, slot))


async def _serve(settings: Settings, slot: runtime.Slot) -> None:
    loop = asyncio.get_running_loop()
    signalled = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, signalled.set)
    dial = fixed_dial(settings)
    scheduler = Scheduler(settings, process_name(settings, slot), dial)
    ends: list[asyncio.Future[Any]] = [loop.create_task(signalled.wait()), scheduler.refused]
    if dial is None:
        ends.append(loop.create_task(Discovery(settings).follow(lambda: scheduler.stores)))
    await asyncio.wait([scheduler.ready, *ends], return_when=asyncio.FIRST_COMPLETED)
    if scheduler.ready.done():
        slot.mark_ready()
        log.info("running %d jobs", len(scheduler.runners))
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
    scheduler.stop()
    if scheduler.refused.done():
        raise scheduler.refused.result()
