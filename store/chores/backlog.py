"""Chores about backlogs: quotas, and cursors that lag."""

from keepwhile.actors.link.commands import Effect, Step
from keepwhile.actors.model.ranges import ENDLESS
from keepwhile.actors.model.vocabulary import Code, Refused
from keepwhile.store.topics import intake
from keepwhile.store.topics.subscription import Subscription
from keepwhile.store.topics.topic import Topic

_EVICTIONS_PER_STEP = 64


def over_quota_ms(topic: Topic) -> int:
    """When the topic is, or will be, over its backlog quota."""
    policy = topic.policy
    if (policy.backlog_quota_bytes is None and policy.backlog_quota_ms is None) or topic.untouched:
        return ENDLESS
    due_ms = ENDLESS
    for subscription in topic.open().subscriptions.values():
        # What consumers hold cannot be evicted.
        if policy.backlog_quota_action == "evict" and not subscription.cursor.ready:
            continue
        limit = policy.backlog_quota_bytes
        if limit is not None and subscription.backlog_bytes() >= max(limit, 1):
            return 0
        if policy.backlog_quota_ms is not None and (oldest_ms := subscription.oldest_ms()):
            due_ms = min(due_ms, oldest_ms + policy.backlog_quota_ms)
    return due_ms


def quota_due_ms(topic: Topic) -> int:
    over_ms = over_quota_ms(topic)
    if topic.throttle:
        in_force = (
            over_ms <= topic.store.now_ms and topic.throttle == topic.policy.backlog_quota_action
        )
        return ENDLESS if in_force else 0
    return 0 if topic.data is not None and topic.data.evicting else over_ms


def enforce_quota(topic: Topic, step: Step) -> Effect:
    over = over_quota_ms(topic) <= topic.store.now_ms
    data = topic.open()
    wanted = topic.policy.backlog_quota_action if over else "lift"
    if step.action == "evict" == topic.policy.backlog_quota_action and (over or data.evicting):
        topic.throttle = ""
        return _evict(topic, step)
    data.evicting = False
    if step.action != wanted:
        raise Refused(Code.PRECONDITION_FAILED, f"the backlog of {topic.label} has changed")
    topic.throttle = "" if wanted == "lift" else wanted
    return Effect(1)


def _evict(topic: Topic, step: Step) -> Effect:
    """Down to `amount` bytes, and to what arrived after `before_ms`."""
    data = topic.open()
    count, done = 0, True
    for subscription in data.subscriptions.values():
        cursor = subscription.cursor
        before = cursor.ready
        if step.amount is not None:
            held_bytes = subscription.backlog_bytes() - cursor.ready_bytes
            done &= intake.shrink(
                subscription, ENDLESS, max(step.amount - held_bytes, 0), "evicted"
            )
        if step.before_ms is not None:
            done &= _evict_older(subscription, step.before_ms)
        count += before - cursor.ready
    data.evicting = not done
    return Effect(count, more=not done)


def _evict_older(subscription: Subscription, before_ms: int) -> bool:
    for _ in range(_EVICTIONS_PER_STEP):
        run = subscription.oldest()
        if run is None or run[0].time_ms > before_ms:
            return True
        subscription.discard_ready(run, "evicted")
    return False


def _should_lag(subscription: Subscription) -> bool:
    # Readmitted only well below the threshold, so that it does not flap.
    threshold = subscription.topic.policy.lagging_messages
    return subscription.cursor.ready * (2 if subscription.lagging else 1) >= threshold


def lag_due_ms(topic: Topic) -> int:
    readers = topic.data.readers() if topic.data else ()
    return 0 if any(_should_lag(each) != each.lagging for each in readers) else ENDLESS


def mark_lagging(topic: Topic, step: Step) -> Effect:
    data, lagging, count = topic.open(), step.action == "lag", 0
    for subscription in data.readers():
        if (subscription.name or "") == step.name and _should_lag(subscription) == lagging:
            count += subscription.lagging != lagging
            subscription.lagging = lagging
    data.shed_cache()
    return Effect(count)
