"""Changing a running process's settings."""

import logging
import os
import signal
import threading
from collections.abc import Callable, Mapping
from functools import partial

from msgspec.structs import force_setattr, replace

from keepwhile.actors.host.settings import Settings, StartupError
from keepwhile.actors.host.settings_file import load_settings

log = logging.getLogger(__name__)

# Each of these is read whenever it is needed, or else has a `Prepare`. All others need a restart.
LIVE = (
    "tls_cert_file",
    "tls_key_file",
    "tls_ca_file",
    "tls_client_certificates",
    "loopback_users",
    "anonymous_user",
    "identify_as_rabbitmq",
    "websocket_origins",
    "message_bytes_max",
    "connections_max",
    "memory_alarm_bytes",
    "disk_free_min_bytes",
    "heartbeat_seconds",
    "consumer_timeout_seconds",
    "store_timeout_seconds",
    "gateway_grace_seconds",
    "gateway_silence_seconds",
    "log_level",
    "log_format",
    "audit_log",
)

# Does all that can fail with the coming settings, and returns what then puts them into effect.
Prepare = Callable[[Settings], Callable[[], None]]


class LiveSettings:
    """Owns the one `Settings` that a process's parts share, and alone changes it, in place.

    A reload changes all that it can, or nothing. It does not run on the process's main thread.
    """

    def __init__(self, settings: Settings, read: Callable[[], Settings]) -> None:
        self.settings = settings
        self._read = read
        self._preparations: list[Prepare] = []
        self._turn = threading.Lock()

    def on_reload(self, prepare: Prepare) -> None:
        self._preparations.append(prepare)

    def reload(
        self, environment: Mapping[str, str] | None = None, only_check: bool = False
    ) -> dict[str, list[str]]:
        """Names the settings that have `changed`, and those that are `waiting` for a restart.

        An `environment`, which is from `keepwhile up`, replaces this process's own sources.
        """
        with self._turn:
            read = partial(load_settings, None, {}, environment) if environment else self._read
            wanted = read()
            different = [
                name
                for name in Settings.__struct_fields__
                if getattr(wanted, name) != getattr(self.settings, name)
            ]
            changes = {name: getattr(wanted, name) for name in different if name in LIVE}
            coming = replace(self.settings, **changes)
            steps = [prepare(coming) for prepare in self._preparations]
            if not only_check:
                self._read = read
                for name, value in changes.items():
                    force_setattr(self.settings, name, value)
                for step in steps:
                    step()
            return {"changed": list(changes), "waiting": [n for n in different if n not in LIVE]}


def describe(report: Mapping[str, list[str]]) -> str:
    changed, waiting = ", ".join(report["changed"]), ", ".join(report["waiting"])
    text = f"reloaded; changed {changed}" if changed else "reloaded; no setting changed"
    return f"{text}; a restart is needed for {waiting}" if waiting else text


def hold_hangups() -> None:
    """Keeps SIGHUP for `reload_on_hangup`. Call it before any thread starts."""
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP})


def reload_on_hangup(reload: Callable[[], Mapping[str, list[str]]]) -> None:
    """A hangup that comes because the process's terminal has closed still stops it."""
    ends_with_terminal = _has_terminal() and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN

    def run() -> None:
        while signal.sigwait({signal.SIGHUP}):
            if ends_with_terminal and not _has_terminal():
                os.kill(os.getpid(), signal.SIGTERM)
                return
            try:
                log.info("%s", describe(reload()))
            except StartupError as error:
                log.error("not reloaded: %s", error)

    threading.Thread(target=run, name="hangup", daemon=True).start()


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True
