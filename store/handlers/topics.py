"""Commands that look at, or operate on, one topic. Each passes the gate."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from keepwhile.actors.link import commands
from keepwhile.actors.link.commands import UNLIMITED, DuePage, Effect, Start
from keepwhile.actors.link.frames import Dismiss
from keepwhile.actors.model.ranges import ENDLESS, RangeSet
from keepwhile.actors.model.reports import StoredRun, TopicRow, TopicStats
from keepwhile.actors.model.vocabulary import (
    LANE_SHIFT,
    REPLICATOR_PREFIX,
    Code,
    Outcome,
    Refused,
    TopicState,
)
from keepwhile.store.chores import idleness
from keepwhile.store.handlers import handles
from keepwhile.store.peers import Peer
from keepwhile.store.topics import compaction, describe, expiry
from keepwhile.store.topics.cursor import Run, skipped_by
from keepwhile.store.topics.lifecycle import Use
from keepwhile.store.topics.log import VIEW
from keepwhile.store.topics.subscription import Subscription
from keepwhile.store.topics.topic import Topic

if TYPE_CHECKING:
    from keepwhile.store.store import Store

_PEEK_BYTES_MAX = 16 * 1024 * 1024
_PEEK_MESSAGES_MAX = 10_000
_EXPIRY_STEPS_PER_READ = 5


def delete_if_expired(topic: Topic) -> bool:
    """No answer is wrong for the scheduler being late."""
    store = topic.store
    due = idleness.expires_ms(topic) <= store.now_ms
    if not due or not topic.admits(Use.JOB) or store.peers.resyncing:
        return False
    idleness.delete_topic(topic)
    return True


def use_unexpired(store: "Store", topic_id: int, use: Use) -> Topic:
    """The gate, which a queue whose `x-expires` ran out does not pass."""
    topic = store.topics.use(topic_id, use)
    return store.topics.use(topic_id, use) if delete_if_expired(topic) else topic


def _make_current(topic: Topic) -> None:
    """Loads it, and takes expired messages out of its counts."""
    if not topic.untouched:
        topic.open()
        for _ in range(_EXPIRY_STEPS_PER_READ if topic.may_deliver() else 0):
            if expiry.next_deadline(topic) > topic.store.now_ms or not expiry.expire(topic)[1]:
                break


@handles(commands.Touch)
def touch(store: "Store", peer: Peer, command: commands.Touch) -> tuple[int, int]:
    topic = use_unexpired(store, command.topic, Use.DECLARE)
    topic.used_ms = store.now_ms
    store.chores.look_at(topic)
    store.topics.guarded(topic, _make_current, topic)
    return describe.depth(topic)[0], topic.attached_count()


@handles(commands.Purge)
def purge(store: "Store", peer: Peer, command: commands.Purge) -> int:
    topic = use_unexpired(store, command.topic, Use.CHANGE)
    if topic.record.type == "stream":
        raise Refused(Code.NOT_IMPLEMENTED, f"queue.purge is not supported by stream {topic.label}")
    data = topic.open()
    log, why = data.log, "the queue was purged"
    if data.of_users():
        count = max(_skip(each, UNLIMITED, why) for each in data.of_users())
        compaction.purge_view(topic)
        if topic.policy.compaction_threshold_bytes is not None:
            # Else they would stay for the next compaction, and enter the view.
            for first, end in data.unwanted().ranges():
                data.release(first, end)
            log.save()
        return count
    only_in_view = log.released.within(0, log.state.compacted_to)
    count = sum(log.measure(VIEW + first, VIEW + end)[0] for first, end in only_in_view)
    compaction.purge_view(topic)
    for lane in log.ends:
        # What a replicator has yet to copy stays.
        base, end = lane << LANE_SHIFT, data.passed_by_subscriptions(lane)
        count += sum(log.measure(*gap)[0] for gap in log.released.gaps(base, end))
        data.release(base, end)
    log.save()
    topic.changed()
    if count:
        topic.note("purged", why, count)
    return count


@handles(commands.Skip)
def skip(store: "Store", peer: Peer, command: commands.Skip) -> int:
    subscription = use_unexpired(store, command.topic, Use.CHANGE).open().subscription(command.name)
    return _skip(subscription, command.count, f"subscription '{command.name}' skipped it")


def _skip(subscription: Subscription, count: int, why: str) -> int:
    cursor, topic = subscription.cursor, subscription.topic
    sample = cursor.head()
    before = cursor.ready
    if count == UNLIMITED or count >= before:
        for lane in cursor.log.lanes:
            cursor.skip(lane << LANE_SHIFT, ENDLESS)
    else:
        while before - cursor.ready < count and (run := cursor.head()):
            cursor.skip(run[1], min(run[2], run[1] + count - (before - cursor.ready)))
    skipped = before - cursor.ready
    if sample and skipped:
        entry, first, end = sample
        topic.note("purged", why, skipped, entry.messages(first, min(end, first + skipped)))
    subscription.changed()
    topic.store.must_commit = True
    return skipped


@handles(commands.Seek)
def seek(store: "Store", peer: Peer, command: commands.Seek) -> None:
    """Consumers stay attached. Settling what they were sent before has no effect."""
    topic = use_unexpired(store, command.topic, Use.CHANGE)
    data = topic.open()
    subscription = data.subscription(command.name)
    data.release_acknowledged()
    consumers = [each for each in topic.consumers if each.subscription is subscription]
    for consumer in consumers:
        subscription.settle(consumer, 0, ENDLESS, Outcome.LINK_LOST)
    cursor = subscription.cursor
    cursor.returns.clear()
    cursor.annotations.clear()
    before = skipped_by(data.log, command.to, store.now_ms, cursor.compacted)
    unread = [gap for span in before.ranges() for gap in cursor.taken.gaps(*span)]
    if oldest := next((run for gap in unread for run in cursor.runs(*gap)), None):
        count = sum(cursor.measure(*gap)[0] for gap in unread)
        why = f"subscription '{command.name}' was moved past it"
        topic.note("purged", why, count, oldest[0].messages(oldest[1], oldest[2]))
    cursor.reset(before)
    data.save_cursor(subscription)
    subscription.note_use()
    for consumer in consumers:
        consumer.wake_later()


@handles(commands.Subscribe)
def subscribe(store: "Store", peer: Peer, command: commands.Subscribe) -> bool:
    data = use_unexpired(store, command.topic, Use.CHANGE).open()
    if command.name.startswith(REPLICATOR_PREFIX):
        raise Refused(Code.INVALID, f"subscription names with '{REPLICATOR_PREFIX}' are reserved")
    if command.name in data.subscriptions:
        return False
    data.subscribe(command.name, command.start, command.compacted)
    return True


@handles(commands.Unsubscribe)
def unsubscribe(store: "Store", peer: Peer, command: commands.Unsubscribe) -> None:
    topic = use_unexpired(store, command.topic, Use.CHANGE)
    subscription = topic.open().subscription(command.name)
    label = f"subscription '{command.name}' of {topic.label}"
    if subscription.consumers and not command.force:
        raise Refused(Code.PRECONDITION_FAILED, f"{label} in use")
    for consumer in [each for each in topic.consumers if each.subscription is subscription]:
        consumer.peer.notify(
            Dismiss(consumer.reader.number, Code.NOT_FOUND, f"{label} was deleted")
        )
        consumer.peer.release([consumer], Outcome.LINK_LOST)
    topic.open().drop_subscription(subscription, f"subscription '{command.name}' was deleted")


@handles(commands.Peek)
def peek(store: "Store", peer: Peer, command: commands.Peek) -> list[StoredRun]:
    topic = use_unexpired(store, command.topic, Use.READ)
    data = topic.open()
    log = data.log
    cursor = (
        None if command.subscription is None else data.subscription(command.subscription).cursor
    )
    if cursor is None:
        data.release_acknowledged()
    start = command.start or Start()
    skipped: RangeSet = skipped_by(log, start, store.now_ms, bool(cursor and cursor.compacted))
    for first, end in cursor.taken.ranges() if cursor else ():
        skipped.add(first, end)
    gaps = (gap for lane in log.lanes for gap in skipped.gaps(lane << LANE_SHIFT, log.ends[lane]))
    runs = (run for gap in gaps for run in (cursor or log).runs(*gap))
    return _first_live(topic, runs, min(command.count, _PEEK_MESSAGES_MAX))


def _first_live(topic: Topic, runs: Iterable[Run], count: int) -> list[StoredRun]:
    found: list[StoredRun] = []
    size = 0
    for entry, first, end in runs:
        while first < end:
            if count <= 0 or size > _PEEK_BYTES_MAX:
                return found
            expired, stop = expiry.split(topic, entry, first, end, count)
            if not expired:
                stop = min(stop, first + count)
                found.append(StoredRun(first, entry.time_ms, entry.slice(first, stop)))
                count -= stop - first
                size += found[-1].batch.weight
            first = stop
    return found


@handles(commands.Unload)
def unload(store: "Store", peer: Peer, command: commands.Unload) -> None:
    store.topics.close(store.topics.use(command.topic, Use.CLOSE), command.drain_ms / 1000)


@handles(commands.Transfer)
def transfer(store: "Store", peer: Peer, command: commands.Transfer) -> str:
    use_unexpired(store, command.topic, Use.CHANGE)
    if store.membership is None:
        raise Refused(Code.PRECONDITION_FAILED, "there is no other store: SQLite allows only one")
    return store.membership.transfer(store, command.topic, command.to)


@handles(commands.Compact)
def compact(store: "Store", peer: Peer, command: commands.Compact) -> Effect:
    return compaction.step(use_unexpired(store, command.topic, Use.CHANGE))


@handles(commands.Describe)
def describe_rows(store: "Store", peer: Peer, command: commands.Describe) -> list[TopicRow]:
    known = filter(None, map(store.topics.by_id.get, command.topics))
    topics = [topic for topic in known if not delete_if_expired(topic)]
    for topic in topics:
        if topic.admits(Use.READ):
            store.topics.guarded(topic, _make_current, topic)
    return [describe.row(topic) for topic in topics]


@handles(commands.ListAbnormal)
def list_abnormal(
    store: "Store", peer: Peer, command: commands.ListAbnormal
) -> dict[int, TopicState]:
    return {topic.id: topic.state for topic in store.topics.abnormal}


@handles(commands.Stats)
def stats(store: "Store", peer: Peer, command: commands.Stats) -> TopicStats:
    topic = use_unexpired(store, command.topic, Use.READ)
    _make_current(topic)
    store.topics.tidy(topic)
    return describe.stats(topic)


@handles(commands.InternalStats)
def internal_stats(store: "Store", peer: Peer, command: commands.InternalStats) -> dict[str, Any]:
    topic = use_unexpired(store, command.topic, Use.READ)
    store.topics.tidy(topic)
    return describe.internal_stats(topic)


@handles(commands.ListDue)
def list_due(store: "Store", peer: Peer, command: commands.ListDue) -> DuePage:
    return store.chores.list_due(command)


@handles(commands.RunStep)
def run_step(store: "Store", peer: Peer, command: commands.RunStep) -> Effect:
    return store.chores.run(command)
