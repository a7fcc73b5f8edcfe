"""The gateway's memory: how much it uses, and its budget for output that clients have not read."""

# Compiled by mypyc.

import asyncio
from collections.abc import Callable
from typing import Final

from keepwhile.actors.host.memory import alarm_bytes, resident_bytes
from keepwhile.actors.host.settings import MIB, Settings
from keepwhile.actors.host.tuning import return_free_memory

OUTPUT_BYTES_MAX: Final = 256 * MIB
_WATCH_SECONDS: Final = 0.5


async def watch_memory(
    settings: Settings, name: str, set_alarms: Callable[[list[str]], None]
) -> None:
    """Runs until it is cancelled. What the gateway needs in order to start is not counted."""
    at_start = resident_bytes()
    while True:
        await asyncio.sleep(_WATCH_SECONDS)
        limit = alarm_bytes(settings)
        reason = f"low on memory: {name} has grown by over {limit // MIB} MiB"
        if resident_bytes() - at_start > limit:
            return_free_memory()
        set_alarms([reason] if resident_bytes() - at_start > limit else [])


class OutputBudget:
    """While it is spent, large deliveries wait, and clients that read nothing are cut off."""

    def __init__(self) -> None:
        self.bytes_max = OUTPUT_BYTES_MAX
        self.unread_bytes = 0  # What congested connections have yet to send.
        self.connections = 0  # How many of those there are.

    def change(self, before: int, after: int) -> None:
        """Notes a change in what one connection has yet to send."""
        self.unread_bytes += after - before
        self.connections += int(after > 0) - int(before > 0)

    def is_to_blame(self, size: int) -> bool:
        """Whether it is spent, and this much unread is at least half of the average."""
        return 2 * size * self.connections >= self.unread_bytes and self.spent

    @property
    def spent(self) -> bool:
        # Subscribers mostly share a large body, and then the sum overstates what it costs.
        return self.unread_bytes > self.bytes_max and resident_bytes() > self.bytes_max
