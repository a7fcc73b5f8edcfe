"""The benchmark's command line."""

import contextlib
import resource
import signal
import sys
import time
from collections.abc import Mapping

import click

from bench import publish, report, results
from bench.lab import Lab, Options
from bench.model import Row, Side
from bench.rows.catalogue import GROUPS, ROWS
from bench.runner import run_row
from buildtools.refresh import ROOT

_COUNT = click.IntRange(min=1)
_NAME = click.Choice([*GROUPS, *(row.name for row in ROWS)])


def _named(names: tuple[str, ...]) -> list[Row]:
    in_groups = [row for name in names for row in GROUPS.get(name, [])]
    return [row for row in ROWS if row.name in names or row in in_groups]


@click.command(context_settings={"show_default": True})
@click.argument("names", metavar="[ROW|GROUP]...", nargs=-1, type=_NAME)
@click.option("--runs", type=_COUNT, help="Runs of each side.  [default: 3; 1 with --quick]")
@click.option(
    "--slow-runs", type=_COUNT, default=1, help="Runs of the sides marked slow in --list."
)
@click.option("--seconds", type=click.FloatRange(min=0.1), default=2, help="Length of a timed run.")
@click.option("--peer-backlog", type=_COUNT, default=250_000, help="RabbitMQ's backlog.")
@click.option("--quick", is_flag=True, help="Short runs at a twentieth of the size: no figures.")
@click.option("--only", type=click.Choice(["keepwhile", "peers"]), help="Leave out the other side.")
@click.option(
    "--skip-peer",
    metavar="ROW|GROUP",
    type=_NAME,
    multiple=True,
    help="Leave out the peer there. Its recorded figures stay, with their date.",
)
@click.option("--write", is_flag=True, help="Update results.json, the README and the docs.")
@click.option("--list", "list_rows", is_flag=True, help="Name the rows, and run nothing.")
def main(
    names: tuple[str, ...],
    runs: int | None,
    slow_runs: int,
    seconds: float,
    peer_backlog: int,
    quick: bool,
    only: str | None,
    skip_peer: tuple[str, ...],
    write: bool,
    list_rows: bool,
) -> None:
    """Measure Keepwhile beside its peers: the named rows and groups of rows, or all."""
    rows = _named(names) if names else ROWS
    if list_rows:
        _list(rows)
        return
    if write and (quick or only):
        raise click.UsageError("--write needs full-size, paired figures: drop --quick and --only")
    without_peer = ROWS if only == "keepwhile" else _named(skip_peer)
    plan = {
        row.name: [
            side
            for side in row.sides
            if (only != "peers" if side.is_keepwhile else row not in without_peer)
        ]
        for row in rows
    }
    runs = runs or (1 if quick else 3)
    options = Options(runs, 0.4 if quick else seconds, slow_runs, peer_backlog, quick)
    measured = _measure(rows, plan, options, write)
    click.echo(report.figures_table(report.outcomes(rows, measured), measured) + "\n")
    click.echo(report.details_table(rows, measured))
    if quick:
        click.echo("\nA quick run: sizes were a twentieth of those named.")
    sys.exit(any(side.error for row in measured.values() for side in row.values()))


def _list(rows: list[Row]) -> None:
    for group, members in GROUPS.items():
        for row in filter(rows.__contains__, members):
            sides = "; ".join(side.label + " (slow)" * side.slow for side in row.sides)
            click.echo(f"{group:11}{row.name:19}{row.lines[0].title}\n{'':32}{sides}")


def _measure(
    rows: list[Row], plan: Mapping[str, list[Side]], options: Options, write: bool
) -> results.Results:
    raise_descriptor_limit()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that brokers are stopped.
    lab = Lab(options)
    measured: results.Results = {}
    try:
        for row in rows:
            if not plan[row.name]:
                continue
            started = time.monotonic()
            measured[row.name] = run_row(lab, plan[row.name])
            cells = report.outcomes([row], measured)[0].cells("")
            first = " ".join(cells[name] for name in ("Keepwhile", "Peer", "Its figure", "Ratio"))
            click.echo(f"{row.name} ({time.monotonic() - started:.0f} s): {first}", err=True)
            if write:  # After each row, so that an interrupted run keeps what it has.
                recorded = results.merged(results.load(), measured)
                results.save(recorded)
                publish.write_pages(ROOT, recorded)
    finally:
        lab.stop_shared()
    return measured


def raise_descriptor_limit() -> None:
    """Brokers inherit it."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        wanted = 65536 if hard == resource.RLIM_INFINITY else min(hard, 65536)
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
