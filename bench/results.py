"""The figures of each side of each row, as they are kept in results.json."""

from pathlib import Path

import msgspec
from msgspec import Struct

RESULTS_FILE = Path(__file__).with_name("results.json")


class Figure(Struct):
    median: float
    low: float
    high: float


class SideResult(Struct, omit_defaults=True):
    date: str
    machine: str
    run_seconds: float
    broker: str = ""
    runs: int = 0
    figures: dict[str, Figure] = {}
    cpu_us: dict[str, float] = {}  # For each message, by process.
    note: str = ""
    error: str = ""


RowResult = dict[str, SideResult]  # By the side's label.
Results = dict[str, RowResult]  # By the row's name.


def merged(earlier: Results, later: Results) -> Results:
    """A side that was not run again keeps its earlier figures."""
    return {name: earlier.get(name, {}) | later.get(name, {}) for name in earlier | later}


def load() -> Results:
    if not RESULTS_FILE.exists():
        return {}
    return msgspec.json.decode(RESULTS_FILE.read_bytes(), type=Results)


def save(results: Results) -> None:
    RESULTS_FILE.write_bytes(msgspec.json.format(msgspec.json.encode(results), indent=1) + b"\n")
