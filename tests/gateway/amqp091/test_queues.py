"""What queues do, seen through pika."""

from datetime import datetime

import pika
import pytest
from pamqp.commands import Basic

from tests.harness.amqp091 import Inbox, declare, drain, ready, refused, send, take
from tests.harness.support import eventually

TO_DEAD = {"dead_letter_exchange": "", "dead_letter_routing_key": "dead"}


def test_drop_head_dead_letters_the_oldest(channel):
    declare(channel, "dead")
    declare(channel, max_length=2, **TO_DEAD)
    send(channel, "q", "a", "b", "c")
    assert drain(channel) == ["b", "c"]
    _, properties, body = take(channel, "dead")
    assert (body, properties.headers["x-first-death-reason"]) == (b"a", "maxlen")


def test_the_byte_limit_counts_only_ready_bodies(channel):
    declare(channel, max_length_bytes=6)
    send(channel, "q", "held")
    take(channel)
    send(channel, "q", "aaa", "bbb", "cc", message_id="properties do not count")
    assert drain(channel) == ["bbb", "cc"]


@pytest.mark.parametrize(
    ("overflow", "dead"), [("reject-publish", []), ("reject-publish-dlx", ["b"])]
)
def test_a_full_queue_rejects(channel, overflow, dead):
    declare(channel, "dead")
    declare(channel, max_length=1, overflow=overflow, **TO_DEAD)
    send(channel, "q", "a")
    with pytest.raises(pika.exceptions.NackError):
        send(channel, "q", "b")
    assert (drain(channel), drain(channel, "dead")) == (["a"], dead)


def test_a_rejection_explains_itself_when_asked(broker, vhost, channel):
    declare(channel, "full", max_length=0, overflow="reject-publish")
    for queue in ("full", declare(channel, "fenced").queue, declare(channel, "fine").queue):
        channel.queue_bind(queue, "amq.fanout")
    broker.fence("fenced", vhost)
    with pytest.raises(pika.exceptions.NackError) as silent:
        send(channel, "full", "a")
    assert silent.value.messages == []

    with pytest.raises(pika.exceptions.NackError) as caught:
        send(channel, "full", "b", headers={"x-explain-reject": True})
    (returned,) = caught.value.messages
    assert returned.method.reply_text == "queue 'full' exceeded maximum length"
    assert returned.body == b"b"
    assert returned.properties.headers == {
        "x-explain-reject": True,
        "x-queue": "full",
        "x-reason": "maxlen",
        "x-rejections": [{"queue": "full", "reason": "maxlen"}],
    }

    with pytest.raises(pika.exceptions.NackError) as caught:
        send(channel, "", "c", exchange="amq.fanout", headers={"x-explain-reject": True})
    listed = caught.value.messages[0].properties.headers["x-rejections"]
    assert {each["queue"]: each["reason"] for each in listed} == {
        "full": "maxlen",
        "fenced": "unavailable",
    }
    assert drain(channel, "fine") == ["c"]


def test_x_death_counts_each_queue_and_reason(channel):
    declare(channel, dead_letter_exchange="", dead_letter_routing_key="retry")
    declare(channel, "retry", dead_letter_exchange="", dead_letter_routing_key="q")
    send(channel, "q", "x", expiration="600000", headers={"mine": 1}, message_id="m")
    for queue in ("q", "retry", "q"):
        channel.basic_reject(take(channel, queue)[0].delivery_tag, requeue=False)
    method, properties, _ = take(channel, "retry")
    assert (method.routing_key, properties.expiration, properties.message_id) == (
        "retry",
        None,
        "m",
    )
    deaths = properties.headers.pop("x-death")
    assert all(isinstance(death.pop("time"), datetime) for death in deaths)
    common = {"reason": "rejected", "exchange": ""}
    assert deaths == [
        {
            "queue": "q",
            "count": 2,
            "routing-keys": ["q"],
            "original-expiration": "600000",
            **common,
        },
        {"queue": "retry", "count": 1, "routing-keys": ["retry"], **common},
    ]
    assert properties.headers == {
        "mine": 1,
        **{
            f"x-{which}-death-{key}": value
            for which in ("first", "last")
            for key, value in {"queue": "q", **common}.items()
        },
    }


def test_a_dead_letter_cycle_without_a_rejection_ends(channel):
    declare(channel, max_length=0, dead_letter_exchange="amq.fanout")
    declare(channel, "witness")
    for queue in ("q", "witness"):
        channel.queue_bind(queue, "amq.fanout")
    send(channel, "q", "x")
    take(channel, "witness")
    assert (ready(channel), ready(channel, "witness")) == (0, 0)


def test_priorities(channel):
    declare(channel, max_priority=5)
    for body, priority in (("none", None), ("top", 5), ("clamped", 200), ("low", 1)):
        send(channel, "q", body, priority=priority)
    assert drain(channel) == ["top", "clamped", "low", "none"]


