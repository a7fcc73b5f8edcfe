"""The parser, the writer and the conversions, against plain models of them."""

from hypothesis import given, settings
from hypothesis import strategies as st

from keepwhile.actors.model.messages import mqtt_name
from keepwhile.gateway.core.message import Message
from keepwhile.gateway.mqtt import cells, content
from keepwhile.gateway.mqtt.names import route_of
from keepwhile.gateway.mqtt.packets import Subscription
from tests.harness.mqtt import PUBLISH, connect_packet, packet, string, varint
from tests.system.fuzz.lab import Lab

names = st.sampled_from([b"a", b"a/b", b"a.b", b"n" * 200])
bodies = st.sampled_from([b"", b"\x32\x02", b"\xc0\0", b"x" * 122, b"y" * 300, b"z" * 17_000])
blocks = st.sampled_from([b"", b"", b"\x01\x01", b"\x03" + string("t" * 130)])
messages = st.lists(st.tuples(st.integers(0, 2), names, blocks, bodies), min_size=1, max_size=6)


def publishes(sent, v5):
    """Each has the packet identifier that its position in a new queue gives it."""
    return [
        packet(
            0x30 | qos << 1,
            string(name) + (n.to_bytes(2) if qos else b"") + (varint(len(p)) + p) * v5 + body,
        )
        for n, (qos, name, p, body) in enumerate(sent, 1)
    ]


def answers(v5, reads):
    """The deliveries and the other packets that a subscriber to everything gets for its reads."""
    with Lab("mqtt") as lab:
        lab.feed(connect_packet("client", 5 if v5 else 4))
        lab.feed(packet(0x82, b"\0\x01" + b"\0" * v5 + string("#") + b"\x02"))
        data = b"".join(lab.feed(read) for read in reads if read)
    packets = []
    while data:
        head = next(at for at in range(1, 5) if data[at] < 128) + 1
        end = head + sum((byte & 127) << 7 * place for place, byte in enumerate(data[1:head]))
        packets.append(data[:end])
        data = data[end:]
    deliveries = [each for each in packets if each[0] >> 4 == PUBLISH]
    return deliveries, [each for each in packets if each not in deliveries]


@settings(max_examples=60)
@given(messages, st.booleans(), st.data())
def test_splitting_the_input_at_any_bytes_changes_nothing(sent, v5, data):
    packets = publishes(sent, v5)
    whole = b"".join(packets)
    # Cuts mostly fall in the first bytes of a packet, where its lengths are.
    starts = [len(b"".join(packets[:count])) for count in range(len(packets))]
    near_a_start = st.builds(int.__add__, st.sampled_from(starts), st.integers(0, 12))
    cuts = sorted(data.draw(st.sets(near_a_start | st.integers(0, len(whole)))))
    reads = [whole[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
    acks = [packet(0x30 + 0x10 * m[0], n.to_bytes(2)) for n, m in enumerate(sent, 1) if m[0]]
    assert answers(v5, reads) == (packets, acks)


@settings(max_examples=100)
@given(st.sampled_from([0x30, 0x32, 0x40, 0x62, 0x82, 0xA2]), st.binary(max_size=12), st.booleans())
def test_any_packet_is_served_or_refused_alike_whole_and_bytewise(first, fields, v5):
    data = packet(first, fields)
    assert answers(v5, [data]) == answers(v5, [bytes([byte]) for byte in data])


@given(st.dictionaries(st.text(), st.text()), st.text(), st.text(min_size=1))
def test_whatever_another_protocol_sends_becomes_valid_mqtt(headers, content_type, reply_topic):
    message = Message(b"x", headers=headers, content_type=content_type, reply_topic=reply_topic)
    back = content.decode(*content.encode(message))
    assert len(back.content_type) == len(content_type)
    assert mqtt_name(route_of(back.reply_topic.encode())) == back.reply_topic.encode()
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
    back = content.decode(*content.encode(message))
    fields = ["body", "body_kind", "headers", "persistent", "ttl_ms", "correlation_id"]
    for field in (*fields, "reply_topic", "content_type"):
        assert getattr(back, field) == getattr(message, field)


def test_storage_format_1_stays_readable():
    stored = b"\xc3\0\0\0\x3corigin!!\x01\x01"
    fields = content.expiry_in(stored), content.origin_in(stored), content.forwarded_in(stored)
    assert fields == (60, b"origin!!", b"\x01\x01")
    assert content.pack(3, *fields) == stored
    retained = cells.unpack(b"\x01\x93\x05\xc4\x01\x03\xc4\x02on", cells.Retained)
    assert retained == cells.Retained(5, b"\x03", b"on")
    unfinished = b"\x01\x93\x07\x95\x04\xc4\x03\0\x01t\xc4\0\xc0\xc4\x01x\xff"
    publish = (4, b"\0\x01t", b"", None, b"x")
    assert cells.unpack(unfinished, cells.Unfinished) == cells.Unfinished(7, publish, -1)
    assert cells.unpack(b"\x01\x90", cells.Unreleased) == cells.Unreleased("", 0)
    assert cells.unpack(b"\x01\x93\xa1t\x01\x09", Subscription) == ("t", 1, 9)
