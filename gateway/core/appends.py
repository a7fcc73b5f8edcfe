"""Sends routed batches to the stores, and holds them back, in order, while a topic says wait."""

# Compiled by mypyc.

import asyncio
from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from keepwhile.actors.cluster.stores import Partial
from keepwhile.actors.link.commands import Note, Publish, Refusal, Resume, Verdict
from keepwhile.actors.model.messages import Batch, Messages, split_route
from keepwhile.actors.model.records import Topic
from keepwhile.actors.model.reports import Event, sample_of
from keepwhile.actors.model.routing import Targets
from keepwhile.actors.model.vocabulary import Reason, Refused, Rejection
from keepwhile.gateway.core.publisher import Receipt

if TYPE_CHECKING:
    from keepwhile.gateway.core.core import Core

CLOSING_HOLD_SECONDS = 2.0
_RESUME_SECONDS = 0.05
# The byte credit of a gateway: what it may have sent to the stores and not had answered.
_IN_FLIGHT_BYTES_MAX = 16 * 1024 * 1024
_NOTES_PER_SECOND_MAX = 200

_REASONS = {Verdict.MAXLEN: Reason.MAXLEN, Verdict.UNAVAILABLE: Reason.UNAVAILABLE}


class _Part:
    # No named tuple, whose constructor would stay interpreted in the compiled build.
    __slots__ = ("batch", "indexes", "receipt", "since", "targets", "weight")

    def __init__(
        self, receipt: Receipt, targets: Targets, indexes: Sequence[int], batch: Batch
    ) -> None:
        self.receipt = receipt
        self.targets = targets
        self.indexes = indexes  # Of its messages, in the receipt.
        self.batch = batch
        self.weight = batch.weight
        self.since = 0.0  # When it was first held.


class _Hold:
    """What waits for one topic. All that the store sent back is older than all that is `unsent`."""

    def __init__(self) -> None:
        self.bounced: deque[_Part] = deque()
        self.unsent: deque[_Part] = deque()


