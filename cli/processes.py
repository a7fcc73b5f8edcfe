"""The commands that each run one process of a broker."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import click

from keepwhile.actors.host.reloading import LiveSettings, hold_hangups
from keepwhile.actors.host.runtime import tune_process
from keepwhile.actors.host.settings import Settings, StartupError
from keepwhile.cli.options import settings_reader, with_settings

# A launcher stops them in this order, so that the store outlives those who write to it.
ROLES = ("gateway", "scheduler", "store")

_ORPHAN_GRACE_SECONDS = 5


def wanted_processes(settings: Settings) -> dict[str, int]:
    return {"store": settings.stores, "gateway": settings.gateways, "scheduler": 1}


def child_command(role: str, error_file: Path) -> list[str]:
    """How a launcher starts a process. -P keeps the user's own modules out of the broker."""
    program = [sys.executable, "-P", "-m", "keepwhile", role]
    return [*program, "--stop-with-stdin", "--error-file", str(error_file)]


def take_startup_error(error_file: Path) -> str | None:
    """The line that a child left about why it cannot start, if any."""
    try:
        cause = error_file.read_text(encoding="utf-8")
    except FileNotFoundError:
        return None
    error_file.unlink()
    return cause


def _process_command(run: Callable[..., None]) -> click.Command:
    @click.command(run.__name__, help=run.__doc__)
    @with_settings()
    @click.option(
        "--stop-with-stdin",
        is_flag=True,
        help="Stop when standard input closes, so as not to outlive a killed supervisor.",
    )
    @click.option("--error-file", type=click.Path(path_type=Path), hidden=True)
    def command(
        settings: Settings, stop_with_stdin: bool, error_file: Path | None, **own: Any
    ) -> None:
        hold_hangups()
        tune_process()
        if stop_with_stdin:
            threading.Thread(target=_stop_with_stdin, name="stdin", daemon=True).start()
        with _reporting_to(error_file):
            run(LiveSettings(settings, settings_reader()), **own)

    return command


@contextmanager
def _reporting_to(error_file: Path | None) -> Iterator[None]:
    """Hand a start-up error to the launcher, which says it once however many children had it."""
    try:
        yield
    except StartupError as error:
        if error_file is None:
            raise
        draft = error_file.with_suffix(f".{os.getpid()}")
        draft.write_text(str(error), encoding="utf-8", errors="backslashreplace")
        draft.replace(error_file)
        sys.exit(1)


def _stop_with_stdin() -> None:
    with suppress(OSError):
        while os.read(0, 4096):
            pass
    os.kill(os.getpid(), signal.SIGTERM)
    # Nobody is left to kill a process that hangs while it stops.
    time.sleep(_ORPHAN_GRACE_SECONDS)
    os._exit(1)


def _read_headers(encoding: int, properties: bytes, body: bytes) -> dict[str, Any]:
    # The store parses no protocol, and most stores never need this, so it borrows it late.
    from keepwhile.gateway.contents import register_contents
    from keepwhile.gateway.core.encodings import read_headers

    register_contents()
    return read_headers(encoding, properties, body)


def _make_client(address: str, **options: Any) -> Any:
    # A gateway is a client only of the clusters that it replicates to.
    from keepwhile.client.asynchronous import AsyncClient

    return AsyncClient(address, **options)


@_process_command
def store(live: LiveSettings) -> None:
    """Run one store, which owns the data."""
    from keepwhile.store.process import run

    run(live, _read_headers)


@click.option("--predecessor", hidden=True)
@_process_command
def gateway(live: LiveSettings, predecessor: str | None) -> None:
    """Run one gateway, which serves clients."""
    from keepwhile.gateway.process import run

    run(live, _make_client, predecessor)


@_process_command
def scheduler(live: LiveSettings) -> None:
    """Run the scheduler, which does the housekeeping."""
    from keepwhile.scheduler.process import run

    run(live)
