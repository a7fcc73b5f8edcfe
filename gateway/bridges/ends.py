"""The two ends of a bridge, and what passes between them."""

import asyncio
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from keepwhile.actors.model.messages import Facts

# One batch is on its way at a time.
BATCH_MESSAGES_MAX = 1000
BATCH_BYTES_MAX = 2 * 1024 * 1024
CONNECT_SECONDS = 30

Table = dict[str, Any]


class Broken(Exception):
    """An attempt cannot go on. The text is shown, so it never holds a password."""


def cannot_pass(error: Exception) -> str:
    return f"a message cannot pass: {str(error) or type(error).__name__}"


@dataclass(slots=True, eq=False)
class Parcel:
    """One message, in the encoding of its bridge's protocol."""

    route: bytes
    properties: bytes
    body: bytes
    tag: int  # What its source knows it by.
    redelivered: bool = False
    queues: tuple[str, ...] = ()  # If any are named, it goes to just these.
    facts: Facts | None = None  # For a local queue, in place of what its properties say.


class End:
    """A connection to a broker, for one attempt.

    That broker keeps each message in `inbox` until it is acknowledged, and takes it back if the
    end closes first. Once the end is of no more use, `failed` has the reason.
    """

    def __init__(self, failed: "asyncio.Future[None]") -> None:
        self.inbox: deque[Parcel] = deque()
        self._failed = failed
        self._arrived = asyncio.Event()

    async def open(self) -> None:
        raise NotImplementedError

    async def send(self, parcels: list[Parcel]) -> dict[Parcel, str]:
        """Returns once each is confirmed or refused, with those that were refused and why."""
        raise NotImplementedError

    def acknowledge(self, parcels: Iterable[Parcel]) -> None:
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError

    async def wait(self, seconds: float | None = None) -> bool:
        """Returns whether the inbox has anything, now or within this time."""
        if not self.inbox:
            self._arrived.clear()
            try:
                async with asyncio.timeout(seconds):
                    await self._arrived.wait()
            except TimeoutError:
                pass
        return bool(self.inbox)

    def take(self, count_max: int) -> list[Parcel]:
        batch: list[Parcel] = []
        room = BATCH_BYTES_MAX
        while self.inbox and room > 0 and len(batch) < min(count_max, BATCH_MESSAGES_MAX):
            batch.append(self.inbox.popleft())
            room -= len(batch[-1].body)
        return batch

    def _received(self, parcel: Parcel) -> None:
        self.inbox.append(parcel)
        self._arrived.set()

    def _fail(self, text: str) -> None:
        if not self._failed.done():
            self._failed.set_exception(Broken(text))


class QueueEnd(End):
    """An end at a broker that has queues and exchanges."""

    async def backlog(self, queue: str) -> int | None:
        """How many messages are ready in a queue, or None if there is no such queue."""
        raise NotImplementedError

    async def declare_queue(self, queue: str, arguments: Table) -> None:
        raise NotImplementedError

    async def own_queue(self) -> str:
        """Makes a queue that only this bridge reads, and returns its name."""
        raise NotImplementedError

    async def subscribe(self, queue: str, exchange: str, keys: list[str], arguments: Table) -> None:
        """Binds the bridge's own queue with just these keys."""
        raise NotImplementedError

    async def consume(self, queue: str, prefetch: int, arguments: Table) -> None:
        raise NotImplementedError
