"""The connection without sockets, on a real core and store, where a test decides each read."""

from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keepwhile.actors.model.vocabulary import Code, Refused
from keepwhile.gateway.amqp10 import codec, link, session
from keepwhile.gateway.amqp10.values import Symbol
from keepwhile.gateway.core.unsettled import Unsettled
from tests.gateway.amqp10 import amqp
from tests.gateway.amqp10.wire import WIDE, checked, data, greeting, receiver, sender, transfer
from tests.system.fuzz.lab import Lab

pytestmark = pytest.mark.interpreted


def frames(*performatives):
    return b"".join(amqp.frame(0, each) for each in performatives)


def answers(written):
    """Each frame's performative and payload."""
    found, at = [], 0
    while at < len(written):
        if written.startswith(b"AMQP", at):
            at += 8
            continue
        end = at + int.from_bytes(written[at : at + 4])
        found.append(amqp.parse_frame(written[at:end]))
        at = end
    return found


def bodies(written):
    payloads = [payload for each, payload in answers(written) if isinstance(each, amqp.Transfer)]
    return [payload[checked(payload).cut :] for payload in payloads]


def message(number, body=None, durable=True, to=None, key=None):
    parts = [amqp.encoded(amqp.Header(durable))]
    if key is not None:
        parts.append(b"\0Sr" + codec.encode({Symbol("x-key"): key}))
    parts.append(amqp.encoded(amqp.Properties(f"id-{number}", b"guest", to)))
    parts.append(b"\0St" + codec.encode({"number": 1000 + number, "note": "é" * number}))
    return b"".join([*parts, body or data(b"body %d" % number)])


START = greeting() + frames(sender("q"), sender(None, 2), receiver("q"))
LARGE = message(7, data(bytes(300)))
STREAM = b"".join(
    (
        START,
        *(transfer(number, message(number)) for number in range(4)),
        b"\0\0\0\x08\2\0\0\0",
        transfer(4, message(4, b"\0Sw" + codec.encode("é"), durable=False), settled=True),
        transfer(5, message(5, to="/exchanges/amq.direct/a", key="k1"), handle=2),
        transfer(6, message(6, to="/exchanges/amq.direct/b", key="k2"), handle=2),
        transfer(7, LARGE[:100], more=True),
        amqp.frame(0, amqp.Transfer(0), LARGE[100:]),
        transfer(8, b"no sections"),
        frames(amqp.Flow(0, WIDE, 10, WIDE, 0, 7, 0, echo=True), amqp.Detach(0, True)),
        frames(amqp.Flow(0, WIDE, 10, WIDE, 1, 0, 10)),
    )
)


def outcome(cuts):
    """What was published, each delivery's outcome, and the other answers in their order."""
    with Lab("amqp10") as lab:
        edges = pairwise(sorted({0, *cuts, len(STREAM)}))
        written = b"".join([lab.feed(STREAM[first:end]) for first, end in edges])
        lab.hang_up()
    published = {
        run.properties[at]: (run.persistent, run.routes[at], run.bodies[at], run.facts_at(at))
        for run in lab.published
        for at in range(len(run))
    }
    states, others = {}, []
    for each, payload in answers(written):
        if isinstance(each, amqp.Disposition):
            states |= dict.fromkeys(range(each.first, each.last + 1), type(each.state).__name__)
        else:
            others.append((each, payload))
    return published, states, others


@pytest.fixture(scope="module")
def uncut():
    published, states, others = whole = outcome([])
    assert len(published) == 8
    unrouted = {5: "Released", 6: "Released"}
    assert states == dict.fromkeys([0, 1, 2, 3, 7], "Accepted") | unrouted | {8: "Rejected"}
    (echo, _), (detach, _), *deliveries = others[-8:]
    assert (echo.next_incoming_id, echo.delivery_count, detach) == (10, 7, amqp.Detach(0, True))
    assert deliveries[-1][1].endswith(LARGE.removeprefix(amqp.encoded(amqp.Header(True))))
    return whole


