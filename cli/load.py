"""`keepwhile load`: a load test over the ZeroMQ protocol."""

import gc
import json
from collections.abc import Callable
from functools import partial
from typing import Any

import click
import psutil
import uvloop

from keepwhile.actors.host.settings import Settings
from keepwhile.actors.host.tuning import tune_interpreter
from keepwhile.actors.link.curve import read_key_file
from keepwhile.cli.finding import local_url
from keepwhile.cli.options import with_settings
from keepwhile.cli.progress import progress_bar
from keepwhile.cli.status import Meter, broker_processes
from keepwhile.client import AsyncClient, ConnectionLost, Refused
from keepwhile.client.ledger import ID_BYTES
from keepwhile.client.load import LoadTest, Plan

_FAULTS = ("lost", "corrupted", "out_of_order", "rejected", "unconfirmed")
_USAGE = ("name", "role", "pid", "cpu_percent", "rss_bytes")


def _count(name: str, default: int, text: str, least: int = 1) -> Callable[[Any], Any]:
    kind = click.IntRange(min=least)
    return click.option(name, type=kind, default=default, show_default=True, metavar="N", help=text)


@click.command()
@with_settings("data_dir", "host", "zmq_port")
@_count("--messages", 1_000_000, "Messages to send, in all.")
@_count("--publishers", 1, "Publishing connections.")
@_count("--consumers", 1, "Consuming connections.")
@_count("--queues", 1, "Queues, which the test makes and deletes.")
@_count("--size", 100, "Bytes in each body.", ID_BYTES)
@click.option(
    "--rate",
    type=click.FloatRange(min=0),
    default=0,
    metavar="N",
    help="Messages a second, in all.  [default: as many as possible]",
)
@click.option(
    "--durable/--transient",
    default=True,
    help="Persistent messages on durable queues, or neither.  [default: durable]",
)
@_count("--batch", 500, "Messages in each publish, at most.")
@_count("--in-flight", 2000, "Unconfirmed messages for each publisher and queue, at most.")
@_count("--prefetch", 2000, "Unacknowledged messages for each consumer and queue, at most.")
@_count("--backlog", 20_000, "Confirmed messages not yet received, at which publishers wait.", 0)
@click.option(
    "--patience",
    "patience_seconds",
    type=click.FloatRange(min=0, min_open=True),
    default=30,
    show_default=True,
    metavar="SECONDS",
    help="How long nothing may happen before what is missing counts as lost.",
)
@click.option("--address", metavar="URL", help="Such as tcp://broker:5570, for host and zmq_port.")
@click.option("--user", envvar="KEEPWHILE_USER", help="[default: the setting default_user]")
@click.option(
    "--password", envvar="KEEPWHILE_PASSWORD", help="[default: the setting default_password]"
)
@click.option("--vhost", default="/", show_default=True)
@click.option("--key-file", metavar="FILE", help="This client's secret CURVE key.")
@click.option("--server-key", metavar="KEY", help="[default: that of the setting curve_key_file]")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
def load(
    settings: Settings,
    address: str | None,
    user: str | None,
    password: str | None,
    vhost: str,
    key_file: str | None,
    server_key: str | None,
    as_json: bool,
    **plan: Any,
) -> None:
    """Send messages through a running broker, check each one, and report speed and cost.

    Exits with status 1 if any was lost, damaged, out of order, rejected or never confirmed.
    """
    try:
        key = read_key_file(key_file) if key_file else None
        if key and not server_key and settings.curve_key_file:
            server_key = read_key_file(settings.curve_key_file).public
        make_client = partial(
            AsyncClient,
            address or local_url(settings, "zmq_port"),
            user=settings.default_user if user is None else user,
            password=settings.default_password if password is None else password,
            vhost=vhost,
            name="keepwhile load",
            key=key,
            server_key=server_key,
            reconnect_seconds=plan["patience_seconds"],
        )
        make_client()
    except (OSError, ValueError) as error:
        raise click.ClickException(f"cannot use the CURVE keys: {error}") from None
    test = LoadTest(Plan(**plan), make_client)
    try:
        report = _run(test, Meter([] if address else broker_processes(settings)))
    except (ConnectionLost, Refused) as error:
        raise click.ClickException(str(error)) from None
    if as_json:
        click.echo(json.dumps(report, indent=2))
    else:
        _print_report(report)
    if faults := [f"{report[name]} {name.replace('_', ' ')}" for name in _FAULTS if report[name]]:
        raise click.ClickException(f"of {report['sent']} messages sent: {', '.join(faults)}")


def _run(test: LoadTest, meter: Meter) -> dict[str, Any]:
    """Returns the test's report, with what the broker's processes and this one used meanwhile."""
    own, used = psutil.Process(), dict[str, Any]()

    def on_start() -> None:
        meter.start()
        own.cpu_percent()

    def on_end() -> None:
        used["processes"] = [{name: row[name] for name in _USAGE} for row in meter.read()]
        used["load_cpu_percent"] = own.cpu_percent()

    tune_interpreter()
    gc.freeze()
    with progress_bar() as show:

        def on_progress() -> None:
            show("received", test.ledger.received, test.plan.messages)

        uvloop.run(test.run(on_start, on_progress, on_end))
    return test.report() | used


def _print_report(report: dict[str, Any]) -> None:
    from rich.console import Console
    from rich.table import Column, Table

    console = Console(highlight=False)
    rate, megabytes = report["messages_per_second"], report["bytes_per_second"] / 1e6
    console.print(
        f"[bold]{rate:,.0f} messages a second[/] ({megabytes:,.1f} MB/s) over {report['seconds']} s"
    )
    counts = ("sent", "received", "lost", "duplicated")
    console.print(", ".join(f"{report[name]:,} {name}" for name in counts))
    if report["received"]:
        times = ", ".join(f"{name} {ms:,.2f}" for name, ms in report["latency_ms"].items())
        console.print(f"latency in ms: {times}")
    figures = (Column(title, justify="right") for title in ("CPU", "MEMORY"))
    table = Table("PROCESS", *figures, box=None, pad_edge=False)
    for row in report["processes"]:
        table.add_row(
            row["name"], f"{row['cpu_percent']:.0f}%", f"{row['rss_bytes'] / 2**20:.1f} MiB"
        )
    table.add_row("this test", f"{report['load_cpu_percent']:.0f}%", "")
    console.print("", table)
    if not report["processes"]:
        console.print("For the broker's processes, run this on its machine with its --data-dir.")
