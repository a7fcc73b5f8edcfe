"""Finds the broker on this machine that a command's settings mean."""

from pathlib import Path

import click

from keepwhile.actors.host import runtime
from keepwhile.actors.host.settings import Settings
from keepwhile.gateway import addresses, owner


class Unreachable(click.ClickException):
    exit_code = 3  # Init scripts report "not running" with this status.


class NotRunningError(Unreachable):
    def __init__(self, settings: Settings) -> None:
        ours = str(runtime.data_path(settings))
        others = [folder for folder in runtime.running_data_dirs() if folder != ours]
        advice = f"; for one that is, add --data-dir {others[0]}" if others else ""
        super().__init__(f"no broker is running with the data folder {ours}{advice}")


def owners_socket(settings: Settings) -> Path | None:
    """That of the data folder's broker, unless the settings give the address of another."""
    usual, address = Settings(), (settings.host, settings.http_port)
    given = settings.http_port and address != (usual.host, usual.http_port)
    noted = addresses.noted(settings, "http_port")
    if given and noted != addresses.local_url(settings, "http_port"):
        return None
    return owner.find(settings)


def local_url(settings: Settings, port: addresses.Port) -> str:
    """The address in the settings or, if they give none, that of the data folder's broker."""
    usual = Settings()
    if (settings.host, getattr(settings, port)) == (usual.host, getattr(usual, port)):
        if url := addresses.noted(settings, port):
            return url
        if runtime.running_processes(settings):
            raise Unreachable(f"no gateway of this broker has its {port} open")
        if settings.data_dir != usual.data_dir:
            # Whichever broker has the usual port is not the one that was meant.
            raise NotRunningError(settings)
    if not getattr(settings, port):
        instead = "an https:// --url" if port == "http_port" else "an --address"
        raise Unreachable(f"the setting {port} is 0; give {instead}")
    return addresses.local_url(settings, port)
