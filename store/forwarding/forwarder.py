"""Routes the store's own publishes. They commit together with their removal from the source."""

import struct
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec.structs import replace

from keepwhile.actors.link.commands import Verdict
from keepwhile.actors.model import records
from keepwhile.actors.model.messages import Batch, Death, Facts, Messages, make_route, split_route
from keepwhile.actors.model.reports import Event, sample_of
from keepwhile.actors.model.routing import Targets, broker_headers
from keepwhile.store.disk import Key
from keepwhile.store.storage import Damaged
from keepwhile.store.topics import intake
from keepwhile.store.topics.lifecycle import Use
from keepwhile.store.topics.topic import Topic

if TYPE_CHECKING:
    from keepwhile.store.store import Store

# The store knows no protocol. To route on headers it is handed this: encoding, properties, body.
ReadHeaders = Callable[[int, bytes, bytes], dict[str, Any]]

_PARKED_KEY = struct.Struct(">cqq")
_UNPARKED_PER_STEP = 64
_DEATHS_MAX = 1000


class _Letters(NamedTuple):
    vhost: str
    exchange: str
    messages: Messages
    patient: bool  # Whether they wait for a full queue.
    dead: bool


class Forwarder:
    def __init__(self, store: "Store", read_headers: ReadHeaders) -> None:
        self._store = store
        self._read_headers = read_headers
        # Routed after the command that caused them: one dead letter can lead to the next.
        self.waiting: deque[_Letters] = deque()
        self._parked = 0

    def publish(self, vhost: str, exchange: str, messages: Messages) -> None:
        self.waiting.append(_Letters(vhost, exchange, messages, patient=False, dead=False))

    def dead_letter(
        self, source: Topic, messages: Messages, reason: str, annotations: dict[str, Any] | None
    ) -> None:
        policy = source.policy
        assert policy.dead_letter_exchange is not None
        rewritten: dict[tuple[bytes, int], tuple[bytes, Facts]] = {}
        routes: list[bytes] = []
        all_facts: list[Facts | None] = []
        for index, route in enumerate(messages.routes):
            facts = messages.facts_at(index)
            known = rewritten.get((route, id(facts)))
            if known is None:
                known = _rewrite(source, route, facts, reason, annotations)
                rewritten[route, id(facts)] = known
            routes.append(known[0])
            all_facts.append(known[1])
        letters = replace(messages, routes=routes, facts=all_facts)
        letters.persistent = messages.persistent or source.record.type != "classic"
        patient = policy.dead_letter_strategy == "at-least-once"
        exchange = policy.dead_letter_exchange
        self.waiting.append(_Letters(source.record.vhost, exchange, letters, patient, dead=True))

    def drain(self) -> None:
        while self.waiting:
            self._route(self.waiting.popleft())

    def _route(self, letters: _Letters) -> None:
        store, messages = self._store, letters.messages
        exchange_id = store.metadata.tree.id_at("exchange", letters.vhost, letters.exchange)
        by_target: dict[int, list[int]] = {}
        lost: dict[str, list[int]] = {}
        for index in range(len(messages)):
            targets = self._targets(exchange_id, messages, index) if exchange_id else ()
            why = "no binding matched" if exchange_id else "the exchange does not exist"
            if letters.dead and targets:
                targets = self._without_cycles(targets, messages.facts_at(index).deaths)
                why = "it would have gone round a dead-letter cycle"
            if not targets:
                lost.setdefault(why, []).append(index)
            for target in targets:
                by_target.setdefault(target, []).append(index)
        for why, indexes in lost.items():
            sample = sample_of(messages.select(indexes))
            where = (letters.vhost, "exchange", letters.exchange)
            store.record(Event(0, *where, "unroutable", why, len(indexes), sample))
        for target, indexes in by_target.items():
            batch = messages.select(indexes).pack()
            if topic := store.topics.by_id.get(target):
                self._hand_to(topic, batch, letters.patient)
                continue
            if store.metadata.tree.get(records.Exchange, target):
                store.delays.hold(target, batch)
            elif not store.share.owns(target):
                self._park(target, batch)
            if not store.share.owns(target):
                store.mail.announce_rows(target)

    def _targets(self, exchange_id: int, messages: Messages, index: int) -> Targets:
        def headers() -> dict[str, Any]:
            properties, body = messages.properties[index], messages.bodies[index]
            return self._read_headers(messages.encoding, properties, body) | broker_headers(facts)

        route, facts = messages.routes[index], messages.facts_at(index)
        return self._store.metadata.router.route(exchange_id, route, facts, headers)

    def after_delay(self, exchange_id: int, batch: Batch) -> set[int]:
        """Where an exchange would route these messages if they were due now."""
        messages = batch.unpack()
        indexes = range(len(messages))
        messages.facts = [replace(messages.facts_at(index), delay_ms=0) for index in indexes]
        return {each for index in indexes for each in self._targets(exchange_id, messages, index)}

    def _without_cycles(self, targets: Targets, deaths: tuple[Death, ...]) -> Targets:
        """A cycle is allowed only if a consumer's rejection is part of it."""
        passed = set()
        for death in deaths:
            if death.reason == "rejected":
                break
            passed.add(death.queue)
        queues = ((each, self._store.metadata.tree.get(records.Topic, each)) for each in targets)
        return tuple(each for each, queue in queues if queue is None or queue.name not in passed)

    def _hand_to(self, topic: Topic, batch: Batch, patient: bool) -> None:
        """What a topic cannot take just now is parked beside it, in order."""
        try:
            if not topic.admits(Use.PUBLISH) or topic.open().parked:
                self._park(topic.id, batch)
                return
        except Damaged as damage:
            self._store.topics.fence_damaged(topic, damage)
            self._park(topic.id, batch)
            return
        for refusal in intake.accept(topic, batch):
            if refusal.verdict is Verdict.MAXLEN and patient:
                self._park(topic.id, batch.unpack().select(refusal.indexes or ()).pack())
            elif refusal.verdict is Verdict.MAXLEN:
                intake.reject(topic, batch, refusal)

    def _park(self, topic_id: int, batch: Batch) -> None:
        self._parked += 1
        key = _PARKED_KEY.pack(Key.PARKED, self._store.topics.epoch, self._parked)
        self._store.topics.save_epoch()
        self._store.disk.put(topic_id, key, batch)
        if (topic := self._store.topics.by_id.get(topic_id)) and topic.data is not None:
            topic.data.parked = True

    def unpark(self, topic: Topic) -> None:
        disk = self._store.disk
        rows = disk.page(topic.id, Key.PARKED, Batch, _UNPARKED_PER_STEP)
        topic.open().parked = bool(rows)
        for key, batch in rows:
            for refusal in intake.accept(topic, batch):
                if refusal.verdict is Verdict.MAXLEN:
                    rest = refusal.indexes or ()
                    if len(rest) < batch.count:
                        disk.put(topic.id, key, batch.unpack().select(rest).pack())
                    return
            disk.delete(topic.id, key)
        if rows:
            topic.postpone()


