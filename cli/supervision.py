"""Runs supervisor inside `keepwhile up`."""

import logging
import os
import shlex
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from supervisor import events
from supervisor.medusa.asyncore_25 import ExitNow
from supervisor.options import ServerOptions
from supervisor.states import ProcessStates, SupervisorStates
from supervisor.supervisord import Supervisor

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


def supervise(
    settings: Settings, on_ready: Callable[[], None], on_output: Callable[[bytes], None]
) -> None:
    """Run the broker until a signal stops it. Raise StartupError if it never gets ready."""
    folder = runtime_dir(settings)
    error_file = folder / "startup-error"
    error_file.unlink(missing_ok=True)
    config = folder / "supervisord.conf"
    config.write_text(_configuration(settings, error_file), encoding="utf-8")
    supervisor = _Supervisor(settings, config, error_file, on_ready, on_output)
    try:
        supervisor.main()
    except ExitNow:
        pass
    finally:
        supervisor.options.close_httpservers()
    if supervisor.failure:
        raise StartupError(supervisor.failure)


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


class _Supervisor(Supervisor):  # type: ignore[misc]
    """supervisor's loop, which also relays output, reports readiness and explains exits.

    It reaches into supervisor in two places, each for a measured delay.

    - supervisor sleeps a second between turns and through signals, and needs two or three turns
      to start or stop a process, which adds a second to each. `_poll` wakes on a signal, and
      turns quickly for as long as something is going on.
    - It waits a second longer after each early exit, without limit, even for a process that
      somebody killed. `_unasked_exit` bounds that wait.
    """

    def __init__(
        self,
        settings: Settings,
        config: Path,
        error_file: Path,
        on_ready: Callable[[], None],
        on_output: Callable[[bytes], None],
    ) -> None:
        options = ServerOptions()
        options.realize(["-c", str(config)])
        options.first, options.test = True, False
        super().__init__(options)
        self.failure: str | None = None
        self._settings = settings
        self._error_file = error_file
        self._on_ready = on_ready
        self._on_output = on_output
        self._ready = False
        self._quick_until = 0.0
        self._unfinished_lines: dict[str, bytes] = {}
        self._hangup_ignored = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        self._signals, wakeup = os.pipe()
        os.set_blocking(wakeup, False)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        options.poller.register_readable(self._signals)
        self._plain_poll, options.poller.poll = options.poller.poll, self._poll
        self._plain_waitpid, options.waitpid = options.waitpid, self._waitpid

    def runforever(self) -> None:
        # supervisor resets subscriptions and signal handlers just before it calls this.
        events.subscribe(events.ProcessLogStdoutEvent, self._copy_output)
        # To supervisor a hangup means "restart"; to a program in a terminal it means "stop".
        signal.signal(signal.SIGHUP, signal.SIG_IGN if self._hangup_ignored else self._stop)
        super().runforever()

    def _poll(self, timeout: float) -> tuple[list[int], list[int]]:
        if not self._ready and not self._stopping:
            self._check_readiness()
        if not self._ready or self._stopping or time.monotonic() < self._quick_until:
            timeout = _QUICK_POLL_SECONDS
        readable, writable = self._plain_poll(timeout)
        if readable:
            self._quick_until = time.monotonic() + _QUICK_AFTER_EVENT_SECONDS
        if self._signals in readable:
            os.read(self._signals, 4096)
        return [descriptor for descriptor in readable if descriptor != self._signals], writable

    @property
    def _stopping(self) -> bool:
        return bool(self.options.mood < SupervisorStates.RUNNING)

    def _stop(self, *_: object) -> None:
        self.options.mood = SupervisorStates.SHUTDOWN

    def _check_readiness(self) -> None:
        ours = self.options.pidhistory
        ready = [one for one in running_processes(self._settings) if one.ready and one.pid in ours]
        if len(ready) >= sum(wanted_processes(self._settings).values()):
            self._ready = True
            self._on_ready()

    def _waitpid(self) -> tuple[int | None, int | None]:
        pid, status = self._plain_waitpid()
        process = self.options.pidhistory.get(pid)
        if process is not None and process.state != ProcessStates.STOPPING and not self._stopping:
            self._unasked_exit(process, os.waitstatus_to_exitcode(status))
        return pid, status

    def _unasked_exit(self, process: Any, code: int) -> None:
        role = process.group.config.name
        how = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
        cause = take_startup_error(self._error_file)
        ended_from_outside = code in (0, -signal.SIGKILL, -signal.SIGTERM)
        if not self._ready and not ended_from_outside:
            self.failure = cause or f"the {role} {how} before the broker was ready"
            self._stop()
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
