"""A large message that has to wait is not read again and again meanwhile."""

import pytest

from keepwhile.actors.link import commands
from keepwhile.actors.model.messages import Facts
from keepwhile.actors.model.records import Binding, Exchange
from keepwhile.actors.model.vocabulary import Outcome
from tests.store.rig import FaultyStorage, Rig, messages

LARGE = bytes(1_000_000)


class CountingStorage(FaultyStorage):
    large_reads = 0

    def cells(self, *arguments):
        rows = super().cells(*arguments)
        self.large_reads += sum(len(value) > len(LARGE) for _, value in rows)
        return rows


@pytest.fixture
def storage():
    return CountingStorage()


@pytest.fixture
def rig(storage):
    return Rig(storage)


def test_a_delayed_message_is_read_only_once_it_is_due(rig, gateway, storage):
    def delay(body, delay_ms):
        run = messages([body], [Facts(delay_ms=delay_ms)], exchange="later")
        gateway.ask(commands.Publish([(exchange,)], [run]))

    queue, arguments = gateway.declare(), {"x-delayed-type": "fanout"}
    exchange = gateway.put(Exchange("/", "later", "x-delayed-message", arguments=arguments))
    gateway.put(Binding(exchange, queue))
    delay(LARGE, 5000)
    for _ in range(3):
        delay(b"soon", 100)
        rig.advance(1000)
    assert (gateway.peek(queue), storage.large_reads) == ([b"soon"] * 3, 0)
    rig.advance(2000)
    assert (gateway.stats(queue).stored, storage.large_reads) == (4, 1)


def test_a_dead_letter_is_read_again_only_once_it_fits(rig, gateway, storage):
    target = gateway.declare("dead", max_length_bytes=len(LARGE), overflow="reject-publish")
    gateway.publish(target, [b"in the way"] * 5)
    source = gateway.declare(
        "source",
        "quorum",
        dead_letter_exchange="",
        dead_letter_routing_key="dead",
        dead_letter_strategy="at-least-once",
        overflow="reject-publish",
    )
    gateway.publish(source, [LARGE])
    reader = gateway.reader(source)
    gateway.get(reader, 1)
    gateway.settle(reader, 0, 1, Outcome.REJECT)
    reader = gateway.reader(target)
    for position in range(5):
        gateway.get(reader, 1)
        gateway.settle(reader, position, position + 1)
        rig.advance(100)
    assert gateway.peek(target) == [LARGE]
    assert storage.large_reads <= 2
