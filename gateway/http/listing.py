"""Filtering, sorting and paging, the same for every list. Only the page gets its details."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from operator import itemgetter
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from keepwhile.actors.model.patterns import Pattern
from keepwhile.gateway.http import pacing
from keepwhile.gateway.http.table import Json, Text

T = TypeVar("T")
Render = Callable[[list[T]], Awaitable[list[Json]]]

_RENDERED_AT_ONCE = 250
_SEARCH_SECONDS_AT_ONCE = 0.002


class Listing(Struct):
    page: Annotated[int, Meta(ge=1)] | None = None
    page_size: Annotated[int, Meta(ge=1, le=1000)] = 100
    name: Annotated[str, Meta(max_length=1000)] = ""
    use_regex: bool = False
    sort: str = ""
    sort_reverse: bool = False
    columns: str = ""


async def listed(
    query: Listing,
    items: list[T],
    name_of: Callable[[T], str],
    render: Render[T],
    by_name: bool = False,
    render_keys: Render[T] | None = None,
) -> Any:
    """Returns a plain list or, if the query names a page, RabbitMQ's envelope.

    `items` are in their usual order, and `by_name` says whether that is the order of their names.
    `render_keys` is a cheaper `render`, whose rows have only the name and the field to sort by.
    """
    total = len(items)
    if query.name:
        items = await _filtered(query, items, name_of)
    if query.sort == "name" and not by_name:
        items = await pacing.sort(items, name_of, query.sort_reverse)
    elif query.sort not in ("", "name"):
        items = await _sorted_by_field(query, items, name_of, render_keys or render)
    elif query.sort_reverse:
        items = items[::-1]
    if query.page is None:
        return await _whole(query, items, render)
    first = (query.page - 1) * query.page_size
    wanted = items[first : first + query.page_size]
    page = [row async for rows in _rendered(query, wanted, render) for row in rows]
    return {
        "items": page,
        "item_count": len(page),
        "filtered_count": len(items),
        "total_count": total,
        "page": query.page,
        "page_size": query.page_size,
        "page_count": -(-len(items) // query.page_size),
    }


def each(row_of: Callable[[T], Json | None]) -> Render[T]:
    """Renders items that need no question to another process. One without a row is left out."""

    async def render(part: list[T]) -> list[Json]:
        return [row for item in part if (row := row_of(item))]

    return render


async def listed_rows(query: Listing, rows: list[Json], name_field: str = "name") -> Any:
    return await listed(query, rows, itemgetter(name_field), each(dict))


async def _filtered(query: Listing, items: list[T], name_of: Callable[[T], str]) -> list[T]:
    if not query.use_regex:
        wanted = query.name.lower()
        return await pacing.select(items, lambda item: wanted in name_of(item).lower())
    pattern = Pattern(query.name, "regular expression", ignore_case=True)
    found: list[T] = []
    resumed = time.monotonic()
    for item in items:
        if pattern.matches(name_of(item)):
            found.append(item)
        # One search may cost a thousand times as much as another, so slices go by time.
        if time.monotonic() - resumed > _SEARCH_SECONDS_AT_ONCE:
            await asyncio.sleep(0)
            resumed = time.monotonic()
    return found


async def _sorted_by_field(
    query: Listing, items: list[T], name_of: Callable[[T], str], render: Render[T]
) -> list[T]:
    keyed: list[tuple[tuple[int, Any], T]] = []
    async for part in pacing.slices(items, _RENDERED_AT_ONCE):
        rows = await render(part)
        if len(rows) != len(part):  # Some went meanwhile.
            by_name = {row["name"]: row for row in rows}
            rows = [by_name.get(name_of(item), {}) for item in part]
        keys = (_sort_key(_field(row, query.sort)) for row in rows)
        keyed += zip(keys, part, strict=True)
    keyed = await pacing.sort(keyed, itemgetter(0), query.sort_reverse)
    ordered = await pacing.collect(map(itemgetter(1), keyed))
    await pacing.release(keyed)
    return ordered


def _field(row: Any, dotted: str) -> Any:
    for name in dotted.split("."):
        row = row.get(name) if isinstance(row, dict) else None
    return row


def _sort_key(value: Any) -> tuple[int, Any]:
    if value is None:
        return (0, 0)
    return (1, value) if isinstance(value, int | float) else (2, str(value))


async def _rendered(query: Listing, items: list[T], render: Render[T]) -> AsyncIterator[list[Any]]:
    columns = [column.strip().split(".") for column in query.columns.split(",") if column]
    async for part in pacing.slices(items, _RENDERED_AT_ONCE):
        yield [_narrowed(row, columns) for row in await render(part)]


async def _whole(query: Listing, items: list[T], render: Render[T]) -> Text:
    parts: list[bytes] = []
    async for rows in _rendered(query, items, render):
        if rows:
            parts.append((b"," if parts else b"") + msgspec.json.encode(rows)[1:-1])
    return Text("application/json", [b"[", *parts, b"]"])


def _narrowed(value: Any, columns: list[list[str]]) -> Any:
    if not columns or [] in columns or not isinstance(value, dict):
        return value
    inner = {name: [rest for first, *rest in columns if first == name] for name in value}
    return {name: _narrowed(value[name], rest) for name, rest in inner.items() if rest}
