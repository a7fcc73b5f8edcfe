"""What leaves a topic, when, and what the history says of it."""

import pytest

from keepwhile.actors.link import commands
from keepwhile.actors.link.commands import Start, Verdict
from keepwhile.actors.link.frames import Dismiss
from keepwhile.actors.model.messages import Facts
from keepwhile.actors.model.records import Binding, Exchange, Parameter, Topic
from keepwhile.actors.model.vocabulary import Code, Outcome, Refused
from keepwhile.store.disk import Key
from keepwhile.store.storage.structures import VIEW
from keepwhile.store.topic.contents import TOPICS_READ_MAX
from tests.store.rig import bodies_of, messages


def discards(gateway):
    events = gateway.ask(commands.History())
    return sorted((each.name, each.fate, each.count) for each in events if each.count)


def keyed(gateway, topic, *bodies):
    """Each under its first byte."""
    gateway.publish(topic, list(bodies), [Facts(key=chr(body[0])) for body in bodies])


def compact(gateway, topic):
    while gateway.ask(commands.Compact(topic)).more:
        pass


def read_compacted(gateway, topic):
    reader = gateway.reader(topic, None, compacted=True)
    bodies = bodies_of(gateway.get(reader, 100))
    gateway.ask(commands.Detach(reader.number, True))
    return bodies


def delaying_exchange(gateway, topic):
    arguments = {"x-delayed-type": "fanout"}
    exchange = gateway.put(Exchange("/", "later", "x-delayed-message", arguments=arguments))
    gateway.put(Binding(exchange, topic))
    return exchange


def delay(gateway, exchange, count=1):
    batch = messages([b"d"] * count, [Facts(delay_ms=5000)] * count, exchange="later").pack()
    return gateway.ask(commands.Publish([(exchange,)], [batch.unpack()]))


# Compaction.


@pytest.mark.parametrize("compacted", [False, True])
def test_a_queue_that_was_compacted_once_still_frees_what_is_acknowledged(gateway, compacted):
    topic = gateway.declare(kind="log")
    gateway.ask(commands.Subscribe(topic, "s", compacted=compacted))
    keyed(gateway, topic, b"a1")
    compact(gateway, topic)
    keyed(gateway, topic, b"b1", b"b2")
    gateway.ask(commands.Skip(topic, "s"))
    assert gateway.stats(topic).stored == 0
    keyed(gateway, topic, b"c1")
    assert read_compacted(gateway, topic) == [b"a1", b"c1"]


@pytest.mark.parametrize(("threshold", "stored"), [(None, 0), (1000, 2)])
def test_only_a_threshold_makes_retention_wait_for_compaction(rig, gateway, threshold, stored):
    topic = gateway.declare(kind="stream", max_age="1s", compaction_threshold_bytes=threshold)
    keyed(gateway, topic, b"a1")
    compact(gateway, topic)
    keyed(gateway, topic, b"a2", b"a3")
    rig.advance(1000)
    rig.run_job("consumed_ledgers")
    assert gateway.stats(topic).stored == stored


@pytest.mark.parametrize("kind", ["log", "classic"])
@pytest.mark.parametrize("threshold", [None, 1000])
def test_a_purge_empties_the_compacted_view(rig, gateway, kind, threshold):
    topic = gateway.declare(kind=kind, compaction_threshold_bytes=threshold)
    keyed(gateway, topic, b"a1", b"b1")
    compact(gateway, topic)
    keyed(gateway, topic, b"c1")
    assert gateway.ask(commands.Purge(topic)) == 3
    assert read_compacted(gateway, topic) == []
    rig.advance(1100)
    assert not rig.storage.rows("entries")
    rig.crash()
    keyed(gateway, topic, b"a2")
    compact(gateway, topic)
    assert read_compacted(gateway, topic) == [b"a2"]


def purge_and_crash(rig, gateway):
    """Returns a topic whose view was still being deleted."""
    topic = gateway.declare(kind="log")
    gateway.publish(topic, [b"m"] * 9000, [Facts(key=str(key)) for key in range(9000)])
    compact(gateway, topic)
    gateway.ask(commands.Purge(topic))
    rig.crash()
    assert rig.storage.measure(topic, VIEW, VIEW + 9000)[0]
    return topic


@pytest.mark.interpreted
def test_a_purged_view_does_not_return_after_a_crash_in_its_deletion(rig, gateway):
    topic = purge_and_crash(rig, gateway)
    keyed(gateway, topic, b"c1")
    compact(gateway, topic)
    assert read_compacted(gateway, topic) == [b"c1"]


