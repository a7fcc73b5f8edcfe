"""Each of the five protocols publishes to each, with their stock clients."""

from contextlib import ExitStack
from dataclasses import replace

import pytest

from tests.harness.protocols import PROTOCOLS, Letter, Login, Mqtt

LETTERS = [
    Letter(
        bytes(range(256)),
        "orders.eu.créé",
        {"colour": "grün", "tricky": "a:b\\c"},
        content_type="application/octet-stream",
        correlation_id="request-7",
        ttl_ms=600_000,
        message_id="message-1",
        reply_to="answers",
        priority=3,
        timestamp_seconds=1_700_000_000,
    ),
    Letter(b"", "orders.empty"),
    Letter(b"large " * 60_000, "orders.large"),
    Letter(b"may be lost", "orders.transient", persistent=False),
]
BEYOND_MQTT = dict.fromkeys(["message_id", "reply_to", "priority", "timestamp_seconds"])


@pytest.mark.parametrize("publisher", PROTOCOLS)
def test_a_protocol_publishes_to_all(broker, vhost, publisher):
    login = Login(vhost=vhost)
    with ExitStack() as stack:
        consumers = [stack.enter_context(each(broker, login)) for each in PROTOCOLS]
        for consumer in consumers:
            consumer.subscribe("orders.#")
        sender = stack.enter_context(publisher(broker, login))
        for letter in LETTERS:
            sender.publish(letter)
            for consumer in consumers:
                pair = (publisher, type(consumer))
                expected = replace(letter, **BEYOND_MQTT) if Mqtt in pair else letter
                received = consumer.receive()
                if isinstance(consumer, Mqtt) and letter.ttl_ms:
                    # MQTT reports the time that remains.
                    assert 0 < received.ttl_ms <= letter.ttl_ms
                    received.ttl_ms = letter.ttl_ms
                assert received == expected, pair
