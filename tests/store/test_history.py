"""The history of failures: what it keeps of whom, what it costs, and that it outlives the store."""

import random
from collections import Counter

from keepwhile.actors.link import commands
from keepwhile.actors.model.reports import Event, Party, sample_of
from keepwhile.actors.model.traces import Trace
from keepwhile.store.disk import STORE_OWNER, Key
from keepwhile.store.history import events
from tests.store.rig import messages


def fail(gateway, exchange="x", user="u", connection=1, count=1):
    event = Event(0, "/", "exchange", exchange, "unroutable", "", count, sample_of(messages([b""])))
    event.client = Party(user, "", f"#{connection}", connection)
    gateway.send(commands.Note(event))


def remembered(gateway, **more):
    return gateway.ask(commands.History(limit=100_000, **more))


def ledger(gateway, trace=""):
    (found,) = (each for each in gateway.ask(commands.Cover()).ledgers if each.trace == trace)
    return found


def test_failures_share_one_commit_a_second_and_outlive_a_crash(rig, gateway):
    commits = rig.store.commits
    for number in range(100):
        fail(gateway, f"x{number % 7}")
        gateway.flush()
    rig.advance(1000)
    assert rig.store.commits - commits == 2
    before = remembered(gateway)
    rig.crash()
    assert remembered(gateway) == before and len(before) == 100
    fail(gateway, "later")
    fail(gateway, "last")
    gateway.flush()
    rig.restart()
    assert [each.name for each in remembered(rig.gateway)[:2]] == ["last", "later"]
    assert ledger(rig.gateway).totals == {"unroutable": 102}


def test_a_flood_pushes_out_only_its_own_failures(rig, gateway, monkeypatch):
    monkeypatch.setattr(events, "_FAILURES_BYTES_MAX", 400_000)
    quiet = {("orders", "u", 2), ("x", "other", 1)}
    for each in quiet:
        fail(gateway, *each)
    for number in range(1000):
        fail(gateway, f"random-{number}", "u", 1)  # One connection, to any exchange.
        fail(gateway, "typo", "u", number + 3)  # A client that keeps connecting again.
    kept = {(each.name, each.client.user, each.client.number) for each in remembered(gateway)}
    assert quiet < kept and len(kept) < 1000


def test_what_is_kept_and_what_is_forgotten_add_up_through_restarts(rig, monkeypatch):
    monkeypatch.setattr(events, "_FAILURES_BYTES_MAX", 60_000)
    chance, sent = random.Random(21), Counter()
    for _ in range(12):
        for _ in range(chance.randrange(1, 80)):
            count = chance.randrange(1, 5)
            fail(rig.gateway, chance.choice("aaab"), chance.choice("uv"), 1, count)
            sent.update(events=1, messages=count)
        before = remembered(rig.gateway)
        if chance.random() < 0.5:
            rig.restart()
        else:
            rig.crash()
        books = ledger(rig.gateway)
        assert remembered(rig.gateway) == before
        assert len(before) + books.forgotten == sent["events"]
        assert books.totals == {"unroutable": sent["messages"]}
        assert books.unnamed == sent["messages"] - sent["events"]
    assert books.forgotten


def test_what_a_crash_costs_a_flood_is_counted_as_forgotten(rig, gateway):
    for _ in range(4000):
        fail(gateway)
    fail(gateway, user="quiet")
    gateway.flush()
    rig.crash()
    kept = remembered(gateway)
    assert kept[0].client.user == "quiet"
    assert 0 < ledger(gateway).forgotten == 4001 - len(kept)


def test_old_failures_go(rig, gateway):
    fail(gateway, "old")
    gateway.flush()
    rig.advance(31 * 24 * 3600 * 1000)
    fail(gateway, "new")
    assert [each.name for each in remembered(gateway)] == ["new"]


def test_the_history_of_a_store_that_has_left_goes_once_it_is_old(rig, gateway):
    fail(gateway)
    gateway.flush()
    disk, now_ms = rig.store.disk, rig.clock.now_ms()
    for days, cells in ((29, 2), (31, 0)):
        events.Events().open(disk, "store-1", 0, now_ms + days * 24 * 3600 * 1000)
        assert disk.count(STORE_OWNER, Key.HISTORY) == cells


def test_a_trace_is_bounded_in_size_and_time(rig, gateway):
    topic, other, now_ms = gateway.declare("q"), gateway.declare("other"), rig.clock.now_ms()
    assert not rig.store.turn.tracing
    trace = Trace("/", "queue", "q", "u", now_ms, now_ms + 1000, 50_000)
    gateway.put(trace.record())
    gateway.publish(other, [b""])
    for _ in range(200):
        gateway.publish(topic, [b""], persistent=False)
    steps = remembered(gateway, traced=True)
    assert {each.name for each in steps} == {"q"} and steps[0].positions == [199]
    assert 0 < sum(each.weight for each in steps) <= trace.bytes_max
    assert ledger(gateway, trace.id).forgotten == 200 - len(steps)
    rig.advance(1000)
    gateway.publish(topic, [b""])
    assert remembered(gateway, traced=True) == steps and not rig.store.turn.tracing
    gateway.ask(commands.Delete(trace.record().path))
    assert remembered(gateway, traced=True) == []