class Appends:
    def __init__(self, core: "Core") -> None:
        self._core = core
        self._loop = asyncio.get_running_loop()
        self._holds: dict[int, _Hold] = {}
        self._during_alarm: list[_Part] = []
        self._in_flight_bytes = 0
        self._note_second = 0
        self._notes = 0
        self.unroutable = 0

    @property
    def waiting_topics(self) -> list[int]:
        return list(self._holds)

    @property
    def over_credit(self) -> bool:
        return self._in_flight_bytes > _IN_FLIGHT_BYTES_MAX

    def send(
        self, receipt: Receipt, targets: Targets, indexes: Sequence[int], batch: Batch
    ) -> None:
        part = _Part(receipt, targets, indexes, batch)
        if self._core.alarms:
            receipt.waiting += 1
            self._during_alarm.append(part)
        else:
            self._dispatch(part)

    def alarms_cleared(self) -> None:
        parts, self._during_alarm = self._during_alarm, []
        for part in parts:
            self._dispatch(part)
            part.receipt.part_done()

    def _dispatch(self, part: _Part) -> None:
        targets = part.targets
        if self._holds:
            for topic in targets:
                if topic in self._holds:
                    self._holds[topic].unsent.append(self._held(part, topic))
            targets = tuple(topic for topic in targets if topic not in self._holds)
        for link, owned in self._core.stores.by_owner(targets):
            part.receipt.waiting += 1
            self._in_flight_bytes += part.weight
            link.send(Publish(owned, part.batch), partial(self._answered, part))

    def _held(self, part: _Part, topic: int) -> _Part:
        part.receipt.waiting += 1
        held = _Part(part.receipt, (topic,), part.indexes, part.batch)
        held.since = part.since or self._loop.time()
        return held

    def _answered(self, part: _Part, result: list[Refusal] | Refused | Partial | None) -> None:
        was_over = self.over_credit
        if isinstance(result, Partial):
            part.receipt.waiting += 1
            result = result.result
        else:
            self._in_flight_bytes -= part.weight
        if isinstance(result, Refused):
            # The outcome is unknown, so the publisher must not be told of any.
            part.receipt.publisher.session.end(result)
        elif result:
            for refusal in result:
                self._refused(part, refusal)
        part.receipt.part_done()
        if was_over and not self.over_credit:
            self._core.credit_returned()

    def _refused(self, part: _Part, refusal: Refusal) -> None:
        receipt, verdict = part.receipt, refusal.verdict
        indexes = part.indexes
        if refusal.indexes is not None:
            indexes = [indexes[index] for index in refusal.indexes]
        topic = self._core.replica.get(Topic, refusal.topic)
        if verdict is Verdict.DUPLICATE:
            for index in indexes:
                receipt.problem(index).duplicate = True
        elif verdict in (Verdict.CLOSING, Verdict.THROTTLED):
            if refusal.topic not in self._holds:
                self._holds[refusal.topic] = _Hold()
                self._ask_to_resume(refusal.topic)
            self._holds[refusal.topic].bounced.append(self._held(part, refusal.topic))
        elif verdict is Verdict.GONE or topic is None:
            receipt.target_gone(indexes)
        elif verdict is Verdict.SEALED:
            receipt.publisher.session.end(self._core.moved(topic))
            # Not every client can be hung up on, and its receipt must not say "accepted".
            self._refused(part, Refusal(refusal.topic, Verdict.UNAVAILABLE))
        else:
            rejection = Rejection(topic.name, _REASONS[verdict])
            for index in indexes:
                receipt.problem(index).rejections.append(rejection)

    def _ask_to_resume(self, topic: int) -> None:
        self._core.stores.owner_of(topic).send(Resume(topic), partial(self._resumed, topic))

    def _resumed(self, topic: int, wait: Verdict | Refused | None) -> None:
        """Answers come in order, so by now every earlier batch has been accepted or sent back."""
        hold = self._holds[topic]
        parts = hold.bounced
        parts += hold.unsent
        hold.unsent.clear()
        now = self._loop.time()
        if wait is None or isinstance(wait, Refused):
            del self._holds[topic]
            for part in parts:
                self._dispatch(part)
                part.receipt.part_done()
            return
        self._loop.call_later(_RESUME_SECONDS, self._ask_to_resume, topic)
        while wait is Verdict.CLOSING and parts and now - parts[0].since >= CLOSING_HOLD_SECONDS:
            self._give_up(parts.popleft(), topic)

    def _give_up(self, part: _Part, topic_id: int) -> None:
        if topic := self._core.replica.get(Topic, topic_id):
            sample = sample_of(part.batch.unpack())
            count = part.batch.count
            event = Event(0, topic.vhost, "queue", topic.name, "rejected", "unavailable", count)
            event.sample = sample
            self._core.stores.owner_of(topic_id).send(Note(event, topic_id))
        self._refused(part, Refusal(topic_id, Verdict.UNAVAILABLE))
        part.receipt.part_done()

    def note_unroutable(self, vhost: str, messages: Messages, indexes: list[int]) -> None:
        """Counts them all, and tells the history of as many as it can afford."""
        self.unroutable += len(indexes)
        second = int(self._loop.time())
        if second != self._note_second:
            self._note_second, self._notes = second, 0
        self._notes += 1
        if self._notes > _NOTES_PER_SECOND_MAX:
            return
        exchange, key = (
            part.decode(errors="replace") for part in split_route(messages.routes[indexes[0]])
        )
        detail = f"no binding matched '{key}'" if exchange else f"no queue '{key}'"
        sample = sample_of(messages.select(indexes))
        event = Event(0, vhost, "exchange", exchange, "unroutable", detail, len(indexes), sample)
        self._core.stores.tree.send(Note(event))
