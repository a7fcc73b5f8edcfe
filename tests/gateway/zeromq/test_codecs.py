"""What needs no broker: framing, properties, settlement and the load test's ledger."""

from datetime import UTC, datetime
from decimal import Decimal

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keepwhile.actors.model.native import Run
from keepwhile.actors.model.vocabulary import Code, Refused
from keepwhile.client.ledger import Ledger
from keepwhile.client.messages import Inbox
from keepwhile.gateway.core.message import Message
from keepwhile.gateway.core.output import Output
from keepwhile.gateway.zeromq import content, wire
from tests.harness.zeromq import GREETING, READY


def read_all(chunks):
    output, messages, rest = Output(), [], b""
    stream = wire.Stream(wire.Mechanism(), output, 1000)
    for chunk in chunks:
        rest += chunk
        while rest:
            message, end = stream.read(rest, 0)
            if not end:
                assert stream.wanted == 0 or stream.wanted > len(rest)
                break
            messages += [] if message is None else [bytes(message)]
            rest = rest[end:]
    return messages, output.take()


@given(st.lists(st.binary(max_size=300), max_size=4), st.integers(1, 70))
def test_splitting_the_input_anywhere_changes_nothing(messages, step):
    ping = wire.frame(b"\x04PING\0\0context", wire.COMMAND)
    data = GREETING + READY + ping + b"".join(map(wire.frame, messages))
    read, written = read_all(data[at : at + step] for at in range(0, len(data), step))
    assert read == messages
    assert written.partition(b"ROUTER")[2] == b"\x04\x0c\x04PONGcontext"


values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**63)
    | st.floats(allow_nan=False)
    | st.text()
    | st.binary()
    | st.datetimes(datetime(1971, 1, 1), datetime(2200, 1, 1), timezones=st.just(UTC)),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@given(
    st.builds(
        Message,
        body=st.binary(),
        headers=st.dictionaries(st.text("ab", max_size=3), values, max_size=3),
        message_id=st.none() | st.text() | st.binary(),
        priority=st.none() | st.integers(0, 255),
    )
)
def test_a_message_survives_the_native_encoding(message):
    properties, body = content.encode(message)
    content.admit([properties])
    assert content.decode(properties, body) == message


def test_what_msgpack_lacks_becomes_text():
    headers = {"price": Decimal("1.10"), "huge": 2**70, "half": "\ud800", "map": {1: 2}}
    properties, _ = content.encode(Message(headers=headers, timestamp_ms=-1))
    expected = {"price": "1.10", "huge": str(2**70), "half": "?", "map": {"1": 2}}
    assert msgpack.unpackb(properties) == {"headers": expected}
    assert content.encode(Message(b"bare")) == (b"", b"bare")


@pytest.mark.parametrize(
    "properties",
    [
        b"\xc1",
        b"\x80\x80",
        b"\x81\xa4type\xa1\xff",
        b"\x81\xa7headers\x81\xa1a" + b"\x91" * 40 + b"\x01",
        b"\x81\xa7headers\x81\xa1a" + b"\x91" * 50_000 + b"\x01",
        b"\x81\xa7headers\x81\xa1a\x81\x80\x01",
        msgpack.packb({"colour": "red"}),
        msgpack.packb({"message_id": [1]}),
        msgpack.packb({"priority": 256}),
        msgpack.packb({"ttl_ms": -1}),
        msgpack.packb({"headers": {"a": {1: 2}}}),
        msgpack.packb({"headers": {"a": msgpack.ExtType(5, b"x")}}),
        msgpack.packb({"headers": {"a": msgpack.Timestamp(2**60)}}),
        msgpack.packb({"headers": {"CC": "no list"}}),
    ],
    ids=lambda properties: repr(properties[:24]),
)
def test_properties_that_could_break_a_consumer_are_refused(properties):
    with pytest.raises(Refused, match="properties of message 1") as refusal:
        content.admit([b"", properties])
    assert refusal.value.code is Code.INVALID


def run(position, count):
    return Run(position, 0, True, False, 0, [""], ["q"], [], [b""] * count)


def settled(inbox):
    return [(each.outcome, each.ranges) for each in inbox.take_settles()]


def test_single_acks_travel_as_ranges_and_only_once():
    inbox = Inbox(1, None, lambda _: None)
    inbox.add(run(10, 5))
    first, second, third, fourth, _ = iter(inbox.take_message, None)
    assert first.ack() and second.ack() and fourth.ack() and third.nack()
    assert not first.ack() and not third.ack()
    assert settled(inbox) == [("ack", [(10, 12), (13, 14)]), ("nack", [(12, 13)])]


def test_a_cumulative_ack_spares_a_redelivery_that_is_still_unread():
    inbox = Inbox(1, None, lambda _: None)
    inbox.add(run(0, 2))
    inbox.add(run(2, 2))
    first, _, third = inbox.take_message(), inbox.take_message(), inbox.take_message()
    first.nack()
    inbox.add(run(0, 1))
    third.ack(cumulative=True)
    assert settled(inbox) == [("nack", [(0, 1)]), ("ack", [(1, 3)])]


def test_an_ack_from_before_a_lost_connection_is_not_sent():
    inbox = Inbox(1, None, lambda _: None)
    inbox.add(run(0, 1))
    old = inbox.take_message()
    inbox.forget_deliveries()
    inbox.add(run(0, 1))
    assert not old.ack()
    assert inbox.take_message().ack()
    assert settled(inbox) == [("ack", [(0, 1)])]


@pytest.mark.parametrize(
    ("tamper", "faults"),
    [
        (lambda bodies: bodies, {}),
        (lambda bodies: bodies[:4] + bodies[5:], {"lost": 1}),
        (lambda bodies: bodies[:-3], {"lost": 3}),
        (lambda bodies: bodies + bodies[2:4], {"duplicated": 2}),
        (lambda bodies: [bodies[1], bodies[0], *bodies[2:]], {"out_of_order": 1}),
        (lambda bodies: [*bodies[:4], bodies[4][:-1], *bodies[5:]], {"corrupted": 1, "lost": 1}),
        (lambda bodies: [*bodies, b"\xff" * 20], {"corrupted": 1}),
    ],
)
def test_the_ledger_notices_every_kind_of_fault(tamper, faults):
    ledger = Ledger(20)
    ledger.note_sent(0, 10, now=1.0)
    ledger.note_confirmed(0, 10)
    ledger.note_received(0, tamper(ledger.bodies(0, 10)), False, now=1.25)
    names = ("lost", "duplicated", "out_of_order", "corrupted")
    assert {name: getattr(ledger, name) for name in names if getattr(ledger, name)} == faults
    assert ledger.latency_ms(0.5) == 250
