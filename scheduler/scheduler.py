"""The jobs of one scheduler, and its link to the store."""

import asyncio
import secrets
from functools import partial
from typing import Any

from keepwhile.actors.cluster.stores import open_stores
from keepwhile.actors.host.settings import Settings, StartupError
from keepwhile.actors.host.tuning import process_gauges
from keepwhile.actors.jobs.checks import JOBS
from keepwhile.actors.link import frames
from keepwhile.actors.link.commands import Answer, Command
from keepwhile.actors.link.link import Dial, Identity, Link
from keepwhile.actors.model.spelling import did_you_mean
from keepwhile.actors.model.vocabulary import Code, Refused, TopicState
from keepwhile.scheduler.runner import Ask, Runner


def check_intervals(settings: Settings) -> None:
    for name in settings.job_intervals:
        if name not in JOBS:
            hint = did_you_mean(name, JOBS)
            raise StartupError(f"setting job_intervals: there is no job '{name}'{hint}")


class Scheduler:
    revision = 0  # It holds no replica of the tree.

    def __init__(self, settings: Settings, name: str, dial: Dial | None) -> None:
        loop = asyncio.get_running_loop()
        self.ready: asyncio.Future[None] = loop.create_future()
        self.refused: asyncio.Future[StartupError] = loop.create_future()
        self.stores = open_stores(self, Identity("scheduler", name, secrets.token_hex(8)), dial)
        self.runners: dict[str, Runner] = {}
        for job_name, job in JOBS.items():
            interval = settings.job_intervals.get(job_name, job.interval_seconds)
            self.runners[job_name] = Runner(job_name, job, interval, self._stores)
        self._tasks = {loop.create_task(each.run_for_ever()) for each in self.runners.values()}

    def _stores(self) -> list[Ask]:
        # A store that is away must not hold up the work of the others.
        links = self.stores.links
        return [partial(self._ask, link) for link in links if link.leased or len(links) == 1]

    async def _ask(self, link: Link, command: Command[Any]) -> Any:
        if link not in self.stores.links:
            raise Refused(Code.UNAVAILABLE, "the store's term has ended", TopicState.CLOSING)
        return await link.ask(command)

    def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        self.stores.close()

    async def _call(self, method: str, argument: Any) -> Any:
        if method == "run_job":
            runner = self.runners.get(argument)
            return await runner.run_now() if runner else None
        if method == "run_all":
            return [await runner.run_now() for runner in self.runners.values()]
        if method == "jobs":
            return [runner.report() for runner in self.runners.values()]
        return process_gauges() if method == "process" else None

    async def _answer(self, link: Link, call: frames.Called) -> None:
        link.send(Answer(call.call, await self._call(call.method, call.argument)))

    # For the link.

    def on_notice(self, link: Link, notice: frames.Notice) -> None:
        if isinstance(notice, frames.Called):
            task = asyncio.create_task(self._answer(link, notice))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    def on_attached(self, link: Link) -> list[Command[Any]]:
        return []

    def on_leased(self, link: Link) -> None:
        if not self.ready.done():
            self.ready.set_result(None)

    def on_evicted(self, link: Link, reason: str) -> None:
        self.refused.set_result(StartupError(f"the store refused this scheduler: {reason}"))

    def before_send(self, link: Link) -> None:
        """It keeps nothing back for the end of a loop turn."""
