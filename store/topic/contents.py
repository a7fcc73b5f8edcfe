"""The messages that would go with a topic."""

from keepwhile.actors.model.messages import Batch, Messages
from keepwhile.actors.model.vocabulary import LANE_SHIFT
from keepwhile.store.disk import Key
from keepwhile.store.storage import Damaged
from keepwhile.store.storage.structures import VIEW
from keepwhile.store.topic.data import TopicData
from keepwhile.store.topic.topic import Topic

# A store serves nobody while it reads, so one turn reads about this many doomed topics at most.
TOPICS_READ_MAX = 200


def _estimate(data: TopicData) -> int:
    """From memory. It is exact for a plain queue."""
    if not data.frees_acknowledged():
        return data.log.count
    return max(each.cursor.ready + each.held_count for each in data.subscriptions.values())


def count(topic: Topic, read: bool) -> int:
    """Ready, unacknowledged, retained, compacted and parked messages, each once."""
    if topic.untouched or (topic.data is None and not read):
        return 0
    data = topic.open()
    log, edge = data.log, data.log.state.compacted_to
    plain = len(data.subscriptions) == 1 and data.frees_acknowledged() and not (edge or data.parked)
    if plain or not read:
        return _estimate(data)
    total, unwanted = log.count, data.unwanted()
    if total:
        total -= sum(log.measure(first, end)[0] for first, end in unwanted.ranges())
    total += sum(log.measure(VIEW + low, VIEW + high)[0] for low, high in unwanted.within(0, edge))
    if data.parked:
        parked = topic.info.turn.disk.scan(topic.info.id, Key.PARKED, Batch)
        total += sum(batch.count for _, batch in parked)
    return total


def _oldest(data: TopicData) -> Messages | None:
    unwanted = data.unwanted()
    for lane, lane_end in data.log.ends.items():
        for gap in unwanted.gaps(lane << LANE_SHIFT, lane_end):
            for entry, first, end in data.log.spans(*gap):
                return entry.messages(first, end)
    return None


def note_deleted(topic: Topic, why: str, read: bool) -> None:
    try:
        if lost := count(topic, read):
            sample = _oldest(topic.open()) if read else None
            topic.info.note("dropped", f"its queue went: {why}", lost, sample)
    except Damaged as damage:  # The delete must go on.
        topic.info.fence_damaged(damage)