def test_the_deletion_of_a_purged_view_resumes_after_a_crash(rig, gateway):
    topic = purge_and_crash(rig, gateway)
    rig.advance(1100)
    assert not rig.storage.rows("entries")
    assert not rig.store.disk.count(topic, Key.COMPACTED_KEY)


@pytest.mark.parametrize("name", [None, "s"])
def test_a_compacted_reader_goes_on_after_a_purge(rig, gateway, name):
    topic = gateway.declare()
    keyed(gateway, topic, b"a1", b"b1", b"c1")
    compact(gateway, topic)
    gateway.ask(commands.Skip(topic, "default"))
    reader = gateway.reader(topic, name, compacted=True)
    assert bodies_of(gateway.get(reader, 1)) == [b"a1"]
    gateway.ask(commands.Purge(topic))
    gateway.settle(reader, 0, 1, Outcome.REQUEUE)
    rig.advance(1100)
    keyed(gateway, topic, b"d1")
    assert bodies_of(gateway.get(reader, 9)) == [b"d1"]


# Subscriptions.


def test_a_seek_records_what_it_passes_over(gateway):
    topic = gateway.declare(retention_ms=-1)
    gateway.publish(topic, [b"acknowledged", b"held", b"ready", b"stays"])
    gateway.get(reader := gateway.reader(topic), 2)
    gateway.settle(reader, 0, 1)
    gateway.ask(commands.Seek(topic, "default", Start("position", 3)))
    gateway.ask(commands.Seek(topic, "default", Start("first")))
    assert discards(gateway) == [("q", "purged", 2)]


def test_a_queue_keeps_its_own_subscription_however_idle(rig, gateway):
    topic = gateway.declare(subscription_expiry_ms=1000)
    gateway.ask(commands.Subscribe(topic, "extra"))
    gateway.publish(topic, [b"a", b"b", b"c"])
    gateway.ask(commands.Skip(topic, "default", 1))
    rig.advance(1000)
    rig.run_job("inactive_subscriptions")
    assert [each.name for each in gateway.stats(topic).subscriptions] == ["default"]
    assert gateway.peek(topic) == [b"b", b"c"]
    assert discards(gateway) == [("q", "dropped", 1), ("q", "purged", 1)]


def test_a_log_keeps_the_backlog_of_its_last_subscription_and_no_more(gateway):
    topic = gateway.declare(kind="log")
    gateway.publish(topic, [b"a", b"b"])
    gateway.get(reader := gateway.reader(topic), 1)
    gateway.settle(reader, 0, 1)
    gateway.ask(commands.Unsubscribe(topic, "default"))
    assert (gateway.peek(topic), discards(gateway)) == ([b"b"], [])


# Deletes.


@pytest.mark.parametrize("unloaded", [False, True])
def test_a_delete_answers_with_ready_messages_and_records_all(gateway, unloaded):
    topic = gateway.declare()
    gateway.publish(topic, [b"held", b"acknowledged", b"ready"])
    gateway.get(reader := gateway.reader(topic), 2)
    gateway.settle(reader, 1, 2)
    if unloaded:
        gateway.ask(commands.Unload(topic))
    assert gateway.ask(commands.Delete(topic, dry_run=True)).messages == 2
    assert gateway.ask(commands.Condemn(topic, commands.Delete(topic, dry_run=True))) == 2
    assert gateway.ask(commands.Delete(topic)).messages == 1
    assert discards(gateway) == [("q", "dropped", 2)]


def test_a_dry_run_counts_the_messages_that_a_cascade_then_records(gateway):
    topic, stream = gateway.declare(), gateway.declare("s", "stream")
    mine = gateway.put(Topic("/", "mine", owner=gateway.connection()))
    gateway.declare("empty")
    for each, count in ((topic, 1), (stream, 2), (mine, 4)):
        gateway.publish(each, [b"m"] * count)
    gateway.ask(commands.Unload(stream))
    delay(gateway, exchange := delaying_exchange(gateway, topic), 8)
    for target, count in ((gateway.connection().path, 4), (exchange, 8), (("vhost", "/"), 15)):
        assert gateway.ask(commands.Delete(target, dry_run=True)).messages == count
    assert discards(gateway) == []
    gateway.ask(commands.Delete(("vhost", "/")))
    lost = {"later": 8, "mine": 4, "q": 1, "s": 2}
    assert discards(gateway) == [(name, "dropped", count) for name, count in lost.items()]
    assert all(e.sample.count == e.count for e in gateway.ask(commands.History()) if e.count)


