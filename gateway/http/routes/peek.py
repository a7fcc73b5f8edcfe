"""Reading a topic's messages without consuming them."""

from typing import Annotated

from msgspec import Meta

from keepwhile.actors.host.settings import MIB
from keepwhile.actors.link.commands import Peek
from keepwhile.gateway.http import bodies, pacing
from keepwhile.gateway.http.context import Context
from keepwhile.gateway.http.filters import Filter, Sought
from keepwhile.gateway.http.routes.subscriptions import Number, Place, S
from keepwhile.gateway.http.routes.topics import T
from keepwhile.gateway.http.table import Json, route

_SHOWN_BYTES_MAX = 64 * MIB
_SEARCHED_AT_ONCE = 2000
# A page of a search ends here even if it is empty, so that each request is short.
_EXAMINED_PER_PAGE = 50_000
_EXAMINED_BYTES_PER_PAGE = 128 * MIB


class PeekQuery(Filter):
    subscription: str | None = None
    position: Number | None = None
    time_ms: Number | None = None
    after: Number | None = None
    count: Annotated[int, Meta(ge=1, le=1000)] = 10
    truncate: Number = MIB


class _Page:
    """It grows, one answer of the store at a time, until it is `finished`."""

    def __init__(self, context: Context, topic_id: int, query: PeekQuery) -> None:
        self._core = context.core
        self._topic_id = topic_id
        self._query = query
        self._sought = Sought(query)
        self._start = Place(query.position, query.time_ms).start()
        self._shown_bytes = 0
        self.rows: list[Json] = []
        self.after = query.after  # The last position that has been dealt with.
        self.examined = self.examined_bytes = 0
        self.at_end = self._full = False

    @property
    def finished(self) -> bool:
        return self.at_end or self._full

    async def grow(self) -> None:
        query = self._query
        # One more than fits tells whether there is a next page.
        count = _SEARCHED_AT_ONCE if self._sought else query.count - len(self.rows) + 1
        runs = await self._core.ask(
            Peek(self._topic_id, query.subscription, self._start, count, self.after)
        )
        self.at_end = not runs
        for run in runs:
            messages = run.batch.unpack()
            async for indexes in pacing.slices(self._sought.among(messages), 100):
                for index in indexes:
                    if len(self.rows) == query.count or self._shown_bytes > _SHOWN_BYTES_MAX:
                        self._full = True
                        self.examined += index
                        return
                    self.after = run.position + index
                    row = bodies.to_json(messages, index, query.truncate)
                    self.rows.append({"position": self.after, "time_ms": run.time_ms} | row)
                    self._shown_bytes += len(row["payload"]) + len(messages.properties[index])
            self.after = run.position + len(messages) - 1
            self.examined += len(messages)
            self.examined_bytes += run.batch.weight


@route("GET", T + "/peek")
async def peek(context: Context, vhost: str, name: str, query: PeekQuery) -> list[Json]:
    """Read a subscription's ready messages or, without one, the log. Changes nothing."""
    page = _Page(context, context.topic(vhost, name, "read")[0], query)
    while not page.finished and len(page.rows) < query.count:
        await page.grow()
    return page.rows


@route("GET", S + "/peek")
async def peek_subscription(
    context: Context, vhost: str, name: str, subscription: str, query: PeekQuery
) -> list[Json]:
    """Read a subscription's ready messages. Changes nothing."""
    query.subscription = subscription
    return await peek(context, vhost, name, query)


@route("GET", T + "/browse")
async def browse(context: Context, vhost: str, name: str, query: PeekQuery) -> Json:
    """A page of what `peek` reads. Pass `next` as `after` until it is null."""
    page = _Page(context, context.topic(vhost, name, "read")[0], query)
    while not page.finished:
        await page.grow()
        if page.examined >= _EXAMINED_PER_PAGE or page.examined_bytes >= _EXAMINED_BYTES_PER_PAGE:
            break
    following = None if page.at_end else str(page.after)
    return {"items": page.rows, "next": following, "examined": page.examined}
