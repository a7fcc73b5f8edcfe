"""`keepwhile why` and `trace`: what became of messages, and of queues that went."""

from collections.abc import Callable

import click

from keepwhile.cli.admin import output, paths
from keepwhile.cli.admin.api import Api, Exit, Failure, Json, path
from keepwhile.cli.admin.filters import filters
from keepwhile.cli.admin.remote import Subject, duration_ms, remote

_DETAILS = {"maxlen": "the queue was full", "unavailable": "the queue was unavailable"}
_FILTERS = ("message_id", "correlation_id", "header", "routing_key")


def _messages(event: Json) -> str:
    if not event["count"]:
        return ""
    ids = [each["message_id"] for each in event["messages"] if each["message_id"]]
    if not ids:
        return output.counted(event["count"], "message")
    others = event["count"] - len(ids)
    return ", ".join(ids) + (f" and {others:,} more" if others else "")


def _detail(event: Json) -> str:
    detail: str = event["detail"]
    parts = [_DETAILS.get(detail, detail) if event["fate"] == "rejected" else detail]
    if event["subscription"] not in (None, "default"):
        parts.append(f"subscription '{event['subscription']}'")
    if client := event["client"]:
        how = "to" if event["fate"] == "delivered" else "from"
        parts.append(f"{how} {client['user']} ({client['protocol']}, {client['connection']})")
    return "; ".join(filter(None, [*parts, *map(paths.hop_text, event["path"])]))


def _subject(row: Json) -> str:
    return f"{row['kind']} {row['name'] or 'amq.default'}"


_COLUMNS: output.Columns = {
    "TIME": lambda event: output.when(event["time_ms"]),
    "FATE": "fate",
    "WHERE": _subject,
    "MESSAGES": _messages,
    "WHY": _detail,
}


def _tell_story(api: Api, query: Json) -> None:
    story = api.get(path("story"), vhost=api.vhost, **query)
    is_known = story["steps"] or story["now"]
    if api.as_json:
        output.print_json(story)
    elif is_known:
        if story["steps"]:
            output.table(story["steps"], _COLUMNS)
        output.say(story["summary"])
    for notice in () if api.as_json else story["notices"]:
        output.say(notice, err=True)
    if not is_known:
        raise Failure(Exit.NOT_FOUND, story["summary"])


def _list_failures(api: Api, query: Json) -> None:
    events = api.get(path("why"), vhost=api.vhost, **query)
    if api.as_json:
        output.print_json(events)
    elif events:
        output.table(events, _COLUMNS)
        for notice in api.get(path("rejections", "totals"), vhost=api.vhost)["notices"]:
            output.say(notice, err=True)
    if not events:
        raise Failure(Exit.NOT_FOUND, f"no such failure is remembered in vhost '{api.vhost}'")


@click.command()
@remote
@click.argument("sought", metavar="[MESSAGE_ID]", required=False)
@filters
@click.option("--queue", "-q", metavar="NAME", help="Only this queue, even if it has gone.")
@click.option("--exchange", "-e", metavar="NAME", help="Only failures at this exchange.")
@click.option("--fate", metavar="WORD", help="Such as unroutable, rejected, expired or deleted.")
@click.option("--limit", type=click.IntRange(1, 1000), default=50, show_default=True)
@click.option("--story", is_flag=True, help="With --json, the story instead of its failures.")
def why(api: Api, sought: str | None, story: bool, **query: str | int | None) -> None:
    """Tell where a message is, what became of it, or why a queue went.

    Without an id or a filter it lists recent failures, newest first. Exits with status 4 if there
    is nothing to tell.
    """
    query["message_id"] = sought or query["message_id"]
    has_story = any(map(query.get, _FILTERS)) and not (query["fate"] or query["exchange"])
    if story and not has_story:
        raise click.UsageError("--story needs an id or a filter, and no --fate or --exchange")
    if story or (has_story and not api.as_json):
        _tell_story(api, query)
    else:
        _list_failures(api, query)


@click.group(cls=Subject)
def trace() -> None:
    """Record every step of messages for a while, for `keepwhile why`."""


def _with_subject(command: Callable[..., None]) -> Callable[..., None]:
    queue = click.option("--queue", "-q", metavar="NAME", help="[default: the whole vhost]")
    return queue(click.option("--exchange", "-e", metavar="NAME")(command))


@trace.command("list")
@remote
def list_traces(api: Api) -> None:
    """List the traces that are on, or whose steps are still kept."""
    columns: output.Columns = {
        "SUBJECT": _subject,
        "STATE": lambda row: "on" if row["on"] else "ended",
        "FROM": lambda row: output.when(row["started_ms"]),
        "UNTIL": lambda row: output.when(row["until_ms"]),
        "USER": "user",
    }
    output.listing(api, api.get(api.at("traces")), columns, "no traces")


@trace.command()
@remote
@_with_subject
@click.option("--for", "duration", type=duration_ms, default="10m", metavar="DURATION")
@click.option("--mib", type=click.IntRange(1, 16), default=4, help="How much it keeps.")
def start(api: Api, duration: int, mib: int, **subject: str | None) -> None:
    """Switch a trace on, by default for ten minutes."""
    limits = {"seconds": duration / 1000, "bytes_max": mib << 20}
    row = api.call("POST", api.at("traces", "start"), subject | limits)
    output.done(api, f"tracing {_subject(row)} until {output.when(row['until_ms'])}", row)


@trace.command()
@remote
@_with_subject
def stop(api: Api, **subject: str | None) -> None:
    """Switch a trace off. What it has recorded stays."""
    row = api.call("POST", api.at("traces", "stop"), subject)
    output.done(api, f"the trace of {_subject(row)} has ended", row)
