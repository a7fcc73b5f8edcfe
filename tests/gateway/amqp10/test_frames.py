"""Flow control, framing and limits, frame by frame."""

import struct

import pytest

from keepwhile.actors.model.vocabulary import Code, Refused
from keepwhile.gateway.amqp10 import codec, publishing
from keepwhile.gateway.amqp10.errors import closing_error
from keepwhile.gateway.amqp10.values import Symbol
from keepwhile.gateway.amqp10.wire import AMQP_HEADER, SASL_HEADER
from tests.gateway.amqp10 import amqp
from tests.gateway.amqp10.wire import checked, data, greeting, receiver, sender, transfer
from tests.harness.support import eventually


def publish(wire, *messages, first=0):
    wire.send(*(transfer(number, each) for number, each in enumerate(messages, first)))
    last = None
    while last != first + len(messages) - 1:
        answer = wire.until(amqp.Disposition)
        assert isinstance(answer.state, amqp.Accepted)
        last = answer.last


def loaded(dial, address, count, size=1, **options):
    """A wire that has published so many messages, and is attached to receive on handle 1."""
    wire = dial(**options)
    wire.attach(sender(address))
    if count:
        publish(wire, *(data(b"%c" % (number % 256) * size) for number in range(count)))
    wire.attach(receiver(address))
    return wire


def take(wire, count):
    return [wire.until(amqp.Transfer) and wire.payload[-1] for _ in range(count)]


def ready(channel):
    return channel.queue_declare("q", passive=True).method.message_count


@pytest.mark.parametrize(
    "body",
    [
        b"\0Su\xb0\0\0\0\1x",
        b"\0Su\xa0\1a\0Su\xa0\1b\0Sx\xc1\1\0",
        b"\0Sv\x45\0Sv\xc0\2\1\x41",
        b"\0\xa3\x10amqp:data:binary\xa0\1x",
        b"",
    ],
)
def test_the_bare_message_keeps_every_byte(dial, queue, body):
    bare = b"\0\x80" + (0x73).to_bytes(8) + b"\xd0\0\0\0\x0b\0\0\0\2\xb1\0\0\0\1i\x40" + body
    wire = loaded(dial, queue, 0)
    publish(wire, bare, b"\0Sp\x45" + bare, b"\0Sq\xc1\1\0\0Sr\x40" + bare)
    wire.flow(1, 0, 3)
    for _ in range(3):
        wire.until(amqp.Transfer)
        annotations_at = checked(wire.payload).annotations_at
        assert wire.payload[codec.end_at(wire.payload, annotations_at) :] == bare


def test_deliveries_stop_at_the_credit_and_echo_tells_the_state(dial, channel, queue):
    wire = loaded(dial, queue, 5)
    wire.flow(1, 0, 2)
    assert take(wire, 2) == [0, 1]
    assert ready(channel) == 3
    wire.flow(1, 1, 2)  # As if the second were still on its way.
    assert take(wire, 1) == [2]
    wire.flow(1, 3, 0, echo=True)
    state = wire.until(amqp.Flow)
    assert (state.handle, state.delivery_count, state.link_credit) == (1, 3, 0)
    assert (state.next_incoming_id, state.next_outgoing_id) == (5, 3)


@pytest.mark.parametrize(
    ("count", "size", "credit"), [(0, 1, 4), (3, 1, 10), (5, 1, 2), (40, 30_000, 50)]
)
def test_drain_delivers_what_there_is_and_uses_up_the_rest(dial, queue, count, size, credit):
    wire = loaded(dial, queue, count, size)
    wire.flow(1, 0, credit, drain=True)
    assert take(wire, min(count, credit)) == list(range(min(count, credit)))
    state = wire.until(amqp.Flow)
    assert (state.delivery_count, state.link_credit, state.drain) == (credit, 0, True)
    assert state.available == max(count - credit, 0)
    publish(wire, data(b"x"), first=count)
    wire.flow(1, credit, 1)
    assert take(wire, 1) == [credit if count > credit else ord("x")]


def test_the_session_window_stops_a_message_between_its_frames(dial, queue):
    wire = loaded(dial, queue, 2, 1000, max_frame_size=512)
    wire.flow(1, 0, 2, window=0)
    pieces = {0: b"", 1: b""}
    for _ in range(6):
        wire.flow(window=1)
        piece = wire.until(amqp.Transfer)
        assert wire.size <= 512
        pieces[piece.delivery_id] += wire.payload
        wire.flow(window=0, echo=True)
        assert wire.until(amqp.Flow).next_outgoing_id == wire.transfers
    assert not piece.more
    assert [each[checked(each).cut :] for each in pieces.values()] == [b"\0" * 1000, b"\1" * 1000]


def test_credit_that_is_taken_back_frees_its_messages_for_others(dial, channel, queue):
    wire = loaded(dial, queue, 3)
    wire.flow(1, 0, 3, window=0)
    eventually(lambda: ready(channel) == 0)
    wire.flow(1, 0, 0, window=0)
    eventually(lambda: ready(channel) == 3)
    method, _, body = channel.basic_get("q")
    assert (body, method.redelivered) == (b"\0", False)


