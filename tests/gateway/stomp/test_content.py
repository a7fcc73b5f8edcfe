"""The neutral form, and the wording of errors."""

from datetime import UTC, datetime

from hypothesis import given
from hypothesis import strategies as st

from keepwhile.actors.model.vocabulary import Code, Refused
from keepwhile.gateway.core.message import Message
from keepwhile.gateway.stomp import content
from keepwhile.gateway.stomp.errors import worded

texts = st.text(st.sampled_from("ab:\\\n\rnrcü %"), max_size=6)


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
    headers = worded(moved).headers
    assert headers["message"] == "queue 'q' has moved: connect to green:61613"
    assert headers["x-location"] == "green:61613"


def test_of_a_stored_header_that_repeats_the_first_counts():
    assert content.decode(b"\na:1\na:2", b"").headers == {"a": "1"}
