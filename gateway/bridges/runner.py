"""The life that bridges and replicators share: try, fail, wait, try again, and say how it goes."""

import asyncio
import logging
import random
from collections.abc import Awaitable
from typing import Any, Literal

from keepwhile.gateway.core.core import Core
from keepwhile.gateway.core.turns import quietly

log = logging.getLogger(__name__)

_BACKOFF_SECONDS_MIN = 0.05
# The longest pause where the other side is there, and only has no room or no work.
STANDBY_SECONDS_MAX = 1.0


class Runner:
    """Repeats `_attempt` until its task is cancelled. An attempt closes all that it opened."""

    def __init__(self, core: Core, job: str, backoff_seconds_max: float = 5.0) -> None:
        """`job` completes "cannot ..." in the log."""
        self._core = core
        self._job = job
        self._state: Literal["waiting", "running", "retrying"] = "waiting"
        self._error: str | None = None
        self._error_ms: int | None = None
        self._backoff = _BACKOFF_SECONDS_MIN
        self._backoff_max = backoff_seconds_max
        self.task = core.spawn(self._run())

    def health(self) -> dict[str, Any]:
        return {
            "state": self._state,
            "gateway": self._core.name,
            "last_error": self._error,
            "last_error_ms": self._error_ms,
        }

    async def _attempt(self) -> None:
        """Returns if there is nothing to do for now, and raises if it failed."""
        raise NotImplementedError

    async def _run(self) -> None:
        while True:
            try:
                await self._attempt()
                self._state, longest = "waiting", STANDBY_SECONDS_MAX
            except Exception as error:
                self._failed(str(error) or type(error).__name__)
                longest = self._backoff_max
            await self._back_off(longest)

    async def _until(self, ended: "asyncio.Future[Any]", *works: Awaitable[None]) -> None:
        """Runs these until one of them is over or `ended` is done. Raises what that raised."""
        tasks = [quietly(self._core.spawn(work)) for work in works]
        try:
            done, _ = await asyncio.wait([ended, *tasks], return_when=asyncio.FIRST_COMPLETED)
            (ended if ended in done else done.pop()).result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def _back_off(self, longest_seconds: float) -> None:
        await asyncio.sleep(min(self._backoff, longest_seconds) * random.uniform(0.5, 1))
        self._backoff = min(2 * self._backoff, longest_seconds)

    def _failed(self, text: str) -> None:
        if (self._state, self._error) != ("retrying", text):
            log.warning("cannot %s: %s", self._job, text)
        self._state, self._error, self._error_ms = "retrying", text, self._core.clock.now_ms()

    def _connected(self) -> None:
        """After a failure that proves nothing yet, as the same message may fail again."""
        if self._state != "retrying":
            self._succeeded()

    def _succeeded(self) -> None:
        self._state, self._backoff = "running", _BACKOFF_SECONDS_MIN

    async def _held_up(self, why: str, progressed: bool) -> None:
        """The other side refused messages. Waits until it is time to send them again."""
        if progressed:
            self._backoff = _BACKOFF_SECONDS_MIN
        self._failed(why)
        await self._back_off(STANDBY_SECONDS_MAX)
