"""Time, as something that a test can replace."""

import time


class Clock:
    def __init__(self) -> None:
        self.offset_ms = 0

    def now_ms(self) -> int:
        """Calendar time, for everything that is stored. Tests may move it with `offset_ms`."""
        return time.time_ns() // 1_000_000 + self.offset_ms

    def monotonic(self) -> float:
        """Seconds, for liveness."""
        return time.monotonic()
