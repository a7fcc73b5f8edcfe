"""A row is a workload: the sides that run it in turn, and the lines that show their figures."""

from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import Literal

from bench.lab import Lab

Unit = Literal["msg/s", "us", "ms", "s", "MB", "KB", "%"]


@dataclass
class Sample:
    """One run of one side."""

    broker: str
    figures: dict[str, float]
    cpu_us: dict[str, float] = field(default_factory=dict)  # Per message, by process.
    note: str = ""


# Sets up, yields one sample each time it is asked, and cleans up when it is closed.
Trials = Generator[Sample, None, None]


@dataclass(frozen=True)
class Side:
    label: str
    trials: Callable[[Lab], Trials]
    slow: bool = False  # A run takes so long that it is repeated only `--slow-runs` times.

    @property
    def is_keepwhile(self) -> bool:
        return self.label.startswith("Keepwhile")


@dataclass(frozen=True)
class Line:
    title: str
    figure: str
    unit: Unit
    ours: Side
    peer: Side | None = None


@dataclass(frozen=True)
class Row:
    name: str
    lines: list[Line]

    @property
    def sides(self) -> list[Side]:
        pairs = [(line.ours, line.peer) for line in self.lines]
        return list(dict.fromkeys(side for pair in pairs for side in pair if side))