def test_a_requeued_message_keeps_its_place(channel):
    declare(channel)
    send(channel, "q", *"abcd")
    tags = [take(channel)[0].delivery_tag for _ in range(3)]
    channel.basic_ack(tags[1])
    channel.basic_nack(tags[2], multiple=True)
    assert drain(channel) == ["a", "c", "d"]


def test_recover_redelivers_in_the_queues_order(channel):
    declare(channel)
    send(channel, "q", "a", "b")
    inbox = Inbox(channel)
    inbox.wait(2)
    channel.basic_reject(1)
    inbox.wait(3)
    channel.basic_recover(requeue=True)
    assert inbox.wait(5) == ["a", "b", "a", "a", "b"]
    assert [method.redelivered for method, _, _ in inbox.messages] == [False] * 2 + [True] * 3


def test_a_requeue_over_the_limit_drops_the_head(channel):
    declare(channel, max_length=2)
    inbox = Inbox(channel)
    send(channel, "q", *"abcd")
    inbox.wait(4)
    channel.basic_ack(2)
    channel.basic_nack(4, multiple=True)
    assert inbox.wait(6)[4:] == ["c", "d"]


def test_a_multiple_nack_leaves_later_tags_alone(channel):
    declare(channel)
    send(channel, "q", *"abc")
    for _ in range(3):
        take(channel)
    channel.basic_reject(2)
    assert take(channel)[2] == b"b"
    channel.basic_nack(3, multiple=True)
    assert drain(channel) == ["a", "c"]


def test_a_later_prefetch_reaches_a_running_consumer(channel):
    declare(channel)
    send(channel, "q", *"abcde")
    channel.basic_qos(prefetch_count=1)
    inbox = Inbox(channel)
    assert (inbox.wait(1), ready(channel)) == (["a"], 4)
    channel.basic_qos(prefetch_count=3)
    assert (inbox.wait(3), ready(channel)) == (["a", "b", "c"], 2)


def test_global_prefetch_is_shared(channel):
    channel.basic_qos(prefetch_count=3, global_qos=True)
    for queue in "ab":
        declare(channel, queue)
        send(channel, queue, "1", "2")
    first, second = Inbox(channel, "a"), Inbox(channel, "b")
    assert (first.wait(2), second.wait(1), ready(channel, "b")) == (["1", "2"], ["1"], 1)
    channel.basic_ack(1)
    assert second.wait(2) == ["1", "2"]


def test_a_cancelled_consumer_can_still_acknowledge(channel):
    declare(channel)
    send(channel, "q", "a", "b")
    other = channel.connection.channel()
    inbox = Inbox(other)
    inbox.wait(2)
    other.basic_cancel(inbox.tag)
    other.basic_ack(1)
    assert ready(channel) == 0
    other.close()
    assert drain(channel) == ["b"]


def test_a_consumer_of_higher_priority_is_served_first(channel):
    declare(channel)
    channel.basic_qos(prefetch_count=2)
    low, high = Inbox(channel), Inbox(channel, arguments={"x-priority": 5})
    send(channel, "q", *"abc")
    assert (high.wait(2), low.wait(1)) == (["a", "b"], ["c"])


def test_single_active_consumer(channel):
    declare(channel, single_active_consumer=True)
    first, second = Inbox(channel, auto_ack=True), Inbox(channel, auto_ack=True)
    send(channel, "q", *"abc")
    assert first.wait(3) == ["a", "b", "c"]
    channel.basic_cancel(first.tag)
    send(channel, "q", "d")
    assert second.wait(1) == ["d"]


def test_an_exclusive_consumer_admits_no_other(channel):
    declare(channel)
    Inbox(channel, exclusive=True)
    with refused(403, "exclusive"):
        Inbox(channel.connection.channel())


@pytest.mark.parametrize("kind", ["quorum", "classic"])
def test_delivery_limit(channel, kind):
    declare(channel, "dead")
    declare(channel, queue_type=kind, delivery_limit=2, **TO_DEAD)
    send(channel, "q", "poison")
    counts = []
    for _ in range(3):
        method, properties, _ = take(channel)
        counts.append((properties.headers or {}).get("x-delivery-count"))
        channel.basic_reject(method.delivery_tag)
    assert counts == [None, 1, 2]
    assert take(channel, "dead")[1].headers["x-first-death-reason"] == "delivery_limit"
    assert ready(channel) == 0


def test_an_exclusive_queue_is_locked_and_goes_with_its_connection(connect, channel):
    owner = connect()
    owner.channel().queue_declare("q", exclusive=True)
    with refused(405, "locked queue 'q'"):
        ready(channel)
    owner.close()
    with refused(404):
        ready(channel.connection.channel())


def test_an_auto_delete_queue_goes_with_its_last_consumer(channel):
    channel.queue_declare("q", auto_delete=True)
    first, second = Inbox(channel), Inbox(channel)
    channel.basic_cancel(first.tag)
    assert channel.queue_declare("q", passive=True).method.consumer_count == 1
    channel.basic_cancel(second.tag)
    with refused(404):
        ready(channel)


