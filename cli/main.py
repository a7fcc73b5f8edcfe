"""The `keepwhile` command."""

import gc
import importlib
import sys
from typing import NoReturn

import click

from keepwhile import __version__
from keepwhile.actors.host.logs import one_line
from keepwhile.actors.host.settings import StartupError
from keepwhile.actors.model.spelling import did_you_mean
from keepwhile.cli.commands import ALIASES, COMMANDS, SECTIONS

_INTERRUPTED = 130


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        cmd_name = ALIASES.get(cmd_name, cmd_name)
        if cmd_name not in COMMANDS:
            return None
        module, _, attribute = COMMANDS[cmd_name].partition(":")
        try:
            command: click.Command = getattr(importlib.import_module(module), attribute)
        except ImportError as error:
            return _unavailable(cmd_name, error)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        widest = max(map(len, COMMANDS))
        for title, names in SECTIONS.items():
            rows = [
                (name.ljust(widest), command.get_short_help_str(formatter.width - widest - 4))
                for name in names
                if (command := self.get_command(ctx, name))
            ]
            with formatter.section(title):
                formatter.write_dl(rows)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        known = args[0] in COMMANDS or args[0] in ALIASES
        if not known and not args[0].startswith("-") and not ctx.resilient_parsing:
            hint = did_you_mean(args[0], COMMANDS, quote="") or "; `keepwhile --help` lists them"
            ctx.fail(f"unknown command {args[0]!r}{hint}")
        return super().resolve_command(ctx, args)


def _unavailable(name: str, error: ImportError) -> click.Command:
    """Stands in for a command that cannot be imported, so that the others still work."""

    def fail() -> None:
        raise click.ClickException(f"the {name} command is unavailable: {error}")

    lenient = {"ignore_unknown_options": True, "allow_extra_args": True}
    return click.Command(name, lenient, fail, help=f"Unavailable: {error}")


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="keepwhile %(version)s")
def app() -> None:
    """A durable message broker for AMQP, MQTT, STOMP and ZeroMQ clients."""


def main() -> NoReturn:
    """Run a command. Whatever it raises for the user to read becomes one line."""
    gc.set_threshold(20_000)  # Imports make many objects and no garbage.
    try:
        status = app.main(prog_name="keepwhile", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.ClickException as error:
        _fail(error.format_message(), error.exit_code)
    except StartupError as error:
        _fail(str(error), 1)
    except click.Abort:
        sys.exit(_INTERRUPTED)
    sys.exit(status if isinstance(status, int) else 0)


def _fail(cause: str, status: int) -> NoReturn:
    click.echo(f"keepwhile: {one_line(' '.join(cause.splitlines()))}", err=True)
    sys.exit(status)
