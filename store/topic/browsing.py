"""What an operator does with a topic's messages: peek, locate, skip, seek and purge."""

from msgspec.structs import replace

from keepwhile.actors.link.commands import UNLIMITED, Peek, Start
from keepwhile.actors.model.ranges import ENDLESS
from keepwhile.actors.model.reports import Location, StoredRun
from keepwhile.actors.model.vocabulary import LANE_SHIFT, Outcome
from keepwhile.store.storage.structures import VIEW
from keepwhile.store.topic import compaction
from keepwhile.store.topic.cursor import skipped_by
from keepwhile.store.topic.data import TopicData
from keepwhile.store.topic.subscription import Subscription

_PEEK_BYTES_MAX = 16 * 1024 * 1024
_PEEK_MESSAGES_MAX = 10_000


def peek(data: TopicData, wanted: Peek) -> list[StoredRun]:
    """A subscription's ready messages or, without one, the log's. None of them has expired."""
    name, start = wanted.subscription, wanted.start or Start()
    log, cursor = data.log, None if name is None else data.subscription(name).cursor
    data.release_acknowledged()
    skipped = skipped_by(log, start, data.info.turn.now_ms, bool(cursor and cursor.compacted))
    # Higher lanes are read first, so they lie before a position. Position 0 is the very start.
    resumed = [start.value] if start.at == "position" and start.value else []
    for position in resumed + ([] if wanted.after is None else [wanted.after + 1]):
        lane = position >> LANE_SHIFT
        skipped.add(lane << LANE_SHIFT, position)
        skipped.add(min((lane + 1) << LANE_SHIFT, ENDLESS), ENDLESS)
    for first, end in cursor.taken.ranges() if cursor else ():
        skipped.add(first, end)
    gaps = (gap for lane in log.lanes for gap in skipped.gaps(lane << LANE_SHIFT, log.ends[lane]))
    found: list[StoredRun] = []
    count, size = min(wanted.count, _PEEK_MESSAGES_MAX), 0
    for entry, first, end in (span for gap in gaps for span in (cursor or log).spans(*gap)):
        while first < end:
            if count <= 0 or size > _PEEK_BYTES_MAX:
                return found
            expired, stop = data.deadlines.split(entry, first, end, count)
            if not expired:
                stop = min(stop, first + count)
                messages = entry.messages(first, stop)
                size += messages.weight()
                if not wanted.with_bodies:
                    messages = replace(messages, bodies=[b""] * len(messages))
                batch = replace(messages.pack(), size=entry.size(first, stop))
                found.append(StoredRun(first, entry.time_ms, batch))
                count -= stop - first
            first = stop
    return found


def locate(data: TopicData, position: int) -> list[Location]:
    found = []
    for name, subscription in data.subscriptions.items():
        if position in subscription.cursor.acknowledged:
            continue
        holder = next((each for each in subscription.members if position in each.held), None)
        if holder is None:
            found.append(Location(position, name, "waiting"))
        else:
            found.append(
                Location(position, name, "held", f"{holder.gateway}/{holder.reader.connection}")
            )
    data.release_acknowledged()
    return found or (
        [] if position in data.log.released else [Location(position, None, "retained")]
    )


def skip(subscription: Subscription, count: int, why: str) -> int:
    """Acknowledges ready messages unread, from the head, and returns how many."""
    cursor, info = subscription.cursor, subscription.info
    if count == UNLIMITED:
        subscription.end_delays(early=True)
    sample = cursor.head()
    before = cursor.ready
    if count == UNLIMITED or count >= before:
        for lane in cursor.log.lanes:
            cursor.skip(lane << LANE_SHIFT, ENDLESS)
    else:
        while before - cursor.ready < count and (span := cursor.head()):
            cursor.skip(span[1], min(span[2], span[1] + count - (before - cursor.ready)))
    skipped = before - cursor.ready
    if sample and skipped:
        entry, first, end = sample
        info.note("purged", why, skipped, entry.messages(first, min(end, first + skipped)))
    info.changed()
    info.turn.must_commit = True
    return skipped


def seek(data: TopicData, subscription: Subscription, to: Start) -> None:
    """Consumers stay attached. Settling what they were sent before has no effect."""
    info, cursor = data.info, subscription.cursor
    subscription.finish_settling()
    subscription.end_delays(early=True)
    data.release_acknowledged()
    for consumer in subscription.members:
        subscription.settle(consumer, [0, ENDLESS], Outcome.LINK_LOST)
    before = skipped_by(data.log, to, info.turn.now_ms, cursor.compacted)
    unread = [gap for span in before.ranges() for gap in cursor.taken.gaps(*span)]
    if oldest := next((span for gap in unread for span in cursor.spans(*gap)), None):
        count = sum(cursor.measure(*gap)[0] for gap in unread)
        why = f"subscription '{subscription.name}' was moved past it"
        info.note("purged", why, count, oldest[0].messages(oldest[1], oldest[2]))
    cursor.move_to(before)
    data.release_all_acknowledged()
    data.checkpoint()
    subscription.note_use()
    info.dispatch_later()


def purge(data: TopicData) -> int:
    """Returns how many messages went."""
    log, why = data.log, "the queue was purged"
    if data.of_users():
        count = max(skip(each, UNLIMITED, why) for each in data.of_users())
        compaction.purge_view(data)
        if data.info.policy.compaction_threshold_bytes is not None:
            # Else they would stay for the next compaction, and enter the view.
            for first, end in data.unwanted().ranges():
                data.release(first, end)
            log.save()
        return count
    only_in_view = log.released.within(0, log.state.compacted_to)
    count = sum(log.measure(VIEW + first, VIEW + end)[0] for first, end in only_in_view)
    compaction.purge_view(data)
    for lane in log.ends:
        # What a replicator has yet to copy stays.
        base, end = lane << LANE_SHIFT, data.passed_by_subscriptions(lane)
        count += sum(log.measure(*gap)[0] for gap in log.released.gaps(base, end))
        data.release(base, end)
    log.save()
    data.info.changed()
    if count:
        data.info.note("purged", why, count)
    return count
