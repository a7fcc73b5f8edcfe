"""Chores about other clusters: the cursors of replication, and moving a topic away."""

from collections.abc import Iterable

from keepwhile.actors.link.commands import Effect, Reader, Start, Step, Verdict
from keepwhile.actors.link.frames import Dismiss
from keepwhile.actors.model.ranges import ENDLESS
from keepwhile.actors.model.vocabulary import LANE_SHIFT, REPLICATOR_PREFIX, Code, Outcome, Refused
from keepwhile.store.topics.consumer import Consumer
from keepwhile.store.topics.subscription import Subscription
from keepwhile.store.topics.topic import Topic

# Sealing makes publishers wait for the replicator, so it waits until that one is this close.
_SEAL_LAG_MS_MAX = 2000


def _stale(topic: Topic, step: Step) -> Refused:
    return Refused(Code.PRECONDITION_FAILED, f"'{step.action}' is not due for {topic.label}")


# Replication.


def _mismatched(topic: Topic) -> set[str]:
    """The replicators' cursors that the policy wants and are missing, or the other way round."""
    subscriptions = {} if topic.untouched else topic.open().subscriptions
    present = {name for name, each in subscriptions.items() if each.replicates}
    return present ^ topic.replicators_wanted()


def replication_due_ms(topic: Topic) -> int:
    return 0 if _mismatched(topic) else ENDLESS


def reconcile_replicator(topic: Topic, step: Step) -> Effect:
    data, name = topic.open(), REPLICATOR_PREFIX + step.name
    subscription = data.subscriptions.get(name)
    if name not in _mismatched(topic) or step.action != ("stop" if subscription else "start"):
        raise _stale(topic, step)
    if subscription is None:
        data.subscribe(name, Start("first"), compacted=False)
        return Effect(1)
    why = f"replication to cluster '{step.name}' was stopped"
    for consumer in [each for each in topic.consumers if each.subscription is subscription]:
        consumer.peer.notify(Dismiss(consumer.reader.number, Code.NOT_FOUND, why))
        consumer.peer.release([consumer], Outcome.LINK_LOST)
    if subscription.cursor.ready:
        topic.note("dropped", why, subscription.cursor.ready)
    data.unsubscribe(subscription)
    return Effect(1)


def check_replicator(topic: Topic, reader: Reader) -> None:
    """Only the job makes a replicator's cursor, and no second reader may disturb its order."""
    if reader.subscription is not None and reader.subscription.startswith(REPLICATOR_PREFIX):
        topic.open().subscription(reader.subscription)
        if topic.store.peers.resyncing:
            raise Refused(Code.EXCLUSIVE, "gateways have yet to report their replicators")


# Migration.


def has_destination(topic: Topic) -> bool:
    """A seal holds only so long. Lifting it does not wait for the scheduler."""
    cluster = topic.policy.migrate_to
    return bool(cluster and topic.store.metadata.tree.id_at("parameter", "", "cluster", cluster))


def _uncopied(topic: Topic) -> Subscription | None:
    """The replicator to the topic's new cluster, while it has a backlog."""
    found = topic.open().subscriptions.get(f"{REPLICATOR_PREFIX}{topic.policy.migrate_to}")
    return found if found and (found.cursor.ready or found.held_count) else None


def objection(topic: Topic) -> Verdict | None:
    """What a publish to a sealed topic gets."""
    if not has_destination(topic):
        return None
    # Sent on at once, its next message would overtake the copies of its earlier ones.
    return Verdict.THROTTLED if _uncopied(topic) else Verdict.SEALED


def _may_seal(topic: Topic) -> bool:
    name = f"{REPLICATOR_PREFIX}{topic.policy.migrate_to}"
    if name in _mismatched(topic):
        return False
    replicator = _uncopied(topic)
    if replicator is None:
        return True
    cursor, since_ms = replicator.cursor, topic.store.now_ms - _SEAL_LAG_MS_MAX
    for lane, end in cursor.log.ends.items():
        gaps = cursor.acknowledged.gaps(lane << LANE_SHIFT, end)
        oldest = next((run for gap in gaps for run in cursor.runs(*gap)), None)
        if oldest is not None and oldest[0].time_ms < since_ms:
            return False
    return True


def _drained(topic: Topic, consumers: Iterable[Consumer]) -> list[Consumer]:
    if topic.open().parked or _uncopied(topic):
        return []
    return [
        consumer
        for consumer in consumers
        if (subscription := consumer.subscription)
        and not (subscription.replicates or subscription.cursor.ready or subscription.held_count)
    ]


def dismiss_drained(topic: Topic, consumers: Iterable[Consumer]) -> int:
    """They stay attached: a gateway keeps a connection that has another queue to drain."""
    drained = _drained(topic, consumers)
    for consumer in drained:
        consumer.peer.notify(Dismiss(consumer.reader.number, Code.MOVED, "it has drained"))
    return len(drained)


def _next_action(topic: Topic) -> str | None:
    sealed = not topic.untouched and topic.open().log.state.sealed
    if topic.policy.migrate_to is None:
        return "unseal" if sealed else None
    if not has_destination(topic):
        return "complain"
    if not sealed:
        return "seal" if _may_seal(topic) else None
    return "dismiss" if _drained(topic, topic.consumers) else None


def migration_due_ms(topic: Topic) -> int:
    return 0 if _next_action(topic) else ENDLESS


def _set_seal(topic: Topic, sealed: bool) -> None:
    log = topic.open().log
    if log.state.sealed != sealed:
        log.state.sealed = sealed
        log.save()
        topic.changed()


def migrate(topic: Topic, step: Step) -> Effect:
    cluster, action = topic.policy.migrate_to or "", _next_action(topic)
    if action == "complain":
        # If the cluster comes back, sealing must wait for the replicator again.
        if not topic.untouched:
            _set_seal(topic, False)
        raise Refused(Code.INVALID, f"'migrate-to' names cluster '{cluster}', which is not defined")
    if (step.action, step.name) != (action, cluster):
        raise _stale(topic, step)
    if action == "dismiss":
        return Effect(dismiss_drained(topic, topic.consumers))
    _set_seal(topic, action == "seal")
    return Effect(1)
