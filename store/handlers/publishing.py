"""Commands of publishers."""

# Compiled by mypyc.

from typing import TYPE_CHECKING

from keepwhile.actors.link import commands
from keepwhile.actors.link.commands import Refusal, Verdict
from keepwhile.actors.model.messages import Batch
from keepwhile.actors.model.records import Exchange
from keepwhile.actors.model.vocabulary import TopicState
from keepwhile.store.chores import clusters
from keepwhile.store.chores.backlog import over_quota_ms
from keepwhile.store.handlers import handles
from keepwhile.store.handlers.topics import delete_if_expired
from keepwhile.store.peers import Peer
from keepwhile.store.storage import Damaged
from keepwhile.store.topics import intake
from keepwhile.store.topics.lifecycle import Use
from keepwhile.store.topics.topic import Topic

if TYPE_CHECKING:
    from keepwhile.store.store import Store

WAITING_VERDICTS = (Verdict.CLOSING, Verdict.THROTTLED)


@handles(commands.Publish)
def publish(store: "Store", peer: Peer, command: commands.Publish) -> list[Refusal] | None:
    refusals: list[Refusal] = []
    for index, run in enumerate(command.runs):
        for refusal in _publish_run(store, peer, command.targets[index], run.pack()):
            refusal.run = index
            refusals.append(refusal)
    return refusals or None


def _publish_run(
    store: "Store", peer: Peer, targets: tuple[int, ...], batch: Batch
) -> list[Refusal]:
    refusals: list[Refusal] = []
    for target in targets:
        topic = store.topics.by_id.get(target)
        if target in peer.waiting:
            refusals.append(Refusal(0, target, Verdict.CLOSING))
        elif topic is not None:
            refusals += _publish_to(topic, peer, batch)
        elif store.metadata.tree.get(Exchange, target):
            refusals += _delay(store, target, batch)
        else:
            refusals.append(Refusal(0, target, Verdict.GONE))
    return refusals


def _delay(store: "Store", exchange_id: int, batch: Batch) -> list[Refusal]:
    """A publisher is sent away now if its messages would later land in a sealed topic."""
    migrating = store.topics.migrating
    for target in store.forwarder.after_delay(exchange_id, batch) if migrating else ():
        topic = store.topics.by_id.get(target)
        if topic is not None and topic in migrating and topic.admits(Use.PUBLISH):
            data = store.topics.guarded(topic, topic.open)
            if data is not None and data.log.state.sealed and clusters.has_destination(topic):
                return [Refusal(0, target, Verdict.SEALED)]
    store.delays.hold(exchange_id, batch)
    return []


def _publish_to(topic: Topic, peer: Peer, batch: Batch) -> list[Refusal]:
    if topic.policy.expires is not None and not topic.consumers and delete_if_expired(topic):
        return [Refusal(0, topic.id, Verdict.GONE)]
    try:
        verdict = _objection(topic)
        refusals = (
            intake.accept(topic, batch) if verdict is None else [Refusal(0, topic.id, verdict)]
        )
    except Damaged as damage:  # Raised only while loading, before anything is appended.
        topic.store.topics.fence_damaged(topic, damage)
        refusals = [Refusal(0, topic.id, Verdict.UNAVAILABLE)]
    for refusal in refusals:
        if refusal.verdict in WAITING_VERDICTS:
            peer.waiting.add(topic.id)
        elif refusal.verdict in (Verdict.MAXLEN, Verdict.UNAVAILABLE):
            intake.reject(topic, batch, refusal)
    return refusals


def _objection(topic: Topic) -> Verdict | None:
    if not topic.admits(Use.PUBLISH):
        return Verdict.CLOSING if topic.state is TopicState.CLOSING else Verdict.UNAVAILABLE
    if topic.open().log.state.sealed and (verdict := clusters.objection(topic)):
        return verdict
    if topic.throttle:
        # Lifting it does not wait for the scheduler.
        if over_quota_ms(topic) <= topic.store.now_ms:
            return Verdict.THROTTLED if topic.throttle == "hold" else Verdict.MAXLEN
        topic.throttle = ""
    return None


@handles(commands.Resume)
def resume(store: "Store", peer: Peer, command: commands.Resume) -> Verdict | None:
    topic = store.topics.by_id.get(command.topic)
    verdict: Verdict | None = store.topics.guarded(topic, _objection, topic) if topic else None
    if verdict in WAITING_VERDICTS:
        return verdict
    peer.waiting.discard(command.topic)
    return None


@handles(commands.Note)
def note(store: "Store", peer: Peer, command: commands.Note) -> None:
    topic = store.topics.by_id.get(command.topic)
    (topic.record_event if topic else store.record)(command.event)


@handles(commands.Sync)
def sync(store: "Store", peer: Peer, command: commands.Sync) -> None:
    store.must_commit = True
