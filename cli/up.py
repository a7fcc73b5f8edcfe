"""`keepwhile up`: the whole broker, in the foreground."""

import ipaddress
import os
from contextlib import suppress

import click

from keepwhile.actors.host import runtime
from keepwhile.actors.host.logs import configure_logging
from keepwhile.actors.host.settings import Settings, StartupError
from keepwhile.actors.host.settings_file import as_environment, listening_ports
from keepwhile.cli.options import with_settings
from keepwhile.cli.supervision import supervise


@click.command()
@with_settings()
def up(settings: Settings) -> None:
    """Run the whole broker until Ctrl-C or SIGTERM.

    Prints a line that starts with "ready" once clients can work, and replaces any process that
    dies. The log goes to standard error.
    """
    runtime.tune_process()
    _claim_broker(settings)
    addresses = _client_addresses(settings)
    log = configure_logging(settings, "up")
    # Children get their settings this way, so a replacement never reads an edited file.
    environment = as_environment(settings, os.environ)
    os.environ.clear()
    os.environ.update(environment)
    supervise(settings, on_ready=lambda: _announce(addresses), on_output=log.write)


def _claim_broker(settings: Settings) -> None:
    """Meet the usual obstacles before any child starts, and so before anything is logged."""
    if runtime.claim_slot(settings, "up").index > 0:
        other = next(p.pid for p in runtime.running_processes(settings) if p.role == "up")
        raise StartupError(
            f"the data folder {runtime.data_path(settings)} is in use by another "
            f"`keepwhile up` (pid {other}); stop it or set data_dir"
        )
    if settings.storage == "sqlite":
        runtime.check_data_dir(settings)


def _client_addresses(settings: Settings) -> list[str]:
    """Tries each port, so that one which is taken stops the start too."""
    addresses = []
    for name, port in listening_ports(settings).items():
        with runtime.listen(settings, name) as bound:
            loopback = ipaddress.ip_address(bound.getsockname()[0]).is_loopback
        scheme, host = name.removesuffix("_port"), settings.host.strip("[]")
        if scheme == "zmq":
            scheme = "tcp"
            if not loopback and not settings.curve_key_file:
                host = "127.0.0.1"  # Without CURVE, the gateways keep the port there.
        if scheme != "store":
            addresses.append(f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}")
    return addresses


def _announce(addresses: list[str]) -> None:
    with suppress(OSError):  # Nobody may be reading any more.
        click.echo(" ".join(["ready", *addresses]))
