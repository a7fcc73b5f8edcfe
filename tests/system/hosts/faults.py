"""What can happen to a cluster. Each fault ends with the network and the database mended."""

import os
import signal
import time
from collections import defaultdict
from contextlib import contextmanager

from tests.harness.cluster import topic_path
from tests.system.hosts.cluster import PROCESSES


@contextmanager
def _frozen(host, *processes):
    pids = [host.broker.pid(process) for process in processes]
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)


class Faults:
    def __init__(self, cluster, draw, topics):
        self._cluster = cluster
        self._draw = draw
        self._topics = topics
        self._deck = []
        self._fault = None
        # By fault: the seconds until the other hosts served everything.
        self.takeovers = defaultdict(list)

    def strike(self, choices):
        """Deals from a shuffled deck, so that even a short run has every kind."""
        if not self._deck:
            self._deck = self._draw.sample(choices, len(choices))
        self._fault = self._deck.pop()
        getattr(self, self._fault)()
        return self._fault

    def _any_host(self):
        return self._draw.choice(self._cluster.hosts)

    def _last(self, shortest, longest):
        time.sleep(self._draw.uniform(shortest, longest))

    def _await_takeover(self, host):
        started = time.monotonic()
        others = self._cluster.others(host)
        for other in others:
            other.await_stores(others)
        self.takeovers[self._fault].append(time.monotonic() - started)

    def kill_store(self):
        host = self._any_host()
        host.broker.kill("store")
        self._await_takeover(host)

    def restart_store(self):
        self._any_host().broker.kill("store")

    def drain_store(self):
        host = self._any_host()
        os.kill(host.broker.pid("store"), signal.SIGTERM)
        self._await_takeover(host)
        if "store-0" in host.broker.processes():
            host.broker.stop("store")

    def freeze_store(self):
        host = self._any_host()
        with _frozen(host, "store"):
            self._await_takeover(host)
            self._last(0, 1)

    def pause_store(self):
        """It wakes at about the time when its lease runs out."""
        with _frozen(self._any_host(), "store"):
            self._last(3.5, 5.5)

    def transfer(self):
        for topic in self._draw.sample(self._topics, 3):
            answer = self._any_host().http("POST", topic_path(topic) + "/transfer", {})
            assert answer.status in (202, 503), answer
            self._last(0, 0.5)

    def kill_two_stores_in_a_transfer(self):
        survivor = self._any_host()
        survivor.http("POST", topic_path(self._draw.choice(self._topics)) + "/transfer", {})
        for host in self._cluster.others(survivor):
            self._last(0, 0.2)
            host.broker.kill("store")
        survivor.await_stores([survivor])

    def kill_scheduler(self):
        self._any_host().broker.kill("scheduler")

    def kill_gateway(self):
        self._any_host().broker.kill("gateway")
        self._last(0, 4)

    def freeze_host(self):
        host = self._any_host()
        with _frozen(host, *PROCESSES):
            self._await_takeover(host)
            self._last(0, 4)

    def isolate_host(self):
        host = self._cluster.spare
        self._cluster.isolate(host)
        self._await_takeover(host)
        self._last(0, 4)
        self._cluster.heal()

    def cut_one_way(self):
        """One host hears nothing from another. Either may have the primary or the standby."""
        deaf, other = self._draw.sample(self._cluster.hosts, 2)
        deaf.place.ignore(other.place)
        self._last(1, 9)
        self._cluster.heal()

    def restart_postgres(self):
        server = self._draw.choice([self._cluster.primary, self._cluster.standby]).postgres
        server.crash()
        self._last(0, 6)
        server.start()

    def promote_after_crash(self):
        """The standby is cut off first, so the primary dies with commits that only it has."""
        cluster = self._cluster
        cluster.standby.place.ignore(cluster.primary.place)
        self._last(0.5, 1.5)
        cluster.primary.postgres.crash()
        cluster.primary.broker.kill()
        cluster.promote()
        cluster.heal()

    def promote_in_partition(self):
        """The old primary goes on beside its host's store, and for a while after the healing."""
        cluster, deposed = self._cluster, self._cluster.primary
        cluster.isolate(deposed)
        self._last(0.5, 1.5)
        cluster.promote()
        for host in cluster.others(deposed):
            host.await_stores(cluster.others(deposed))
        cluster.heal()
        self._last(1, 4)
        deposed.postgres.crash()


# No client may lose its connection to one of these.
UNNOTICED = [
    "kill_store",
    "restart_store",
    "drain_store",
    "freeze_store",
    "pause_store",
    "transfer",
    "kill_two_stores_in_a_transfer",
    "kill_scheduler",
    "restart_postgres",
]
ALL = [
    *UNNOTICED,
    "kill_gateway",
    "freeze_host",
    "isolate_host",
    "cut_one_way",
    "promote_after_crash",
    "promote_in_partition",
]
