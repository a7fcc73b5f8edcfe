"""`keepwhile publish`, `consume`, `peek`, `replay` and `delayed`."""

import base64
import itertools
import json
import os
import sys
import time
from collections.abc import Iterable

import click

from keepwhile.cli.admin import output, paths
from keepwhile.cli.admin.api import Api, Exit, Failure, Json
from keepwhile.cli.admin.filters import filters
from keepwhile.cli.admin.remote import Subject, duration_ms, named, pairs, remote, time_ms
from keepwhile.cli.admin.routing import DEFAULT_EXCHANGE
from keepwhile.cli.progress import progress_bar

_FETCHED_AT_ONCE = 100
_POLL_SECONDS = 0.2
_PREVIEW_CHARACTERS = 80
_WHOLE = 1 << 40
_count = click.IntRange(min=1)


def _body(message: Json) -> bytes:
    payload: str = message["payload"]
    return (
        base64.b64decode(payload) if message["payload_encoding"] == "base64" else payload.encode()
    )


def _preview(message: Json) -> str:
    if message["payload_encoding"] == "base64":
        return f"({message['payload_bytes']:,} bytes of binary)"
    text: str = message["payload"][:_PREVIEW_CHARACTERS]
    return f"{text}..." if len(text.encode()) < message["payload_bytes"] else text


_MESSAGE_COLUMNS: output.Columns = {
    "KEY": "routing_key",
    "MESSAGE ID": lambda message: message["properties"].get("message_id"),
    "BODY": _preview,
}


def _print_body(message: Json) -> None:
    """Exactly, unless it goes to a terminal."""
    if sys.stdout.isatty():
        output.say(_body(message).decode(errors="backslashreplace"))
    else:
        click.echo(_body(message))


def _bodies(body: str | None, lines: bool) -> Iterable[bytes]:
    if body is not None:
        if lines:
            raise click.UsageError("--lines reads standard input, so give no BODY")
        return [os.fsencode(body)]
    stdin = sys.stdin.buffer
    if lines:
        return (line.removesuffix(b"\n").removesuffix(b"\r") for line in stdin)
    return [stdin.read()]


@click.command()
@remote
@named("key", "topics")
@click.argument("body", required=False)
@click.option("--exchange", "-e", metavar="NAME", help="Without it, KEY is a queue's name.")
@click.option("--lines", is_flag=True, help="Each line of standard input is a message.")
@pairs("--header", "-H", "headers", help="A header. May be repeated.")
@click.option("--message-id", metavar="ID", help="What `keepwhile why` finds it by.")
@click.option("--content-type", metavar="TYPE")
@click.option("--correlation-id", metavar="ID")
@click.option("--reply-to", metavar="QUEUE")
@click.option("--priority", type=click.IntRange(0, 255), metavar="N")
@click.option("--ttl", "expiration", type=duration_ms, metavar="DURATION", help="Such as 30s.")
@click.option("--delay", type=duration_ms, metavar="DURATION", help="For a delaying exchange.")
@click.option("--transient", is_flag=True, help="Do not wait for the disk.")
@click.option("--dry-run", is_flag=True, help="Only tell where it would go, and why.")
def publish(
    api: Api,
    key: str,
    body: str | None,
    exchange: str | None,
    lines: bool,
    headers: Json,
    delay: int | None,
    transient: bool,
    dry_run: bool,
    **properties: str | int | None,
) -> None:
    """Publish BODY, or standard input, and wait for the confirm."""
    where = api.at("exchanges", exchange or DEFAULT_EXCHANGE, "publish")
    if delay is not None:
        headers["x-delay"] = delay
    sent = properties | {"headers": headers, "delivery_mode": 1 if transient else 2}
    message = {"routing_key": key, "payload_encoding": "base64", "properties": sent}
    nowhere = f"nothing is bound to '{exchange}' for '{key}'" if exchange else f"no queue '{key}'"
    if dry_run:
        answer = api.call(
            "POST", api.at("exchanges", exchange or DEFAULT_EXCHANGE, "dry-run"), message
        )
        paths.print_dry_run(api, answer)
        if not answer["routed"]:
            raise Failure(Exit.REFUSED, f"unroutable: {nowhere}")
        return
    published = 0
    with progress_bar("Publishing", lines and not sys.stdin.isatty()) as advance:
        for data in _bodies(body, lines):
            try:
                answer = api.call(
                    "POST", where, message | {"payload": base64.b64encode(data).decode()}
                )
                if not answer["routed"]:
                    raise Failure(Exit.REFUSED, f"unroutable: {nowhere}")
            except Failure as failure:
                text = f"line {published + 1}: " * lines + failure.message
                raise Failure(Exit(failure.exit_code), text) from None
            published += 1
            advance("Publishing", published, None)
    output.done(api, f"{output.counted(published, 'message')} published", {"published": published})


