"""The messages that would go with a topic."""

from collections.abc import Container

from keepwhile.actors.model.messages import Batch, Messages
from keepwhile.actors.model.records import Removal
from keepwhile.actors.model.vocabulary import LANE_SHIFT
from keepwhile.store.disk import Key
from keepwhile.store.topics.data import TopicData
from keepwhile.store.topics.log import VIEW
from keepwhile.store.topics.topic import Topic

# A store serves nobody while it reads, so one turn reads about this many doomed topics at most.
TOPICS_READ_MAX = 200


def may_read(topics: Container[int], removals: list[Removal]) -> bool:
    return sum(each.node.id in topics for each in removals) <= TOPICS_READ_MAX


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
    if edge:
        total += sum(
            log.measure(VIEW + low, VIEW + high)[0] for low, high in unwanted.within(0, edge)
        )
    if data.parked:
        total += sum(batch.count for _, batch in topic.store.disk.scan(topic.id, Key.PARKED, Batch))
    return total


def _oldest(topic: Topic) -> Messages | None:
    data = topic.open()
    unwanted = data.unwanted()
    for lane, lane_end in data.log.ends.items():
        for gap in unwanted.gaps(lane << LANE_SHIFT, lane_end):
            for entry, first, end in data.log.runs(*gap):
                return entry.messages(first, end)
    return None


def note_deleted(topic: Topic, why: str, read: bool) -> None:
    if lost := count(topic, read):
        topic.note("dropped", f"its queue went: {why}", lost, _oldest(topic) if read else None)
