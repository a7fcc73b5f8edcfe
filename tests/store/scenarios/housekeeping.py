from keepwhile.actors.link import commands
from keepwhile.actors.model.messages import Facts
from tests.store.rig import bodies_of
from tests.store.scenarios import scenario


@scenario
def backlog_quota(rig):
    topic = rig.gateway.declare(backlog_quota_bytes=10, backlog_quota_action="evict")
    rig.gateway.publish(topic, [b"oldest", b"newest"])
    return lambda: rig.gateway.peek(topic, "default") == [b"newest"]


@scenario
def inactive_topics(rig):
    topic = rig.gateway.declare(inactive_delete="caught-up", inactive_after_ms=1000)
    rig.advance(1000)
    return lambda: topic not in rig.tree.by_id


@scenario
def message_expiry(rig):
    topic = rig.gateway.declare(message_ttl=1000)
    rig.gateway.publish(topic, [b"stale"])
    rig.advance(1000)
    # Not by its stats, which never count an expired message.
    return lambda: any(e.fate == "expired" for e in rig.gateway.ask(commands.History(limit=1)))


@scenario
def compaction(rig):
    topic = rig.gateway.declare(kind="log", compaction_threshold_bytes=1)
    rig.gateway.ask(commands.Subscribe(topic, "view", compacted=True))
    rig.gateway.publish(topic, [b"old", b"new"], [Facts(key="k")] * 2)
    return lambda: bodies_of(rig.gateway.ask(commands.Peek(topic, "view"))) == [b"new"]


@scenario
def consumed_ledgers(rig):
    topic = rig.gateway.declare(kind="stream", retention_ms=1000)
    rig.gateway.publish(topic, [b"old"])
    rig.advance(1000)
    rig.gateway.publish(topic, [b"new"])
    return lambda: rig.gateway.peek(topic) == [b"new"]


@scenario
def dedup_producers(rig):
    topic = rig.gateway.declare(producer_expiry_ms=1000)
    rig.gateway.publish(topic, [b"m"], [Facts(producer="p", sequence=1)])
    rig.advance(1000)
    return lambda: rig.gateway.stats(topic).producers == 0


@scenario
def dedup_snapshot(rig):
    topic = rig.gateway.declare()
    rig.gateway.publish(topic, [b"m"], [Facts(producer="p", sequence=1)])
    return lambda: rig.gateway.stats(topic).unsnapshotted_entries == 0


@scenario
def inactive_subscriptions(rig):
    topic = rig.gateway.declare(kind="log", subscription_expiry_ms=1000)
    rig.gateway.ask(commands.Subscribe(topic, "idle"))
    rig.advance(1000)
    return lambda: not rig.gateway.stats(topic).subscriptions


@scenario
def backlogged_cursors(rig):
    topic = rig.gateway.declare(lagging_messages=2)
    rig.gateway.publish(topic, [b"a", b"b"])
    return lambda: rig.gateway.stats(topic).subscriptions[0].lagging
