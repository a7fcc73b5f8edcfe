"""`keepwhile reload` and `keepwhile restart`."""

import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import click

from keepwhile.actors.host import control, runtime
from keepwhile.actors.host.reloading import describe
from keepwhile.actors.host.settings import Settings
from keepwhile.cli.finding import NotRunningError
from keepwhile.cli.options import with_settings


@click.command()
@with_settings("data_dir")
def reload(settings: Settings) -> None:
    """Take up new certificates and changed settings, as SIGHUP does.

    The broker reads the files that it was started with. This names the settings that have
    changed, and those that need a restart. After an error nothing has changed.
    """
    if _runs_under_up(settings):
        report = control.ask(settings, "up-0", "reload", seconds=None)
    else:
        report = reload_processes(settings, None)
    click.echo(describe(report))


@click.command()
@with_settings("data_dir")
@click.option(
    "--deadline",
    type=click.FloatRange(min=0),
    metavar="SECONDS",
    help="Disconnect the clients that old gateways still have after this long.  [default: never]",
)
def restart(settings: Settings, deadline: float | None) -> None:
    """Replace every process, without disconnecting a client.

    The new ones run the installed version with the present settings, so this is also how to
    upgrade. It returns once they serve. An old gateway stays until its clients have left.
    """
    if not _runs_under_up(settings):
        raise click.ClickException("a restart needs a broker that is run by `keepwhile up`")
    version = control.ask(settings, "up-0", "restart", seconds=None, deadline=deadline)["version"]
    click.echo(f"restarted with version {version}; old gateways end when their clients have left")


def _runs_under_up(settings: Settings) -> bool:
    if not (running := runtime.running_processes(settings)):
        raise NotRunningError(settings)
    return any(process.role == "up" for process in running)


def _ask(
    settings: Settings,
    process: runtime.RunningProcess,
    request: str,
    environment: Mapping[str, str] | None,
) -> Any:
    if not process.ready:
        # It has had its name for a moment before it listens.
        with suppress(control.NotListening):
            return control.ask(settings, process.name, request, environment=environment)
        time.sleep(1)
    return control.ask(settings, process.name, request, environment=environment)


def reload_processes(
    settings: Settings, environment: Mapping[str, str] | None
) -> dict[str, list[str]]:
    """Every process checks the new settings before any takes them up."""
    processes = [each for each in runtime.running_processes(settings) if each.role != "up"]
    report: dict[str, list[str]] = {"changed": [], "waiting": []}
    for request in ("check", "reload"):
        for process in processes:
            try:
                answer = _ask(settings, process, request, environment)
            except control.ControlError:
                if process.pid in [each.pid for each in runtime.running_processes(settings)]:
                    raise
                continue  # It has ended meanwhile.
            for kind, names in report.items() if not process.draining else ():
                names += [name for name in answer[kind] if name not in names]
    return report
