"""The hot loops against plain references, and the parser against any split of its input."""

import struct
from datetime import UTC, datetime
from decimal import Decimal
from types import SimpleNamespace
from unittest.mock import Mock

import pika.data
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pamqp.commands import Basic

from keepwhile.actors.host.settings import Settings
from keepwhile.actors.model.vocabulary import Refused
from keepwhile.gateway.amqp091 import codec, content, methods, tables
from keepwhile.gateway.amqp091.assembling import Assembler, Partial
from keepwhile.gateway.amqp091.channel import Channel
from keepwhile.gateway.amqp091.connection import Amqp091Connection
from keepwhile.gateway.amqp091.deliveries import Framer
from keepwhile.gateway.amqp091.scanning import scan_acks
from keepwhile.gateway.amqp091.shapes import Shape, Shapes
from keepwhile.gateway.core.message import Message
from tests.gateway.amqp091.wire import HEADER, frame, method, publish, with_headers

names = st.text(max_size=8)
scalars = (
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**63 - 1)
    | names
    | st.binary(max_size=8)
    | st.integers(0, 2**32).map(lambda seconds: datetime.fromtimestamp(seconds, UTC))
    | st.integers(-(10**6), 10**6).map(lambda digits: Decimal(digits).scaleb(-2))
)
values = st.recursive(
    scalars, lambda inner: st.lists(inner) | st.dictionaries(names, inner), max_leaves=6
)
field_tables = st.dictionaries(names, values, max_size=4)


@settings(max_examples=50)
@given(field_tables)
def test_tables_agree_with_pika(table):
    ours = tables.long_string(tables.write_entries(table))
    assert pika.data.decode_table(ours, 0)[0] == table
    pieces = []
    pika.data.encode_table(pieces, table)
    theirs = b"".join(pieces)
    assert tables.read_table(theirs, 4, len(theirs)) == table


def test_the_neutral_form_round_trips():
    message = Message(
        b"body",
        "data",
        {"a": [1.5]},
        True,
        3,
        10,
        "m",
        "c",
        "r",
        "a/b",
        "t",
        "e",
        5000,
        "y",
        "p",
        "u",
    )
    assert content.decode(*content.encode(message)) == message


def test_what_does_not_fit_a_property_moves_or_is_left_out():
    message = Message(
        headers={"n" * 256: 1, "big": 2**64},
        message_id="m" * 256,
        correlation_id=b"\xff",
        type="t" * 256,
    )
    headers = {"big": str(2**64), "x-message-id": "m" * 256, "x-correlation-id": b"\xff"}
    assert content.decode(*content.encode(message)) == Message(headers=headers)


def meaning(find, properties):
    try:
        shape = find(properties)
        return (
            shape.persistent,
            shape.user_id,
            shape.wants_direct_reply,
            shape.read_facts(properties),
        )
    except (tables.Malformed, Refused):
        return "refused"


def test_a_remembered_shape_never_changes_what_properties_mean():
    headers = {"x-key": "k", "CC": ["a"], "t": {"n": 1}}
    message = Message(
        b"",
        "data",
        headers,
        True,
        1,
        50,
        "m",
        "c",
        "amq.rabbitmq.reply-tp",
        None,
        "a/b",
        user_id="u",
    )
    valid = content.encode(message)[0]
    for at in range(len(valid)):
        for byte in {0, 1, 2, ord("o"), ord("S"), 0x80, 0xFF, valid[at] + 1 & 0xFF}:
            changed = valid[:at] + bytes([byte]) + valid[at + 1 :]
            shapes = Shapes()
            known = shapes.of(valid)
            assert meaning(shapes.of, changed) == meaning(Shape, changed)
            for count in (2, 200):
                fits = known.fits_all([valid] * count + [changed])
                assert fits == (int.from_bytes(changed) & known.mask == known.bits)


@pytest.mark.parametrize(
    ("odd", "stands_for_all"),
    [
        (b"\x10\x80\x02\x01a", True),
        (b"\x10\x80\x01\x01a", False),
        (b"\x18\x00\x02\x05", False),
        (b"\x10\x10\x02\x03bob", False),
        (b"\x10\x80\x02\x07", False),
    ],
)
def test_one_shape_stands_for_a_run_only_if_all_mean_the_same(odd, stands_for_all):
    usual = [b"\x10\x80\x02%c%d" % (len(str(n)), n) for n in range(200)]
    assert (Shapes().common([*usual, odd, *usual]) is not None) == stands_for_all


@pytest.mark.parametrize("first", [1, 250, 65530, 2**32 - 3])
@pytest.mark.parametrize("sizes", [[5], [5] * 20, [0] * 20, [0, 1, 4088, 4089, 9000] * 2, [20000]])
@pytest.mark.parametrize("keys", [["key"], ["one", "two"], ["a", "bb"]])
def test_deliveries_are_the_frames_that_pamqp_builds(first, sizes, keys):
    routes, properties, bodies, expected = [], [], [], b""
    for index, size in enumerate(sizes):
        key = keys[index % len(keys)]
        routes.append(b"\x01x%c%b" % (len(key), key.encode()))
        properties.append(b"\x00\x80\x02%02d" % index)
        bodies.append(bytes([index]) * size)
        expected += method(Basic.Deliver("tag", first + index, True, "x", key), 300)
        expected += frame(2, 300, struct.pack(">HHQ", 60, 0, size) + properties[-1])
        expected += b"".join(
            frame(3, 300, bodies[-1][at : at + 4088]) for at in range(0, size, 4088)
        )
    parts = Framer(300, 4088).deliveries(b"tag", first, True, routes, properties, bodies)
    assert b"".join(parts) == expected


