"""Who gets a message does not change because the store had to learn its consumers again."""

import pytest

from keepwhile.actors.link import commands, frames
from keepwhile.actors.model.messages import Facts
from keepwhile.actors.model.ranges import RangeSet
from keepwhile.actors.model.vocabulary import Outcome
from tests.store.rig import Rig


class Client:
    """One consumer on a gateway of its own, which reports it as a real one does."""

    def __init__(self, gateway, topic, **reader):
        self.gateway, self.reader = gateway, gateway.reader(topic, **reader)
        self.flow = commands.Flow(self.reader.number, 1 << 20)
        self.held, self.bodies, self.told = RangeSet(), [], []
        gateway.reports = self.report
        gateway.ask(commands.Attach(self.reader, self.flow))

    def got(self):
        notices, self.gateway.notices = self.gateway.notices, []
        for notice in notices:
            if isinstance(notice, frames.Deliver):
                self.held.add(notice.position, notice.position + len(notice.messages))
                self.bodies += notice.messages.bodies
            elif isinstance(notice, frames.Activity):
                self.told.append(notice.active)
        return self.bodies

    def report(self):
        self.got()
        active = self.told[-1] if self.told else True
        return [commands.Restore(self.reader, self.flow, self.held.bounds, 0, active)]

    def ack_all(self):
        self.got()
        for first, end in self.held.ranges():
            self.gateway.settle(self.reader, first, end, Outcome.ACK)
        self.held = RangeSet()


def crash(rig, topic):
    rig.crash()


def reconnect(rig, topic):
    rig.reattach()


def unload(rig, topic):
    rig.gateway.ask(commands.Unload(topic))
    rig.advance(0)


def crash_and_unload(rig, topic):
    crash(rig, topic)
    unload(rig, topic)


upsets = pytest.mark.parametrize("upset", [crash, reconnect, unload, crash_and_unload])


def two_gateways(order):
    rig = Rig()
    return rig, rig.gateway.declare(), *[rig.gateway, rig.join("gateway-1")][::order]


@upsets
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(("holding", "priority"), [(True, 0), (False, 0), (True, 5)])
def test_the_active_consumer_stays_the_active_one(upset, order, holding, priority):
    rig, topic, first, second = two_gateways(order)
    active = Client(first, topic, type="failover")
    rig.gateway.publish(topic, [b"1"])
    standby = Client(second, topic, type="failover", priority=priority)
    if not holding:
        active.ack_all()
    upset(rig, topic)
    rig.gateway.publish(topic, [b"2"])
    assert (active.got(), standby.got()) == ([b"1", b"2"], [])
    assert (active.told, standby.told) == ([True], [False])
    active.ack_all()
    if not priority:
        first.ask(commands.Detach(active.reader.number, True))
    rig.gateway.publish(topic, [b"3"])
    assert (standby.got(), standby.told) == ([b"3"], [False, True])


def test_the_standby_takes_over_if_the_active_one_does_not_return_from_a_crash():
    rig, topic, first, second = two_gateways(-1)
    Client(first, topic, type="failover")
    standby = Client(second, topic, type="failover")
    rig.gateway.publish(topic, [b"1"])
    rig.drop(first)
    rig.crash()
    rig.advance(60_000)
    rig.advance(0)
    assert (standby.got(), standby.told) == ([b"1"], [False, True])


def publish_keys(rig, topic, body):
    rig.gateway.publish(topic, [body] * 40, [Facts(key=str(key)) for key in range(40)])


@upsets
@pytest.mark.parametrize("order", [1, -1])
def test_a_key_stays_with_its_holder(upset, order):
    rig, topic, first, second = two_gateways(order)
    holder = Client(first, topic, type="key_shared")
    publish_keys(rig, topic, b"1")
    newcomer = Client(second, topic, type="key_shared")
    upset(rig, topic)
    publish_keys(rig, topic, b"2")
    assert newcomer.got() == []
    holder.ack_all()
    assert newcomer.got() and len(holder.got() + newcomer.got()) == 80


def test_a_key_stays_with_a_cancelled_holder():
    rig, topic, first, second = two_gateways(1)
    holder = Client(first, topic, type="key_shared")
    publish_keys(rig, topic, b"1")
    first.ask(commands.Detach(holder.reader.number, False))
    newcomer = Client(second, topic, type="key_shared")
    publish_keys(rig, topic, b"2")
    assert newcomer.got() == []
    holder.ack_all()
    assert newcomer.got() == [b"2"] * 40
