"""What takes time, on a broker whose clock the tests move."""

import pytest

from tests.harness.amqp091 import Inbox, declare, drain, pump, ready, refused, send, take
from tests.harness.support import eventually

TO_DEAD = {"dead_letter_exchange": "", "dead_letter_routing_key": "dead"}
MINUTE_MS = 60_000


@pytest.fixture
def broker(spare_broker):
    return spare_broker


def test_the_lower_of_queue_and_message_ttl_wins(broker, channel):
    declare(channel, "dead")
    declare(channel, message_ttl=10 * MINUTE_MS, **TO_DEAD)
    send(channel, "q", "long", expiration=str(60 * MINUTE_MS))
    send(channel, "q", "short", expiration=str(MINUTE_MS))
    broker.advance_clock(120)
    _, properties, body = take(channel, "dead")
    assert (body, properties.expiration, ready(channel)) == (b"short", None, 1)
    (death,) = properties.headers["x-death"]
    assert (death["reason"], death["original-expiration"]) == ("expired", str(MINUTE_MS))
    broker.advance_clock(600)
    assert (drain(channel), take(channel, "dead")[2]) == ([], b"long")


def test_a_ttl_over_32_bits(broker, channel):
    declare(channel, message_ttl=2**32 + MINUTE_MS)
    send(channel, "q", "a")
    broker.advance_clock(120)
    assert ready(channel) == 1
    broker.advance_clock(2**32 / 1000)
    assert ready(channel) == 0


def test_a_requeue_keeps_the_deadline(broker, channel):
    declare(channel, message_ttl=MINUTE_MS)
    send(channel, "q", "a")
    tag = take(channel)[0].delivery_tag
    broker.advance_clock(90)
    channel.basic_reject(tag)
    assert drain(channel) == []


def test_a_ttl_of_zero_reaches_only_a_waiting_consumer(channel):
    declare(channel, "dead")
    declare(channel, message_ttl=0, **TO_DEAD)
    send(channel, "q", "nobody waits")
    assert take(channel, "dead")[2] == b"nobody waits"
    inbox = Inbox(channel, auto_ack=True)
    send(channel, "q", "at once")
    assert inbox.wait(1) == ["at once"]


def test_an_unused_queue_expires(broker, channel):
    for queue in ("idle", "polled", "consumed"):
        declare(channel, queue, expires=10 * MINUTE_MS)
    Inbox(channel, "consumed")
    broker.advance_clock(400)
    channel.basic_get("polled")
    broker.advance_clock(400)
    assert (ready(channel, "polled"), ready(channel, "consumed")) == (0, 0)
    with refused(404):
        ready(channel, "idle")


@pytest.mark.parametrize("how", ["consume", "get"])
def test_a_consumer_timeout_closes_the_channel(broker, channel, how):
    declare(channel, consumer_timeout=MINUTE_MS)
    send(channel, "q", "a")
    slow = channel.connection.channel()
    Inbox(slow).wait(1) if how == "consume" else take(slow)
    broker.advance_clock(120)
    with refused(406, "timed out"):
        eventually(lambda: slow.basic_qos())
    assert take(channel)[0].redelivered


def test_a_stream_drops_what_is_too_old(broker, channel):
    declare(channel, queue_type="stream", max_age="1h")
    send(channel, "q", "old")
    broker.advance_clock(7200)
    send(channel, "q", "new")
    channel.basic_qos(prefetch_count=10)
    assert Inbox(channel, arguments={"x-stream-offset": "first"}).wait(1) == ["new"]


def test_delayed_messages_survive_a_crash_and_come_in_due_order(broker, connect):
    channel = connect(broker.amqp_url).channel()
    channel.confirm_delivery()
    channel.exchange_declare(
        "later", "x-delayed-message", durable=True, arguments={"x-delayed-type": "topic"}
    )
    declare(channel)
    channel.queue_bind("q", "later", "jobs.*")
    for body, minutes in (("third", 30), ("first", 10), ("second", 20), ("now", 0)):
        send(channel, "jobs.a", body, exchange="later", headers={"x-delay": minutes * MINUTE_MS})
    assert drain(channel) == ["now"]
    channel.connection.close()
    broker.kill("store")
    broker.start()
    channel = connect(broker.amqp_url).channel()
    inbox = Inbox(channel, auto_ack=True)
    broker.advance_clock(25 * 60)
    assert inbox.wait(2) == ["first", "second"]
    assert ready(channel) == 0 and len(inbox.messages) == 2
    broker.advance_clock(10 * 60)
    pump(channel, lambda: inbox.bodies == ["first", "second", "third"])
    method = inbox.messages[0][0]
    assert (method.exchange, method.routing_key) == ("later", "jobs.a")
