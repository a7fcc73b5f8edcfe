"""How much memory this process uses, and how much it may."""

import contextlib
from functools import cache
from pathlib import Path

import psutil

from keepwhile.actors.host.settings import Settings

_SHARE_OF_MEMORY = 0.6


def resident_bytes() -> int:
    return int(psutil.Process().memory_info().rss)


def alarm_bytes(settings: Settings) -> int:
    return settings.memory_alarm_bytes or _usual_alarm_bytes()


@cache
def _usual_alarm_bytes() -> int:
    return int(memory_bytes() * _SHARE_OF_MEMORY)


def memory_bytes(root: Path = Path("/")) -> int:
    """The machine's memory or, if lower, the limit of a container or service that we run in."""
    limits = [psutil.virtual_memory().total]
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            for folder in (Path(group), *Path(group).parents):
                with contextlib.suppress(OSError, ValueError):  # No limit reads "max".
                    path = root / "sys/fs/cgroup" / controllers / str(folder).lstrip("/") / name
                    limits.append(int(path.read_text()))
    return min(limits)
