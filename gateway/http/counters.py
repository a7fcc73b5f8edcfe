"""Topics' counts and rates, as the stores report them."""

import asyncio
from collections.abc import Callable

from keepwhile.actors.model.records import Topic
from keepwhile.actors.model.reports import Counts, TopicRow
from keepwhile.actors.model.vocabulary import TopicState, not_found
from keepwhile.gateway.http.context import Context
from keepwhile.gateway.http.listing import Render
from keepwhile.gateway.http.table import Json

_FIRST_RATE_SECONDS = 0.1
_BUSY_MS = 1000
_IDLE_MS = 5000


def counters(*counts: Counts) -> dict[str, int]:
    return {
        "publish": sum(each.published for each in counts),
        "publish_bytes": sum(each.published_bytes for each in counts),
        "deliver_get": sum(each.delivered for each in counts),
        "redeliver": sum(each.redelivered for each in counts),
        "ack": sum(each.acknowledged for each in counts),
    }


def totals(ready: int, unacknowledged: int) -> dict[str, int]:
    return {
        "messages": ready + unacknowledged,
        "messages_ready": ready,
        "messages_unacknowledged": unacknowledged,
    }


def _at_rest(values: dict[str, int]) -> Json:
    return values | {f"{name}_details": {"rate": 0.0} for name in values}


_UNUSED_STATS = _at_rest(counters())
_EMPTY = _at_rest(totals(0, 0))


def activity(context: Context, row: TopicRow) -> Json:
    used = row.counts.published or row.counts.delivered or row.counts.acknowledged
    stats = context.rates.detailed(row.id, counters(row.counts)) if used else _UNUSED_STATS
    is_draining = row.consumers and (row.ready or row.unacknowledged)
    if used and not is_draining and context.core.clock.now_ms() - row.idle_since_ms > _IDLE_MS:
        # An average since the last reading would show traffic that ended long ago.
        stats = _at_rest(counters(row.counts))
    depth = totals(row.ready, row.unacknowledged)
    changing = used or depth["messages"]
    return {
        **(context.rates.detailed((row.id, "depth"), depth, may_fall=True) if changing else _EMPTY),
        "message_bytes": row.ready_bytes + row.unacknowledged_bytes,
        "message_bytes_ready": row.ready_bytes,
        "message_bytes_unacknowledged": row.unacknowledged_bytes,
        "consumers": row.consumers,
        "message_stats": stats,
    }


async def describe(context: Context, topics: list[Topic]) -> list[tuple[Topic, TopicRow]]:
    """Keeps the order, and leaves out the topics that have gone."""
    ids = [context.replica.id_at(*topic.path) for topic in topics]
    rows = {row.id: row for row in await context.core.describe([each for each in ids if each])}
    return [
        (topic, row)
        for topic, topic_id in zip(topics, ids, strict=True)
        if (row := rows.get(topic_id)) and row.state is not TopicState.DELETING
    ]


def rendered(context: Context, row_of: Callable[[Context, Topic, TopicRow], Json]) -> Render[Topic]:
    async def render(page: list[Topic]) -> list[Json]:
        return [row_of(context, *each) for each in await describe(context, page)]

    return render


def _depth(_context: Context, topic: Topic, row: TopicRow) -> Json:
    return totals(row.ready, row.unacknowledged) | {"name": topic.name, "consumers": row.consumers}


def sort_keys(context: Context, field: str) -> Render[Topic] | None:
    """The usual sorts need none of a row's other fields."""
    return rendered(context, _depth) if field in (*totals(0, 0), "consumers") else None


async def describe_one(context: Context, topic: Topic) -> TopicRow:
    found = await describe(context, [topic])
    if found and _needs_first_reading(context, row := found[0][1]):
        activity(context, row)
        await asyncio.sleep(_FIRST_RATE_SECONDS)
        found = await describe(context, [topic])
    if not found:
        raise not_found("queue", topic.name, topic.vhost)
    return found[0][1]


def _needs_first_reading(context: Context, row: TopicRow) -> bool:
    """A rate takes two readings, and 0 would be a wrong answer for a busy topic."""
    busy = context.core.clock.now_ms() - row.idle_since_ms < _BUSY_MS
    return busy and row.counts.published > 0 and not context.rates.watches(row.id)
