"""Runs one job, on its own clock, so that a slow or failing one holds up no other."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any

from keepwhile.actors.jobs.checks import Job
from keepwhile.actors.jobs.snapshot import TopicSnapshot
from keepwhile.actors.link.commands import Command, DuePage, Effect, ListDue, RunStep
from keepwhile.actors.model.vocabulary import Code, Refused, TopicState

log = logging.getLogger(__name__)

Ask = Callable[[Command[Any]], Awaitable[Any]]


class Tally:
    def __init__(self) -> None:
        self.topics = 0
        self.effects = 0
        self.refusals: Counter[str] = Counter()
        self.error: str | None = None


class Runner:
    def __init__(
        self, name: str, job: Job, interval_seconds: float, stores: Callable[[], list[Ask]]
    ) -> None:
        self.name = name
        self._job = job
        self._interval_seconds = interval_seconds
        self._stores = stores
        self._total = Tally()
        self._runs = 0
        self._last_run_ms: int | None = None
        self._last_duration_ms: float | None = None
        self._working: dict[int, asyncio.Task[None]] = {}

    def report(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "description": self._job.check.__doc__,
            "interval_seconds": self._interval_seconds,
            "runs": self._runs,
            "last_run_ms": self._last_run_ms,
            "last_duration_ms": self._last_duration_ms,
            "topics": self._total.topics,
            "effects": self._total.effects,
            "refusals": dict(self._total.refusals),
            "last_error": self._total.error,
        }

    async def run_for_ever(self) -> None:
        while True:
            await asyncio.sleep(self._interval_seconds)
            await self._run(self._interval_seconds)

    async def run_now(self) -> dict[str, Any]:
        """Runs to the end, and reports on this run alone."""
        if self._working:
            await asyncio.wait(self._working.values())
        tally = await self._run(None)
        return self.report() | {
            "topics": tally.topics,
            "effects": tally.effects,
            "refusals": dict(tally.refusals),
            "last_error": tally.error,
        }

    async def _run(self, patience_seconds: float | None) -> Tally:
        """Work on one topic that takes longer than `patience_seconds` goes on by itself."""
        loop, tally = asyncio.get_running_loop(), Tally()
        started = loop.time()
        for ask in self._stores():
            after, more = 0, True
            while more:
                try:
                    page: DuePage = await ask(ListDue(self.name, after))
                except Refused as error:
                    if error.state is None:
                        self._failed(tally, error)
                    break
                self._last_run_ms, more = page.now_ms, page.more
                for topic in page.topics:
                    after = topic.id
                    if after not in self._working:
                        work = self._work_on(ask, topic, page.now_ms, tally)
                        self._working[after] = loop.create_task(work)
                if page.topics:
                    tasks = [self._working[topic.id] for topic in page.topics]
                    await asyncio.wait(tasks, timeout=patience_seconds)
        self._runs += 1
        self._last_duration_ms = round((loop.time() - started) * 1000, 3)
        return tally

    async def _work_on(self, ask: Ask, topic: TopicSnapshot, now_ms: int, tally: Tally) -> None:
        tallies = (tally, self._total)
        try:
            for each in tallies:
                each.topics += 1
            for step in self._job.steps_due(topic, now_ms):
                await self._take_step(ask, RunStep(self.name, topic.id, topic.epoch, step), tally)
        except Exception as error:
            self._failed(tally, error)
        finally:
            del self._working[topic.id]

    async def _take_step(self, ask: Ask, command: RunStep, tally: Tally) -> None:
        effect = Effect(0, more=True)
        while effect.more:
            try:
                effect = await ask(command)
            except Refused as refused:
                if refused.code in (Code.INTERNAL, Code.INVALID):  # Waiting will not mend these.
                    raise
                gone = TopicState.DELETING if refused.code is Code.NOT_FOUND else "STALE"
                for each in (tally, self._total):
                    each.refusals[str(refused.state or gone)] += 1
                return
            tally.effects += effect.count
            self._total.effects += effect.count

    def _failed(self, tally: Tally, error: Exception) -> None:
        text = f"{type(error).__name__}: {error}"
        if text != self._total.error:
            cause = None if isinstance(error, Refused) else error
            log.error("job %s failed: %s", self.name, error, exc_info=cause)
        tally.error = self._total.error = text
