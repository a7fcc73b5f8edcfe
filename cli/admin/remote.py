"""What all admin commands share: the options that find a broker, and the kinds of argument."""

import functools
import json
import math
import os
import re
import sys
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import click

from keepwhile.actors.host.settings import StartupError
from keepwhile.actors.host.settings_file import load_settings
from keepwhile.cli.admin.api import Api, Json, Tls, path
from keepwhile.cli.finding import local_url, owners_socket

_Command = Callable[..., Any]

_COMPLETION_SECONDS = 2
_UNIT_MS = {"ms": 1, "s": 1000, "m": 60_000, "h": 3_600_000, "d": 86_400_000}
_SETTINGS = ("data_dir", "host", "http_port")
_OPTIONS = [
    click.Option(
        ["--vhost", "-V"],
        # KEEPWHILE_VHOST would look like a misspelling of the setting KEEPWHILE_HOST.
        envvar="KEEPWHILE_VIRTUAL_HOST",
        default="/",
        show_default=True,
        metavar="NAME",
    ),
    click.Option(["--json", "as_json"], is_flag=True, help="Print JSON, for scripts."),
    click.Option(["--url"], envvar="KEEPWHILE_URL", metavar="URL", help="[default: local broker]"),
    click.Option(["--user"], envvar="KEEPWHILE_USER", metavar="NAME", help="Who you log in as."),
    click.Option(["--password"], envvar="KEEPWHILE_PASSWORD", help="Or set KEEPWHILE_PASSWORD."),
    click.Option(["--ca-file"], envvar="KEEPWHILE_CA_FILE", metavar="FILE", help="For https."),
    click.Option(
        ["--client-cert"],
        envvar="KEEPWHILE_CLIENT_CERT",
        metavar="FILE",
        help="Your certificate, for a broker that requires one.",
    ),
    click.Option(
        ["--client-key"],
        envvar="KEEPWHILE_CLIENT_KEY",
        metavar="FILE",
        help="Its key, unless that file has it.",
    ),
    click.Option(["--config"], metavar="FILE", help="The local broker's settings."),
    click.Option(["--data-dir"], metavar="DIR", help="The local broker's data folder."),
    click.Option(["--host"], hidden=True),
    click.Option(["--http-port"], hidden=True),
]


def remote(command: _Command) -> _Command:
    """Give a command an `Api` as its first argument. Put this right below `@click.command()`."""

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        given = {option.name: arguments.pop(option.name) for option in _OPTIONS if option.name}
        with closing(_connect(given)) as api:
            command(api, **arguments)

    # click keeps a function's parameters last first.
    vars(run)["__click_params__"] = [
        *reversed(_OPTIONS),
        *vars(command).get("__click_params__", ()),
    ]
    return run


def _connect(given: Json) -> Api:
    url, user, password = given["url"], given["user"], given["password"]
    local_flags = [name for name in ("config", *_SETTINGS) if given[name]]
    if url and local_flags:
        if url != os.environ.get("KEEPWHILE_URL"):
            raise click.UsageError(f"give --url or --{local_flags[0].replace('_', '-')}, not both")
        url = None  # A flag overrides a variable.
    socket_path = None
    if not url:
        config = Path(given["config"]) if given["config"] else None
        settings = load_settings(config, {name: given[name] for name in _SETTINGS})
        if user is None and password is None:
            socket_path = owners_socket(settings)
        url = "localhost" if socket_path else local_url(settings, "http_port")
        user = settings.default_user if user is None else user
        password = settings.default_password if password is None else password
    if given["client_key"] and not given["client_cert"]:
        raise click.UsageError("--client-key needs --client-cert")
    tls = Tls(given["ca_file"], given["client_cert"], given["client_key"])
    api = Api(url, user, password, tls)
    if socket_path:
        api.use_socket(functools.partial(owners_socket, settings))
    api.vhost, api.as_json = given["vhost"], given["as_json"]
    return api


class Subject(click.Group):
    """A group whose `list` command runs when no other is named."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        unnamed = not args or (args[0].startswith("-") and args[0] not in ctx.help_option_names)
        if unnamed and (args or not ctx.resilient_parsing):
            args = ["list", *args]
        return super().parse_args(ctx, args)


def names_of(subject: str, typed: str, given: Json) -> list[str]:
    """For shell completion, which must stay silent whatever goes wrong."""
    with suppress(click.ClickException, StartupError), closing(_connect(given)) as api:
        api.answer_seconds = _COMPLETION_SECONDS
        where = api.at(subject) if subject in ("topics", "exchanges", "policies") else path(subject)
        found = api.get(where, name=f"^{re.escape(typed)}", use_regex=True, page=1, columns="name")
        names = (row["name"] for row in (found["items"] if isinstance(found, dict) else found))
        return [name for name in names if name and name.startswith(typed) and name.isprintable()]
    return []


def named(argument: str, subject: str, **more: Any) -> Callable[[_Command], _Command]:
    """An argument that the shell completes with the names of a subject, such as "topics"."""

    def complete(ctx: click.Context, _parameter: click.Parameter, typed: str) -> list[str]:
        return names_of(subject, typed, ctx.params)

    return click.argument(argument, shell_complete=complete, **more)


def duration_ms(text: str) -> int:
    """An option's type."""
    found = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]+)?)\s*(ms|s|m|h|d)?", text.strip().lower())
    if not found:
        raise click.BadParameter(f"{text!r} is not a duration such as 500ms, 30s, 5m, 2h or 7d")
    return round(float(found[1]) * _UNIT_MS[found[2] or "s"])


def time_ms(text: str) -> int:
    """An option's type. A time without a zone is local."""
    from datetime import datetime

    try:
        return round(datetime.fromisoformat(text).timestamp() * 1000)
    except (ValueError, OverflowError):
        raise click.BadParameter(f"{text!r} is not a time such as 2030-01-31T09:30") from None


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(text)
    return number


def pair(text: str) -> tuple[str, Any]:
    """An option's type: KEY=VALUE. A value that reads as JSON is JSON, and any other is text."""
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise click.BadParameter(f"{text!r} should look like KEY=VALUE")
    try:
        return key, json.loads(value, parse_constant=_finite, parse_float=_finite)
    except (ValueError, RecursionError):
        return key, value


def pairs(*flags: str, help: str) -> Callable[[_Command], _Command]:
    """An option that may be repeated, and arrives as a dictionary."""
    return click.option(
        *flags,
        type=pair,
        multiple=True,
        metavar="KEY=VALUE",
        callback=lambda _context, _parameter, given: dict(given),
        help=help,
    )


def secret(given: str | None) -> str | None:
    """`-` asks for it, or reads a line of standard input, so that no process list shows it."""
    if given != "-":
        return given
    if sys.stdin.isatty():
        return str(click.prompt("Password", hide_input=True, confirmation_prompt=True, err=True))
    if not (line := sys.stdin.readline().rstrip("\r\n")):
        raise click.UsageError("standard input holds no password")
    return line
