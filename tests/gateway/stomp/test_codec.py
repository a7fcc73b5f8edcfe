"""The fast paths against the general one, and the neutral form."""

from datetime import UTC, datetime

from hypothesis import given
from hypothesis import strategies as st

from keepwhile.actors.model.vocabulary import Code, Refused
from keepwhile.gateway.core.message import Message
from keepwhile.gateway.stomp import content, frames, runs
from keepwhile.gateway.stomp.answers import error_frame

NAMES = [*sorted(content.FRAME_HEADERS), "a", "b", "a", "priority", "user-id", "x-key", "reply-to"]
VALUES = ["q", "true", "false", "3", "", "a\\cb", "a:b", "\\", "\\r", "x\r", "ü", "/temp-queue/t"]
texts = st.text(st.sampled_from("ab:\\\n\rnrcü %"), max_size=6)


@given(
    st.lists(st.tuples(st.sampled_from(NAMES), st.sampled_from(VALUES)), max_size=3),
    st.integers(0, 3),
    st.sampled_from([b"", b"abc", b"a\0c", b"\n\n"]),
    st.sampled_from(frames.VERSIONS),
)
def test_the_fast_path_reads_a_send_as_the_general_one_does(headers, place, body, version):
    headers.insert(place, ("destination", "q"))
    lines = "".join(f"{name}:{value}\n" for name, value in headers)
    data = f"SEND\n{lines}\n".encode() + body + b"\0"
    sends = runs.Sends(persistent=False)
    end = runs.read_sends(data, 0, version != "1.0", {b"q": b"route"}, 100, sends)
    if not end:
        assert headers != [("destination", "q")]
        return
    frame, start = frames.read_head(data, 0, version)
    length = frame.number("content-length")
    assert end - 1 == (data.index(0, start) if length is None else start + length)
    assert sends.bodies == [data[start : end - 1]]
    assert (frame.headers["destination"], frame.flag("persistent")) == ("q", False)
    assert not frame.headers.keys() & {"transaction", "priority", "user-id", "x-key", "message-id"}
    assert frame.headers.get("reply-to") != "/temp-queue/t"
    assert sends.receipts == [frame.headers.get("receipt", "").encode() or None]
    assert content.read(sends.properties()[0]) == content.read(content.write(frame.headers))


@given(st.lists(st.integers(1, 12), min_size=1, max_size=12))
def test_acks_become_ranges_in_their_order(tags):
    data = b"".join(b"ACK\nid:a.1-%d\n\n\0\n" % tag for tag in tags)
    prefix, read, end = runs.read_acks(data + b"ACK\nid:a.2-1\n\n\0", 0)
    assert (prefix, end) == (b"a.1", len(data) - 1)
    assert [tag for pair in runs.as_ranges(read) for tag in range(*pair)] == tags


@given(st.dictionaries(texts.filter(bool), texts), st.binary(max_size=9))
def test_what_we_write_can_be_read_back(headers, body):
    data = frames.build("MESSAGE", headers, "1.2", body)
    frame, _ = frames.read_head(data, 0, "1.2")
    frame.headers.pop("content-length", None)
    assert frame.headers == headers
    assert list(frames.split_written(data + b"\n" + data)) == [data, b"\n", data]


@given(st.dictionaries(texts.filter(bool), texts), texts, st.sampled_from(["q", "a/b", "/x/y"]))
def test_the_neutral_form_survives(headers, text, reply_to):
    message = Message(
        b"\0", headers=headers, priority=4, ttl_ms=0, message_id=text, correlation_id=text
    )
    message.reply_to, message.timestamp_ms, message.type = reply_to, 5000, text
    assert content.decode(*content.encode(message)) == message


def test_other_protocols_headers_become_text_or_are_left_out():
    when = datetime.fromtimestamp(60, UTC)
    kept = {"yes": True, "n": 1.5, "b": b"text", "t": when, "deep": {"l": [1, when, b"x"]}}
    left_out = {"null": None, "binary": b"\xff", "nul": "\0", "": "x", "ack": "x", "user-id": "x"}
    properties, _ = content.encode(Message(headers=kept | left_out, reply_topic="a/b"))
    assert content.read(properties) == {
        "yes": "true",
        "n": "1.5",
        "b": "text",
        "t": "60",
        "deep": '{"l":[1,60,"x"]}',
        "reply-to": "/topic/a.b",
    }


def test_a_moved_queue_says_where_to():
    moved = Refused(Code.MOVED, "queue 'q' has moved", location={"stomp": "green:61613"})
    headers = frames.read_head(error_frame(moved, b"7", {}, "1.2"), 0, "1.2")[0].headers
    assert headers["message"] == "queue 'q' has moved: connect to green:61613"
    assert (headers["x-location"], headers["receipt-id"]) == ("green:61613", "7")
