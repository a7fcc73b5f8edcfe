"""The parser and the writer against pamqp and pika, and the parser against any cut of its input."""

import struct
from datetime import UTC, datetime
from decimal import Decimal
from itertools import pairwise

import pamqp.frame
import pika.data
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pamqp.commands import Basic, Channel, Queue
from pamqp.header import ContentHeader

from keepwhile.actors.model.messages import split_route
from keepwhile.actors.model.vocabulary import Refused
from keepwhile.gateway.amqp091 import content, methods, tables
from keepwhile.gateway.amqp091.errors import Malformed
from keepwhile.gateway.amqp091.properties import Properties
from keepwhile.gateway.amqp091.wire import Acks, Oversized, Parser, Publish, Writer
from keepwhile.gateway.core.message import FACT_HEADERS
from keepwhile.gateway.core.output import Output
from tests.gateway.amqp091.wire import frame, method, publish, publish_frames, with_headers

BODY_BYTES_MAX = 200_000

names = st.text(max_size=8)
scalars = (
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**63 - 1)
    | names
    | st.integers(0, 2**32).map(lambda seconds: datetime.fromtimestamp(seconds, UTC))
    | st.integers(-(10**6), 10**6).map(lambda digits: Decimal(digits).scaleb(-2))
)


def values(binary):
    """pika takes binary values only as bytes, and pamqp only as a bytearray."""
    return st.recursive(
        scalars | st.binary(max_size=8).map(binary),
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=3),
        max_leaves=6,
    )


field_tables = st.dictionaries(names, values(bytes), max_size=4)
header_names = names | st.sampled_from([*FACT_HEADERS, "x-other"])
header_tables = st.dictionaries(header_names, values(bytearray), max_size=4)
TEXTS = ("content_type", "content_encoding", "correlation_id", "reply_to", "message_id", "app_id")
basic_properties = st.builds(
    Basic.Properties,
    headers=st.none() | header_tables,
    delivery_mode=st.sampled_from([None, 1, 2]),
    priority=st.none() | st.integers(0, 255),
    expiration=st.none() | st.integers(0, 10**9).map(str),
    timestamp=st.none() | st.just(datetime(2030, 1, 2, tzinfo=UTC)),
    user_id=st.none() | names,
    message_type=st.none() | names,
    **dict.fromkeys(TEXTS, st.none() | names),
)


def events(*reads):
    """What the parser makes of these reads, with each acknowledged tag by itself."""
    parser, rest, found = Parser(BODY_BYTES_MAX), b"", []
    try:
        for read in reads:
            rest += read
            if len(rest) < parser.wanted:
                continue
            parser.at = 0
            while (event := parser.next_event(rest)) is not None:
                found += plain(event)
            rest = rest[parser.at :]
    except Refused as error:
        found.append(error.text)
    return found


def plain(event):
    if isinstance(event, Publish):
        return [(event.channel, event.route, event.mandatory, event.properties.raw, event.body)]
    if isinstance(event, Acks):
        return [(event.channel, "basic.ack", [tag, False]) for tag in range(event.first, event.end)]
    if isinstance(event, Oversized):
        return [(event.channel, "oversized", event.size)]
    return [(event.channel, event.method.name, event.arguments)]


def bytewise(data):
    return [data[at : at + 1] for at in range(len(data))]


@settings(max_examples=50)
@given(field_tables)
def test_tables_agree_with_pika(table):
    ours = tables.encode_table(table)
    assert pika.data.decode_table(struct.pack(">I", len(ours)) + ours, 0)[0] == table
    pieces = []
    pika.data.encode_table(pieces, table)
    theirs = b"".join(pieces)
    assert tables.read_table(theirs, 4, len(theirs)) == table


@settings(max_examples=80)
@given(names, st.booleans(), basic_properties, st.binary(max_size=20))
def test_a_publish_is_read_as_pamqp_reads_it(key, mandatory, sent, body):
    header = pamqp.frame.marshal(ContentHeader(0, len(body), sent), 300)
    data = method(Basic.Publish(0, "amq.topic", key, mandatory), 300) + header
    event = Parser(BODY_BYTES_MAX).next_event(data + (frame(3, 300, body) if body else b""))
    theirs, ours = pamqp.frame.unmarshal(header)[2].properties, event.properties
    assert split_route(event.route) == (b"amq.topic", key.encode())
    assert (event.channel, event.mandatory, event.body) == (300, mandatory, body)
    assert (ours.persistent, ours.priority) == (theirs.delivery_mode == 2, theirs.priority or 0)
    assert (ours.expiration, ours.user_id) == (theirs.expiration, theirs.user_id)
    assert ours.reply_to == (theirs.reply_to and theirs.reply_to.encode())
    headers = theirs.headers or {}
    assert (ours.fact_headers or {}) == {n: headers[n] for n in FACT_HEADERS if n in headers}
    message = content.decode(ours.raw, body)
    assert message.headers == headers
    assert [getattr(message, name) for name in TEXTS] == [getattr(theirs, name) for name in TEXTS]


@settings(max_examples=150)
@given(header_tables, st.integers(0, 10**6), st.integers(0, 255))
def test_damaged_headers_are_let_in_only_if_they_can_be_read(table, place, byte):
    entries = bytearray(tables.encode_table(table | {"last": 1}))
    entries[place % len(entries)] = byte
    raw = with_headers(bytes(entries))

    def outcome(read):
        try:
            read()
        except Malformed:
            return "malformed"

    assert outcome(lambda: Properties(raw)) == outcome(lambda: content.decode(raw, b""))


