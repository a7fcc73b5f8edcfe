"""`keepwhile queues` and `keepwhile subscriptions`."""

from collections.abc import Callable
from typing import Any

import click

from keepwhile.cli.admin import output
from keepwhile.cli.admin.api import Api, Json
from keepwhile.cli.admin.deleting import delete_command
from keepwhile.cli.admin.remote import Subject, duration_ms, named, pair, pairs, remote, time_ms
from keepwhile.cli.progress import progress_bar

_PAGE_SIZE = 1000
_STATES = ("ACTIVE", "FENCED", "CLOSING")
_COLUMNS = {
    "NAME": "name",
    "TYPE": "type",
    "STATE": "state",
    "READY": "messages_ready",
    "UNACKED": "messages_unacknowledged",
    "CONSUMERS": "consumers",
}
_SUBSCRIPTION_COLUMNS: output.Columns = {
    "SUBSCRIPTION": "name",
    "TYPE": "type",
    "READY": "ready",
    "UNACKED": "unacknowledged",
    "BYTES": "backlog_bytes",
    "CONSUMERS": "consumers",
    "OLDEST": lambda row: output.when(row["oldest_ms"]),
}
_topic = named("topic", "topics", metavar="QUEUE")


@click.group(cls=Subject)
def topics() -> None:
    """List and operate queues, streams and logs."""


topics.add_command(delete_command("queue"))


@topics.command("list")
@remote
@click.option("--name", metavar="TEXT", help="Only names that contain this.")
@click.option("--state", type=click.Choice(_STATES, case_sensitive=False))
@click.option("--largest", is_flag=True, help="Sort by backlog instead of by name.")
@click.option("--limit", type=click.IntRange(min=1), metavar="N", help="Only the first N.")
def list_topics(
    api: Api, name: str | None, state: str | None, largest: bool, limit: int | None
) -> None:
    """List queues, with their state and backlog."""
    query: Json = {"name": name, "state": state, "page_size": min(limit or _PAGE_SIZE, _PAGE_SIZE)}
    # The broker sorts all queues again for each page, so only a single page is left to it.
    one_page = limit is not None and limit <= _PAGE_SIZE
    if largest and one_page:
        query |= {"sort": "messages", "sort_reverse": True}
    first = api.get(api.at("topics"), page=1, **query)
    rows, pages = first["items"], 1 if one_page else first["page_count"]
    with progress_bar("Listing", pages > 1) as advance:
        for page in range(2, pages + 1):
            if limit and not largest and len(rows) >= limit:
                break
            advance("Listing", len(rows), first["filtered_count"])
            rows += api.get(api.at("topics"), page=page, **query)["items"]
    if largest:
        rows.sort(key=lambda row: -row["messages"])
    output.listing(api, rows[:limit], _COLUMNS, f"no such queues in vhost '{api.vhost}'")


@topics.command()
@remote
@_topic
def show(api: Api, topic: str) -> None:
    """Show a queue's state, counts, policy and subscriptions."""
    row = api.get(api.at("topics", topic))
    if row["state"] == "ACTIVE":
        row |= api.get(api.at("topics", topic, "stats"))
    if api.as_json:
        output.print_json(row)
        return
    fields = ("name", "type", "state", "cause", "owner", "epoch", "durable", "arguments", "policy")
    counts = ("consumers", "stored", "stored_bytes", "throttle", "rejections", "discards")
    output.facts(
        {field: row.get(field) for field in fields}
        | {"ready": row["messages_ready"], "unacknowledged": row["messages_unacknowledged"]}
        | {field.replace("_", " "): row.get(field) for field in counts}
    )
    if row.get("subscriptions"):
        click.echo()
        output.table(row["subscriptions"], _SUBSCRIPTION_COLUMNS)


@topics.command()
@remote
@click.argument("topic", metavar="QUEUE")
@click.option("--type", "kind", type=click.Choice(["classic", "quorum", "stream", "log"]))
@click.option("--transient", is_flag=True, help="It goes when the broker restarts.")
@click.option("--auto-delete", is_flag=True, help="It goes with its last consumer.")
@pairs("--argument", "-a", "arguments", help="Such as x-max-length=1000.")
def create(
    api: Api, topic: str, kind: str | None, transient: bool, auto_delete: bool, arguments: Json
) -> None:
    """Create a queue, a stream or a log."""
    # The policy's module is slow to import, and the other commands do without it.
    from keepwhile.actors.model.arguments import spelling_warnings

    for warning in spelling_warnings(arguments):
        output.say(f"warning: {warning}", err=True)
    body = {"type": kind, "durable": not transient, "auto_delete": auto_delete}
    is_new = api.put(api.at("topics", topic), body | {"arguments": arguments})
    output.saved(api, f"queue '{topic}'", is_new, "exists already")


@topics.command()
@remote
@_topic
def purge(api: Api, topic: str) -> None:
    """Discard a queue's ready messages."""
    api.call("DELETE", api.at("queues", topic, "contents"))
    output.done(api, f"queue '{topic}' purged")


@topics.command()
@remote
@_topic
@click.option("--reason", default="", help="Shown as the cause of its state.")
def fence(api: Api, topic: str, reason: str) -> None:
    """Reject publishes and stop jobs, until `unfence`."""
    api.call("POST", api.at("topics", topic, "fence"), {"reason": reason})
    output.done(api, f"queue '{topic}' fenced")


