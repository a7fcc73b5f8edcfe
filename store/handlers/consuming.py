"""Commands of consumers."""

# Compiled by mypyc.

from typing import TYPE_CHECKING

from keepwhile.actors.link import commands
from keepwhile.actors.model.ranges import RangeSet
from keepwhile.actors.model.vocabulary import Code, Outcome, Refused
from keepwhile.store.chores import clusters
from keepwhile.store.handlers import LATER, handles
from keepwhile.store.handlers.topics import use_unexpired
from keepwhile.store.peers import Peer
from keepwhile.store.storage import Damaged
from keepwhile.store.topics import intake
from keepwhile.store.topics.consumer import Consumer
from keepwhile.store.topics.lifecycle import Use

if TYPE_CHECKING:
    from keepwhile.store.store import Store


@handles(commands.Attach)
def attach(store: "Store", peer: Peer, command: commands.Attach) -> int:
    topic = use_unexpired(store, command.reader.topic, Use.SUBSCRIBE)
    clusters.check_replicator(topic, command.reader)
    consumer = Consumer(peer, command.reader, topic)
    consumer.attached = True
    subscription = topic.open().seat(consumer, check=True)
    peer.add(consumer)
    consumer.set_flow(command.flow)
    start = subscription.cursor.taken.next_gap(0)[0]
    subscription.wake(consumer)
    return start


@handles(commands.Flow)
def flow(store: "Store", peer: Peer, command: commands.Flow) -> int:
    consumer = peer.consumers.get(command.consumer)
    if consumer is None:
        return 0
    consumer.set_flow(command)
    consumer.wake()
    if command.drain:
        consumer.total = consumer.delivered
    return consumer.subscription.cursor.ready if consumer.subscription else 0


@handles(commands.Fetch)
def fetch(store: "Store", peer: Peer, command: commands.Fetch) -> object:
    if not store.peers.resyncing:
        return _fetch(store, peer, command)
    # What looks ready may be held or settled, until every gateway has reported.
    answer, address, number = peer.answer_later(), peer.address, command.reader.number

    def fetch_later(wanted: bool) -> None:
        if peer.address != address:
            return  # It comes again on the new link.
        try:
            answer(_fetch(store, peer, command) if wanted else 0)
        except Refused as refused:
            answer(refused)
        except Damaged as damage:
            topic = store.topics.by_id[command.reader.topic]
            store.topics.fence_damaged(topic, damage)
            answer(Refused(Code.UNAVAILABLE, f"damaged data: {damage}", topic.state))

    store.topics.fetches_held_back.setdefault((peer, number), []).append(fetch_later)
    return LATER


def _fetch(store: "Store", peer: Peer, command: commands.Fetch) -> int:
    topic = use_unexpired(store, command.reader.topic, Use.DELIVER)
    data = topic.open()
    consumer = peer.consumers.get(command.reader.number)
    if consumer is None:
        consumer = Consumer(peer, command.reader, topic)
        data.seat(consumer, check=True)
        peer.add(consumer)
    subscription = consumer.subscription
    assert subscription is not None
    subscription.check_open_to_getters()
    subscription.note_use()
    wanted = command.count
    while wanted > 0 and subscription.cursor.ready:
        wanted -= subscription.deliver_head(consumer, wanted)
    if data.log.state.sealed and clusters.has_destination(topic):
        # A client that polls is gone again before the job could find it.
        clusters.dismiss_drained(topic, [consumer])
    return subscription.cursor.ready


@handles(commands.Settle)
def settle(store: "Store", peer: Peer, command: commands.Settle) -> None:
    for settlement in command.settlements:
        try:
            _settle(store, peer, settlement)
        except Refused:
            continue  # Its topic has gone, or is fenced.
        except Damaged as damage:
            store.topics.fence_damaged(store.topics.by_id[settlement.topic], damage)


def _settle(store: "Store", peer: Peer, command: commands.Settlement) -> None:
    topic = store.topics.use(command.topic, Use.SETTLE)
    data = topic.open()
    consumer = peer.consumers.get(command.consumer)
    bounds = command.bounds
    ranges = [(bounds[at], bounds[at + 1]) for at in range(0, len(bounds), 2)]
    if peer.resyncing and command.subscription in data.subscriptions:
        # It was settled before a crash, so the gateway no longer reports it as held.
        assert command.subscription is not None
        subscription = data.subscriptions[command.subscription]
        for first, end in ranges:
            for low, high in subscription.cursor.take_what_is_ready(first, end)[0]:
                subscription.conclude(low, high, command.outcome, command.annotations)
    elif consumer is not None and consumer.subscription is not None:
        for first, end in ranges:
            consumer.subscription.settle(consumer, first, end, command.outcome, command.annotations)
        if command.outcome is Outcome.REQUEUE:
            intake.drop_heads(topic)
        consumer.wake()


@handles(commands.Detach)
def detach(store: "Store", peer: Peer, command: commands.Detach) -> None:
    for fetch_later in store.topics.fetches_held_back.pop((peer, command.consumer), ()):
        fetch_later(False)
    if consumer := peer.consumers.get(command.consumer):
        if command.release:
            peer.release([consumer])
        else:
            consumer.stop()


@handles(commands.Resync)
def resync(store: "Store", peer: Peer, command: commands.Resync) -> None:
    """Forgets what the last link knew. Nothing is delivered until this frame has been applied."""
    peer.resyncing = peer.synced = True
    store.peers.update_resyncing()
    peer.release(list(peer.consumers.values()), Outcome.LINK_LOST)
    peer.waiting = set(command.waiting)


@handles(commands.Restore)
def restore(store: "Store", peer: Peer, command: commands.Restore) -> None:
    topic = store.topics.by_id.get(command.reader.topic)
    if topic is None:
        return
    consumer = Consumer(peer, command.reader, topic)
    consumer.attached = command.flow is not None
    consumer.held, consumer.reached = RangeSet(command.held), command.reached
    consumer.held_count, consumer.active = consumer.held.count(), command.active
    if command.flow is not None:
        consumer.set_flow(command.flow)
    peer.add(consumer)
    topic.postpone()
    if topic.data is None:
        topic.open()
    else:
        topic.data.seat(consumer, check=False)
