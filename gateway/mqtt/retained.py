"""Sends new subscriptions their retained messages, a bounded part at a time."""

import asyncio
from itertools import islice
from typing import TYPE_CHECKING

from keepwhile.actors.link.commands import ReadCells
from keepwhile.actors.model.matchers import PatternTrie
from keepwhile.gateway.mqtt import cells, content
from keepwhile.gateway.mqtt.cells import Letter
from keepwhile.gateway.mqtt.deliveries import letter_of
from keepwhile.gateway.mqtt.grants import grant_of
from keepwhile.gateway.mqtt.names import literal_prefix
from keepwhile.gateway.mqtt.packets import Subscription
from keepwhile.gateway.mqtt.wire import sized

if TYPE_CHECKING:
    from keepwhile.gateway.mqtt.state import SessionState

_PAGE_CELLS = 1000
_PART_BYTES = 1024 * 1024
_CELL_OVERHEAD_BYTES = 200
_READS_AT_ONCE_MAX = 32

_Page = list[tuple[bytes, bytes]]


def _has_wildcard(topic_filter: str) -> bool:
    return "+" in topic_filter or "#" in topic_filter


class RetainedReader:
    __slots__ = ("_state", "_task", "_wanted")

    def __init__(self, state: "SessionState") -> None:
        self._state = state
        # By filter: the subscription, and the last key that was read for it.
        self._wanted: dict[str, tuple[Subscription, bytes | None]] = {}
        self._task: asyncio.Future[None] | None = None

    async def begin(self, subscriptions: list[Subscription]) -> list[Letter]:
        """The first part. It is read before SUBACK, so that what is published in answer to
        SUBACK does not come as a retained message as well. Pass it to `carry_on`."""
        self._wanted.update((each.filter, (each, None)) for each in subscriptions)
        if self._task is not None or self._state.outbound.has_letters:
            return []
        return await self._read_part()

    def carry_on(self, letters: list[Letter]) -> None:
        """The rest is sent in the background, as the client's acknowledgements must be read."""
        outbound = self._state.outbound
        outbound.send_retained(letters)
        if self._wanted and self._task is None:
            outbound.hold()
            self._task = self._state.session.core.spawn(self._send_rest())

    def forget(self, topic_filter: str) -> None:
        self._wanted.pop(topic_filter, None)

    def close(self) -> None:
        if self._task is not None:
            self._task.cancel()

    async def _send_rest(self) -> None:
        outbound = self._state.outbound
        try:
            while self._wanted:
                await outbound.letters_sent()
                outbound.send_retained(await self._read_part())
            self._task = None
            outbound.resume()
        except Exception as error:
            self._state.fail(error)

    async def _read_part(self) -> list[Letter]:
        letters: list[Letter] = []
        budget, width = _PART_BYTES, 1
        while self._wanted and budget > 0:
            asked = [(each, self._ask(*each)) for each in islice(self._wanted.values(), width)]
            for wanted, answer in asked:
                page, subscription = await answer, wanted[0]
                if budget <= 0 or self._wanted.get(subscription.filter) is not wanted:
                    continue
                if page and _has_wildcard(subscription.filter):
                    self._wanted[subscription.filter] = (subscription, page[-1][0])
                else:
                    del self._wanted[subscription.filter]
                if page:
                    budget -= sum(len(k) + len(value) + _CELL_OVERHEAD_BYTES for k, value in page)
                    letters += self._matching(subscription, page)
            # Hundreds of filters mostly match little, so they are looked up many at a time.
            width = min(width * 2, _READS_AT_ONCE_MAX)
        return letters

    def _ask(self, subscription: Subscription, after: bytes | None) -> "asyncio.Future[_Page]":
        prefix = cells.RETAINED + literal_prefix(subscription.filter).encode()
        limit = _PAGE_CELLS if _has_wildcard(subscription.filter) else 1
        core = self._state.session.core
        return core.quietly(core.ask(ReadCells(self._state.vhost_id, prefix, after, limit)))

    def _matching(self, subscription: Subscription, page: _Page) -> list[Letter]:
        pattern = PatternTrie(b"+")
        pattern.add(subscription.filter.encode().split(b"/"), 0, 0)
        grant = grant_of(subscription)._replace(retain_as_published=True)
        readable, now_ms = self._state.readable(), self._state.session.core.clock.now_ms()
        letters = []
        for key, value in page:
            name = key.removeprefix(cells.RETAINED)
            if not pattern.match(name.split(b"/"), name.startswith(b"$")):
                continue
            if readable and not readable.search(name.decode().replace("/", ".")):
                continue
            message = cells.unpack(value, cells.Retained)
            stored = content.unpack(message.properties)
            letter = letter_of(sized(name), stored, message.body, grant, message.time_ms or now_ms)
            if letter.expires_ms is None or letter.expires_ms > now_ms:
                letters.append(letter)
        return letters
