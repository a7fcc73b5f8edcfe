"""A broker's processes as plain children of this one. Nothing restarts them unasked."""

import os
import signal
import subprocess
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

from keepwhile.actors.host.runtime import running_processes
from keepwhile.actors.host.settings import Settings
from keepwhile.actors.host.settings_file import as_environment
from keepwhile.cli.processes import child_command, take_startup_error

_PATIENCE_SECONDS = 60
_POLL_SECONDS = 0.01


class BrokerError(Exception):
    """The test broker could not do what was asked."""


class Children:
    def __init__(self, settings: Settings, folder: Path, environ: Mapping[str, str]) -> None:
        self.settings = settings
        self._environ = environ
        self._log_file = folder / "broker.log"
        self._error_file = folder / "startup-error"
        self._by_name: dict[str, subprocess.Popen[bytes]] = {}

    def pids(self) -> dict[str, int]:
        for name, child in list(self._by_name.items()):
            if child.poll() is not None:
                _reap(self._by_name.pop(name))
        return {name: child.pid for name, child in sorted(self._by_name.items())}

    def logs(self) -> str:
        try:
            return self._log_file.read_text(encoding="utf-8", errors="replace")
        except FileNotFoundError:
            return ""

    def start(self, roles: Iterable[str], wait: bool) -> None:
        """Start a process for each role. Wait for their names, or until all are ready."""
        self.pids()
        self._error_file.unlink(missing_ok=True)
        started = [(role, self._spawn(role)) for role in roles]
        try:
            self._await(started, wait)
        except BaseException:
            for _, child in started:
                child.kill()
                _reap(child)
            raise

    def end(self, names: Iterable[str], signal_number: int) -> None:
        """Signal all of them, then wait until all have ended."""
        ending = {name: self._by_name.pop(name) for name in names}
        for child in ending.values():
            child.send_signal(signal_number)
            child.send_signal(signal.SIGCONT)  # A test may have frozen it.
        hung = [name for name, child in ending.items() if not _reap(child)]
        if hung:
            raise self._error(f"{', '.join(hung)} did not stop within {_PATIENCE_SECONDS} s")

    def _spawn(self, role: str) -> subprocess.Popen[bytes]:
        with self._log_file.open("ab") as log:
            return subprocess.Popen(
                child_command(role, self._error_file),
                env=as_environment(self.settings, {**os.environ, **self._environ}),
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                process_group=0,
            )

    def _await(self, started: list[tuple[str, subprocess.Popen[bytes]]], wait: bool) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            slots = {process.pid: process for process in running_processes(self.settings)}
            for role, child in started:
                if child.poll() is not None:
                    if cause := take_startup_error(self._error_file):
                        raise BrokerError(cause)
                    raise self._error(f"the {role} exited with status {child.returncode}")
                if child.pid in slots:
                    self._by_name[slots[child.pid].name] = child
            late = [role for role, child in started if child.pid not in slots]
            if wait:
                unready = {pid for pid, slot in slots.items() if not slot.ready}
                late += [name for name, pid in self.pids().items() if pid in unready]
            if not late and all(child.poll() is None for _, child in started):
                return
            if time.monotonic() > deadline:
                raise self._error(f"not ready within {_PATIENCE_SECONDS} s: {', '.join(late)}")
            time.sleep(_POLL_SECONDS)

    def _error(self, what: str) -> BrokerError:
        return BrokerError(f"{what}. The log ends:\n{self.logs()[-4000:]}")


def _reap(child: subprocess.Popen[bytes]) -> bool:
    """Wait for a child's end, and tell whether it came without force."""
    try:
        child.wait(_PATIENCE_SECONDS)
        return True
    except subprocess.TimeoutExpired:
        child.kill()
        child.wait()
        return False
    finally:
        assert child.stdin
        child.stdin.close()
