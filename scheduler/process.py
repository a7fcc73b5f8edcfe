"""The scheduler process."""

import asyncio

import uvloop

from keepwhile.actors.actor import Actor
from keepwhile.actors.cluster.discovery import Discovery, fixed_dial
from keepwhile.actors.host.reloading import LiveSettings
from keepwhile.actors.host.settings import Settings
from keepwhile.scheduler.scheduler import Scheduler, check_intervals


def run(live: LiveSettings) -> None:
    check_intervals(live.settings)
    uvloop.run(_serve(live.settings, Actor(live, "scheduler")))


async def _serve(settings: Settings, actor: Actor) -> None:
    dial = fixed_dial(settings)
    scheduler = Scheduler(settings, actor.name, dial)
    if dial is None:
        following = asyncio.create_task(Discovery(settings).follow(scheduler.stores))

    async def start() -> str:
        return f"running {len(scheduler.runners)} jobs"

    async def drain() -> None:
        if dial is None:
            following.cancel()
        scheduler.stop()

    await actor.live(scheduler.ready, scheduler.refused, start, drain)
