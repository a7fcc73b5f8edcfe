"""Taking messages into a topic: duplicates, limits, lanes, and the append itself."""

# Compiled by mypyc.

from collections.abc import Sequence
from typing import TYPE_CHECKING

from keepwhile.actors.link.commands import Refusal, Verdict
from keepwhile.actors.model.messages import Batch, Facts
from keepwhile.actors.model.ranges import ENDLESS
from keepwhile.store.topics import expiry
from keepwhile.store.topics.data import TopicData
from keepwhile.store.topics.dedup import Producers
from keepwhile.store.topics.subscription import Subscription

if TYPE_CHECKING:
    from keepwhile.store.topics.topic import Topic

_OVERFLOW_STEPS_MAX = 64


def accept(topic: "Topic", batch: Batch) -> list[Refusal]:
    """Appends what an ACTIVE topic can take of a batch, and returns what it did not take."""
    data, policy = topic.open(), topic.policy
    limited = policy.overflow != "drop-head" and (
        policy.max_length is not None or policy.max_length_bytes is not None
    )
    if not batch.has_facts and not limited:
        _append(topic, data, batch, None)
        return []
    facts = batch.read_head().facts if batch.has_facts else None
    refusals = []
    wanted: Sequence[int] = range(batch.count)
    duplicates = []
    if facts and policy.deduplication and any(each and each.producer for each in facts):
        data.producers = data.producers or Producers(topic.id, topic.store.disk, topic.store.now_ms)
        duplicates = data.producers.duplicates(facts)
    if duplicates:
        wanted = sorted(set(wanted) - set(duplicates))
    # Consumers may take what was appended, which makes room for more of the same batch.
    while wanted and (room := _room(topic, data, batch, wanted) if limited else len(wanted)):
        taken, wanted = wanted[:room], wanted[room:]
        if len(taken) == batch.count:
            _append(topic, data, batch, facts)
        else:
            messages = batch.unpack().select(taken)
            _append(topic, data, messages.pack(), messages.facts)
    if duplicates and wanted and facts and data.producers:
        # The repeat of a message that did not fit is not stored either.
        unstored = {index for index in duplicates if not data.producers.has(facts[index])}
        duplicates = [index for index in duplicates if index not in unstored]
        wanted = sorted([*wanted, *unstored])
    if duplicates:
        refusals.append(Refusal(0, topic.id, Verdict.DUPLICATE, duplicates))
        sample = batch.unpack().select(duplicates)
        topic.note("duplicate", "its producer and sequence were stored before", len(sample), sample)
    if wanted:
        refusals.append(Refusal(0, topic.id, Verdict.MAXLEN, list(wanted)))
    return refusals


def reject(topic: "Topic", batch: Batch, refusal: Refusal) -> None:
    """Records a rejection, once it is final."""
    messages = batch.unpack()
    if refusal.indexes is not None:
        messages = messages.select(refusal.indexes)
    reason = "maxlen" if refusal.verdict is Verdict.MAXLEN else "unavailable"
    topic.note("rejected", reason, len(messages), messages)
    policy = topic.policy
    to_dlx = policy.overflow == "reject-publish-dlx" and policy.dead_letter_exchange is not None
    # A replicator offers its messages again and again, until they fit.
    if refusal.verdict is Verdict.MAXLEN and to_dlx and not messages.facts_at(0).origin:
        topic.discard(messages, "maxlen")


def _room(topic: "Topic", data: TopicData, batch: Batch, wanted: Sequence[int]) -> int:
    """How many of the wanted messages fit. Only ready messages count against the limits."""
    policy = topic.policy
    cursors = [subscription.cursor for subscription in data.of_users()]
    room = len(wanted)
    if policy.max_length is not None:
        room = min(room, policy.max_length - max((each.ready for each in cursors), default=0))
    if policy.max_length_bytes is not None and room > 0:
        free = policy.max_length_bytes - max((each.ready_bytes for each in cursors), default=0)
        if batch.size > free:
            sizes = batch.read_head().sizes
            for fitting, index in enumerate(wanted[:room]):
                free -= sizes[index]
                if free < 0:
                    return fitting
    return max(room, 0)


