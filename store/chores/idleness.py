"""Chores about things that nobody uses: topics, subscriptions and producers."""

from keepwhile.actors.link.commands import Effect, Step
from keepwhile.actors.model.policy import FOREVER
from keepwhile.actors.model.ranges import ENDLESS
from keepwhile.actors.model.vocabulary import DEFAULT_SUBSCRIPTION, REPLICATOR_PREFIX, Code, Refused
from keepwhile.store.topics.subscription import Subscription
from keepwhile.store.topics.topic import Topic


def expires_ms(topic: Topic) -> int:
    """When `x-expires` runs out."""
    if topic.policy.expires is None or topic.attached_count():
        return ENDLESS
    return topic.used_ms + topic.policy.expires


def _inactive_ms(topic: Topic) -> int:
    policy = topic.policy
    if policy.inactive_delete == "off" or not all(each.replicates for each in topic.consumers):
        return ENDLESS
    due_ms = max(topic.used_ms, topic.published_ms) + policy.inactive_after_ms
    if topic.untouched:
        return (
            ENDLESS if topic.is_queue and policy.inactive_delete == "no-subscriptions" else due_ms
        )
    data = topic.open()
    subscriptions = data.subscriptions.values()
    if policy.inactive_delete == "no-subscriptions" and data.of_users():
        return ENDLESS
    if data.parked or any(each.cursor.ready or each.held_count for each in subscriptions):
        return ENDLESS
    if policy.retains and data.log.count and policy.retention_ms is not None:
        # Retention promises to keep its messages for this long.
        if policy.retention_ms == FOREVER:
            return ENDLESS
        return max(due_ms, topic.published_ms + policy.retention_ms)
    return due_ms


def topic_due_ms(topic: Topic) -> int:
    return min(expires_ms(topic), _inactive_ms(topic))


def delete_topic(topic: Topic, step: Step | None = None) -> Effect:
    expired = expires_ms(topic) <= topic.store.now_ms
    why = f"it was unused for {topic.policy.expires} ms" if expired else "it was inactive"
    topic.store.delete_topic(topic, why)
    return Effect(1)


def _expiry_ms(topic: Topic, subscription: Subscription) -> int:
    name, expiry_ms = subscription.name or "", topic.policy.subscription_expiry_ms
    is_the_queue = name == DEFAULT_SUBSCRIPTION and topic.is_queue
    in_use = any(consumer.subscription is subscription for consumer in topic.consumers)
    if expiry_ms is None or in_use or is_the_queue or name.startswith(REPLICATOR_PREFIX):
        return ENDLESS
    return subscription.used_ms + expiry_ms


def subscription_due_ms(topic: Topic) -> int:
    if topic.policy.subscription_expiry_ms is None or topic.untouched:
        return ENDLESS
    subscriptions = topic.open().subscriptions.values()
    return min((_expiry_ms(topic, each) for each in subscriptions), default=ENDLESS)


def delete_subscription(topic: Topic, step: Step) -> Effect:
    data = topic.open()
    subscription = data.subscriptions.get(step.name)
    if subscription is None or _expiry_ms(topic, subscription) > topic.store.now_ms:
        raise Refused(Code.PRECONDITION_FAILED, f"subscription '{step.name}' is not idle")
    data.drop_subscription(subscription, f"subscription '{step.name}' was idle")
    return Effect(1)


def producer_due_ms(topic: Topic) -> int:
    producers = topic.data and topic.data.producers
    if not producers or not producers.heard_ms:
        return ENDLESS
    return next(iter(producers.heard_ms.values())) + topic.policy.producer_expiry_ms


def forget_producers(topic: Topic, step: Step) -> Effect:
    producers = topic.open().producers
    assert producers is not None
    since_ms = topic.store.now_ms - topic.policy.producer_expiry_ms
    return Effect(producers.forget_silent(min(since_ms, step.before_ms or since_ms)))