def _rewrite(
    source: Topic, route: bytes, facts: Facts, reason: str, annotations: dict[str, Any] | None
) -> tuple[bytes, Facts]:
    """A dead letter's new route, and its facts with this death first."""
    policy, queue, now_ms = source.policy, source.record.name, source.store.now_ms
    exchange, key = split_route(route)
    earlier = [each for each in facts.deaths if (each.queue, each.reason) == (queue, reason)]
    if earlier:
        death = replace(earlier[0], count=earlier[0].count + 1, last_ms=now_ms)
    else:
        keys = (key.decode(errors="replace"), *facts.cc)
        name = exchange.decode(errors="replace")
        death = Death(queue, reason, 1, now_ms, now_ms, name, keys, facts.ttl_ms)
    deaths = (death, *(each for each in facts.deaths if each not in earlier))[:_DEATHS_MAX]
    # Its sequence number was for the first publish: the target must not take it for a repeat.
    facts = replace(facts, ttl_ms=None, deaths=deaths, producer="", sequence=0, origin="")
    if annotations:
        facts = replace(facts, annotations=(facts.annotations or {}) | annotations)
    target = (policy.dead_letter_exchange or "").encode()[:255]
    if policy.dead_letter_routing_key is None:
        return make_route(target, key, route[len(exchange) + len(key) + 2 :]), facts
    return make_route(target, policy.dead_letter_routing_key.encode()[:255]), replace(
        facts, cc=(), bcc=()
    )