def _append(
    topic: "Topic", data: TopicData, batch: Batch, facts: list[Facts | None] | None
) -> None:
    log, policy, now_ms = data.log, topic.policy, topic.store.now_ms
    store = (batch.persistent or topic.record.type != "classic") and topic.record.durable
    by_lane = [(0, batch)]
    if facts:
        if not log.state.has_ttl and any(each and each.ttl_ms is not None for each in facts):
            log.state.has_ttl = True
            log.save()
        if data.producers and policy.deduplication and data.producers.record(facts, now_ms):
            store = True  # Else a crash would keep the sequence numbers and lose the messages.
        if policy.max_priority:
            by_lane = _by_lane(batch, facts, policy.max_priority)
    readers = data.readers()
    cache = any(each.consumers and not each.lagging for each in readers)
    topic.published_ms = now_ms
    topic.counts.published += batch.count
    topic.counts.published_bytes += batch.size
    if data.uncompacted_bytes is not None:
        data.uncompacted_bytes += batch.size
    topic.changed()
    for lane, part in by_lane:
        entry = log.append(lane, now_ms, part, store, cache)
        backlog_before = False
        for subscription in readers:
            cursor = subscription.cursor
            backlog_before = backlog_before or cursor.ready > 0 or subscription.held_count > 0
            cursor.ready += part.count
            cursor.ready_bytes += part.size
        for subscription in readers:
            if subscription.hungry:
                topic.store.topics.guarded(topic, subscription.dispatch, entry)
        if log.state.has_ttl:
            expiry.note_appended(topic, entry, backlog_before)
    if policy.overflow == "drop-head" and (
        policy.max_length is not None or policy.max_length_bytes is not None
    ):
        topic.store.topics.guarded(topic, drop_heads, topic)


def _by_lane(batch: Batch, facts: list[Facts | None], highest: int) -> list[tuple[int, Batch]]:
    lanes: dict[int, list[int]] = {}
    for index, each in enumerate(facts):
        lanes.setdefault(min(each.priority, highest) if each else 0, []).append(index)
    if len(lanes) == 1:
        return [(next(iter(lanes)), batch)]
    messages = batch.unpack()
    return [(lane, messages.select(lanes[lane]).pack()) for lane in sorted(lanes, reverse=True)]


def drop_heads(topic: "Topic") -> None:
    """Brings each subscription within the topic's limits, in bounded steps."""
    policy = topic.policy
    # While it may not deliver, it may not know either which of its messages consumers hold.
    if policy.overflow != "drop-head" or not topic.may_deliver():
        return
    count_max = ENDLESS if policy.max_length is None else policy.max_length
    bytes_max = ENDLESS if policy.max_length_bytes is None else policy.max_length_bytes
    for subscription in topic.open().of_users():
        if not shrink(subscription, count_max, bytes_max, "maxlen"):
            topic.postpone()


def shrink(subscription: Subscription, count_max: int, bytes_max: int, reason: str) -> bool:
    """Discards from the head, and returns whether what is ready is now within both limits."""
    cursor = subscription.cursor
    for _ in range(_OVERFLOW_STEPS_MAX):
        if cursor.ready <= count_max and cursor.ready_bytes <= bytes_max:
            return True
        run = cursor.head() if reason == "maxlen" else subscription.oldest()
        if run is None:
            return True
        entry, first, end = run
        count = max(cursor.ready - count_max, 0)
        excess_bytes = cursor.ready_bytes - bytes_max
        if excess_bytes > 0:
            for dropped, body in enumerate(entry.messages(first, end).bodies, 1):
                count = max(count, dropped)
                excess_bytes -= len(body)
                if excess_bytes <= 0:
                    break
        subscription.discard_ready((entry, first, min(end, first + count)), reason)
    return False
