"""Keeps a store running through failed writes."""

# Compiled by mypyc.

import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from keepwhile.actors.link.frames import Buffer
from keepwhile.store.peers import Address, Outgoing
from keepwhile.store.storage import Storage, WriteFailed
from keepwhile.store.store import Inheritance, Store
from keepwhile.store.topic.lifecycle import Transition

log = logging.getLogger(__name__)

T = TypeVar("T")

_BACKOFF_SECONDS_MIN = 0.5
_BACKOFF_SECONDS_MAX = 30.0


class Keeper:
    """After a failed commit, memory is ahead of the disk, and nothing of that turn has left.

    So the store recovers just as it does from a crash, and gateways send again what was
    unanswered. The topics whose messages were in that commit stay FENCED for a while.
    """

    def __init__(self, storage: Storage, build: Callable[[Inheritance | None], Store]) -> None:
        self._storage = storage
        self._build = build
        self.store = build(None)
        self._backoff_seconds = _BACKOFF_SECONDS_MIN
        self._failed_at = -_BACKOFF_SECONDS_MAX
        self._fenced_until: dict[int, float] = {}

    def turn(self, incoming: Iterable[tuple[Address, Sequence[Buffer]]]) -> Outgoing:
        return self.attempt(self._turn, incoming) or []

    def _turn(self, incoming: Iterable[tuple[Address, Sequence[Buffer]]]) -> Outgoing:
        for address, parts in incoming:
            self.store.receive(address, parts)
        return self.store.finish_turn()

    def attempt(self, work: Callable[..., T], *arguments: Any) -> T | None:
        try:
            return work(*arguments)
        except WriteFailed as failure:
            self._recover(failure)
            return None

    def _recover(self, failure: WriteFailed) -> None:
        old = self.store
        now = old.clock.monotonic()
        recent = now - self._failed_at < 2 * self._backoff_seconds + _BACKOFF_SECONDS_MIN
        doubled = min(2 * self._backoff_seconds, _BACKOFF_SECONDS_MAX)
        self._backoff_seconds = doubled if recent else _BACKOFF_SECONDS_MIN
        self._failed_at = now
        log.error("a write failed, so the store reloads: %s", failure)
        self._storage.rollback()
        self._fenced_until = {
            topic: until for topic, until in self._fenced_until.items() if until > now
        }
        self._fenced_until |= dict.fromkeys(old.disk.topics_written(), now + self._backoff_seconds)
        store = self.store = self._build(old.bequeath())
        store.admission.alarms = old.admission.alarms
        store.upkeep.no_trim_before = now + _BACKOFF_SECONDS_MAX
        store.next_wake = now + _BACKOFF_SECONDS_MIN / 10
        for topic_id, until in self._fenced_until.items():
            if (topic := store.topics.get(topic_id)) and topic.info.active:
                topic.info.move(Transition.FENCE, f"a write failed: {failure}", until)
