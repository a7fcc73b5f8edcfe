"""Dispatch by key: a key's messages go to one consumer at a time, in order."""

from typing import TYPE_CHECKING

from keepwhile.actors.model.matchers import spread
from keepwhile.store.topics import expiry
from keepwhile.store.topics.consumer import Consumer
from keepwhile.store.topics.log import Entry

if TYPE_CHECKING:
    from keepwhile.store.topics.subscription import Subscription

# How far dispatch looks past the messages of consumers that have no room.
_MESSAGES_SCANNED_MAX = 4096
_OWNERS_CACHED_MAX = 50_000


class KeyShared:
    def __init__(self, subscription: "Subscription") -> None:
        self._subscription = subscription
        self._owners: dict[str, Consumer] = {}
        self._key_at: dict[int, str] = {}  # Of held positions.
        self._holders: dict[str, tuple[Consumer, int]] = {}
        # From before a load, or those that were cancelled.
        for consumer in subscription.topic.consumers:
            for first, end in (
                consumer.held.ranges() if consumer.subscription is subscription else ()
            ):
                self.note_held(consumer, first, end)

    def note_held(self, consumer: Consumer, first: int, end: int) -> None:
        """Of deliveries that this did not dispatch itself."""
        for entry, low, high in self._subscription.cursor.runs(first, end):
            facts = entry.facts()
            for position in range(low, high):
                known = facts[position - entry.first] if facts else None
                if known is not None and known.key is not None:
                    self._key_at[position] = key = known.key
                    self._holders[key] = (consumer, self._holders.get(key, (consumer, 0))[1] + 1)

    def consumers_changed(self) -> None:
        self._owners.clear()
        self._subscription.hungry.update(self._subscription.consumers)

    def _owner(self, key: str) -> Consumer:
        """Rendezvous hashing: a consumer that comes or goes moves only its own share of keys."""
        owner = self._owners.get(key)
        if owner is None:
            if len(self._owners) > _OWNERS_CACHED_MAX:
                self._owners.clear()
            hashed = spread(key.encode())
            owner = self._owners[key] = max(
                self._subscription.consumers,
                key=lambda each: spread(b"%d/%d/%b" % (hashed, each.reader.number, each.peer.seed)),
            )
        return owner

    def _taker(self, key: str | None, room: dict[Consumer, int]) -> Consumer | None:
        if key is None:
            return max(room, key=room.__getitem__)
        owner = self._owner(key)
        # A key that moved waits until its earlier consumer has settled all of it.
        holder = self._holders.get(key)
        return owner if owner in room and (holder is None or holder[0] is owner) else None

    def dispatch(self, fresh: Entry | None) -> None:
        subscription = self._subscription
        topic = subscription.topic
        room = {each: each.room() for each in subscription.consumers if each.room() > 0}
        scanned, progress = 0, False
        for entry, first, end in subscription.cursor.ready_runs() if room else ():
            facts = entry.facts()
            for position in range(first, end):
                scanned += 1
                if not room or scanned > _MESSAGES_SCANNED_MAX:
                    if room and progress:
                        topic.postpone()
                    return
                if (
                    entry is not fresh
                    and expiry.deadline(topic, entry, position) <= topic.store.now_ms
                ):
                    subscription.discard_ready((entry, position, position + 1), "expired")
                    progress = True
                    continue
                known = facts and facts[position - entry.first]
                key = known.key if known else None
                if consumer := self._taker(key, room):
                    subscription.deliver(consumer, entry, position, position + 1)
                    progress = True
                    room[consumer] = consumer.room()
                    room = {
                        each: left for each, left in room.items() if left > 0 and each.room() > 0
                    }
                    if key is not None:
                        self._key_at[position] = key
                        self._holders[key] = (
                            consumer,
                            self._holders.get(key, (consumer, 0))[1] + 1,
                        )

    def settled(self, first: int, end: int) -> None:
        for position in range(first, end):
            key = self._key_at.pop(position, None)
            if key is not None:
                holder, count = self._holders.pop(key)
                if count > 1:
                    self._holders[key] = (holder, count - 1)