def test_a_delete_counts_what_only_the_compacted_view_has(gateway):
    topic = gateway.declare()
    keyed(gateway, topic, b"a1", b"a2", b"b1", b"c1")
    compact(gateway, topic)
    gateway.get(reader := gateway.reader(topic), 3)
    gateway.settle(reader, 0, 3)
    assert gateway.ask(commands.Delete(topic, dry_run=True)).messages == 3
    gateway.ask(commands.Delete(topic))
    assert discards(gateway) == [("q", "dropped", 3)]


def used_queues(rig, count):
    """Each has one message left of its only entry, which is not in memory."""
    gateway = rig.gateway
    topics = [gateway.declare(f"q{number}", max_length=1) for number in range(count)]
    gateway.ask(commands.Publish([tuple(topics)], [messages([b"dropped", b"left"])]))
    rig.advance(1100)
    rig.store.upkeep.free_all_memory()
    rig.advance(0)
    return topics


def spy_on_reads(rig, monkeypatch):
    """The topics whose entries are read or measured from now on."""
    read = set()
    for name in ("entries", "index", "measure", "last_end"):

        def spy(topic, *rest, real=getattr(rig.storage, name)):  # noqa: B008
            read.add(topic)
            return real(topic, *rest)

        monkeypatch.setattr(rig.storage, name, spy)
    return read


def dropped(gateway):
    events = gateway.ask(commands.History(limit=1000))
    return sum(each.count for each in events if each.fate == "dropped")


def test_a_large_cascade_is_counted_without_reading(rig, gateway, monkeypatch):
    *queues, unloaded = used_queues(rig, TOPICS_READ_MAX + 1)
    gateway.publish(gateway.declare("s", "stream"), [b"a", b"b"])
    gateway.ask(commands.Unload(unloaded))
    read = spy_on_reads(rig, monkeypatch)
    assert gateway.ask(commands.Delete(("vhost", "/"), dry_run=True)).messages == len(queues) + 2
    gateway.ask(commands.Delete(("vhost", "/")))
    assert (dropped(gateway), read) == (len(queues) + 2, set())


def test_a_storm_of_deletes_is_counted_with_a_bounded_number_of_reads(rig, gateway, monkeypatch):
    *topics, later = used_queues(rig, TOPICS_READ_MAX + 50)
    read = spy_on_reads(rig, monkeypatch)
    for topic in topics:
        gateway.send(commands.Delete(topic))
    gateway.flush()
    assert (dropped(gateway), len(read)) == (len(topics), TOPICS_READ_MAX)
    gateway.ask(commands.Delete(later))
    assert later in read


USES = {
    "get": lambda gateway, topic: commands.Fetch(gateway.reader(topic)),
    "consume": lambda gateway, topic: commands.Attach(gateway.reader(topic), commands.Flow(0)),
    "seek": lambda gateway, topic: commands.Seek(topic, "default", Start()),
    "stats": lambda gateway, topic: commands.Stats(topic),
    "policy": lambda gateway, topic: commands.Amend(topic, policy={"expires": 9000}),
    "bind": lambda gateway, topic: commands.Put(
        Binding(gateway.rig.tree.id_at("exchange", "/", "amq.direct"), topic)
    ),
}


@pytest.mark.parametrize("use", USES)
def test_an_expired_queue_is_not_found_without_the_scheduler(rig, gateway, use):
    topic = gateway.declare(expires=1000)
    rig.advance(1000)
    with pytest.raises(Refused) as caught:
        gateway.ask(USES[use](gateway, topic))
    assert caught.value.code is Code.NOT_FOUND and topic not in rig.tree.by_id


def test_an_expired_queue_takes_no_publish_and_is_not_listed(rig, gateway):
    topic, listed, used = (gateway.declare(name, expires=1000) for name in "abc")
    gateway.ask(USES["consume"](gateway, used))
    rig.advance(1000)
    assert gateway.publish(topic, [b"m"]) == [commands.Refusal(0, topic, Verdict.GONE)]
    assert [row.id for row in gateway.ask(commands.Describe([listed, used]))] == [used]


def test_the_job_deletes_an_expired_queue(rig, gateway):
    topic = gateway.declare(expires=1000)
    rig.advance(1000)
    rig.run_job("inactive_topics")
    assert topic not in rig.tree.by_id


# What holds publishers back, and what passes.