def test_ranges_are_settled_and_a_receiver_may_settle_second(dial, channel, queue):
    wire = loaded(dial, queue, 6)
    wire.flow(1, 0, 6)
    take(wire, 6)
    wire.send(amqp.Disposition(True, 1, 3, False, amqp.Accepted()))
    answer = wire.until(amqp.Disposition)
    assert answer[:4] == (amqp.SENDER, 1, 3, True)
    wire.send(amqp.Disposition(True, 77, 99, True, amqp.Accepted()), amqp.End())
    wire.until(amqp.End)
    eventually(lambda: ready(channel) == 3)
    assert [channel.basic_get("q")[2] for _ in range(3)] == [b"\0", b"\4", b"\5"]


def test_a_publishers_counters_wrap_around_and_its_credit_is_renewed(dial, channel, queue):
    start = 2**32 - 100
    wire = dial(first_transfer=start)
    wire.attach(sender(queue, initial_delivery_count=start))
    count = publishing.CREDIT // 4
    wire.send(*(transfer((start + n) % 2**32, data(b"m")) for n in range(count)))
    answered = granted = 0
    while answered < count or not granted:
        answer = wire.next()
        if isinstance(answer, amqp.Flow):
            assert answer.next_incoming_id == answer.delivery_count < count
            granted = answer.delivery_count + answer.link_credit
        else:
            assert answer.first == (start + answered) % 2**32
            answered += answer.last - answer.first + 1
    assert granted > publishing.CREDIT
    assert ready(channel) == count


def test_an_aborted_delivery_is_dropped(dial, queue):
    wire = loaded(dial, queue, 0)
    wire.send(transfer(0, b"\0Su\xa0\5ab", more=True), amqp.Transfer(0, aborted=True))
    publish(wire, data(b"k"), first=1)
    wire.flow(1, 0, 5, drain=True)
    assert take(wire, 1) == [ord("k")]
    wire.until(amqp.Flow)


def test_the_higher_priority_consumer_is_served_first(dial, queue):
    wire = loaded(dial, queue, 0)
    wire.attach(receiver(queue, 2, properties={Symbol("rabbitmq:priority"): 5}))
    wire.flow(1, 0, 5)
    wire.flow(2, 0, 2)
    wire.attach(receiver(queue, 3))  # Its answer shows that the store has the credit.
    wire.send(*(transfer(number, data(b"m")) for number in range(3)))
    assert sorted(wire.until(amqp.Transfer).handle for _ in range(3)) == [1, 2, 2]


def test_consumers_learn_which_is_the_single_active_one(dial, channel):
    channel.queue_declare("q", durable=True, arguments={"x-single-active-consumer": True})
    first, second = loaded(dial, "/queues/q", 0), loaded(dial, "/queues/q", 0)
    for wire, active in ((first, True), (second, False)):
        wire.flow(1, 0, 1)
        assert wire.until(amqp.Flow).properties == {"rabbitmq:active": active}
    first.close()
    assert second.until(amqp.Flow).properties == {"rabbitmq:active": True}


def test_a_message_above_the_receivers_limit_stays_in_its_queue(dial, channel, queue):
    wire = loaded(dial, queue, 1, 500)
    wire.attach(receiver(queue, 2, max_message_size=400))
    wire.flow(2, 0, 1)
    assert wire.until(amqp.Detach).error.condition == "amqp:link:message-size-exceeded"
    eventually(lambda: ready(channel) == 1)


def test_a_malformed_message_is_rejected(dial, queue):
    wire = loaded(dial, queue, 0)
    wire.send(transfer(0, b"\0Sw\xa1\1\xff"))
    assert wire.until(amqp.Disposition).state.error.condition == "amqp:decode-error"
    publish(wire, data(b"fine"), first=1)


def test_transactions_are_refused(dial):
    wire = dial()
    assert wire.attach(sender(None)._replace(target=amqp.Coordinator())).target is None
    assert wire.until(amqp.Detach).error.condition == "amqp:not-implemented"


