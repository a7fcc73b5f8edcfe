"""Runs supervisor inside `keepwhile up`."""

import logging
import math
import os
import shlex
import signal
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from supervisor import events
from supervisor.medusa.asyncore_25 import ExitNow
from supervisor.options import ServerOptions
from supervisor.states import RUNNING_STATES, STOPPED_STATES, ProcessStates, SupervisorStates
from supervisor.supervisord import Supervisor

from keepwhile.actors.host.control import ControlError
from keepwhile.actors.host.runtime import running_processes, runtime_dir
from keepwhile.actors.host.settings import Settings, StartupError
from keepwhile.cli.processes import ROLES, child_command, take_startup_error, wanted_processes

log = logging.getLogger(__name__)

# supervisor restarts a whole group to resize it, so `scale` starts spare programs instead.
_SPARE_GATEWAYS = 32
_QUICK_POLL_SECONDS = 0.02
_QUICK_AFTER_EVENT_SECONDS = 0.5
_BACKOFF_MAX = 5

_HEAD = """
[supervisord]
nodaemon=true
silent=true
nocleanup=true
logfile=/dev/null
logfile_maxbytes=0
minfds=64
minprocs=1
pidfile=%(here)s/supervisord.pid
childlogdir=%(here)s

[unix_http_server]
file=%(here)s/supervisor.sock

[rpcinterface:supervisor]
supervisor.rpcinterface_factory=supervisor.rpcinterface:make_main_rpcinterface
"""
_PROGRAM = """
[program:{name}]
command={command}
process_name={name}-%(process_num)d
numprocs={count}
autostart={autostart}
autorestart=true
startretries=1000000000
stopwaitsecs=30
killasgroup=true
redirect_stderr=true
stdout_logfile=NONE
stdout_events_enabled=true
"""
_GROUP = """
[group:{role}]
programs={programs}
priority={priority}
"""


def _configuration(settings: Settings, error_file: Path) -> str:
    sections = [_HEAD]
    for role, count in wanted_processes(settings).items():
        command = shlex.join(child_command(role, error_file)).replace("%", "%%")
        programs = {role: count} | ({"spare": _SPARE_GATEWAYS} if role == "gateway" else {})
        sections += [
            _PROGRAM.format(name=name, command=command, count=size, autostart=name == role)
            for name, size in programs.items()
        ]
        priority = len(ROLES) - ROLES.index(role)
        sections.append(_GROUP.format(role=role, programs=",".join(programs), priority=priority))
    return "".join(sections)


