"""Routes the store's own publishes. They commit together with their removal from the source."""

import struct
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from keepwhile.actors.link.commands import Verdict
from keepwhile.actors.model import records
from keepwhile.actors.model.messages import Batch, Death, Messages
from keepwhile.actors.model.nodes import Nodes
from keepwhile.actors.model.reports import Event, sample_of
from keepwhile.actors.model.routing import Router, Targets, broker_headers
from keepwhile.store.disk import Key
from keepwhile.store.forwarding.delays import Delays
from keepwhile.store.placement import Placement
from keepwhile.store.storage import Damaged
from keepwhile.store.topic import intake
from keepwhile.store.topic.data import TopicData
from keepwhile.store.topic.entries import Run
from keepwhile.store.topic.lifecycle import Use
from keepwhile.store.topic.topic import Topic
from keepwhile.store.topics import Topics
from keepwhile.store.turn import Forward, Turn

# The store knows no protocol. To route on headers it is handed this: encoding, properties, body.
ReadHeaders = Callable[[int, bytes, bytes], dict[str, Any]]

_PARKED_KEY = struct.Struct(">cqq")
_UNPARKED_PER_STEP = 64


class Forwarder:
    def __init__(
        self,
        turn: Turn,
        placement: Placement,
        nodes: Nodes,
        router: Router,
        topics: Topics,
        delays: Delays,
        read_headers: ReadHeaders,
    ) -> None:
        self._turn = turn
        self._placement = placement
        self._nodes = nodes
        self._router = router
        self._topics = topics
        self._delays = delays
        self._read_headers = read_headers

    def drain(self) -> None:
        """Call it after whatever may discard a message. One dead letter can lead to the next."""
        while self._turn.forwards:
            self._route(self._turn.forwards.popleft())

    def _route(self, forward: Forward) -> None:
        messages = forward.messages
        exchange_id = self._nodes.id_at("exchange", forward.vhost, forward.exchange)
        by_target: dict[int, list[int]] = {}
        lost: dict[str, list[int]] = {}
        for index in range(len(messages)):
            targets = self._targets(exchange_id, messages, index) if exchange_id else ()
            why = "no binding matched" if exchange_id else "the exchange does not exist"
            if forward.dead and targets:
                targets = self._without_cycles(targets, messages.facts_at(index).deaths)
                why = "it would have gone round a dead-letter cycle"
            if not targets:
                lost.setdefault(why, []).append(index)
            for target in targets:
                by_target.setdefault(target, []).append(index)
        for why, indexes in lost.items():
            sample = sample_of(messages.select(indexes))
            where = (forward.vhost, "exchange", forward.exchange)
            self._turn.record(Event(0, *where, "unroutable", why, len(indexes), sample))
        whole = Run(messages)
        for target, indexes in by_target.items():
            run = whole if len(indexes) == whole.count else Run(messages.select(indexes))
            if topic := self._topics.get(target):
                self._hand_to(topic, run, forward.patient)
                continue
            if self._nodes.get(records.Exchange, target):
                self._delays.add(target, run.messages)
            else:
                self._park(target, run.messages)
            self._placement.cells_written(self._turn.disk, target)

    def _targets(self, exchange_id: int, messages: Messages, index: int) -> Targets:
        def headers() -> dict[str, Any]:
            properties, body = messages.properties[index], messages.bodies[index]
            return self._read_headers(messages.encoding, properties, body) | broker_headers(facts)

        route, facts = messages.routes[index], messages.facts_at(index)
        return self._router.route(exchange_id, route, facts, headers)

    def after_delay(self, exchange_id: int, messages: Messages) -> set[int]:
        """Where an exchange would route these messages if they were due now."""
        indexes = range(len(messages))
        due = replace(
            messages, facts=[replace(messages.facts_at(at), delay_ms=0) for at in indexes]
        )
        return {each for index in indexes for each in self._targets(exchange_id, due, index)}

    def _without_cycles(self, targets: Targets, deaths: tuple[Death, ...]) -> Targets:
        """A cycle is allowed only if a consumer's rejection is part of it."""
        passed = set()
        for death in deaths:
            if death.reason == "rejected":
                break
            passed.add(death.queue)
        queues = ((each, self._nodes.get(records.Topic, each)) for each in targets)
        return tuple(each for each, queue in queues if queue is None or queue.name not in passed)

    def _hand_to(self, topic: Topic, run: Run, patient: bool) -> None:
        """What a topic cannot take just now is parked beside it, in order."""
        waiting: Messages | None = run.messages
        try:
            if topic.info.admits(Use.PUBLISH) and not topic.open().parked:
                waiting = self._offer(topic.open(), run, patient)
                if waiting is not None and not patient:
                    intake.reject(topic.info, waiting, Verdict.MAXLEN)
                    return
        except Damaged as damage:
            topic.info.fence_damaged(damage)
        if waiting is not None:
            self._park(topic.info.id, waiting)
            if topic.data is not None:
                topic.data.parked = True

    def _offer(self, data: TopicData, run: Run, patient: bool) -> Messages | None:
        """Returns those that did not fit."""
        for verdict, indexes in intake.accept(data, run, in_order=patient) or ():
            if verdict is Verdict.MAXLEN:
                return run.messages.select(indexes)
        return None

    def _park(self, topic_id: int, messages: Messages) -> None:
        key = _PARKED_KEY.pack(Key.PARKED, *self._turn.epoch.unique_key())
        self._turn.disk.put(topic_id, key, messages.pack())

    def unpark(self, data: TopicData) -> None:
        """One bounded step."""
        disk, topic_id = self._turn.disk, data.info.id
        # A parked batch may be large, so it is not read again until its first message fits.
        if data.parked_head_bytes is not None and not intake.has_room(data, data.parked_head_bytes):
            return
        data.parked_head_bytes = None
        cells = disk.page(topic_id, Key.PARKED, Batch, _UNPARKED_PER_STEP)
        data.parked = bool(cells)
        for key, batch in cells:
            rest = self._offer(data, Run(batch.unpack()), patient=True)
            if rest is not None:
                if len(rest) < batch.count:
                    disk.put(topic_id, key, rest.pack())
                data.parked_head_bytes = len(rest.bodies[0])
                return
            disk.delete(topic_id, key)
        if cells:
            data.info.dispatch_later()
