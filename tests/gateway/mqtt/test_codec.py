"""The hot loops and the conversions, against plain models of them."""

from hypothesis import given, settings
from hypothesis import strategies as st

from keepwhile.actors.model.messages import mqtt_name
from keepwhile.actors.model.vocabulary import Refused
from keepwhile.gateway.core.message import Message
from keepwhile.gateway.mqtt import cells, content
from keepwhile.gateway.mqtt.names import ROUTES, literal_prefix
from keepwhile.gateway.mqtt.packets import Subscription
from keepwhile.gateway.mqtt.runs import Publishes, read_publishes, write_publishes
from tests.gateway.mqtt.raw import packet, string, varint

names = st.sampled_from([b"a", b"a/b", b"a.b", b"n" * 200])
bodies = st.sampled_from([b"", b"\x32\x02", b"ab", b"x" * 125, b"y" * 300])
blocks = st.sampled_from([b"", b"", b"\x01\x01", b"\x03" + string("t" * 130)])
messages = st.lists(st.tuples(names, blocks, bodies), min_size=1, max_size=6)


def encoded(sent, qos, v5):
    return b"".join(
        packet(
            0x30 | qos << 1,
            string(name) + (n.to_bytes(2) if qos else b"") + (varint(len(p)) + p) * v5 + body,
        )
        for n, (name, p, body) in enumerate(sent, 1)
    )


def describe(name, properties):
    return ROUTES[name], properties, None


@settings(max_examples=40)
@given(messages, st.integers(0, 2), st.booleans())
def test_splitting_the_input_at_any_byte_changes_nothing(sent, qos, v5):
    data = encoded(sent, qos, v5)
    for cut in range(1, len(data) + 1):
        run = Publishes()
        at = read_publishes(data[:cut], 0, v5, 1000, describe, run)
        if at < len(data):
            assert read_publishes(data[at:], 0, v5, 1000, describe, run) == len(data) - at
        properties = [run.described.get(index, (b"",))[0] for index in range(len(sent))]
        read = list(zip(map(mqtt_name, run.routes), properties, run.bodies, strict=True))
        assert read == [(name, block * v5, body) for name, block, body in sent]
        assert run.packet_ids == [n.to_bytes(2) for n in range(1, len(sent) + 1) if qos]


def read_all(reads, v5):
    run, rest = Publishes(), b""
    try:
        for read in reads:
            rest += read
            if rest[0] & 0xF0 == 0x30 and rest[0] == reads[0][0]:
                rest = rest[read_publishes(rest, 0, v5, 1000, describe, run) :]
    except Refused:
        rest = None
    return run.routes, run.bodies, run.packet_ids, run.described, rest


@settings(max_examples=300)
@given(st.integers(0, 1), st.booleans(), st.integers(1, 399), st.sampled_from([0, 1, 2, 98, 255]))
def test_a_run_of_alike_packets_is_read_as_each_would_be_alone(qos, v5, place, damage):
    data = bytearray(encoded([(b"a/b", b"", b"%03d" % n) for n in range(40)], qos, v5))
    data[place] = damage
    whole = read_all([bytes(data)], v5)
    assert whole == read_all([bytes(data[at : at + 50]) for at in range(0, len(data), 50)], v5)


@settings(max_examples=300)
@given(st.sampled_from([0x30, 0x32]), st.binary(max_size=12), st.booleans())
def test_any_bytes_are_read_or_refused(first, rest, v5):
    data, run = packet(first, rest), Publishes()
    try:
        assert read_publishes(data, 0, v5, 1000, describe, run) == len(data)
    except Refused:
        assert not run.routes
    else:
        assert data.endswith(run.bodies[0])


@given(messages, st.integers(0, 1), st.booleans())
def test_packets_written_in_bulk_equal_those_written_singly(sent, qos, v5):
    def column(fields):
        return fields[0] if len(set(fields)) == 1 else fields

    written = write_publishes(
        0x30 | qos << 1,
        column([string(name) for name, _, _ in sent]),
        [n.to_bytes(2) for n in range(1, len(sent) + 1)] if qos else None,
        column([(varint(len(block)) + block) * v5 for _, block, _ in sent]),
        [body for _, _, body in sent],
    )
    assert written == encoded(sent, qos, v5)


@given(st.dictionaries(st.text(), st.text()), st.text(), st.text(min_size=1))
def test_whatever_another_protocol_sends_becomes_valid_mqtt(headers, content_type, reply_topic):
    message = Message(b"x", headers=headers, content_type=content_type, reply_topic=reply_topic)
    back = content.decode(*content.encode(message))
    assert len(back.content_type) == len(content_type)
    assert mqtt_name(ROUTES[back.reply_topic.encode()]) == back.reply_topic.encode()
    for name, value in headers.items():
        if (name + value).isprintable():
            assert name in back.headers


def test_the_neutral_form_round_trips():
    message = Message(
        "é".encode(),
        "text",
        {"a": "1"},
        persistent=True,
        ttl_ms=2000,
        correlation_id=b"\xff",
        reply_topic="a/b.c",
        content_type="text/plain",
    )
    assert content.decode(*content.encode(message)) == message


def test_a_filters_prefix_covers_its_parent():
    filters = ["#", "+/a", "a/#", "a/+/c/#", "a/b"]
    assert list(map(literal_prefix, filters)) == ["", "", "a", "a/", "a/b"]


def test_storage_format_1_stays_readable():
    stored = content.unpack(b"\xc3\0\0\0\x3corigin!!\x01\x01")
    assert stored == (3, 60, b"origin!!", b"\x01\x01")
    retained = cells.unpack(b"\x01\x93\x05\xc4\x01\x03\xc4\x02on", cells.Retained)
    assert retained == cells.Retained(5, b"\x03", b"on")
    unfinished = b"\x01\x93\x07\x95\x04\xc4\x03\0\x01t\xc4\0\xc0\xc4\x01x\xff"
    letter = cells.Letter(4, b"\0\x01t", b"", None, b"x")
    assert cells.unpack(unfinished, cells.Unfinished) == cells.Unfinished(7, letter, -1)
    assert cells.unpack(b"\x01\x93\xa1t\x01\x09", Subscription) == ("t", 1, 9)
