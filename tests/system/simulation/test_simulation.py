"""A few seeds of the simulation, and proof that it notices what it is there to notice."""

import pytest

from keepwhile.actors.host.clock import AwakeClock
from keepwhile.actors.link.commands import Verdict
from keepwhile.actors.model.vocabulary import TopicState
from keepwhile.store.disk import Disk
from keepwhile.store.forwarding.forwarder import Forwarder
from keepwhile.store.handlers.publishing import Publishing
from keepwhile.store.keeper import Keeper
from keepwhile.store.peers import Peers
from keepwhile.store.topic import intake
from keepwhile.store.topic.cursor import Cursor
from keepwhile.store.topic.lifecycle import GATE, Use
from keepwhile.store.tree import conditions
from tests.system.simulation.run import FAULTS, Scenario, Violated, simulate


def brief(*faults, **focus):
    return Scenario(faults, storm_seconds=1.5, **focus)


def test_no_promise_is_broken():
    mixes = [FAULTS, *(FAULTS[first::3] for first in range(3)), FAULTS[::2], FAULTS[1::2]]
    runs = [simulate(seed, Scenario(mix, storm_seconds=4)) for seed, mix in enumerate(mixes)]
    happened = {event for run in runs for event in run.tally}
    assert happened >= {*FAULTS, "accepted", "rejected", "delivered", "redelivered", "job"}


def test_a_store_that_stalls_within_a_turn_evicts_nobody():
    assert all(simulate(seed, brief("stall_turn")).tally["stall_turn"] for seed in range(3))


def test_a_seed_repeats_exactly():
    first, again, other = (simulate(seed, brief("crash_store", "cut_link")) for seed in (3, 3, 4))
    assert first.digest == again.digest != other.digest


def confirm_before_the_commit(patch):
    """A turn's commit is left to the start of the next."""
    commit, turn = Disk.commit, Keeper._turn

    def commit_late(keeper, incoming):
        commit(keeper.store.disk)
        return turn(keeper, incoming)

    patch.setattr(Disk, "commit", lambda disk: disk.storage)
    patch.setattr(Keeper, "_turn", commit_late)


def forget_answers(patch):
    patch.setattr(Peers, "save", lambda peers: None)


def let_publishes_overtake_held_ones(patch):
    publish = Publishing.publish

    def without_waiting(handlers, peer, command):
        peer.paused_topics.clear()
        return publish(handlers, peer, command)

    patch.setattr(Publishing, "publish", without_waiting)


def forget_what_was_delivered(patch):
    patch.setattr(Cursor, "note_delivery", lambda *_: False)


def store_what_is_rejected(patch):
    publish_to = Publishing._publish_to

    def store_anyway(handlers, target, peer, run, index, refusals):
        publish_to(handlers, target, peer, run, index, refusals)
        if refusals and refusals[-1].verdict is Verdict.UNAVAILABLE:
            intake.accept(handlers._topics.by_id[target].open(), run)

    patch.setattr(Publishing, "_publish_to", store_anyway)


def drop_parked_dead_letters(patch):
    patch.setattr(Forwarder, "_park", lambda *_: None)


def let_jobs_through_the_gate(patch):
    for state in (TopicState.FENCED, TopicState.CLOSING):
        patch.setitem(GATE, state, GATE[state] | {Use.JOB})


def untie_queues_from_their_owners(patch):
    home = conditions._home
    patch.setattr(conditions, "_home", lambda record, _, tree: home(record, None, tree))


def count_its_own_stall_as_silence(patch):
    patch.setattr(AwakeClock, "monotonic", lambda clock: clock._read())


# How each shows, and a scenario in which most seeds meet it.
PLANTED = {
    # The position of a lost message is given to another, which may be noticed first.
    confirm_before_the_commit: ({"lost", "invented"}, brief("crash_after_answering")),
    drop_parked_dead_letters: ({"lost"}, brief("fence", published=["retry"], disturbed=["dead"])),
    count_its_own_stall_as_silence: ({"blamed"}, brief("stall_turn")),
    forget_answers: ({"doubled"}, brief("doubt_commit")),
    let_publishes_overtake_held_ones: (
        {"reordered"},
        brief("unload", "stall_answers", published=["plain"], disturbed=["plain"]),
    ),
    store_what_is_rejected: (
        {"invented"},
        brief("fence", published=["plain"], disturbed=["plain"]),
    ),
    forget_what_was_delivered: ({"unmarked"}, brief("crash_store", "crash_gateway")),
    let_jobs_through_the_gate: ({"unguarded job"}, brief("overtake_a_job", published=["retry"])),
    untie_queues_from_their_owners: ({"orphans"}, brief("cut_link")),
}


@pytest.mark.parametrize("plant", PLANTED, ids=lambda each: each.__name__)
@pytest.mark.interpreted
def test_a_planted_bug_is_caught(monkeypatch, plant):
    symptoms, scenario = PLANTED[plant]
    plant(monkeypatch)
    for seed in range(30):
        try:
            simulate(seed, scenario)
        except Violated as violation:
            assert f"seed {seed} " in str(violation)
            if symptoms & violation.kinds:
                return
    pytest.fail(f"no seed shows it as {symptoms}")