def test_redeclaring_checks_equivalence(channel):
    declare(channel, message_ttl=134217728000, unknown="a")
    assert (
        declare(channel, message_ttl=134217728000, unknown="b", queue_type="classic").queue == "q"
    )
    new = channel.connection.channel
    with refused(406, "inequivalent arg 'x-message-ttl' for queue 'q'"):
        declare(new(), message_ttl=1)
    with refused(406, "inequivalent arg 'durable' for queue 'q'"):
        new().queue_declare("q", arguments={"x-message-ttl": 134217728000})
    with refused(406, "inequivalent arg 'type' for exchange 'amq.topic'"):
        new().exchange_declare("amq.topic", "direct", durable=True)


def test_conditional_deletes(channel):
    declare(channel)
    send(channel, "q", "a", "b")
    new = channel.connection.channel
    channel.basic_qos(prefetch_count=1)
    Inbox(channel).wait(1)
    with refused(406, "not empty"):
        new().queue_delete("q", if_empty=True)
    with refused(406, "in use"):
        new().queue_delete("q", if_unused=True)
    assert new().queue_delete("q").method.message_count == 1
    assert new().queue_delete("q").method.message_count == 0


def test_a_transaction_takes_effect_at_its_commit(channel):
    declare(channel)
    send(channel, "q", "old")
    tx = channel.connection.channel()
    tx.tx_select()
    tag = take(tx)[0].delivery_tag
    tx.basic_ack(tag)
    send(tx, "q", "dropped")
    tx.tx_rollback()
    tx.basic_ack(tag)
    send(tx, "q", "new")
    assert ready(tx) == 0
    tx.tx_commit()
    tx.close()
    assert drain(channel) == ["new"]


def test_an_uncommitted_ack_is_undone_by_a_close(channel):
    declare(channel, max_length=1, overflow="reject-publish")
    send(channel, "q", "a")
    tx = channel.connection.channel()
    tx.tx_select()
    tx.basic_ack(take(tx)[0].delivery_tag)
    tx.close()
    assert ready(channel) == 1
    tx = channel.connection.channel()
    tx.tx_select()
    send(tx, "q", "b")
    with refused(406, "partial tx completion: queue 'q' exceeded maximum length"):
        tx.tx_commit()


@pytest.mark.parametrize(
    ("offset", "expected"), [("first", "abcd"), (2, "cd"), ("next", "d"), ("1h", "abcd")]
)
def test_a_stream_is_read_from_an_offset(channel, offset, expected):
    declare(channel, queue_type="stream")
    send(channel, "q", *"abc")
    channel.basic_qos(prefetch_count=10)
    inbox = Inbox(channel, arguments={"x-stream-offset": offset})
    send(channel, "q", "d")
    assert inbox.wait(len(expected)) == list(expected)
    offsets = [properties.headers["x-stream-offset"] for _, properties, _ in inbox.messages]
    assert offsets == ["abcd".index(body) for body in expected]
    channel.basic_ack(0, multiple=True)
    assert Inbox(channel, arguments={"x-stream-offset": "first"}).wait(4) == list("abcd")


def test_a_lost_connection_gives_its_deliveries_back(channel, wire):
    declare(channel)
    send(channel, "q", "a")
    assert wire.call(Basic.Get(queue="q")).name == "Basic.GetOk"
    wire.__exit__()
    eventually(lambda: ready(channel) == 1)
    assert take(channel)[0].redelivered


def test_a_log_shows_offsets_to_a_consumer_that_gave_one(channel):
    declare(channel, queue_type="log", retention_ms=-1)
    send(channel, "q", "a", "b")
    inboxes = Inbox(channel, arguments={"x-stream-offset": 1}), Inbox(channel)
    assert (inboxes[0].wait(1), inboxes[1].wait(2)) == (["b"], ["a", "b"])
    assert [each.messages[-1][1].headers for each in inboxes] == [{"x-stream-offset": 1}, None]


@pytest.mark.parametrize("kind", ["classic", "quorum"])
def test_an_offset_that_a_queue_would_ignore_is_refused(channel, kind):
    declare(channel, queue_type=kind)
    Inbox(channel, arguments={"x-stream-offset": "next", "x-subscription": "new"})
    with refused(406, "x-stream-offset"):
        Inbox(channel, arguments={"x-stream-offset": "next"})


def test_a_publisher_that_a_quota_holds_goes_on_once_the_queue_is_drained(broker, channel):
    declare(channel, backlog_quota_bytes=5)
    send(channel, "q", "too much")
    broker.http("POST", "/api/jobs/backlog_quota/run")
    unconfirmed = channel.connection.channel()
    send(unconfirmed, "q", "held")
    assert ready(channel) == 1
    assert [take(channel, auto_ack=True)[2] for _ in range(2)] == [b"too much", b"held"]