@click.command()
@remote
@named("queue", "topics")
@click.option("--count", "-n", type=_count, metavar="N", help="Stop after N.  [default: 1]")
@click.option("--all", "everything", is_flag=True, help="Go on until the queue is empty.")
@click.option("--follow", "-f", is_flag=True, help="Wait for more when it is empty.")
@click.option("--subscription", "-s", metavar="NAME", help="For a stream or a log.")
@click.option("--reject", is_flag=True, help="Reject them, so that they are dead-lettered.")
def consume(
    api: Api,
    queue: str,
    count: int | None,
    everything: bool,
    follow: bool,
    subscription: str | None,
    reject: bool,
) -> None:
    """Take messages from a queue, and print each body on a line.

    They are acknowledged before they are printed. With --json, each line is a whole message.
    """
    wanted = count or (sys.maxsize if everything or follow else 1)
    request: Json = {"subscription": subscription}
    request["ackmode"] = "reject_requeue_false" if reject else "ack_requeue_false"
    taken = 0
    with progress_bar("Consuming", wanted > 1 and not sys.stdout.isatty()) as advance:
        while taken < wanted:
            # It starts slowly, so that little is lost if the reader has gone.
            request["count"] = min(wanted - taken, taken + 1, _FETCHED_AT_ONCE)
            messages = api.call("POST", api.at("queues", queue, "get"), request)
            for message in messages:
                if api.as_json:
                    click.echo(json.dumps(message))
                else:
                    _print_body(message)
                taken += 1
                advance("Consuming", taken, min(wanted, taken + message["message_count"]))
            if not messages:
                if not follow:
                    break
                time.sleep(_POLL_SECONDS)
    if not taken and not everything:
        raise Failure(Exit.NOT_FOUND, f"queue '{queue}' has no ready messages")


@click.command()
@remote
@named("topic", "topics", metavar="QUEUE")
@click.option("--count", "-n", type=click.IntRange(1, 1000), default=10, show_default=True)
@click.option("--subscription", "-s", metavar="NAME", help="What it will receive next.")
@click.option("--position", type=click.IntRange(min=0), metavar="N", help="Start here.")
@click.option("--time", "time_ms", type=time_ms, metavar="TIME", help="Or here.")
@click.option("--bodies", is_flag=True, help="Print whole bodies instead of a table.")
@filters
def peek(api: Api, topic: str, count: int, bodies: bool, **query: str | int | None) -> None:
    """Show a queue's messages without consuming them."""
    truncate = _WHOLE if bodies or api.as_json else 4 * _PREVIEW_CHARACTERS
    where, after = api.at("topics", topic, "browse"), None
    messages: list[Json] = []
    while len(messages) < count:
        page = api.get(where, count=count - len(messages), truncate=truncate, after=after, **query)
        messages += page["items"]
        if (after := page["next"]) is None:
            break
    if bodies and not api.as_json:
        for message in messages:
            _print_body(message)
        return
    columns: output.Columns = {
        "POSITION": lambda message: str(message["position"]),
        "TIME": lambda message: output.when(message["time_ms"]),
        **_MESSAGE_COLUMNS,
    }
    output.listing(api, messages, columns, f"no such messages in '{topic}'")


