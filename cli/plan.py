"""What the installed version makes of the present settings.

`keepwhile up` outlives upgrades, so it asks a new process, and does not read the settings itself.
"""

import importlib
import subprocess
import sys
from collections.abc import Mapping

import msgspec

from keepwhile import __version__
from keepwhile.actors.host.control import PATIENCE_SECONDS, ControlError
from keepwhile.actors.host.reloading import LIVE
from keepwhile.actors.host.runtime import data_path
from keepwhile.actors.host.settings import Settings
from keepwhile.actors.host.settings_file import ENVIRONMENT_PREFIX, as_environment
from keepwhile.actors.link.frames import LINK_VERSION
from keepwhile.cli.processes import ROLES


class Plan(msgspec.Struct):
    """An older `up` reads it: add only fields with defaults."""

    version: str
    link_version: int
    environment: dict[str, str]  # The variables that give a child exactly these settings.
    live_variables: list[str]
    gateways: int
    fixed: dict[str, str]  # What only stopping the broker can change.


def plan_of(settings: Settings, environ: Mapping[str, str]) -> Plan:
    fixed = {name: str(getattr(settings, name)) for name in ("storage", "stores", "host")}
    return Plan(
        __version__,
        LINK_VERSION,
        as_environment(settings, environ),
        [ENVIRONMENT_PREFIX + name.upper() for name in LIVE],
        settings.gateways,
        {"data_dir": str(data_path(settings)), **fixed},
    )


def rehearse(settings: Settings) -> None:
    """Raises what would stop a new process, so that no old one has ended by then."""
    for role in ROLES:
        importlib.import_module(f"keepwhile.{role}.process")
    from keepwhile.actors.cluster.map import cluster_keys
    from keepwhile.actors.link.curve import server_keys
    from keepwhile.gateway.tls import tls_context, wants_tls
    from keepwhile.scheduler.scheduler import check_intervals

    cluster_keys(settings)
    server_keys(settings)
    check_intervals(settings)
    if wants_tls(settings):
        tls_context(settings)


def ask_installed(arguments: list[str], environ: Mapping[str, str], purpose: str) -> Plan:
    """`arguments` and `environ` are those with which `up` was started."""
    command = [sys.executable, "-P", "-m", "keepwhile", *arguments, "--plan", purpose]
    try:
        done = subprocess.run(
            command,
            env=environ,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=PATIENCE_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        cause = getattr(error, "strerror", "it hangs")
        raise ControlError(f"the installed version does not start: {cause}") from None
    try:
        # supervisor reaps every child, so the exit status is not to be had.
        return msgspec.json.decode(done.stdout, type=Plan)
    except msgspec.DecodeError:
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        if not cause.startswith("keepwhile: "):
            cause = f"the installed version does not start: {cause}"
        raise ControlError(cause.removeprefix("keepwhile: ")) from None
