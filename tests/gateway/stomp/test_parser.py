"""The parser and the writer, without a broker."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from keepwhile.actors.model.vocabulary import Refused
from keepwhile.gateway.stomp import wire

texts = st.text(st.sampled_from("ab:\\\n\rnrcü %"), max_size=6)
tables = st.dictionaries(texts.filter(bool), texts, max_size=4)
PIECES = [
    *(b"SEND\n", b"ACK\r\n", b"content-length:2\n", b"a:b\n", b"\n\n", b"\n\0", b"\r\n", b"\n"),
    *(b"\r", b"\0", b":", b"\\", b"\\c", b"a", "ü".encode(), b"\xff"),
]


def read(reads, version="1.2"):
    """The frames in some reads, and then the error if there is one. It heeds `wanted`."""
    parser, found, data = wire.Parser(), [], b""
    parser.version = version
    try:
        for more in reads:
            data += more
            while data and len(data) >= parser.wanted:
                if not parser.in_body:
                    data = data[parser.read_head(data, 0) :]
                    if not parser.in_body:
                        break
                frame = parser.frame
                data = data[parser.read_body(data, 0) :]
                if parser.in_body:
                    break
                headers = frame.headers.items()
                as_text = {wire.text_of(name): wire.text_of(value) for name, value in headers}
                found.append((frame.command, as_text, frame.body))
    except Refused as error:
        found.append(error.text)
    return found


def assert_splits_change_nothing(data, version):
    whole = read([data], version)
    assert read([bytes([byte]) for byte in data], version) == whole
    for cut in range(1, len(data)):
        assert read([data[:cut], data[cut:]], version) == whole
    return whole


@given(st.lists(st.sampled_from(PIECES), max_size=14), st.sampled_from(wire.VERSIONS))
def test_splitting_any_input_at_any_byte_changes_nothing(pieces, version):
    assert_splits_change_nothing(b"SEND\n" + b"".join(pieces) + b"\n\n\0", version)


@given(
    st.lists(
        st.tuples(tables, st.binary(max_size=9), st.sampled_from([b"", b"\n", b"\r\n\0"])),
        max_size=3,
    )
)
def test_what_we_write_is_read_back_wherever_it_is_split(frames):
    data = b"".join(wire.build(b"SEND", table, "1.2", body) + gap for table, body, gap in frames)
    assert assert_splits_change_nothing(data, "1.2") == [
        ("SEND", table | ({"content-length": str(len(body))} if body else {}), body)
        for table, body, _ in frames
    ]


@given(tables, st.sampled_from(wire.VERSIONS))
def test_no_text_can_forge_a_header_in_any_version(headers, version):
    data = wire.build(b"MESSAGE", headers, version, b"\n\n\0")
    assert data.index(b"\n\n") == len(data) - len(b"\n\n" + b"\n\n\0" + b"\0")
    assert data.count(b"\n") == len(headers) + 5
    assert list(wire.split_written(data + b"\n" + data)) == [data, b"\n", data]


@pytest.mark.parametrize(
    ("version", "line"),
    [
        ("1.2", rb"a\cb\\:c\cd\\n\n\r"),
        ("1.1", rb"a\cb\\:c\cd\\n\n" + b"\r"),
        ("1.0", rb"a\cb\:c:d\n\n\r"),
    ],
)
def test_each_version_is_written_with_its_own_escapes(version, line):
    assert wire.build(b"X", {"a:b\\": "c:d\\n\n\r"}, version) == b"X\n" + line + b"\n\n\0"


@pytest.mark.parametrize(("command", "passcode"), [(b"CONNECT", "a\\cb"), (b"STOMP", "a:b")])
def test_only_connect_is_exempt_from_escaping(command, passcode):
    assert read([command + b"\npasscode:a\\cb\n\n\0"], "")[0][1] == {"passcode": passcode}


@pytest.mark.parametrize("step", [1000, 1 << 20])
def test_the_limit_of_a_head_is_exact(step):
    def outcome(head_bytes):
        data = b"\n\nSEND\na:1\nb:".ljust(head_bytes, b"x") + b"\n\n\0"
        return read([data[at : at + step] for at in range(0, len(data), step)])[0]

    assert outcome(wire.HEAD_BYTES_MAX)[0] == "SEND"
    assert "headers exceed" in outcome(wire.HEAD_BYTES_MAX + 1)


@given(st.text(st.sampled_from("0189 -+٣"), max_size=20))
def test_a_whole_number_is_up_to_18_ascii_digits(text):
    digits = text.strip(" ")
    valid = digits.isascii() and digits.isdigit() and len(digits) <= 18
    assert wire.whole_number(text.encode()) == (int(digits) if valid else None)