def test_splitting_the_input_at_any_byte_changes_nothing(uncut):
    assert outcome(range(len(STREAM))) == uncut
    for offset in range(23):
        assert outcome(range(offset, len(STREAM), 23)) == uncut, offset


@settings(max_examples=30)
@given(cuts=st.sets(st.integers(0, len(STREAM)), max_size=6))
def test_a_few_cuts_change_nothing(uncut, cuts):
    assert outcome(cuts) == uncut


def deliver(lab, count):
    """Has the client hold so many deliveries, whose bodies are their ids."""
    sent = b"".join(transfer(number, data(b"%d" % number)) for number in range(count))
    assert len(bodies(lab.feed(START + sent + frames(credit(0, count))))) == count


def credit(received, count, handle=1):
    return amqp.Flow(0, WIDE, 0, WIDE, handle, received, count)


def still_queued(lab):
    written = lab.feed(frames(amqp.Detach(1, True), receiver("q", 3), credit(0, WIDE, 3)))
    return sorted(map(int, bodies(written)))


@settings(max_examples=25)
@given(st.lists(st.tuples(st.booleans(), st.integers(0, 44), st.none() | st.integers(0, 4))))
def test_dispositions_settle_exactly_their_ids(ranges):
    with Lab("amqp10") as lab:
        deliver(lab, 40)
        left = set(range(40))
        sent = []
        for role, first, more in ranges:
            last = None if more is None else first + more
            sent.append(amqp.Disposition(role, first, last, True, amqp.Accepted()))
            if role == amqp.RECEIVER:
                left -= set(range(first, first + (more or 0) + 1))
        lab.feed(frames(*sent) or frames(credit(40, 0)))
        assert still_queued(lab) == sorted(left)


def test_a_disposition_over_a_huge_range_is_settled_in_steps(monkeypatch):
    monkeypatch.setattr(session, "_SETTLED_PER_TURN_MAX", 10)
    take, steps = Unsettled.take, []
    monkeypatch.setattr(Unsettled, "take", lambda *given: steps.append(given[1:]) or take(*given))
    with Lab("amqp10") as lab:
        deliver(lab, 60)
        lab.feed(
            frames(*(amqp.Disposition(True, n, None, True, amqp.Accepted()) for n in range(30)))
        )
        steps.clear()
        written = lab.feed(frames(amqp.Disposition(True, 2, 2**32 - 1, False, amqp.Accepted())))
        assert answers(written)[0][0][:4] == (amqp.SENDER, 2, 2**32 - 1, True)
        assert steps == [(30, 40), (40, 50), (50, 60)]
        assert still_queued(lab) == []


def test_a_message_of_very_many_frames_is_sent_over_several_turns(monkeypatch):
    monkeypatch.setattr(link, "_FRAMES_PER_TURN_MAX", 3)
    with Lab("amqp10") as lab:
        lab.feed(greeting(max_frame_size=512) + frames(sender("q"), receiver("q")))
        lab.feed(transfer(0, data(b"a" * 5000)) + transfer(1, data(b"b")))
        lab.wire.protocol.data_received(frames(credit(0, 2)))
        lab.loop.run_until_idle()
        writes = [answers(each) for each in lab.wire.written]
    assert len(writes) > 1
    *pieces, (_, last) = [each for write in writes for each in write]
    assert [each.more for each, _ in pieces] == [True] * 10 + [False]
    assert b"".join(payload for _, payload in pieces).endswith(data(b"a" * 5000))
    assert last.endswith(data(b"b"))


def test_a_move_closes_the_connection_with_a_redirect():
    with Lab("amqp10") as lab:
        lab.feed(START)
        (opened,) = lab.core.sessions.by_number.values()
        opened.end(Refused(Code.MOVED, "moved", location={"amqp": "green:5673"}))
        close, _ = answers(lab.feed(b""))[-1]
    info = {"hostname": "vhost:/", "network-host": "green", "port": 5673}
    assert close.error == ("amqp:connection:redirect", "moved", info)
