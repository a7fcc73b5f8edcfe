"""Long loops in slices, so that a large answer does not hold up the gateway's messages."""

import asyncio
import heapq
import itertools
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any, TypeVar

T = TypeVar("T")


async def slices(items: Iterable[T], size: int = 1000) -> AsyncIterator[list[T]]:
    remaining = iter(items)
    while part := list(itertools.islice(remaining, size)):
        yield part
        if len(part) == size:
            await asyncio.sleep(0)


async def collect(items: Iterable[T]) -> list[T]:
    return [item async for part in slices(items) for item in part]


async def select(items: Iterable[T], wanted: Callable[[T], object]) -> list[T]:
    found: list[T] = []
    async for part in slices(items):
        found += filter(wanted, part)
    return found


async def sort(items: Iterable[T], key: Callable[[T], Any], reverse: bool = False) -> list[T]:
    runs = [sorted(part, key=key, reverse=reverse) async for part in slices(items, 4000)]
    return await collect(heapq.merge(*runs, key=key, reverse=reverse))


async def one_at_a_time(items: list[T]) -> AsyncIterator[T]:
    """Empties the list, so that each item is freed once it has been used."""
    items.reverse()
    while items:
        yield items.pop()
        await asyncio.sleep(0)


async def release(items: list[Any]) -> None:
    """Empties a list, since freeing all that it holds at once would be a long step too."""
    while items:
        del items[-4000:]
        await asyncio.sleep(0)
