"""The one way in which a bridge moves messages: send, wait for the confirm, acknowledge."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from keepwhile.gateway.bridges.ends import (
    BATCH_MESSAGES_MAX,
    CONNECT_SECONDS,
    Broken,
    End,
    Parcel,
    QueueEnd,
    cannot_pass,
)
from keepwhile.gateway.bridges.runner import Runner
from keepwhile.gateway.bridges.uris import Uri
from keepwhile.gateway.core.core import Core
from keepwhile.gateway.core.turns import quietly

E = TypeVar("E", bound=End)

# Changes a parcel for its destination. False means that it has been there, and must not go again.
Convert = Callable[[Parcel], bool]

_RECOVERED_SECONDS = 0.5
_LAST_BATCH_SECONDS = 5
_LAG_SECONDS = 1


class Identity(NamedTuple):
    vhost: str
    kind: str
    name: str


class Bridge(Runner):
    """Each attempt opens its ends afresh. No message is acknowledged before it is confirmed."""

    def __init__(self, core: Core, identity: Identity, backoff_seconds_max: float) -> None:
        vhost, kind, name = self.identity = identity
        super().__init__(core, f"run {kind} '{name}' in vhost '{vhost}'", backoff_seconds_max)
        self._failure: asyncio.Future[None] = core.loop.create_future()
        self._ends: list[End] = []
        self._reading: tuple[QueueEnd, str] | None = None  # The queue whose backlog is the lag.
        self._attempts = 0
        self._moved = 0
        self._looped = 0
        # By source, what has been taken from its inbox: not yet converted, and not yet confirmed.
        self._in_hand: dict[End, tuple[deque[Parcel], list[Parcel]]] = {}

    async def report(self) -> dict[str, Any]:
        lag = None
        if self._reading is not None:
            asked = quietly(self._core.spawn(self._reading[0].backlog(self._reading[1])))
            if (await asyncio.wait([asked], timeout=_LAG_SECONDS))[0] and not asked.exception():
                lag = asked.result()
            asked.cancel()
        pending = sum(
            len(end.inbox) + sum(map(len, self._in_hand.get(end, ()))) for end in self._ends
        )
        counts = {"moved": self._moved, "looped": self._looped, "pending": pending, "lag": lag}
        return self.health() | counts

    async def _work(self) -> None:
        raise NotImplementedError

    async def _attempt(self) -> None:
        self._failure = quietly(self._core.loop.create_future())
        try:
            await self._until(self._failure, self._work())
        finally:
            self._attempts += 1
            self._reading = None
            self._in_hand.clear()
            while self._ends:
                self._ends.pop().close()

    def _in_turn(self, uris: list[Uri]) -> Uri:
        return uris[self._attempts % len(uris)]

    async def _open(self, end: E, uri: Uri) -> E:
        self._ends.append(end)
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                await end.open()
        except TimeoutError:
            raise Broken(f"{uri.shown} does not answer") from None
        return end

    async def _pump(self, source: End, destination: End, convert: Convert) -> None:
        await self._begin(source)
        while True:
            await self._move_batch(source, destination, convert)

    async def _begin(self, source: End) -> None:
        self._connected()
        if self._state == "retrying" and not await source.wait(_RECOVERED_SECONDS):
            self._succeeded()

    async def _move_batch(
        self, source: End, destination: End, convert: Convert, count_max: int = BATCH_MESSAGES_MAX
    ) -> None:
        """A message that cannot pass is held. Returning it could use up its delivery limit."""
        await source.wait()
        taken = deque(source.take(count_max))
        batch: list[Parcel] = []
        self._in_hand[source] = taken, batch
        while taken or batch:
            problem = self._convert_into(batch, taken, source, convert)
            count = len(batch)
            if batch:
                refused = await self._to_the_end(self._hand_over(source, destination, batch))
                batch[:] = [parcel for parcel in batch if parcel in refused]
                problem = refused[batch[0]] if batch else problem
            if problem is not None:
                await self._held_up(problem, len(batch) < count)
        self._succeeded()

    def _convert_into(
        self, batch: list[Parcel], taken: deque[Parcel], source: End, convert: Convert
    ) -> str | None:
        """Stops at a message that cannot be converted, and returns why."""
        while taken:
            parcel = replace(taken[0])
            try:
                goes = convert(parcel)
            except Exception as error:
                return cannot_pass(error)
            taken.popleft()
            if goes:
                batch.append(parcel)
            else:
                self._looped += 1
                source.acknowledge([parcel])
        return None

    async def _hand_over(
        self, source: End, destination: End, batch: list[Parcel]
    ) -> dict[Parcel, str]:
        refused = await destination.send(batch)
        source.acknowledge(parcel for parcel in batch if parcel not in refused)
        self._moved += len(batch) - len(refused)
        return refused

    async def _to_the_end(self, work: Awaitable[dict[Parcel, str]]) -> dict[Parcel, str]:
        """A bridge that is stopped finishes its batch, which would otherwise arrive twice."""
        task = quietly(self._core.spawn(work))
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            ends: list[asyncio.Future[Any]] = [task, self._failure]
            first = asyncio.FIRST_COMPLETED
            await asyncio.wait(ends, timeout=_LAST_BATCH_SECONDS, return_when=first)
            raise
        finally:
            task.cancel()
