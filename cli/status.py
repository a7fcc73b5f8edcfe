"""`keepwhile status`: the processes of a broker on this machine."""

import json
import time
from contextlib import suppress
from typing import Any

import click
import psutil

from keepwhile.actors.host import runtime
from keepwhile.actors.host.settings import Settings
from keepwhile.cli.finding import NotRunningError
from keepwhile.cli.options import with_settings

_ORDER = ("store", "gateway", "scheduler")
_CPU_SAMPLE_SECONDS = 0.25


def broker_processes(settings: Settings) -> list[runtime.RunningProcess]:
    """The stores, gateways and scheduler that run now, without their launcher."""
    running = runtime.running_processes(settings)
    return [process for role in _ORDER for process in running if process.role == role]


@click.command()
@with_settings("data_dir")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
def status(settings: Settings, as_json: bool) -> None:
    """Show a broker's processes, with their memory and CPU.

    Exits with status 3 if none is running.
    """
    meter = Meter(processes := broker_processes(settings))
    meter.start()
    time.sleep(_CPU_SAMPLE_SECONDS if processes else 0)
    rows = meter.read()
    if as_json:
        click.echo(json.dumps({"processes": rows}, indent=2))
    elif rows:
        _print_table(rows)
    if not rows:
        raise NotRunningError(settings)


class Meter:
    """Measures the CPU that processes use between `start` and `read`, and their memory."""

    def __init__(self, processes: list[runtime.RunningProcess]) -> None:
        self._processes = processes
        self._probes: dict[runtime.RunningProcess, psutil.Process] = {}

    def start(self) -> None:
        for process in self._processes:
            with suppress(psutil.Error):
                self._probes[process] = psutil.Process(process.pid)
                self._probes[process].cpu_percent()

    def read(self) -> list[dict[str, Any]]:
        """Leaves out the processes that have ended."""
        rows = []
        for process, probe in self._probes.items():
            with suppress(psutil.Error):
                rows.append(
                    {
                        "name": process.name,
                        "role": process.role,
                        "pid": process.pid,
                        "ready": process.ready,
                        "draining": process.draining,
                        "build": process.build,
                        "rss_bytes": probe.memory_info().rss,
                        "cpu_percent": probe.cpu_percent(),
                        "uptime_seconds": max(0, int(time.time() - probe.create_time())),
                    }
                )
        return rows


def _print_table(rows: list[dict[str, Any]]) -> None:
    from datetime import timedelta

    from rich.console import Console
    from rich.table import Column, Table

    figures = (Column(title, justify="right") for title in ("PID", "MEMORY", "CPU", "UPTIME"))
    table = Table("NAME", "STATE", *figures, "BUILD", box=None, pad_edge=False)
    for row in rows:
        state = "[green]ready" if row["ready"] else "[yellow]starting"
        table.add_row(
            row["name"],
            "[yellow]draining" if row["draining"] else state,
            str(row["pid"]),
            f"{row['rss_bytes'] / 2**20:.1f} MiB",
            f"{row['cpu_percent']:.0f}%",
            str(timedelta(seconds=row["uptime_seconds"])),
            row["build"],
        )
    Console().print(table)