class Launcher(Supervisor):  # type: ignore[misc]
    """supervisor's loop, which also relays output, reports readiness and explains exits.

    It reaches into supervisor in two places, each for a measured delay.

    - supervisor sleeps a second between turns and through signals, and needs two or three turns
      to start or stop a process, which adds a second to each. `_poll` wakes on a signal, and
      turns quickly for as long as something is going on.
    - It waits a second longer after each early exit, without limit, even for a process that
      somebody killed. `_unasked_exit` bounds that wait.

    The loop holds `_turn` except while it sleeps, so other threads may call the public methods.
    """

    def __init__(
        self,
        settings: Settings,
        on_ready: Callable[[], None],
        on_output: Callable[[bytes], None],
        on_environment: Callable[[Mapping[str, str]], None],
    ) -> None:
        config = runtime_dir(settings) / "supervisord.conf"
        error_file = config.with_name("startup-error")
        error_file.unlink(missing_ok=True)
        config.write_text(_configuration(settings, error_file), encoding="utf-8")
        options = ServerOptions()
        options.realize(["-c", str(config)])
        options.first, options.test = True, False
        super().__init__(options)
        self.ready = threading.Event()
        self._failure: str | None = None  # Why a process that was starting has ended.
        self._settings = settings
        self._error_file = error_file
        self._on_ready = on_ready
        self._on_output = on_output
        self._on_environment = on_environment
        self._turn = threading.RLock()
        self._newcomers: list[Any] = []  # The programs that `start_gateways` last started.
        self._replaced_pid = 0
        self._old_gateways: dict[int, float] = {}  # When each is to be stopped, by pid.
        self._quick_until = 0.0
        self._unfinished_lines: dict[str, bytes] = {}
        self._signals, self._wakeup = os.pipe()
        os.set_blocking(self._wakeup, False)
        signal.set_wakeup_fd(self._wakeup, warn_on_full_buffer=False)
        options.poller.register_readable(self._signals)
        self._plain_poll, options.poller.poll = options.poller.poll, self._poll
        self._plain_waitpid, options.waitpid = options.waitpid, self._waitpid

    def launch(self) -> None:
        """Runs the broker until a signal stops it. Raises StartupError if it never gets ready."""
        self._turn.acquire()
        try:
            self.main()
        except ExitNow:
            pass
        finally:
            self.options.close_httpservers()
        if self._failure and not self.ready.is_set():
            raise StartupError(self._failure)

    def set_environment(self, environment: Mapping[str, str]) -> None:
        """Children get their settings this way, so a replacement never reads an edited file."""
        with self._turn:
            os.environ.clear()
            os.environ.update(environment)
            self._on_environment(environment)

    def pids(self) -> set[int]:
        with self._turn:
            return set(self.options.pidhistory)

    def spare_gateways(self) -> list[Any]:
        with self._turn:
            programs = self.process_groups["gateway"].processes.values()
            return [each for each in programs if each.state in STOPPED_STATES]

    def replace_after_exit(self, pid: int) -> None:
        with self._turn:
            self._replaced_pid, self._failure = pid, None

    def start_gateways(self, predecessors: list[str]) -> set[int]:
        """Each takes the ports of the gateway that is named, if one is. Returns their pids."""
        with self._turn:
            if self._stopping:
                raise StartupError("the broker is stopping")
            self._newcomers, self._failure = self.spare_gateways()[: len(predecessors)], None
            for program, predecessor in zip(self._newcomers, predecessors, strict=True):
                usual = program.config.command
                program.config.command += f" --predecessor={predecessor}"
                program.spawn()
                program.config.command = usual
            os.write(self._wakeup, b"\0")
            return {program.pid for program in self._newcomers}

    def cancel_gateways(self) -> None:
        with self._turn:
            for program in self._newcomers:
                if program.state in RUNNING_STATES:
                    program.stop()
                elif program.state == ProcessStates.EXITED:
                    program.change_state(ProcessStates.STOPPED)

    def let_gateways_end(self, pids: list[int], seconds: float | None) -> None:
        """They are not replaced. `seconds` also limits those that an earlier restart left."""
        with self._turn:
            deadline = math.inf if seconds is None else time.monotonic() + seconds
            for pid in {*pids, *self._old_gateways} & self.pids():
                self._old_gateways[pid] = min(deadline, self._old_gateways.get(pid, math.inf))

    def raise_if_a_start_failed(self) -> None:
        if self._failure:
            raise ControlError(self._failure)

    def runforever(self) -> None:
        # supervisor resets subscriptions and signal handlers just before it calls this.
        events.subscribe(events.ProcessLogStdoutEvent, self._copy_output)
        super().runforever()

    def _poll(self, timeout: float) -> tuple[list[int], list[int]]:
        if not self.ready.is_set() and not self._stopping:
            self._check_readiness()
        self._stop_overdue_gateways()
        if not self.ready.is_set() or self._stopping or time.monotonic() < self._quick_until:
            timeout = _QUICK_POLL_SECONDS
        self._turn.release()
        try:
            readable, writable = self._plain_poll(timeout)
        finally:
            self._turn.acquire()
        if readable:
            self._quick_until = time.monotonic() + _QUICK_AFTER_EVENT_SECONDS
        if self._signals in readable:
            os.read(self._signals, 4096)
        return [descriptor for descriptor in readable if descriptor != self._signals], writable

    @property
    def _stopping(self) -> bool:
        return bool(self.options.mood < SupervisorStates.RUNNING)

    def _stop_overdue_gateways(self) -> None:
        for pid, deadline in self._old_gateways.items():
            program = self.options.pidhistory[pid]
            if time.monotonic() >= deadline and program.state in RUNNING_STATES:
                program.stop()

    def _check_readiness(self) -> None:
        ours = self.options.pidhistory
        ready = [one for one in running_processes(self._settings) if one.ready and one.pid in ours]
        if len(ready) >= sum(wanted_processes(self._settings).values()):
            self.ready.set()
            self._on_ready()

    def _waitpid(self) -> tuple[int | None, int | None]:
        pid, status = self._plain_waitpid()
        process = self.options.pidhistory.get(pid)
        was_old = self._old_gateways.pop(pid, None) is not None
        if process is None or process.state == ProcessStates.STOPPING or self._stopping:
            return pid, status
        if was_old:  # supervisor replaces every process but one that it was stopping.
            process.killing = True
            process.change_state(ProcessStates.STOPPING)
        elif pid == self._replaced_pid and status == 0:
            self._replaced_pid, process.backoff = 0, -1
        else:
            self._unasked_exit(process, os.waitstatus_to_exitcode(status))
        return pid, status

    def _unasked_exit(self, process: Any, code: int) -> None:
        role = process.group.config.name
        how = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
        cause = take_startup_error(self._error_file)
        ended_from_outside = code in (0, -signal.SIGKILL, -signal.SIGTERM)
        if self.ready.is_set():
            self._failure = cause or f"the {role} {how}"
        elif not ended_from_outside:
            self._failure = cause or f"the {role} {how} before the broker was ready"
            self.options.mood = SupervisorStates.SHUTDOWN
            return
        because = f" ({cause})" if cause else ""
        log.warning("the %s with pid %d %s%s; starting another", role, process.pid, how, because)
        # After an early exit supervisor adds one to this, without limit, and waits that long.
        process.backoff = -1 if code == -signal.SIGKILL else min(process.backoff, _BACKOFF_MAX - 1)

    def _copy_output(self, event: Any) -> None:
        """Pass on whole lines only, so that those of different processes never mix."""
        name = event.process.config.name
        output = self._unfinished_lines.get(name, b"") + event.data
        lines, newline, self._unfinished_lines[name] = output.rpartition(b"\n")
        if newline:
            self._on_output(lines + newline)