@given(st.sampled_from(list(methods.BY_ID.values())), st.binary(max_size=24))
def test_any_method_payload_decodes_or_is_malformed(kind, arguments):
    payload = kind.id.to_bytes(4) + arguments
    try:
        decoded, fields = methods.read_method(payload + b"beyond", 0, len(payload))
    except Malformed as error:
        assert kind.name in error.text
    else:
        again = methods.encode_method(decoded, tuple(fields))
        assert methods.read_method(again, 0, len(again)) == (kind, fields)


def conversation():
    """Frames of every kind, and the events that they stand for."""
    first = publish_frames(b"q", b"aaaaa", piece=2)
    second = publish_frames(b"r", b"bbbbb", piece=2, channel=2)
    headers = with_headers(b"\x01aA\0\0\0\x02t\x01")
    frames = [
        publish(b"q", b"body", headers, exchange=b"x"),
        publish(b"q", b"", b"\0\0"),
        frame(8, 0, b""),
        publish("é".encode(), b"in pieces", piece=4, flags=1),
        *(part for pair in zip(first, second, strict=True) for part in pair),
        *(method(Basic.Ack(tag)) for tag in (1, 2, 3, 5)),
        method(Basic.Ack(6), 2),
        method(Basic.Ack(7, multiple=True), 2),
        first[0],
        frame(2, 1, struct.pack(">HHQH", 60, 0, 2**64 - 1, 0)),
        frame(3, 1, b"skipped"),
        method(Queue.Purge(queue="q")),
        *first[:3],
        method(Channel.CloseOk()),
        publish(b"q", b"last"),
    ]
    persistent = b"\x10\0\2"
    return b"".join(frames), [
        (1, b"\1x\1q", False, headers, b"body"),
        (1, b"\0\1q", False, b"\0\0", b""),
        (1, "\0\2é".encode(), True, persistent, b"in pieces"),
        (1, b"\0\1q", False, persistent, b"aaaaa"),
        (2, b"\0\1r", False, persistent, b"bbbbb"),
        *((1, "basic.ack", [tag, False]) for tag in (1, 2, 3, 5)),
        (2, "basic.ack", [6, False]),
        (2, "basic.ack", [7, True]),
        (1, "oversized", 2**64 - 1),
        (1, "queue.purge", ["q", False]),
        (1, "channel.close-ok", []),
        (1, b"\0\1q", False, persistent, b"last"),
    ]


def test_splitting_the_input_at_any_byte_changes_nothing():
    data, expected = conversation()
    assert events(*bytewise(data)) == expected
    for at in range(len(data)):
        assert events(data[:at], data[at:]) == expected, at


@pytest.mark.parametrize("flip", [0x01, 0x80])
def test_a_damaged_byte_means_the_same_however_the_input_is_split(flip):
    data, _ = conversation()
    for at in range(len(data)):
        damaged = data[:at] + bytes([data[at] ^ flip]) + data[at + 1 :]
        thirteens = [damaged[start : start + 13] for start in range(0, len(data), 13)]
        assert events(damaged) == events(*thirteens), at


@settings(max_examples=25)
@given(st.integers(30_000, BODY_BYTES_MAX), st.lists(st.integers(0, BODY_BYTES_MAX), max_size=6))
def test_a_large_body_is_taken_as_it_arrives(size, cuts):
    body = (bytes(range(251)) * 800)[:size]
    data, parser, rest, bodies = publish(b"q", body), Parser(BODY_BYTES_MAX), b"", []
    for start, end in pairwise([0, *sorted(cuts), 2 * BODY_BYTES_MAX]):
        rest += data[start:end]
        parser.at = 0
        while (event := parser.next_event(rest)) is not None:
            bodies.append(event.body)
        rest = rest[parser.at :]
        assert len(rest) < 24
    assert bodies == [body]


def test_neighbouring_acks_are_one_range():
    data = b"".join(method(Basic.Ack(tag)) for tag in [*range(250, 300), 7])
    parser = Parser(BODY_BYTES_MAX)
    ranges = [(acks.first, acks.end) for acks in iter(lambda: parser.next_event(data), None)]
    assert ranges == [(250, 300), (7, 8)]


def test_unfinished_publishes_are_bounded_across_channels():
    def halves(count, size):
        return (b"".join(publish_frames(b"q", bytes(size), channel=n)[:-1]) for n in range(count))

    assert events(*halves(600, 140_000)) == [f"unfinished publishes hold more than {2**26} bytes"]
    assert events(*halves(2100, 1)) == ["unfinished publishes on more than 2047 channels"]


@pytest.mark.parametrize("tag", [1, 2**32 + 3])
@pytest.mark.parametrize("size", [0, 1, 4000, 4001, 4088, 4089, 20_000])
def test_deliveries_and_confirms_are_the_frames_that_pamqp_builds(tag, size):
    body, properties = (bytes(range(251)) * 80)[:size], b"\x00\x80\x02id"
    output = Output()
    writer = Writer(output, 300, 4096)
    writer.send_delivery(b"tag", tag, True, b"\1x\3key", properties, body)
    writer.send_ack(tag, True)
    expected = [
        method(Basic.Deliver("tag", tag, True, "x", "key"), 300),
        *publish_frames(b"", body, properties, channel=300, piece=4088)[1:],
        method(Basic.Ack(tag, True), 300),
    ]
    assert output.take() == b"".join(expected)