@topics.command()
@remote
@_topic
def unfence(api: Api, topic: str) -> None:
    """Lift an operator's fence."""
    api.call("POST", api.at("topics", topic, "unfence"))
    output.done(api, f"queue '{topic}' unfenced")


@topics.command()
@remote
@_topic
@click.option("--drain", type=duration_ms, metavar="DURATION", help="Wait for acknowledgements.")
def unload(api: Api, topic: str, drain: int | None) -> None:
    """Close a queue, which then opens under a new epoch."""
    body = {"drain_seconds": (drain or 0) / 1000}
    answer = api.call("POST", api.at("topics", topic, "unload"), body)
    output.done(api, f"queue '{topic}' is closing", answer)


@topics.command()
@remote
@_topic
@click.option("--to", default="", metavar="STORE", help="[default: the least busy]")
def transfer(api: Api, topic: str, to: str) -> None:
    """Move a queue, with the rest of its bundle, to another store."""
    answer = api.call("POST", api.at("topics", topic, "transfer"), {"to": to})
    output.done(api, f"queue '{topic}' is moving to {answer['to']}", answer)


@topics.command()
@remote
@_topic
def compact(api: Api, topic: str) -> None:
    """Keep only the newest message of each key."""
    with progress_bar("Compacting"):
        answer = api.call("POST", api.at("topics", topic, "compact"))
    output.done(api, f"queue '{topic}' compacted", answer)


@topics.command()
@remote
@_topic
@click.argument("values", nargs=-1, type=pair, metavar="[KEY=VALUE]...")
@click.option("--unset", multiple=True, metavar="KEY", help="Remove a key.")
@click.option("--applied", is_flag=True, help="Show every value in force, wherever it is set.")
def policy(
    api: Api, topic: str, values: tuple[tuple[str, Any], ...], unset: tuple[str, ...], applied: bool
) -> None:
    """Show a queue's own policy, after setting any keys given."""
    where = api.at("topics", topic, "policy")
    if values or unset:
        merged = api.get(where) | dict(values)
        api.put(where, {key: value for key, value in merged.items() if key not in unset})
    shown = api.get(where, applied=applied)
    if api.as_json:
        output.print_json(shown)
    elif shown:
        output.facts(shown)
    else:
        output.say(f"queue '{topic}' has no policy of its own; try --applied", err=True)


@click.group()
def subscriptions() -> None:
    """List, create and move a queue's subscriptions."""


def _subscription(command: Callable[..., None]) -> Callable[..., None]:
    return _topic(click.argument("name")(command))


def _place(command: Callable[..., None]) -> Callable[..., None]:
    position = click.option("--position", metavar="N", help="A number, first, last or next.")
    time = click.option("--time", type=time_ms, metavar="TIME", help="Such as 2030-01-31T09:30.")
    return position(time(command))


def _place_body(position: str | None, time: int | None) -> Json:
    number = position and position.isascii() and position.isdigit() and len(position) < 20
    return {"position": int(position) if position and number else position, "time_ms": time}


@subscriptions.command("list")
@remote
@_topic
def list_subscriptions(api: Api, topic: str) -> None:
    """List a queue's subscriptions."""
    rows = api.get(api.at("topics", topic, "subscriptions"))
    output.listing(api, rows, _SUBSCRIPTION_COLUMNS, f"queue '{topic}' has no subscriptions")


@subscriptions.command("create")
@remote
@_subscription
@_place
@click.option("--compacted", is_flag=True, help="Read only the newest message of each key.")
def subscribe(
    api: Api, topic: str, name: str, position: str | None, time: int | None, compacted: bool
) -> None:
    """Create a subscription, by default at the first stored message."""
    body = _place_body(position, time) | {"compacted": compacted}
    is_new = api.put(api.at("topics", topic, "subscriptions", name), body)
    output.saved(api, f"subscription '{name}'", is_new, "exists already")


@subscriptions.command("delete")
@remote
@_subscription
@click.option("--force", is_flag=True, help="Even if it has consumers.")
def unsubscribe(api: Api, topic: str, name: str, force: bool) -> None:
    """Delete a subscription."""
    api.call("DELETE", api.at("topics", topic, "subscriptions", name), force=force)
    output.done(api, f"subscription '{name}' deleted")


@subscriptions.command()
@remote
@_subscription
@_place
def seek(api: Api, topic: str, name: str, position: str | None, time: int | None) -> None:
    """Move a subscription to a position or a time."""
    if (position is None) == (time is None):
        raise click.UsageError("give either --position or --time")
    where = api.at("topics", topic, "subscriptions", name, "seek")
    api.call("POST", where, _place_body(position, time))
    output.done(api, f"subscription '{name}' moved")


@subscriptions.command()
@remote
@_subscription
@click.option("--count", "-n", type=click.IntRange(min=1), metavar="N")
@click.option("--all", "everything", is_flag=True, help="All that are ready.")
def skip(api: Api, topic: str, name: str, count: int | None, everything: bool) -> None:
    """Acknowledge a subscription's next messages unseen."""
    if everything == (count is not None):
        raise click.UsageError("give either --count or --all")
    where = api.at("topics", topic, "subscriptions", name, "skip")
    answer = api.call("POST", where, {"count": count or "all"})
    output.done(api, f"{output.counted(answer['skipped'], 'message')} skipped", answer)
