"""Real clients against real processes that are killed, frozen and starved of disk space."""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time

from rich.console import Console
from rich.progress import track
from rich.table import Table

from keepwhile.testing import Broker
from tests.harness.support import MIB
from tests.system.chaos.disks import SmallDisk
from tests.system.chaos.faults import WRITE_FAILED, Faults
from tests.system.chaos.ledger import Fate
from tests.system.chaos.workload import Workload

_SECONDS_PER_FAULT = 1.4
_DISK_BYTES_PER_MESSAGE = 1200


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.system.chaos", description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--messages", type=int, default=1_000_000, help="to confirm, at least")
    parser.add_argument("--seed", type=int, default=random.randrange(1_000_000))
    parser.add_argument("--verbose", action="store_true", help="show why connections ended")
    options = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    console = Console(highlight=False, markup=False, width=100)
    console.print(f"seed {options.seed}")
    with (
        SmallDisk(128 * MIB + options.messages * _DISK_BYTES_PER_MESSAGE) as disk,
        # Without the alarm, which would hold publishers back before any write fails.
        Broker(gateways=2, data_dir=disk.data_dir, disk_free_min_bytes=0) as broker,
    ):
        problems = ["the run did not finish"]
        try:
            problems = run(broker, Faults(broker, options.seed, disk), options, console)
        finally:
            if problems:
                with tempfile.NamedTemporaryFile("w", suffix=".log", delete=False) as log:
                    log.write(broker.logs())
                console.print(*problems, sep="\n", style="red")
                console.print(f"FAILED with --seed {options.seed}; the broker's log is {log.name}")
    return bool(problems)


def run(broker, faults, options, console):
    """Returns what went wrong."""
    started = time.monotonic()
    rate = options.messages / (max(options.faults, 1) * _SECONDS_PER_FAULT)
    with Workload(broker, rate, options.seed) as workload:
        for number in track(range(options.faults), "Faults", console=console, auto_refresh=False):
            faults.strike()
            if number % 10 == 9:
                workload.await_progress()
        while workload.count(Fate.CONFIRMED) < options.messages:
            faults.strike()
            workload.await_progress()
        workload.await_progress()
        workload.finish()
    seconds = time.monotonic() - started
    report(console, faults, workload, options.verbose)
    console.print(
        f"{faults.done.total()} faults, {broker.logs().count(WRITE_FAILED)} failed writes and "
        f"{workload.count(Fate.CONFIRMED):,} confirmed messages in {seconds:.0f} s"
    )
    problems = workload.violations() + [f"ended by itself: {each}" for each in faults.exits]
    if "Traceback" in broker.logs():
        problems.append("the broker logged a traceback")
    where = ["--data-dir", broker.data_dir, "--storage", broker.settings.storage]
    if subprocess.call([sys.executable, "-m", "keepwhile", "check", *where]):
        problems.append("keepwhile check found damage")
    return problems


def report(console, faults, workload, verbose):
    table = Table("Fault", "Times")
    for name, count in sorted(faults.done.items()):
        table.add_row(name, str(count))
    console.print(table)
    console.print(workload.table())
    for ending, count in sorted(workload.endings.items()) if verbose else ():
        console.print(f"{count:5} {ending}")


if __name__ == "__main__":
    sys.exit(main())
