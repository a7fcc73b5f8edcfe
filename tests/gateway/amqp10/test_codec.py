"""The type system, against Qpid Proton's, and its limits."""

import struct
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keepwhile.actors.model.vocabulary import Refused
from keepwhile.gateway.amqp10 import codec, sections
from keepwhile.gateway.amqp10 import values as v
from keepwhile.gateway.amqp10.reader import ELEMENTS_MAX
from tests.gateway.amqp10.amqp import decode
from tests.gateway.amqp10.wire import checked

proton = pytest.importorskip("proton")
Data = proton.Data


def unsigned(bits):
    return st.integers(0, 2**bits - 1)


def signed(bits):
    return st.integers(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def octets(count):
    return st.binary(min_size=count, max_size=count)


def from_octets(kind):
    return lambda raw: kind(int.from_bytes(raw))


ascii_text = st.text(st.characters(max_codepoint=127), max_size=8)
# Our type, Proton's, Proton's code for an array of them, and values.
SCALARS = [
    (bool, bool, Data.BOOL, st.booleans()),
    (v.UByte, proton.ubyte, Data.UBYTE, unsigned(8)),
    (v.UShort, proton.ushort, Data.USHORT, unsigned(16)),
    (v.UInt, proton.uint, Data.UINT, unsigned(32)),
    (v.ULong, proton.ulong, Data.ULONG, unsigned(64)),
    (v.Byte, proton.byte, Data.BYTE, signed(8)),
    (v.Short, proton.short, Data.SHORT, signed(16)),
    (v.Int, proton.int32, Data.INT, signed(32)),
    (int, int, Data.LONG, signed(64)),
    (v.Timestamp, proton.timestamp, Data.TIMESTAMP, signed(64)),
    (v.Float, proton.float32, Data.FLOAT, st.floats(width=32, allow_nan=False)),
    (float, float, Data.DOUBLE, st.floats(allow_nan=False)),
    (v.Decimal32, from_octets(proton.decimal32), Data.DECIMAL32, octets(4)),
    (v.Decimal64, from_octets(proton.decimal64), Data.DECIMAL64, octets(8)),
    (v.Decimal128, proton.decimal128, Data.DECIMAL128, octets(16)),
    (v.Char, proton.char, Data.CHAR, st.characters(codec="utf-8")),
    (bytes, bytes, Data.BINARY, st.binary(max_size=8) | octets(256)),
    (str, str, Data.STRING, st.text(max_size=8) | st.just("é" * 128)),
    (v.Symbol, proton.symbol, Data.SYMBOL, ascii_text | st.just("s" * 256)),
]


def scalar_pairs(ours, theirs, _code, values):
    return values.map(lambda value: (ours(value), theirs(value)))


def array_pairs(ours, theirs, code, values):
    def pair(items, descriptor):
        label = proton.UNDESCRIBED if descriptor is None else proton.symbol(descriptor)
        labels = () if descriptor is None else (v.Symbol(descriptor),)
        return (
            v.Array(ours, list(map(ours, items)), labels),
            proton.Array(label, code, *map(theirs, items)),
        )

    return st.builds(pair, st.lists(values, min_size=1, max_size=4), st.none() | ascii_text)


def compound_pairs(pairs):
    def side(items, index):
        return {key: pair[index] for key, pair in items.items()}

    return (
        st.lists(pairs, max_size=5).map(lambda items: tuple([p[i] for p in items] for i in (0, 1)))
        | st.dictionaries(st.text(max_size=4), pairs, max_size=4).map(
            lambda items: (side(items, 0), side(items, 1))
        )
        | st.builds(
            lambda code, pair: (
                v.Described(v.ULong(code), pair[0]),
                proton.Described(proton.ulong(code), pair[1]),
            ),
            unsigned(64),
            # Proton cannot read back its own value with two descriptors.
            pairs.filter(lambda pair: not isinstance(pair[0], v.Described)),
        )
    )


pairs = st.recursive(
    st.one_of(
        st.just((None, None)),
        st.uuids().map(lambda value: (value, value)),
        *(scalar_pairs(*row) for row in SCALARS),
        *(array_pairs(*row) for row in SCALARS),
    ),
    compound_pairs,
    max_leaves=8,
)


def typed(value):
    """Equal only for equal values of equal types."""
    if isinstance(value, list):
        return [typed(item) for item in value]
    if isinstance(value, dict):
        return {typed(key): typed(item) for key, item in value.items()}
    if isinstance(value, v.Array):
        return (value.kind, typed(value.items), typed(list(value.descriptors)))
    if isinstance(value, v.Described):
        return (typed(value.descriptor), typed(value.value))
    return (type(value), value)


def by_proton(value):
    data = Data()
    data.put_object(value)
    return bytes(data.encode())


@settings(max_examples=150)
@given(pairs)
def test_each_codec_reads_what_the_other_wrote(pair):
    ours, theirs = pair
    assert typed(decode(by_proton(theirs))) == typed(ours)
    assert repr(codec.plain_at(by_proton(theirs), 0)) == repr(v.plain(ours))
    encoded, read = codec.encode(ours), Data()
    assert read.decode(encoded) == len(encoded)
    assert bytes(read.encode()) == by_proton(theirs)
    assert codec.end_at(bytes(encoded), 0) == len(encoded)


@settings(max_examples=150)
@given(pairs, st.data())
def test_damaged_bytes_are_read_or_refused(pair, data):
    encoded = bytearray(codec.encode(pair[0]))
    with pytest.raises(Refused):
        decode(bytes(encoded[: data.draw(st.integers(0, len(encoded) - 1))]))
    encoded[data.draw(st.integers(0, len(encoded) - 1))] = data.draw(unsigned(8))
    try:
        value = decode(bytes(encoded))
    except Refused:
        return
    assert codec.end_at(bytes(encoded), 0) == len(encoded)
    assert codec.encode(decode(codec.encode(value))) == codec.encode(value)
    codec.encode(v.plain(value))


def test_arrays_of_compounds_and_keys_of_any_type():
    nested = v.Array(v.Array, [v.Array(dict, [{"a": 1}]), v.Array(list, [[], [None]])])
    read = Data()
    read.decode(codec.encode(nested))
    assert typed(decode(bytes(read.encode()))) == typed(nested)
    list_as_key = b"\xd1\0\0\0\x09\0\0\0\x02\xc0\x02\x01\x41\x42"
    assert codec.encode(decode(list_as_key)) == list_as_key


@pytest.mark.parametrize(
    ("value", "number"),
    [
        (v.Decimal32(bytes.fromhex("318002ee")), "7.50"),
        (v.Decimal32(bytes.fromhex("77f8967f")), "9.999999E+96"),
        (v.Decimal64(bytes.fromhex("b1c0000000000001")), "-1"),
        (v.Decimal128.of(Decimal("-12.345")), "-12.345"),
        (v.Decimal64(bytes.fromhex("7800000000000000")), "Infinity"),
    ],
)
def test_decimals_have_their_value(value, number):
    assert str(v.plain(value)) == number


def nested_lists(depth):
    value = [None]
    for _ in range(depth - 1):
        value = [value]
    return codec.encode(value)


def test_values_at_the_limits_are_read():
    assert decode(nested_lists(32))
    assert len(decode(codec.encode([None] * ELEMENTS_MAX))) == ELEMENTS_MAX


@pytest.mark.parametrize(
    ("encoded", "cause"),
    [
        (nested_lists(33), "nested more than 32"),
        (b"\0" * 5000, "nested more than 32"),
        (b"\xf0" + struct.pack(">II", 5, 2**32 - 1) + b"\x40", "too many elements"),
        (b"\xf0" + struct.pack(">II", 5, 100_000) + b"\x40", "too many elements"),
        (b"\xd0" + struct.pack(">II", 250_005, 250_001) + b"\x40" * 250_001, "too many elements"),
        (b"\xb0\xff\xff\xff\xff", "cut short"),
        (b"\xc0\x03\x01\x40\x40", "does not match"),
        (b"\xc1\x02\x01\x40", "key without a value"),
        (b"\xa1\x01\xff", "invalid str"),
        (b"\xa3\x02\xc3\xa9", "invalid symbol"),
        (b"\x73\x00\x00\xd8\x00", "invalid char"),
        (b"\x56\x02", "invalid bool"),
        (b"\x99" + bytes(16), "unknown type constructor 0x99"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_values_are_refused_with_their_cause(encoded, cause):
    with pytest.raises(Refused, match=cause):
        decode(encoded)


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (b"plain", "no section"),
        (b"\0Sy\x40", "unknown message section"),
        (b"\0Ss\x45\0Sp\x45", "out of order"),
        (b"\0Su\xa0\0\0Ss\x45", "out of order"),
        (b"\0Sw\x40\0Sw\x40", "repeated"),
        (b"\0Su\xa1\0", "wrong type"),
        (b"\0Su\xa0\5abc", "cut short"),
        (b"\0Su\xb0\0", "cut short"),
        (b"\0Sw\xa1\1\xff", "not UTF-8"),
        (b"\0Sp\xc0\3\1\xa1\0", "durable of header"),
        (b"\0St\xc1\3\2\x40\x40", "text keys"),
        (b"\0St" + codec.encode({"big": bytes(sections.HEAD_BYTES_MAX)}), "before the body"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_messages_are_refused_with_their_cause(message, cause):
    with pytest.raises(Refused, match=cause):
        checked(message)
