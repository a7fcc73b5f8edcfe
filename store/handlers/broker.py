"""Commands about the broker as a whole."""

from collections import Counter
from typing import TYPE_CHECKING

from keepwhile.actors.host.tuning import process_gauges
from keepwhile.actors.link import commands
from keepwhile.actors.model.reports import Counts, DelayedMessage, Event, StoreStatus, add_counts
from keepwhile.actors.model.vocabulary import Code, Refused, TopicState
from keepwhile.store.handlers import LATER, handles
from keepwhile.store.peers import Peer
from keepwhile.store.topics import describe

if TYPE_CHECKING:
    from keepwhile.store.store import Store

_DELAYED_PER_PAGE_MAX = 1000


@handles(commands.Status)
def status(store: "Store", peer: Peer, command: commands.Status) -> StoreStatus:
    topics = store.topics
    states = Counter({state.value: 0 for state in TopicState})
    states.update(topic.state.value for topic in topics.abnormal)
    states[TopicState.ACTIVE] = len(topics.by_id) - len(topics.abnormal)
    states[TopicState.DELETING] = len(topics.graves)
    counts, ready, held = Counts(), 0, 0
    add_counts(counts, topics.counts_unloaded)
    for topic in topics.loaded:
        add_counts(counts, topic.counts)
        depth = describe.depth(topic)
        ready += depth[0]
        held += depth[2]
    storage = store.disk.storage
    gauges = {
        "disk_free_bytes": storage.free_bytes() or 0,
        "wal_bytes": 0,
        **storage.gauges(),
        **process_gauges(),
        "term": store.share.term,
        "bundles": len(store.share.bundles) - store.share.has_tree,
        "tree": store.share.has_tree,
        "commits": store.commits,
        "commit_seconds": store.commit_seconds,
        "cache_bytes": topics.memory.used_bytes,
        "nodes": len(store.metadata.tree.by_id),
        "delayed": store.delays.total(),
    }
    return StoreStatus(
        name=store.name,
        now_ms=store.now_ms,
        started_ms=store.started_ms,
        boot=store.metadata.tree.id_at("boot"),
        engine=storage.name,
        alarms=store.alarms,
        peers=[(each.role, each.name) for each in store.peers.by_address.values()],
        states=dict(states),
        ready=ready,
        unacknowledged=held,
        counts=counts,
        rejections=dict(store.events.rejections),
        discards=dict(store.events.discards),
        gauges=gauges,
    )


@handles(commands.History)
def history(store: "Store", peer: Peer, command: commands.History) -> list[Event]:
    return store.events.search(command)


@handles(commands.ListDelayed)
def list_delayed(
    store: "Store", peer: Peer, command: commands.ListDelayed
) -> tuple[int, list[DelayedMessage]]:
    limit = min(max(command.limit, 0), _DELAYED_PER_PAGE_MAX)
    return store.delays.count(command.exchange), store.delays.page(
        command.exchange, command.after, limit
    )


@handles(commands.Reschedule)
def reschedule(store: "Store", peer: Peer, command: commands.Reschedule) -> str:
    return store.delays.reschedule(command.exchange, command.id, command.due_ms)


@handles(commands.Call)
def call(store: "Store", peer: Peer, command: commands.Call) -> object:
    store.calls.start(command, peer.answer_later())
    return LATER


@handles(commands.Answer)
def answer(store: "Store", peer: Peer, command: commands.Answer) -> None:
    store.calls.answered(peer, command)


@handles(commands.AdvanceClock)
def advance_clock(store: "Store", peer: Peer, command: commands.AdvanceClock) -> int:
    if not store.settings.test_clock:
        raise Refused(Code.ACCESS_REFUSED, "the clock moves only with the setting test_clock")
    if not 0 <= command.by_ms < 1 << 50:
        raise Refused(Code.INVALID, "the clock moves only forwards, and not that far")
    store.advance_clock(command.by_ms)
    return store.now_ms
