"""The benchmark's figures count only if its generator notices every wrong delivery."""

import socket
from contextlib import ExitStack, closing

import pytest
from pamqp import commands, frame

from bench.errors import VerificationError
from bench.generator import amqp091, amqp10, stomp
from bench.generator.amqp091_setup import call_all, durable_queue
from bench.generator.contents import STAMP, bare, tasks, uniform
from bench.generator.flow import Flow
from bench.generator.ledger import Expected, Ledger
from bench.generator.link import Link
from bench.generator.mqtt import MqttClients
from tests.harness.support import unique

CONTENTS = tasks()[:61]
COUNT = 200


def delivery(number, tag, contents=CONTENTS):
    content = amqp091.content_frames(contents[number % len(contents)])
    method = frame.marshal(commands.Basic.Deliver("consumer", tag, False, "", "queue"), 1)
    return method + content.replace(STAMP, b"%016x" % number)


def deliveries(numbers, contents=CONTENTS):
    return [delivery(number, tag, contents) for tag, number in enumerate(numbers, 1)]


def ledger_of(contents=CONTENTS, **options):
    return Ledger(Expected(contents), **options)


@pytest.fixture
def wire():
    """A generator's link, and the broker's end of it."""
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        closing(Link(server.getsockname()[1])) as link,
        server.accept()[0] as broker_end,
    ):
        broker_end.settimeout(10)
        yield link, broker_end


def consume(link, frames, ledger=None, read_bytes=5000):
    consumer = amqp091.Amqp091Consumer(link, ledger or ledger_of())
    data = b"".join(frames)
    for start in range(0, len(data), read_bytes):
        consumer.feed(data[start : start + read_bytes])
    return consumer


@pytest.mark.parametrize("read_bytes", [61, 5000, 1 << 20])
@pytest.mark.parametrize(("contents", "count"), [(CONTENTS, COUNT), (uniform(300_000, count=2), 3)])
def test_each_correct_delivery_gets_an_ack_of_its_own(wire, read_bytes, contents, count):
    link, broker_end = wire
    frames = deliveries(range(count), contents)
    frames.insert(2, frame.marshal(frame.heartbeat.Heartbeat(), 0))
    assert consume(link, frames, ledger_of(contents), read_bytes).received == count
    link.socket.shutdown(socket.SHUT_WR)
    acks = [frame.marshal(commands.Basic.Ack(tag + 1), 1) for tag in range(count)]
    with broker_end.makefile("rb") as sent:
        assert sent.read() == b"".join(acks)


@pytest.mark.parametrize(
    ("numbers", "options", "complaint"),
    [
        ([0, 1, 3], {}, "lost or out of order: 3 arrived in place of 2"),
        ([0, 1, 1], {}, "duplicated: message 1"),
        ([0, 1, 2, 0], {}, "duplicated: message 0"),
        ([0, 2, 4, 5], {"lanes": [0], "stride": 2}, "misrouted: message 5"),
        ([0, 3, 2, 3], {"shared": True}, "duplicated: message 3"),
        ([0, 3, 2, 1, 4, 2], {"shared": True}, "duplicated: message 2"),
    ],
)
def test_a_wrong_sequence_is_caught(wire, numbers, options, complaint):
    assert consume(wire[0], deliveries(numbers[:-1]), ledger_of(**options)).received
    with pytest.raises(VerificationError, match=complaint):
        consume(wire[0], deliveries(numbers), ledger_of(**options))


def test_a_change_to_any_byte_of_a_body_is_caught(wire):
    whole = delivery(0, 1)
    for position in range(-1 - len(CONTENTS[0].body), -1):
        changed = bytearray(whole)
        changed[position] ^= 1
        with pytest.raises(VerificationError, match="corrupt"):
            consume(wire[0], [bytes(changed)])


def test_a_changed_id_is_caught(wire):
    changed = delivery(0, 1).replace(b"0" * 16 + b"-", b"1" * 16 + b"-", 1)
    with pytest.raises(VerificationError, match="properties of message 0"):
        consume(wire[0], [changed])


def test_loss_of_the_last_messages_is_caught(wire):
    consumer = consume(wire[0], deliveries(range(COUNT - 2)))
    with (
        Flow([], [consumer], patience_seconds=0.01) as flow,
        pytest.raises(VerificationError, match="lost: 2 of 200"),
    ):
        flow.await_deliveries(COUNT)


def test_tasks_vary_in_the_length_of_their_bodies_and_of_their_headers():
    layouts = {(len(task.body), len(repr(task.headers))) for task in tasks()}
    assert len(layouts) > 10_000


PORTS = {amqp091: "amqp_port", amqp10: "amqp_port", stomp: "stomp_port"}


@pytest.mark.parametrize(
    ("sender", "receiver"), [(amqp091, amqp10), (amqp10, stomp), (stomp, amqp091)]
)
def test_each_protocol_carries_a_flow_through_the_broker(broker, sender, receiver):
    queue = unique("bench")
    call_all(broker.amqp_port, [durable_queue(queue)])
    with ExitStack() as stack:
        stack.callback(call_all, broker.amqp_port, [commands.Queue.Delete(0, queue)])
        ledger = ledger_of(lanes=range(3), stride=3, shared=True)
        publishers = sender.publishers(getattr(broker, PORTS[sender]), [queue] * 3, CONTENTS, 5)
        port = getattr(broker, PORTS[receiver])
        consumers = [receiver.consumer(port, queue, ledger, 4) for _ in range(2)]
        flow = stack.enter_context(Flow(publishers, consumers))
        flow.run(messages=COUNT)
        assert len(flow.pace(1000.0, 10)) == 10
        assert flow.confirmed == flow.received == COUNT + 10


@pytest.mark.parametrize(("qos", "version_5"), [(1, False), (0, True)])
def test_mqtt_carries_a_flow_through_the_broker(broker, qos, version_5):
    name, contents = unique("bench"), bare(40, 300)
    clients = MqttClients(broker.mqtt_port, name, qos, version_5)
    consumer = clients.consumer(f"{name}/+", ledger_of(contents, lanes=range(2), stride=2))
    publishers = clients.publishers([[f"{name}/0"], [f"{name}/1"]], contents, window=5)
    with Flow(publishers, [consumer], lead=50) as flow:
        flow.run(messages=COUNT)
        assert flow.received == COUNT
