"""A topic's subscriptions."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from keepwhile.actors.link import commands
from keepwhile.actors.link.commands import UNLIMITED, Start
from keepwhile.actors.model.vocabulary import Refused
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


class Force(Struct):
    force: bool = False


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
