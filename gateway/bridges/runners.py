"""Keeps a set of runners, be they bridges or replicators, in step with what is wanted."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Generic, NamedTuple, TypeVar

from keepwhile.gateway.bridges.runner import Runner
from keepwhile.gateway.core.turns import TICK_MS

log = logging.getLogger(__name__)

K = TypeVar("K")
D = TypeVar("D")
R = TypeVar("R", bound=Runner)

_TICK_SECONDS = TICK_MS / 1000


class Running(NamedTuple, Generic[D, R]):
    definition: D
    runner: R


class Runners(Generic[K, D, R]):
    """It has one runner for a key at most. A new definition takes a new runner."""

    def __init__(self) -> None:
        self.running: dict[K, Running[D, R]] = {}
        self._cancelled: set[K] = set()

    def cancel_outdated(self, wanted: Mapping[K, D]) -> list["asyncio.Future[None]"]:
        """Returns their tasks, to wait for. They stay in `running` until `start_missing`."""
        outdated = [key for key, each in self.running.items() if each.definition != wanted.get(key)]
        self._cancelled.update(outdated)
        tasks = [self.running[key].runner.task for key in outdated]
        for task in tasks:
            task.cancel()
        return tasks

    def start_missing(self, wanted: Mapping[K, D], start: Callable[[K, D], R]) -> None:
        while self._cancelled:
            del self.running[self._cancelled.pop()]
        for key, definition in wanted.items():
            if key not in self.running:
                self.running[key] = Running(definition, start(key, definition))


async def follow(
    what: str,
    version: Callable[[], object],
    reconcile: Callable[[], Awaitable[None]],
    pause_seconds_max: float = _TICK_SECONDS,
) -> None:
    """Reconciles whenever the version changes. After costly work it pauses for longer."""
    seen = None
    while True:
        began, now = time.thread_time(), version()
        if now != seen:
            try:
                await reconcile()
            except Exception:
                log.exception("cannot bring the %s up to date", what)
            seen = now
        spent = time.thread_time() - began
        await asyncio.sleep(min(max(_TICK_SECONDS, 5 * spent), pause_seconds_max))
