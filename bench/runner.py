"""Runs the sides of a row in turn, and takes medians."""

import datetime
import os
import platform
import re
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import median

import psutil

from bench.errors import BenchError
from bench.lab import Lab
from bench.model import Sample, Side
from bench.results import Figure, RowResult, SideResult


def run_row(lab: Lab, sides: Sequence[Side]) -> RowResult:
    trials = {side: side.trials(lab) for side in sides}
    samples: dict[Side, list[Sample]] = {side: [] for side in sides}
    errors: dict[Side, str] = {}
    try:
        for turn in range(lab.options.runs):
            # Every other turn goes backwards, so that a drift in the machine favours no side.
            for side in sides[:: -1 if turn % 2 else 1]:
                if side in errors or (side.slow and turn >= lab.options.slow_runs):
                    continue
                try:
                    samples[side].append(next(trials[side]))
                except Exception as error:
                    errors[side] = _describe(side, error)
    finally:
        for side, trial in trials.items():
            try:
                trial.close()
            except Exception as error:
                errors[side] = _describe(side, error)
    if errors:
        lab.stop_shared()  # What a failed side left behind must not slow the next row.
    blank = partial(SideResult, str(datetime.date.today()), _machine(), lab.options.seconds)
    failed = {side.label: blank(error=error) for side, error in errors.items()}
    return failed | {s.label: _summarise(blank, samples[s]) for s in sides if s not in errors}


def _describe(side: Side, error: Exception) -> str:
    text = str(error) if isinstance(error, BenchError) else f"{type(error).__name__}: {error}"
    print(f"{side.label} failed: {text}", file=sys.stderr)
    return " ".join(text.split())


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")


def _summarise(blank: Callable[..., SideResult], samples: Sequence[Sample]) -> SideResult:
    first = samples[0]
    figures = {}
    for name in first.figures:
        values = [_rounded(sample.figures[name]) for sample in samples]
        figures[name] = Figure(median(values), min(values), max(values))
    cpu_us = {role: _rounded(median(s.cpu_us[role] for s in samples)) for role in first.cpu_us}
    return blank(first.broker, len(samples), figures, cpu_us, first.note)


def _machine() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return (
        f"{os.cpu_count()} cores of {model[1] if model else platform.machine()}, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, {platform.system()}, "
        f"Python {platform.python_version()}"
    )
