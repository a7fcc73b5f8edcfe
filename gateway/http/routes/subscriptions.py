"""A topic's subscriptions, and reading messages without consuming them."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from keepwhile.actors.host.settings import MIB
from keepwhile.actors.link import commands
from keepwhile.actors.link.commands import UNLIMITED, Start
from keepwhile.actors.model.vocabulary import Refused
from keepwhile.gateway.http import bodies, pacing
from keepwhile.gateway.http.context import Context
from keepwhile.gateway.http.routes.topics import T, in_use, stats_of
from keepwhile.gateway.http.table import Answer, Json, bad_request, created, missing, route

S = T + "/subscriptions/{subscription}"

Number = Annotated[int, Meta(ge=0, le=1 << 62)]


class Place(Struct):
    position: Number | Literal["first", "last", "next"] | None = None
    time_ms: Number | None = None

    def start(self) -> Start | None:
        if self.time_ms is not None:
            if self.position is not None:
                raise bad_request("give 'position' or 'time_ms', not both")
            return Start("time", self.time_ms)
        if isinstance(self.position, int):
            return Start("position", self.position)
        return self.position and Start(self.position)


class SubscriptionBody(Place, forbid_unknown_fields=True):
    compacted: bool = False


class SeekBody(Place, forbid_unknown_fields=True):
    pass


class SkipBody(Struct, forbid_unknown_fields=True):
    count: Number | Literal["all"]


class PeekQuery(Struct):
    subscription: str | None = None
    position: Number | None = None
    time_ms: Number | None = None
    count: Annotated[int, Meta(ge=1, le=1000)] = 10
    truncate: Number = MIB


class Force(Struct):
    force: bool = False


@route("GET", T + "/peek")
async def peek(context: Context, vhost: str, name: str, query: PeekQuery) -> list[Json]:
    """Read a subscription's ready messages or, without one, the log. Changes nothing."""
    topic_id = context.topic(vhost, name, "read")[0]
    start = Place(query.position, query.time_ms).start()
    runs = await context.core.ask(commands.Peek(topic_id, query.subscription, start, query.count))
    rows = (
        {"position": run.position + index, "time_ms": run.time_ms}
        | bodies.to_json(messages, index, query.truncate)
        for run in runs
        for messages in [run.batch.unpack()]
        for index in range(len(messages))
    )
    return [row async for part in pacing.slices(rows, 100) for row in part][: query.count]


@route("GET", T + "/subscriptions")
async def list_subscriptions(context: Context, vhost: str, name: str) -> Any:
    """A topic's subscriptions, with their backlogs and consumers."""
    return (await stats_of(context, vhost, name)).subscriptions


@route("GET", S)
async def get_subscription(context: Context, vhost: str, name: str, subscription: str) -> Any:
    """One subscription."""
    for each in (await stats_of(context, vhost, name)).subscriptions:
        if each.name == subscription:
            return each
    raise missing(f"subscription '{subscription}' on topic '{name}'")


@route("PUT", S, 201, 204)
async def put_subscription(
    context: Context, vhost: str, name: str, subscription: str, body: SubscriptionBody
) -> Answer:
    """Create a durable subscription, by default at the first stored message."""
    topic_id = context.topic(vhost, name, "read")[0]
    subscribe = commands.Subscribe(topic_id, subscription, body.start() or Start(), body.compacted)
    return created(await context.core.ask(subscribe))


@route("DELETE", S, 204, 412)
async def delete_subscription(
    context: Context, vhost: str, name: str, subscription: str, query: Force
) -> None:
    """Delete a subscription. One with consumers needs `force`."""
    topic_id = context.topic(vhost, name, "read")[0]
    try:
        await context.core.ask(commands.Unsubscribe(topic_id, subscription, query.force))
    except Refused as refusal:
        raise in_use(refusal) from None


@route("POST", S + "/seek", 204)
async def seek(context: Context, vhost: str, name: str, subscription: str, body: SeekBody) -> None:
    """Move a subscription to a position or a time."""
    topic_id = context.topic(vhost, name, "read")[0]
    if (start := body.start()) is None:
        raise bad_request("give 'position' or 'time_ms'")
    await context.core.ask(commands.Seek(topic_id, subscription, start))


@route("POST", S + "/skip")
async def skip(context: Context, vhost: str, name: str, subscription: str, body: SkipBody) -> Json:
    """Acknowledge a subscription's next ready messages unseen."""
    topic_id = context.topic(vhost, name, "read")[0]
    count = UNLIMITED if body.count == "all" else body.count
    return {"skipped": await context.core.ask(commands.Skip(topic_id, subscription, count))}


@route("GET", S + "/peek")
async def peek_subscription(
    context: Context, vhost: str, name: str, subscription: str, query: PeekQuery
) -> list[Json]:
    """Read a subscription's ready messages. Changes nothing."""
    query.subscription = subscription
    return await peek(context, vhost, name, query)
