"""Every job, by every way in which a topic can be out of its reach."""

import asyncio

import pytest

from keepwhile.actors.jobs.checks import JOBS, Job
from keepwhile.actors.jobs.snapshot import Step
from keepwhile.actors.link import commands
from keepwhile.actors.link.commands import Effect, ListDue
from keepwhile.actors.model.vocabulary import TopicState
from keepwhile.scheduler.runner import Runner
from keepwhile.store.storage import WriteFailed
from tests.store.rig import Rig, messages
from tests.store.scenarios import SCENARIOS
from tests.system.simulation.world import VirtualLoop

every_job = pytest.mark.parametrize("job", JOBS)


def fence(rig, topic):
    rig.gateway.ask(commands.Amend(topic, fence="told to"))


def fail_a_write(rig, topic):
    rig.storage.before_commit = WriteFailed("the disk is full")
    rig.gateway.send(commands.Publish([(topic,)], [messages([b"m"])]))
    rig.gateway.flush()
    rig.reattach()


def close(rig, topic):
    """A delivery that is never settled keeps it draining."""
    rig.gateway.publish(topic, [b"held"])
    assert rig.gateway.get(rig.gateway.reader(topic, None, start=commands.Start("last")), 1)
    rig.gateway.ask(commands.Unload(topic, drain_ms=60_000))


def delete(rig, topic):
    rig.gateway.ask(commands.Delete(topic))


WAYS_OUT = {
    fence: TopicState.FENCED,
    fail_a_write: TopicState.FENCED,
    close: TopicState.CLOSING,
    delete: TopicState.DELETING,
}
every_way_out = pytest.mark.parametrize("way_out", WAYS_OUT, ids=lambda each: each.__name__)


def due(job):
    rig = Rig()
    done = SCENARIOS[job](rig)
    return rig, rig.tree.id_at("topic", "/", "q"), done


def refusals_after(rig, job, change):
    """Makes a change between the listing and the command, which must then change nothing."""
    states = []

    def state():
        rig.advance(0)
        rig.gateway.ask(commands.Sync())
        topics = [each for each in rig.store.topics.by_id.values() if each.data]
        loaded = [(t.info.throttle, [s.lagging for s in t.data.readers]) for t in topics]
        return rig.storage.dump(), loaded

    def before_step():
        change()
        states.append(state())

    report = rig.run_job(job, before_step)
    assert (report["effects"], [state()]) == (0, states)
    return report["refusals"]


def test_every_state_has_a_way_in():
    assert {TopicState.ACTIVE, *WAYS_OUT.values()} == set(TopicState)


@every_job
def test_a_job_works_on_an_active_topic_and_is_then_no_longer_due(job):
    rig, _, done = due(job)
    assert not done()
    report = rig.run_job(job)
    assert (report["topics"], report["refusals"]) == (1, {})
    assert report["effects"] and done()
    assert rig.run_job(job)["topics"] == 0


@every_job
@every_way_out
def test_a_topic_that_is_not_active_is_not_listed(job, way_out):
    rig, topic, _ = due(job)
    assert [each.id for each in rig.gateway.ask(ListDue(job)).topics] == [topic]
    way_out(rig, topic)
    assert rig.gateway.ask(ListDue(job)).topics == []


@every_job
@every_way_out
def test_a_step_is_refused_if_the_state_changed_after_the_listing(job, way_out):
    rig, topic, _ = due(job)
    assert refusals_after(rig, job, lambda: way_out(rig, topic)) == {WAYS_OUT[way_out]: 1}


@every_job
def test_a_step_is_refused_if_the_topic_was_opened_again(job):
    rig, topic, _ = due(job)

    def unload():
        rig.gateway.ask(commands.Unload(topic))
        rig.gateway.ask(commands.InternalStats(topic))
        rig.advance(1000)  # Idle times start afresh, so that only the epoch differs.

    assert refusals_after(rig, job, unload) == {"STALE": 1}


@every_job
def test_a_step_does_not_reach_a_topic_made_again(job):
    rig, topic, _ = due(job)
    successors = []

    def make_again():
        delete(rig, topic)
        successors.append(SCENARIOS[job](rig))

    assert refusals_after(rig, job, make_again) == {TopicState.DELETING: 1}
    assert not successors[0]()


@every_job
def test_a_job_catches_up_once_the_fence_is_lifted(job):
    rig, topic, done = due(job)
    fence(rig, topic)
    assert rig.run_job(job)["topics"] == 0
    rig.gateway.ask(commands.Amend(topic, fence=""))
    rig.gateway.ask(commands.InternalStats(topic))  # Its data is loaded on first use.
    if not rig.run_job(job)["topics"]:
        rig.advance(1000)  # Idle times start afresh.
        rig.run_job(job)
    assert done()


def test_a_topic_that_is_used_after_the_listing_is_not_deleted():
    rig, topic, _ = due("inactive_topics")
    attach = commands.Attach(reader := rig.gateway.reader(topic), commands.Flow(reader.number))
    assert refusals_after(rig, "inactive_topics", lambda: rig.gateway.ask(attach)) == {"STALE": 1}


def test_a_failing_or_slow_job_holds_up_no_other():
    rig, _, _ = due("backlog_quota")
    quota = rig.gateway.ask(ListDue("backlog_quota"))

    async def ask(command):
        if isinstance(command, ListDue):
            return quota
        await asyncio.sleep(1000 if command.job == "slow" else 0)
        return Effect(1)

    async def main():
        steps = {"failing": lambda *_: 1 / 0, "slow": lambda *_: [Step("")]}
        runners = [
            Runner(name, Job(steps.get(name, steps["slow"]), 1), 1, lambda: [ask])
            for name in ("failing", "slow", "sound")
        ]
        tasks = [asyncio.create_task(each.run_for_ever()) for each in runners]
        await asyncio.sleep(10.5)
        assert not any(task.done() for task in tasks)
        return [each.report() for each in runners]

    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        failing, slow, sound = runner.run(main())
    assert (failing["runs"], failing["last_error"]) == (10, "ZeroDivisionError: division by zero")
    assert (slow["effects"], sound["effects"]) == (0, 10)


@pytest.mark.parametrize("name", ["mqtt-session-device", "mqtt-shared-group/a"])
def test_the_queues_of_mqtt_are_not_replicated_and_free_what_is_acknowledged(name):
    rig = Rig()
    topic = rig.gateway.declare(name, replicate_to=["green"])
    rig.gateway.publish(topic, [b"m"])
    rig.run_job("replication")
    rig.gateway.ask(commands.Skip(topic, "default"))
    stats = rig.gateway.stats(topic)
    assert ([each.name for each in stats.subscriptions], stats.stored) == (["default"], 0)
