"""A topic on its way to another cluster: its seal, and the consumers that have drained it."""

from collections.abc import Iterable

from keepwhile.actors.link.commands import Verdict
from keepwhile.actors.model.ranges import ENDLESS
from keepwhile.actors.model.vocabulary import LANE_SHIFT, REPLICATOR_PREFIX, Code
from keepwhile.store.topic.consumer import Consumer
from keepwhile.store.topic.data import TopicData
from keepwhile.store.topic.subscription import Subscription


def is_sealed(data: TopicData) -> bool:
    """A seal holds only while there is a destination. Lifting it does not wait for the job."""
    return data.info.has_destination and data.log.state.sealed


def set_seal(data: TopicData, sealed: bool) -> None:
    if data.log.state.sealed != sealed:
        data.log.state.sealed = sealed
        data.log.save()
        data.info.changed()


def _uncopied(data: TopicData) -> Subscription | None:
    """The replicator to the topic's new cluster, while it has a backlog."""
    found = data.subscriptions.get(f"{REPLICATOR_PREFIX}{data.info.policy.migrate_to}")
    return found if found and (found.cursor.ready or found.held_count) else None


def uncopied_since_ms(data: TopicData) -> int:
    """When the oldest message arrived that the new cluster has yet to confirm."""
    replicator = _uncopied(data)
    times = []
    for lane, end in data.log.ends.items():
        if replicator is not None:
            gaps = replicator.cursor.acknowledged.gaps(lane << LANE_SHIFT, end)
            spans = (span for gap in gaps for span in replicator.cursor.spans(*gap))
            times.append(next((span[0].time_ms for span in spans), ENDLESS))
    return min(times, default=ENDLESS)


def verdict_when_sealed(data: TopicData) -> Verdict:
    # Sent on at once, a publisher's next message would overtake the copies of its earlier ones.
    return Verdict.THROTTLED if _uncopied(data) else Verdict.SEALED


def drained(data: TopicData) -> list[Consumer]:
    if data.parked or _uncopied(data):
        return []
    empty = (each for each in data.readers if not (each.cursor.ready or each.held_count))
    return [consumer for each in empty if not each.replicates for consumer in each.members]


def dismiss(consumers: Iterable[Consumer]) -> None:
    """They stay attached, since a gateway keeps a connection that has another queue to drain."""
    for consumer in consumers:
        consumer.dismiss(Code.MOVED, "it has drained")
