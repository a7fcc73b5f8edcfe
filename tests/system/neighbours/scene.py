"""One run of one shape: a new broker, a bystander, and the verdict on what they went through."""

import os
import signal
import socket
import struct
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from tests.harness.launching import Shell
from tests.harness.support import MIB, eventually
from tests.system.neighbours.bystander import bystander

WAIT_SECONDS_MAX = 0.1
PROCESS_BYTES_MAX = 512 * MIB  # It covers the store's cache, and the unread output of a gateway.
GROWTH = 10
PATIENCE_SECONDS = 900
# Ten times the work may cost this much more than ten times the CPU time: caches fit less well.
_GROWTH_SLACK = 2
_CPU_SECONDS_MEASURABLE = 0.25


class Shape(NamedTuple):
    play: Callable  # It takes the scene and the size, and asserts whatever else it wants.
    size: int
    unit: str
    grows: bool = True  # Whether ten times the size makes sense.
    connections_each: int = 0
    bytes_each: int = 0  # The memory that a process may use for each unit, beyond its budget.
    log_is_read: bool = True


class Result(NamedTuple):
    wait_seconds: float
    wait_seconds_max: float
    peak_bytes: int
    peak_process: str
    peak_bytes_max: int
    cpu_seconds: float

    def problems(self, at_a_tenth=None):
        if self.wait_seconds > self.wait_seconds_max:
            waited, allowed = self.wait_seconds * 1000, self.wait_seconds_max * 1000
            yield f"the bystander waited {waited:,.0f} ms, and {allowed:,.0f} are allowed"
        if self.peak_bytes > self.peak_bytes_max:
            used, budget = self.peak_bytes // MIB, self.peak_bytes_max // MIB
            yield f"{self.peak_process} used {used:,} MiB, and its budget is {budget:,}"
        if at_a_tenth:
            growth = self.cpu_seconds / max(at_a_tenth.cpu_seconds, _CPU_SECONDS_MEASURABLE)
            if growth > GROWTH * _GROWTH_SLACK:
                yield f"{GROWTH} times the size took {growth:.0f} times the CPU time"


def drop(link):
    """Ends a connection with a reset, which leaves no port in TIME_WAIT."""
    with suppress(OSError):
        link.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    link.close()


class Scene:
    """What a shape may use. What it puts on `stack` lasts until the bystander has finished."""

    def __init__(self, shell, stack):
        self.broker = shell.place
        self.stack = stack
        self.wait_seconds_max = WAIT_SECONDS_MAX
        self.outages = []
        self._shell = shell
        self._seen = {}  # By pid: the process's name, its CPU time and its peak memory.

    def keep(self, link):
        self.stack.callback(drop, link)
        return link

    def http(self, method, path, body=None):
        answer = self.broker.http(method, path, body)
        assert answer.status < 300, f"{method} {path}: {answer}"
        return answer.json

    def process(self, name):
        return psutil.Process(self._shell.ready()[name])

    def observe(self):
        for name, pid in self._shell.ready().items():
            with suppress(psutil.NoSuchProcess, OSError, IndexError):
                peak_kib = Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]
                cpu_seconds = sum(psutil.Process(pid).cpu_times()[:2])
                self._seen[pid] = name, cpu_seconds, int(peak_kib) * 1024

    def cpu_seconds(self):
        self.observe()
        return sum(seconds for _, seconds, _ in self._seen.values())

    def peak(self):
        self.observe()
        return max((peak_bytes, name) for name, _, peak_bytes in self._seen.values())

    def await_calm(self):
        """Returns once the broker has finished what it does in the background."""

        def is_calm():
            before = self.cpu_seconds()
            time.sleep(0.5)
            return self.cpu_seconds() - before < 0.1

        eventually(is_calm, PATIENCE_SECONDS)

    @contextmanager
    def outage(self):
        """Nobody is served meanwhile, so the bystander's wait counts only from its end."""
        started = time.monotonic()
        yield
        self.outages.append((started, time.monotonic()))

    @contextmanager
    def frozen_store(self):
        store = self.process("store-0")
        with self.outage():
            store.send_signal(signal.SIGSTOP)
            try:
                yield
            finally:
                store.send_signal(signal.SIGCONT)

    def restart_store(self):
        store = self.process("store-0")
        self.observe()
        with self.outage():
            store.kill()
            eventually(
                lambda: self._shell.ready().get("store-0", store.pid) != store.pid, PATIENCE_SECONDS
            )


def longest_wait(waits, outages):
    def seconds(started, ended):
        excuses = [end for start, end in outages if start < ended and started < end]
        return ended - max([started, *excuses])

    return max(seconds(*wait) for wait in waits)


def _start(shell, log_is_read, stack):
    if log_is_read:
        shell.up()
        return
    reading, writing = os.pipe()
    stack.callback(os.close, reading)
    os.set_blocking(writing, False)
    with suppress(BlockingIOError):
        while True:
            os.write(writing, b"\n" * 4096)
    os.set_blocking(writing, True)
    with open(writing, "wb") as full_pipe:
        shell.up("--log-level", "debug", stderr=full_pipe)


def run(shape, size):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        shell = stack.enter_context(closing(Shell(folder)))
        _start(shell, shape.log_is_read, stack)
        scene = Scene(shell, stack)
        with bystander(scene.broker.amqp_port) as waits:
            cpu_before = scene.cpu_seconds()
            shape.play(scene, size)
            scene.await_calm()
        assert "Traceback" not in shell.log(), shell.log()[-2000:]
        return Result(
            longest_wait(waits, scene.outages),
            scene.wait_seconds_max,
            *scene.peak(),
            PROCESS_BYTES_MAX + size * shape.bytes_each,
            scene.cpu_seconds() - cpu_before,
        )