@pytest.mark.parametrize(
    ("sent", "ends", "condition"),
    [
        (transfer(0, data(b"m"), handle=9), amqp.End, "amqp:session:unattached-handle"),
        (amqp.frame(0, sender(None)) * 2, amqp.End, "amqp:session:handle-in-use"),
        (amqp.frame(0, sender(None, 4096)), amqp.Close, "amqp:connection:framing-error"),
        (amqp.frame(2048, amqp.Begin(None, 0, 1, 1)), amqp.Close, "amqp:connection:framing-error"),
        (amqp.frame(5, amqp.End()), amqp.Close, "amqp:illegal-state"),
        (amqp.frame(0, amqp.Open("again")), amqp.Close, "amqp:illegal-state"),
        (struct.pack(">IBBH", 2**31, 2, 0, 0), amqp.Close, "amqp:connection:framing-error"),
        (struct.pack(">IBBH", 4, 2, 0, 0), amqp.Close, "amqp:connection:framing-error"),
        (b"\0\0\0\x0c\2\0\0\0\0S\x14\x45", amqp.Close, "amqp:decode-error"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_protocol_error_is_named(dial, sent, ends, condition):
    wire = dial()
    wire.send(sent)
    assert wire.until(ends).error.condition == condition


def test_plain_may_answer_a_challenge_and_external_needs_a_certificate(dial):
    def sasl(performative):
        return amqp.frame(0, performative, kind=amqp.SASL_FRAME)

    wire = dial(SASL_HEADER + sasl(amqp.SaslInit("PLAIN")))
    assert wire.until(amqp.SaslMechanisms).mechanisms.items == ["PLAIN", "ANONYMOUS"]
    wire.until(amqp.SaslChallenge)
    wire.send(sasl(amqp.SaslResponse(b"\0guest\0guest")))
    assert wire.until(amqp.SaslOutcome).code == 0
    assert dial(SASL_HEADER + sasl(amqp.SaslInit("EXTERNAL"))).until(amqp.SaslOutcome).code == 1


def test_without_an_anonymous_user_sasl_is_required(dial, strict_broker):
    assert dial(AMQP_HEADER, strict_broker).file.read() == SASL_HEADER
    assert dial(SASL_HEADER, strict_broker).until(amqp.SaslMechanisms).mechanisms.items == ["PLAIN"]


def test_idle_time_outs_work_both_ways(dial, make_broker):
    wire = dial(to=make_broker(heartbeat_seconds=1), idle_time_out=500)
    assert wire.opened.idle_time_out == 500
    assert wire.next() is None
    assert "silent" in wire.until(amqp.Close).error.description
    hasty = dial(greeting(idle_time_out=10))
    assert "idle-time-out" in hasty.until(amqp.Close).error.description


@pytest.mark.parametrize("endless", [False, True])
def test_a_message_above_the_size_limit_costs_its_link(dial, strict_broker, endless):
    wire = dial(to=strict_broker)
    assert wire.attach(sender("sizes")).max_message_size == 1000
    publish(wire, *[data(bytes(1000))] * 3)
    wire.send(
        transfer(3, bytes(120_000), more=True) * 10 if endless else transfer(3, data(bytes(1001)))
    )
    assert wire.until(amqp.Detach).error.condition == "amqp:link:message-size-exceeded"
    wire.attach(sender("sizes", 1))


def test_unfinished_deliveries_are_limited_together(dial, strict_broker):
    wire = dial(to=strict_broker)
    for handle in range(3):
        wire.attach(sender(None, handle))
        wire.send(transfer(handle, bytes(100_000), handle, more=True) * 10)
    detach = wire.until(amqp.Detach)
    assert (detach.handle, detach.error.condition) == (2, "amqp:resource-limit-exceeded")


@pytest.mark.parametrize(
    ("tls", "hostname", "info"),
    [
        (False, "old", {"hostname": "new", "network-host": "new", "port": 5673}),
        (True, "vhost:v", {"hostname": "vhost:v", "network-host": "::1", "port": 5671}),
    ],
)
def test_a_move_is_a_redirect(tls, hostname, info):
    moved = Refused(Code.MOVED, "moved", location={"amqp": "new:5673", "amqps": "[::1]:5671"})
    assert closing_error(moved, tls, hostname) == ("amqp:connection:redirect", "moved", info)
    nowhere = closing_error(Refused(Code.MOVED, "moved", location={}), tls, hostname)
    assert nowhere.condition == "amqp:connection:forced"


def test_each_message_of_a_run_gets_its_own_route_and_annotations(dial, channel, queue):
    channel.queue_bind("q", "amq.fanout")
    wire = dial()
    wire.attach(sender(None))
    wire.attach(receiver(queue))
    sent = [(f"k{n % 3}", {Symbol("x-n"): n // 8} if n % 20 > 4 else {}) for n in range(60)]
    publish(
        wire,
        *(
            (b"\0Sr" + codec.encode(notes) if notes else b"")
            + amqp.encoded(amqp.Properties(to=f"/exchanges/amq.fanout/{key}"))
            + data(b"m")
            for key, notes in sent
        ),
    )
    wire.flow(1, 0, len(sent))
    for key, notes in sent:
        wire.until(amqp.Transfer)
        added = {"x-exchange": "amq.fanout", "x-routing-key": key}
        assert codec.value_at(wire.payload, checked(wire.payload).annotations_at) == notes | added


def test_a_symbol_in_place_of_a_string_is_taken_as_one(dial, broker, vhost):
    dial().attach(receiver(Symbol("made-by-a-symbol"))._replace(name=Symbol("link")))
    (consumer,) = broker.http("GET", f"/api/consumers/{vhost}").json
    assert (consumer["consumer_tag"], consumer["queue"]["name"]) == ("link", "made-by-a-symbol")
