"""Real clients against a cluster on three hosts, which are killed, frozen and cut off."""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter

from rich.console import Console
from rich.table import Table

from tests.system.chaos.ledger import Fate
from tests.system.chaos.workload import Workload
from tests.system.hosts import prepare_run
from tests.system.hosts.cluster import PROCESSES, three_hosts
from tests.system.hosts.faults import ALL, UNNOTICED, Faults

_TAKEOVER_SECONDS_MAX = 10


class SpreadWorkload(Workload):
    """Each connection is made on any of the hosts, to the gateway there.

    ZeroMQ's are all made on the first, where libzmq's one I/O thread starts.
    """

    def __init__(self, cluster, rate, seed):
        super().__init__(cluster.hosts[0].broker, rate, seed)
        self._hosts = cluster.hosts

    def _stay_connected(self, running, connect, work):
        def connect_anywhere():
            with random.choice(self._hosts).place.entered():
                return connect()

        super()._stay_connected(running, connect_anywhere, work)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.system.hosts", description=__doc__)
    parser.add_argument("--faults", type=int, default=3 * len(ALL))
    parser.add_argument("--rate", type=int, default=1000, help="messages a second")
    parser.add_argument("--seed", type=int, default=random.randrange(1_000_000))
    parser.add_argument("--only", nargs="+", choices=ALL, default=ALL, metavar="FAULT")
    parser.add_argument(
        "--asynchronous", action="store_true", help="a standby that lags: the run must fail"
    )
    options = parser.parse_args()
    prepare_run(parser)
    console = Console(highlight=False, markup=False, width=100)
    console.print(f"seed {options.seed}")
    with three_hosts(not options.asynchronous) as cluster, cluster.hosts[0].place.entered():
        problems = ["the run did not finish"]
        try:
            problems = run(cluster, options, console)
        finally:
            if problems:
                with tempfile.NamedTemporaryFile("w", suffix=".log", delete=False) as log:
                    log.write(cluster.logs())
                console.print(*problems, sep="\n", style="red")
                console.print(f"FAILED with --seed {options.seed}; the hosts' log is {log.name}")
    return bool(problems)


def run(cluster, options, console):
    """Returns what went wrong."""
    cluster.make_whole()
    started, problems, done, cut_off = time.monotonic(), [], Counter(), Counter()
    with SpreadWorkload(cluster, options.rate, options.seed) as workload:
        topics = [name for flow in workload.ledgers for name in (flow.queue, flow.stream)]
        faults = Faults(cluster, random.Random(options.seed), topics)
        for number in range(1, options.faults + 1):
            began, endings = time.strftime("%H:%M:%S", time.gmtime()), workload.endings.copy()
            fault = faults.strike(options.only)
            cluster.make_whole()
            workload.await_progress()
            lost = workload.endings - endings
            done[fault] += 1
            cut_off[fault] += lost.total()
            # A violation names messages by number, and these say which fault they met.
            sent = " ".join(str(len(ledger.fates)) for ledger in workload.ledgers.values())
            console.print(f"{number:3}/{options.faults} {began} {fault:30} sent by flow: {sent}")
            if lost and fault in UNNOTICED:
                problems.append(f"fault {number}, {fault}, ended connections: {list(lost)}")
            for host in cluster.hosts:
                if missing := set(PROCESSES) - set(host.broker.processes()):
                    problems.append(f"after fault {number}, {missing} of {host.name} had exited")
        workload.finish()
    report(console, done, cut_off, faults.takeovers, workload)
    console.print(
        f"{done.total()} faults and {workload.count(Fate.CONFIRMED):,} confirmed messages "
        f"in {time.monotonic() - started:.0f} s"
    )
    problems += workload.violations()
    for fault, seconds in faults.takeovers.items():
        if max(seconds) > _TAKEOVER_SECONDS_MAX:
            problems.append(f"a takeover after {fault} took {max(seconds):.1f} s")
    if "Traceback" in cluster.logs():
        problems.append("a process logged a traceback")
    where = ["--data-dir", cluster.hosts[0].broker.data_dir, "--storage", cluster.url]
    if subprocess.call([sys.executable, "-m", "keepwhile", "check", *where]):
        problems.append("keepwhile check found damage")
    return problems


def report(console, done, cut_off, takeovers, workload):
    table = Table("Fault", "Times", "Connections lost", "Longest takeover")
    for fault in sorted(done, key=ALL.index):
        longest = f"{max(takeovers[fault]):.1f} s" if fault in takeovers else ""
        table.add_row(fault, str(done[fault]), str(cut_off[fault]), longest)
    console.print(table)
    console.print(workload.table())


if __name__ == "__main__":
    sys.exit(main())
