"""Drives an engine on an event loop: connects, reconnects, and turns answers into futures."""

import asyncio
import random
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import msgspec

from keepwhile.actors.link.curve import KeyPair
from keepwhile.actors.model import native
from keepwhile.client.engine import Call, ConnectionLost, Engine, State
from keepwhile.client.messages import Inbox
from keepwhile.client.wire import Wire

R = TypeVar("R")

_TICK_SECONDS = 0.25
_CONNECT_SECONDS = 10.0
_CLOSE_SECONDS = 10.0
_BACKOFF_SECONDS_MIN, _BACKOFF_SECONDS_MAX = 0.05, 2.0


def resolve(future: "asyncio.Future[Any]", answer: Any) -> None:
    if future.done():
        return
    if isinstance(answer, Exception):
        future.set_exception(answer)
    else:
        future.set_result(answer)


class Link:
    """Use it on the loop on which it was made, except for `settled`."""

    def __init__(
        self, engine: Engine, curve: tuple[KeyPair, str] | None, timeout: float | None
    ) -> None:
        self.engine = engine
        self.loop = asyncio.get_running_loop()
        self.timeout = timeout
        self._curve = curve
        self._wire: Wire | None = None
        self._backoff = _BACKOFF_SECONDS_MIN
        self._first_up: asyncio.Future[None] = self.loop.create_future()
        self._dial_timer: asyncio.Handle = self.loop.call_soon(self._dial)
        self._tick_timer = self.loop.call_later(_TICK_SECONDS, self._tick)
        self._give_up_at = self.loop.time() + _CONNECT_SECONDS
        engine.on_up = self._up

    async def connected(self) -> None:
        if not self._first_up.done():
            await asyncio.wait([self._first_up])
        if self.engine.error is not None:
            raise self.engine.error

    def _dial(self) -> None:
        engine = self.engine
        try:
            self._wire = Wire(engine.address, self._curve, self._receive, self._lose)
        except ConnectionLost as error:
            engine.opened(lambda frame: None, self.loop.time())
            self._lose(error)
        else:
            engine.opened(self._wire.send, self.loop.time())
            self._follow_engine()

    def _up(self) -> None:
        self._backoff = _BACKOFF_SECONDS_MIN
        resolve(self._first_up, None)

    def _receive(self, frame: bytes) -> None:
        try:
            self.engine.receive(frame, self.loop.time())
        except (msgspec.DecodeError, UnicodeError) as error:
            text = f"{self.engine.address} does not speak Keepwhile's protocol: {error}"
            self.engine.close(ConnectionLost(text))
        self._follow_engine()

    def _lose(self, cause: Exception) -> None:
        self.engine.lost(cause, self.loop.time())
        self._hang_up()

    def _tick(self) -> None:
        self._tick_timer = self.loop.call_later(_TICK_SECONDS, self._tick)
        now = self.loop.time()
        if not self._first_up.done() and now > self._give_up_at:
            text = f"{self.engine.address} did not answer within {_CONNECT_SECONDS:g} s"
            self.engine.close(ConnectionLost(text))
        elif self._wire is not None:
            self.engine.tick(now)
        self._follow_engine()

    def _follow_engine(self) -> None:
        state = self.engine.state
        if state is State.CLOSED or (state is State.DOWN and self._wire is not None):
            self._hang_up()

    def _hang_up(self) -> None:
        if self._wire is not None:
            self._wire.close()
            self._wire = None
        self._dial_timer.cancel()
        if self.engine.state is State.CLOSED:
            self._tick_timer.cancel()
            resolve(self._first_up, None)
        else:
            # The delays differ, since all the clients of a gateway lose it at the same moment.
            delay = self._backoff * random.uniform(0.5, 1)
            self._backoff = min(2 * self._backoff, _BACKOFF_SECONDS_MAX)
            self._dial_timer = self.loop.call_later(delay, self._dial)

    async def ask(self, request: native.Request[R], inbox: Inbox | None = None) -> R:
        answered: asyncio.Future[R] = self.loop.create_future()
        call = Call(request, lambda answer: resolve(answered, answer), inbox=inbox)
        self.engine.submit(call)
        try:
            return await self.wait(answered)
        except (asyncio.CancelledError, TimeoutError):
            call.abandoned = True
            if inbox is not None:
                self.cancel(inbox)
            raise

    async def wait(self, future: "asyncio.Future[R]") -> R:
        if self.timeout is None:
            return await future
        try:
            return await asyncio.wait_for(future, self.timeout)
        except TimeoutError:
            why = f"; the broker is blocked: {self.engine.blocked}" if self.engine.blocked else ""
            raise TimeoutError(f"no answer within {self.timeout:g} s{why}") from None

    def settled(self, inbox: Inbox) -> None:
        self.engine.note_settled(inbox)
        self.call_from_anywhere(self.engine.flush)

    def call_from_anywhere(self, callback: Callable[[], None]) -> None:
        with suppress(RuntimeError):  # The loop has ended, and the connection with it.
            self.loop.call_soon_threadsafe(callback)

    def cancel(self, inbox: Inbox) -> "asyncio.Future[None]":
        done: asyncio.Future[None] = self.loop.create_future()
        self.engine.cancel(inbox, lambda _answer: resolve(done, None))
        return done

    async def close(self, unconfirmed: "set[asyncio.Future[Any]]") -> None:
        engine = self.engine
        try:
            pending = {*unconfirmed, *map(self.cancel, engine.consuming)}
            with suppress(TimeoutError):
                async with asyncio.timeout(_CLOSE_SECONDS):
                    if pending:
                        await asyncio.wait(pending)
                    if engine.state is State.UP:
                        await self._say_goodbye()
        finally:
            engine.close(ConnectionLost("the client is closed"))
            self._hang_up()

    async def _say_goodbye(self) -> None:
        left: asyncio.Future[None] = self.loop.create_future()

        def answered(_answer: Any) -> None:
            # It closes at once, or the broker's hanging up would be taken for a fault.
            self.engine.close(ConnectionLost("the client is closed"))
            resolve(left, None)

        self.engine.submit(Call(native.Close(), answered))
        await left
