"""The parser and the writer of each message's frames and sections, against Qpid Proton's."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keepwhile.actors.model.vocabulary import Refused
from keepwhile.gateway.amqp10 import codec, content, wire
from keepwhile.gateway.amqp10.reader import ABSENT, Reader
from keepwhile.gateway.core.message import Message
from tests.gateway.amqp10.support import proton, symbol
from tests.gateway.amqp10.wire import checked

uints = st.sampled_from([0, 255, 256, 2**32 - 1]) | st.integers(0, 2**32 - 1)
words = st.text(st.characters(codec="utf-8", min_codepoint=1), min_size=1, max_size=80)
scalars = st.none() | st.booleans() | st.integers(-(2**63), 2**63 - 1) | words | st.binary()
tables = st.dictionaries(words.filter(lambda key: key[:2] != "x-"), scalars, max_size=4)
notes = st.dictionaries(st.sampled_from(["x-key", "x-delay", "x-opt-a"]), scalars)


def maybe(values):
    return st.none() | values


def by_proton(descriptor, fields):
    def typed(field):
        return proton.uint(field) if type(field) is int else field

    data = proton.Data()
    data.put_object(proton.Described(descriptor, list(map(typed, fields))))
    return bytes(data.encode())


def read(kind, descriptor, fields, payload=b""):
    """Has Proton encode the fields, and parses them from the middle of other bytes."""
    body = by_proton(descriptor, fields) + payload
    reader = Reader(b"\xff" + body + b"\x40" * 4, 1, 1 + len(body))
    code = reader.descriptor(wire.CODES_BY_NAME)
    assert code == wire.CODES_BY_NAME[f"amqp:{kind.__name__.lower()}:list"]
    parsed = kind(reader)
    assert reader.data[reader.at : reader.end] == payload
    return parsed


def descriptors(code, name):
    return st.sampled_from([proton.ulong(code), symbol(f"amqp:{name}:list")])


def absent(number):
    return ABSENT if number is None else number


flags = maybe(st.booleans())


@given(
    descriptors(0x14, "transfer"),
    st.tuples(uints, maybe(uints), maybe(st.binary()), maybe(uints), flags, flags),
    st.tuples(flags, flags),
    st.integers(1, 11),
    st.binary(),
)
def test_a_transfer_is_read_however_many_fields_it_has(descriptor, first, last, count, payload):
    fields = [*first, None, None, *last, "a field of a later version"][:count]
    got = read(wire.Transfer, descriptor, fields, payload)
    fields += [None] * 10
    numbers = (got.handle, got.delivery_id, got.message_format)
    assert numbers == tuple(absent(fields[at]) for at in (0, 1, 3))
    assert got.delivery_tag == fields[2]
    booleans = (got.settled, got.more, got.resume, got.aborted)
    assert booleans == tuple(bool(fields[at]) for at in (4, 5, 8, 9))


@given(
    descriptors(0x13, "flow"),
    st.tuples(maybe(uints), uints, uints, uints, *[maybe(uints)] * 4, flags, flags, maybe(tables)),
)
def test_a_flow_is_read(descriptor, fields):
    got = read(wire.Flow, descriptor, fields)
    link = (got.handle, got.delivery_count, got.link_credit)
    assert (got.next_incoming_id, got.incoming_window) == (absent(fields[0]), fields[1])
    assert link == tuple(map(absent, fields[4:7]))
    assert (got.drain, got.echo) == (bool(fields[8]), bool(fields[9]))


@given(st.booleans(), uints, maybe(uints), flags, maybe(st.integers(0x23, 0x27)))
def test_a_disposition_is_read(role, first, last, settled, code):
    state = code and proton.Described(proton.ulong(code), [])
    got = read(wire.Disposition, proton.ulong(0x15), [role, first, last, settled, state])
    assert (got.from_receiver, got.first, got.settled) == (role, first, bool(settled))
    assert got.last == (first if last is None else last)
    assert got.outcome == (ABSENT if code in (None, wire.RECEIVED) else code)


@pytest.mark.parametrize(
    ("kind", "fields", "cause"),
    [
        (wire.Transfer, [], "transfer lacks its field handle"),
        (wire.Transfer, [0, "1"], "delivery-id of transfer has the wrong type"),
        (wire.Transfer, [proton.ulong(2**32)], "handle of transfer has the wrong type"),
        (wire.Transfer, [proton.int32(-1)], "handle of transfer has the wrong type"),
        (wire.Flow, [0, 1, 2], "flow lacks its field outgoing-window"),
        (wire.Disposition, [None, 1], "disposition lacks its field role"),
        (wire.Disposition, [True, 1, 1, True, "accepted"], "state of disposition"),
    ],
)
def test_a_bad_field_is_named(kind, fields, cause):
    with pytest.raises(Refused, match=cause):
        read(kind, symbol(f"amqp:{kind.__name__.lower()}:list"), fields)


@given(st.integers(0, 2**16 - 1), uints, uints, st.booleans(), st.booleans())
def test_proton_reads_our_frames(channel, first, second, one, other):
    def fields_of(frame):
        assert frame[:8] == len(frame).to_bytes(4) + b"\2\0" + channel.to_bytes(2)
        data = proton.Data()
        assert data.decode(frame[8:]) == len(frame) - 8
        fields = data.get_object().value  # A binary is a view, which must not outlive `data`.
        return [bytes(each) if isinstance(each, memoryview) else each for each in fields]

    transfer = wire.transfer_start(channel, first, second + 2**32, one, other, 0)
    assert fields_of(transfer) == [first, second, second.to_bytes(4), 0, one, other]
    disposition = wire.disposition(channel, one, first, second, wire.bare_state(wire.RELEASED))
    assert fields_of(disposition) == [one, first, second, True, proton.Described(0x26, [])]


messages = st.fixed_dictionaries(
    {"body": words | st.binary(), "durable": st.booleans(), "priority": st.integers(0, 255)},
    optional={
        "id": words,
        "correlation_id": words,
        "address": words,
        "subject": words,
        "group_id": words,
        "content_type": st.just("text/plain"),
        "ttl": st.integers(1, 10**6),
        "properties": tables,
        "annotations": notes.map(lambda given: {symbol(key): given[key] for key in given}),
    },
)


def encoded_by_proton(fields):
    return bytes(proton.Message(inferred=True, **fields).encode())


@settings(max_examples=150)
@given(messages)
def test_a_message_is_read_as_proton_wrote_it_and_back(fields):
    whole = encoded_by_proton(fields)
    found = checked(whole)
    body = fields["body"]
    assert whole[found.cut :] == (body if isinstance(body, bytes) else body.encode())
    assert codec.text_at(whole, found.to_at) == fields.get("address")
    assert codec.text_at(whole, found.subject_at) == fields.get("subject")
    annotations = fields.get("annotations", {})
    facts = {key: value for key, value in annotations.items() if key != "x-opt-a"}
    assert (found.fact_headers or {}) == facts

    neutral = content.decode(found.before_cut(), whole[found.cut :])
    assert neutral.headers == fields.get("properties", {}) | annotations
    back = proton.Message()
    back.decode(b"".join(content.encode(neutral)))
    for name in fields.keys() - {"address", "subject"}:
        assert getattr(back, name) == fields[name] or not (getattr(back, name) or fields[name])


@settings(max_examples=300)
@given(messages, st.data())
def test_a_damaged_message_is_refused_or_can_be_converted(fields, data):
    whole = bytearray(encoded_by_proton(fields))
    whole[data.draw(st.integers(0, len(whole) - 1))] = data.draw(st.integers(0, 255))
    try:
        found = checked(bytes(whole))
    except Refused:
        return
    neutral = content.decode(found.before_cut(), bytes(whole[found.cut :]))
    assert checked(b"".join(content.encode(neutral))).durable == found.durable


def test_an_annotation_outranks_an_application_property():
    fields = {"annotations": {symbol("x-key"): "a"}, "properties": {"x-key": "b", "x-delay": 5}}
    assert checked(encoded_by_proton(fields)).fact_headers == {"x-key": "a", "x-delay": 5}


def test_what_amqp_cannot_hold_is_left_out_or_clamped():
    message = Message(b"m", headers={"list": [1], "big": 2**70}, priority=300, content_type="é")
    back = proton.Message()
    back.decode(b"".join(content.encode(message)))
    assert (back.properties, back.priority, back.body) == ({"big": str(2**70)}, 255, b"m")
    assert not checked(b"".join(content.encode(message))).content_type_at
