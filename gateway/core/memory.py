"""The gateway's memory: how much it uses, and its budget for output that clients have not read."""

# Compiled by mypyc.

from collections.abc import Callable
from typing import Final

OUTPUT_BYTES_MAX: Final = 256 * 1024 * 1024


def resident_bytes() -> int:
    import psutil

    return int(psutil.Process().memory_info().rss)


class OutputBudget:
    """While it is spent, large deliveries wait, and clients that read nothing are cut off."""

    def __init__(self, measure: Callable[[], int] = resident_bytes) -> None:
        self.bytes_max = OUTPUT_BYTES_MAX
        self.unread_bytes = 0  # What congested connections have yet to send.
        self._measure = measure

    @property
    def spent(self) -> bool:
        # Subscribers mostly share a large body, and then the sum overstates what it costs.
        return self.unread_bytes > self.bytes_max and self._measure() > self.bytes_max