def test_a_hold_ends_when_the_backlog_shrinks(rig, gateway):
    topic = gateway.declare(backlog_quota_bytes=5)
    gateway.publish(topic, [b"too much"])
    rig.run_job("backlog_quota")
    assert gateway.publish(topic, [b"m"]) == [commands.Refusal(0, topic, Verdict.THROTTLED)]
    gateway.get(reader := gateway.reader(topic), 1)
    assert gateway.ask(commands.Resume(topic)) is Verdict.THROTTLED
    gateway.settle(reader, 0, 1)
    assert gateway.ask(commands.Resume(topic)) is None
    assert (gateway.publish(topic, [b"m"]), gateway.peek(topic, "default")) == (None, [b"m"])


def test_a_confirmed_delayed_message_is_stored_over_a_quota(rig, gateway):
    topic = gateway.declare(backlog_quota_bytes=1, backlog_quota_action="reject")
    gateway.publish(topic, [b"m"])
    rig.run_job("backlog_quota")
    assert delay(gateway, delaying_exchange(gateway, topic)) is None
    rig.advance(5000)
    assert gateway.peek(topic) == [b"m", b"d"]


def test_a_delayed_publish_for_a_sealed_topic_is_sent_away(rig, gateway):
    gateway.put(Parameter("", "cluster", "green", {"url": "tcp://127.0.0.1:1"}))
    topic = gateway.declare(migrate_to="green")
    exchange = delaying_exchange(gateway, topic)
    assert delay(gateway, exchange) is None
    rig.run_job("cluster_migration")
    gateway.ask(commands.Unload(topic))
    assert delay(gateway, exchange) == [commands.Refusal(0, topic, Verdict.SEALED)]
    rig.advance(5000)
    assert gateway.peek(topic) == [b"d"]
    gateway.ask(commands.Amend(topic, policy={}))
    assert delay(gateway, exchange) is None


def test_deleting_the_cluster_lifts_the_seal_and_the_job_says_why(rig, gateway):
    cluster = Parameter("", "cluster", "green", {"url": "tcp://127.0.0.1:1"})
    gateway.put(cluster)
    topic = gateway.declare(migrate_to="green")
    exchange = delaying_exchange(gateway, topic)
    for _ in range(2):
        rig.run_job("cluster_migration")
    assert gateway.publish(topic, [b"m"]) == [commands.Refusal(0, topic, Verdict.SEALED)]
    rig.run_job("cluster_migration")
    gateway.ask(commands.Delete(cluster.path))
    gateway.ask(commands.Fetch(gateway.reader(topic)))
    assert not [each for each in gateway.notices if isinstance(each, Dismiss)]
    assert (gateway.publish(topic, [b"m"]), delay(gateway, exchange)) == (None, None)
    rig.run_job("cluster_migration", error="cluster 'green', which is not defined")
    assert not gateway.stats(topic).sealed
    gateway.put(cluster)
    rig.run_job("cluster_migration")
    assert gateway.stats(topic).sealed


def test_the_job_notices_a_deleted_cluster_on_an_idle_topic(rig, gateway):
    cluster = gateway.put(Parameter("", "cluster", "green", {"url": "tcp://127.0.0.1:1"}))
    topic = gateway.declare(migrate_to="green")
    for _ in range(3):
        rig.run_job("cluster_migration")
        rig.advance(1100)
    gateway.ask(commands.Delete(cluster))
    rig.run_job("cluster_migration", error="not defined")
    assert not gateway.stats(topic).sealed


@pytest.mark.parametrize(
    ("header", "value"),
    [("x-first-death-reason", "rejected"), ("x-last-death-queue", "q"), ("x-opt-why", "bad")],
)
def test_a_headers_exchange_routes_a_dead_letter_by_what_was_added(gateway, header, value):
    exchange = gateway.put(Exchange("/", "dead", "headers"))
    topic, hit, miss = gateway.declare(dead_letter_exchange="dead"), *map(gateway.declare, "hm")
    gateway.put(Binding(exchange, hit, "", {"x-match": "all-with-x", header: value}))
    gateway.put(Binding(exchange, miss, "", {"x-match": "all-with-x", header: "other"}))
    gateway.publish(topic, [b"m"])
    gateway.get(reader := gateway.reader(topic), 1)
    notes = {"x-opt-why": "bad"}
    gateway.send(
        commands.Settle(
            [commands.Settlement(topic, reader.number, "default", Outcome.REJECT, [0, 1], notes)]
        )
    )
    assert (gateway.peek(hit), gateway.peek(miss)) == ([b"m"], [])
