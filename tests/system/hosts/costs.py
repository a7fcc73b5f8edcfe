"""What one message costs a cluster, with gateway, store, primary and standby on a host each."""

import argparse
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from statistics import median

import psutil

from keepwhile.actors.link import curve
from keepwhile.testing import Broker
from tests.harness.postgres import Postgres
from tests.harness.support import eventually
from tests.system.hosts import prepare_run
from tests.system.hosts.network import network

LOADS = {
    # First, or it would pay for vacuuming up after the others.
    "100 B, one in flight": (1_000, "--size 100 --in-flight 1 --batch 1"),
    "100 B, 2,000 in flight": (1_000_000, "--size 100"),
    "1 KB, 2,000 in flight": (100_000, "--size 1000"),
    "16 KB, 200 in flight": (6_000, "--size 16000 --in-flight 200"),
}


def cpu_microseconds(pid):
    """With its children, also those that have ended."""
    parent, seconds = psutil.Process(pid), 0
    for process in (parent, *parent.children()):
        with suppress(psutil.NoSuchProcess):
            seconds += sum(process.cpu_times()[:4])
    return seconds * 1e6


def traffic_bytes(place):
    """In and out, with all headers."""
    with place.entered():
        lines = Path("/proc/thread-self/net/dev").read_text().splitlines()
    (counts,) = (line.split()[1:] for line in lines if line.split()[0] == "eth0:")
    return int(counts[0]) + int(counts[8])


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.system.hosts.costs", description=__doc__)
    parser.add_argument("--runs", type=int, default=3, help="a figure is their median")
    options = parser.parse_args()
    prepare_run(parser)
    with ExitStack() as stack:
        front, middle, *backs = stack.enter_context(network("abcd"))
        key_file = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "cluster.key"
        curve.create_key_file(key_file)
        primary = stack.enter_context(Postgres(backs[0].address, backs[0].namespace))
        shared = {"storage": primary.create_database(), "cluster_key_file": key_file}
        primary.configure("synchronous_standby_names", "standby")
        standby = stack.enter_context(Postgres(backs[1].address, backs[1].namespace, primary))
        store = stack.enter_context(closing(Broker(host=middle.address, **shared)))
        gateway = stack.enter_context(closing(Broker(**shared)))
        with middle.entered():
            store.start("store", "scheduler")
        with front.entered():
            gateway.start("gateway")
        eventually(lambda: "serving clients" in gateway.logs(), 60)

        def totals():
            link = traffic_bytes(front)
            return Counter(
                {
                    "Gateway, µs of CPU": cpu_microseconds(gateway.pid("gateway")),
                    "Store, µs of CPU": cpu_microseconds(store.pid("store")),
                    "Primary, µs of CPU": cpu_microseconds(primary.pid),
                    "Standby, µs of CPU": cpu_microseconds(standby.pid),
                    "Gateway and store, bytes": link,
                    "Store and primary, bytes": traffic_bytes(middle) - link,
                    "Primary and standby, bytes": traffic_bytes(backs[1]),
                    "WAL, bytes": int(primary.sql("SELECT pg_current_wal_lsn() - '0/0'")),
                }
            )

        def cost(messages, arguments):
            before = totals()
            load = [sys.executable, "-m", "keepwhile", "load", "--address", gateway.zmq_url]
            with front.entered():
                command = [*load, "--messages", str(messages), *arguments.split()]
                subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            return {name: total / messages for name, total in (totals() - before).items()}

        columns = [[cost(*load) for _ in range(options.runs)] for load in LOADS.values()]
    print("| Per message |", " | ".join(LOADS), "|")
    print("|---|" + "--:|" * len(LOADS))
    for name in columns[0][0]:
        figures = (median(run[name] for run in runs) for runs in columns)
        cells = (f"{figure:,.{2 if figure < 10 else 0}f}" for figure in figures)
        print(f"| {name} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