@settings(max_examples=60)
@given(
    st.lists(
        st.tuples(st.sampled_from([1, 5, 250, 65530, 2**40]), st.integers(1, 40)),
        min_size=1,
        max_size=4,
    ),
    st.sampled_from([b"", b"\x01", method(Basic.Ack(2), 2), method(Basic.Ack(2, True))]),
)
def test_acks_are_read_as_ranges(runs, rest):
    tags = [tag for first, count in runs for tag in range(first, first + count)]
    data = b"".join(method(Basic.Ack(tag)) for tag in tags)
    end, bounds = scan_acks(b"x" + data + rest, 1)
    assert end == 1 + len(data)
    assert [
        tag for pair in zip(bounds[::2], bounds[1::2], strict=True) for tag in range(*pair)
    ] == tags


@given(st.sampled_from(methods.Method), st.binary(max_size=24))
def test_any_method_payload_decodes_or_is_malformed(kind, arguments):
    try:
        decoded, fields = codec.decode(kind.to_bytes(4) + arguments)
    except tables.Malformed as error:
        assert kind.label in str(error)
    else:
        assert codec.decode(codec.encode(1, decoded, *fields)[7:-1]) == (kind, fields)


def test_unfinished_publishes_are_bounded_across_channels():
    assembler = Assembler(1024 * 1024)
    with pytest.raises(Refused, match="unfinished publishes hold more than"):
        for channel in range(1, 100):
            assembler.partials[channel] = Partial(b"\0\0", False)
            assembler.add_header(channel, struct.pack(">HHQH", 60, 0, 1024 * 1024, 0))
            assembler.start_body_frame(channel, 1024 * 1024 - 1)


def effects(pieces):
    """What a connection with two open channels publishes and writes, given these reads."""
    published, written = [], []

    def record(messages, token):
        columns = zip(messages.routes, messages.properties, messages.bodies, strict=True)
        published.extend(
            (*each, messages.persistent, token, messages.facts_at(index))
            for index, each in enumerate(columns)
        )

    core = SimpleNamespace(
        settings=Settings(),
        logins=SimpleNamespace(sasl_mechanisms=lambda _peer: []),
        stores=SimpleNamespace(leased=True, links=[]),
        loop=Mock(time=lambda: 0),
        at_end_of_turn=lambda callback: callback(),
    )
    connection = Amqp091Connection(core)
    connection.transport = Mock(
        write=written.append, writelines=written.extend, is_closing=lambda: False
    )
    connection.data_received(HEADER)
    connection.session = session = Mock(congested=False, core=core)
    session.publisher.return_value = SimpleNamespace(publish=record, idle=True)
    connection.channels = {number: Channel(connection, session, number) for number in (1, 2)}
    for piece in pieces:
        connection.data_received(piece)
    return published, written[1:]


def conversation():
    alike = [
        publish(b"k%02d" % n, b"body %02d" % n, b"\x10\x80\x02\x02%02d" % n) for n in range(70)
    ]
    return b"".join(
        [
            *alike,
            publish(b"q", b"", b"\0\0"),
            frame(8, 0, b""),
            publish("é".encode(), b"in pieces", piece=4, flags=1),
            publish(b"q", alike[0], b"\x08\x00\x05", channel=2),
            method(Basic.Ack(9), 2),
            publish(b"q", b"after its channel's error", channel=2),
            alike[1],
        ]
    )


@pytest.mark.interpreted
def test_splitting_the_input_at_any_byte_changes_nothing():
    data = conversation()
    published, written = whole = effects([data])
    assert len(published) == 74 and b"unknown delivery tag 9" in written[0]
    assert effects([data[at : at + 1] for at in range(len(data))]) == whole
    for at in [*range(1, 130), *range(len(data) - 480, len(data))]:
        assert effects([data[:at], data[at:]]) == whole, at


@pytest.mark.interpreted
def test_lengths_that_agree_in_their_low_byte_are_told_apart():
    sent = [
        (b"k" * key, b"b" * body, with_headers(b"\x01hx" + struct.pack(">I", size) + bytes(size)))
        for key in (0, 200, 246, 247, 255)
        for size in (3, 259, 3, 4099)
        for body in (0, 1)
    ]
    published, written = effects([b"".join(publish(*each) for each in sent)])
    assert [(route[2:], body, fields) for route, fields, body, *_ in published] == sent
    assert not written


@pytest.mark.parametrize("count", [12, 30])
@pytest.mark.interpreted
def test_the_fast_paths_treat_a_damaged_byte_as_the_slow_path_does(count):
    messages = [publish(b"k%02d" % n, b"body", b"\x10\x80\x02\x02%02d" % n) for n in range(count)]
    before, after = b"".join(messages[:10]), b"".join(messages[11:])
    for at in range(len(messages[10])):
        for flip in (0x01, 0x80):
            damaged = bytearray(messages[10])
            damaged[at] ^= flip
            bytewise = [bytes([byte]) for byte in damaged]
            assert effects([before + damaged + after]) == effects([before, *bytewise, after]), (
                at,
                flip,
            )