@click.command()
@remote
@named("queue", "topics")
@click.option("--count", "-n", type=_count, metavar="N", help="[default: all that are there now]")
@click.option("--to", metavar="QUEUE", help="[default: the queue in which each died]")
@filters
def replay(api: Api, queue: str, **wanted: str | int | None) -> None:
    """Move a dead-letter queue's messages back, to be tried again.

    Exits with status 7 if any had to stay.
    """
    with progress_bar("Replaying"):
        report = api.call("POST", api.at("queues", queue, "replay"), wanted)
    homes = ", ".join(f"{moved:,} to '{home}'" for home, moved in report["queues"].items())
    text = f"{output.counted(report['replayed'], 'message')} replayed{homes and f' ({homes})'}"
    output.done(api, f"{text}; {report['remaining']:,} left in '{queue}'", report)
    if kept := report["kept"]:
        reasons = "; ".join(f"{stayed:,} stayed: {reason}" for reason, stayed in kept.items())
        raise Failure(Exit.REFUSED, reasons)


@click.group(cls=Subject)
def delayed() -> None:
    """List, reschedule and cancel delayed messages."""


def _held_by(api: Api, exchange: str, limit: int) -> Iterable[Json]:
    after = None
    truncate = _WHOLE if api.as_json else 4 * _PREVIEW_CHARACTERS
    while True:
        where = api.at("exchanges", exchange, "delayed")
        page = api.get(where, after=after, limit=min(limit, 1000), truncate=truncate)
        yield from page["items"]
        if (after := page["next"]) is None:
            return


@delayed.command("list")
@remote
@named("exchange", "exchanges", required=False)
@click.option("--limit", type=click.IntRange(1, 1 << 31), default=100, show_default=True)
def list_delayed(api: Api, exchange: str | None, limit: int) -> None:
    """List the messages that one exchange delays, or any does, soonest first."""
    if exchange is None:
        names = [row["name"] for row in api.get(api.at("exchanges"), type="x-delayed-message")]
    else:
        names = [exchange]
    rows = [
        message | {"exchange": name}
        for name in names
        for message in itertools.islice(_held_by(api, name, limit), limit)
    ]
    rows.sort(key=lambda message: message["due_ms"])
    columns: output.Columns = {
        "EXCHANGE": "exchange",
        "ID": "id",
        "DUE": lambda message: output.when(message["due_ms"]),
        **_MESSAGE_COLUMNS,
    }
    output.listing(api, rows[:limit], columns, "no delayed messages")


@delayed.command()
@remote
@named("exchange", "exchanges")
@click.argument("id")
@click.option("--in", "delay", type=duration_ms, metavar="DURATION", help="From now; 0 is at once.")
@click.option("--at", "due", type=time_ms, metavar="TIME", help="Such as 2030-01-31T09:30.")
def reschedule(api: Api, exchange: str, id: str, delay: int | None, due: int | None) -> None:
    """Give a delayed message a new time, and with it a new id."""
    if (delay is None) == (due is None):
        raise click.UsageError("give either --in or --at")
    where = api.at("exchanges", exchange, "delayed", id)
    answer = api.call("PUT", where, {"delay_ms": delay, "due_ms": due})
    output.done(api, f"due {output.when(answer['due_ms'])}, with the id {answer['id']}", answer)


@delayed.command()
@remote
@named("exchange", "exchanges")
@click.argument("id")
def cancel(api: Api, exchange: str, id: str) -> None:
    """Discard a delayed message."""
    api.call("DELETE", api.at("exchanges", exchange, "delayed", id))
    output.done(api, f"delayed message {id} cancelled")
