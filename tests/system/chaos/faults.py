"""Faults for a test broker. Each ends with the broker whole again."""

import os
import random
import signal
import time
from collections import Counter

WRITE_FAILED = "a write failed"
_FULL_SECONDS_MAX = 5


class Faults:
    """The seed fixes which faults come and for how long, but not what each one interrupts."""

    def __init__(self, broker, seed, disk=None):
        self.broker = broker
        self.random = random.Random(seed)
        self.done = Counter()
        self.exits = []  # Processes that ended without being killed.
        self._disk = disk
        # A name, a weight, a function and its arguments. Add to it for other kinds of broker.
        self.menu = [
            ("kill -9 of a store", 26, self.kill, "store"),
            ("kill -9 of a gateway", 20, self.kill, "gateway"),
            ("kill -9 of the scheduler", 5, self.kill, "scheduler"),
            ("kill -9 of a store and a gateway", 6, self.kill, "store", "gateway"),
            ("kill -9 of all processes", 5, self.kill),
            ("SIGSTOP of a store", 12, self.freeze, "store"),
            ("SIGSTOP of a gateway", 12, self.freeze, "gateway"),
            ("SIGSTOP of the scheduler", 4, self.freeze, "scheduler"),
        ]
        if disk is not None and disk.works:
            self.menu.append(
                ("a full disk" if disk.mounted else "a file size limit", 10, self.fill)
            )

    def strike(self):
        """One fault, after a short while of peace. Returns its name."""
        ((name, _, fault, *arguments),) = self.random.choices(
            self.menu, [each[1] for each in self.menu]
        )
        running = self.broker.processes()
        time.sleep(self.random.uniform(0, 0.6))
        self._revive(running, "before " + name)
        killed = fault(*arguments) or ()
        self._revive(running.keys() - set(killed), "during " + name)
        self.done[name] += 1
        return name

    def _revive(self, expected, when):
        self.exits += [f"{name}, {when}" for name in expected - self.broker.processes().keys()]
        self.broker.start()

    def _one(self, role):
        return self.random.choice([name for name in self.broker.processes() if role in name])

    def kill(self, *roles):
        names = [self._one(role) for role in roles] or list(self.broker.processes())
        self.broker.kill(*names)
        return names

    def freeze(self, role):
        pid = self.broker.pid(self._one(role))
        os.kill(pid, signal.SIGSTOP)
        try:
            # Some outlast the routing lease and the gateways' grace.
            time.sleep(self.random.choice([0.05, 0.1, 0.2, 0.3, 0.5, 1, 2.5, 4]))
        finally:
            os.kill(pid, signal.SIGCONT)

    def fill(self):
        """Keeps the disk full until writes have failed."""
        wanted = self.broker.logs().count(WRITE_FAILED) + self.random.randint(1, 2)
        deadline = time.monotonic() + _FULL_SECONDS_MAX
        while self.broker.logs().count(WRITE_FAILED) < wanted and time.monotonic() < deadline:
            self._disk.fill(self.broker)
            time.sleep(0.02)
        self._disk.free(self.broker)
