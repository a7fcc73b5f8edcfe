"""The way to and from the neutral form."""

from keepwhile.gateway.amqp091 import content
from keepwhile.gateway.core.message import Message


def test_the_neutral_form_round_trips():
    message = Message(
        b"body",
        headers={"a": [1.5]},
        persistent=True,
        priority=3,
        ttl_ms=10,
        message_id="m",
        correlation_id="c",
        reply_to="r",
        reply_topic="a/b",
        content_type="t",
        content_encoding="e",
        timestamp_ms=5000,
        type="y",
        app_id="p",
        user_id="u",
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
