"""Time, as something that a test can replace."""

import time
from collections.abc import Callable


class Clock:
    def __init__(self) -> None:
        self.offset_ms = 0

    def now_ms(self) -> int:
        """Calendar time, for everything that is stored. Tests may move it with `offset_ms`."""
        return time.time_ns() // 1_000_000 + self.offset_ms

    def monotonic(self) -> float:
        """Seconds, for liveness."""
        return time.monotonic()


class AwakeClock(Clock):
    """A clock for liveness that all but stands still while its process does.

    A process that was frozen, or stuck in one call, could hear nobody meanwhile. By this clock it
    never takes that for the silence of others, wherever it was stopped. It must be read more often
    than every `STEP_SECONDS_MAX`, or it runs slow.
    """

    STEP_SECONDS_MAX = 1.0

    def __init__(self, read: Callable[[], float] = time.monotonic) -> None:
        super().__init__()
        self._read = read
        self._read_at = read()
        self._missed_seconds = 0.0

    def monotonic(self) -> float:
        now = self._read()
        if now - self._read_at > self.STEP_SECONDS_MAX:
            self._missed_seconds += now - self._read_at - self.STEP_SECONDS_MAX
        self._read_at = now
        return now - self._missed_seconds
