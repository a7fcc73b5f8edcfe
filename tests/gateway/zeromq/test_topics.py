"""Topics as logs, over the ZeroMQ client and over AMQP 0-9-1 alike."""

from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from typing import Any, NamedTuple

import pika
import pytest

from keepwhile.client import Refused
from tests.harness.support import eventually, unique


class Got(NamedTuple):
    text: str
    ack: Any


class NativeReader:
    def __init__(self, client, topic, subscription=None, kind="shared", **options):
        self.client = client
        self.consumer = client.consume(
            topic, subscription=subscription, subscription_type=kind, **options
        )

    def poll(self):
        messages = iter(lambda: self.consumer.receive(0), None)
        return [Got(message.text, message.ack) for message in messages]

    def close(self):
        self.client.close()


class AmqpReader:
    def __init__(
        self, connection, topic, subscription=None, kind="shared", start=None, prefetch=256, **rest
    ):
        self.connection, self.channel, self.got = connection, connection.channel(), []
        arguments = {
            "x-subscription": subscription,
            "x-subscription-type": kind,
            "x-stream-offset": start,
            "x-read-compacted": rest.get("compacted"),
        }
        self.channel.basic_qos(prefetch_count=prefetch)
        given = {name: value for name, value in arguments.items() if value is not None}
        self.channel.basic_consume(topic, self.on_message, arguments=given)

    def on_message(self, channel, method, _properties, body):
        def ack(cumulative=False):
            channel.basic_ack(method.delivery_tag, cumulative)

        self.got.append(Got(body.decode(), ack))

    def poll(self):
        self.connection.process_data_events(0)
        got, self.got = self.got, []
        return got

    def close(self):
        self.connection.close()


class Native:
    refusal = Refused

    def __init__(self, broker, connect, _stack):
        self.connect = lambda: connect(broker)

    def publish(self, topic, messages):
        with self.connect() as client:
            for text, headers in messages:
                client.publish(topic, text, headers=headers).check()

    def read(self, *arguments, **options):
        return NativeReader(self.connect(), *arguments, **options)


class Amqp:
    refusal = pika.exceptions.ChannelClosedByBroker

    def __init__(self, broker, _connect, stack):
        self.url, self.stack = broker.amqp_url, stack

    def connect(self):
        connection = pika.BlockingConnection(pika.URLParameters(self.url))
        self.stack.callback(self.hang_up, connection)
        return connection

    @staticmethod
    def hang_up(connection):
        with suppress(pika.exceptions.AMQPError):
            connection.close()

    def publish(self, topic, messages):
        with self.connect() as connection:
            channel = connection.channel()
            channel.confirm_delivery()
            for text, headers in messages:
                properties = pika.BasicProperties(headers=headers, delivery_mode=2)
                channel.basic_publish("", topic, text, properties, mandatory=True)

    def read(self, *arguments, **options):
        return AmqpReader(self.connect(), *arguments, **options)


@pytest.fixture(params=[Native, Amqp])
def way(request, broker, connect):
    with ExitStack() as stack:
        yield request.param(broker, connect, stack)


@pytest.fixture
def make_log(client):
    names = []

    def make(**policy):
        arguments = {f"x-{name.replace('_', '-')}": value for name, value in policy.items()}
        names.append(client.declare_queue(unique("log"), type="log", arguments=arguments).name)
        return names[-1]

    yield make
    for name in names:
        client.delete_queue(name)


def plain(texts):
    return [(text, {}) for text in texts]


def gather(count, *readers):
    """What each reader got, once they have `count` messages between them."""
    got = [[] for _ in readers]

    def enough():
        for mine, reader in zip(got, readers, strict=True):
            mine += reader.poll()
        return sum(map(len, got)) >= count

    eventually(enough, interval=0.005)
    return got if len(readers) > 1 else got[0]


def texts(messages):
    return "".join(message.text for message in messages)


def run_job(broker, name):
    answer = broker.http("POST", f"/api/jobs/{name}/run")
    assert answer.status == 200, answer


def test_each_subscription_gets_everything_at_its_own_pace(way, client, make_log):
    log = make_log()
    assert client.subscribe(log, "slow") and not client.subscribe(log, "slow")
    fast = way.read(log, "fast")
    way.publish(log, plain("abcde"))
    got = gather(5, fast)
    assert texts(got) == "abcde"
    got[1].ack(cumulative=True)
    got[3].ack()
    fast.close()
    assert texts(gather(2, way.read(log, "fast"))) == "ce"
    assert texts(gather(5, way.read(log, "slow"))) == "abcde"


def test_exclusive_admits_one_consumer(way, make_log):
    log = make_log()
    first = way.read(log, "s", "exclusive")
    for kind in ("exclusive", "shared"):
        with pytest.raises(way.refusal):
            way.read(log, "s", kind)
    first.close()
    second = way.read(log, "s", "exclusive")
    way.publish(log, plain("a"))
    assert texts(gather(1, second)) == "a"


def test_failover_hands_over_what_was_not_acknowledged(way, make_log):
    log = make_log()
    first, standby = way.read(log, "s", "failover"), way.read(log, "s", "failover")
    way.publish(log, plain("abcd"))
    got, idle = gather(4, first, standby)
    assert (texts(got), idle) == ("abcd", [])
    got[0].ack()
    first.close()
    assert texts(gather(3, standby)) == "bcd"


def test_a_standby_knows_that_it_is_one(client, make_log):
    log = make_log()
    first, second = (
        client.consume(log, subscription="s", subscription_type="failover") for _ in range(2)
    )
    eventually(lambda: first.active and not second.active)
    first.cancel()
    eventually(lambda: second.active)


def test_shared_spreads_messages(way, make_log):
    log = make_log()
    readers = [way.read(log, "s", prefetch=3) for _ in range(2)]
    way.publish(log, plain("abcdef"))
    one, other = gather(6, *readers)
    assert len(one) == len(other) == 3
    assert sorted(texts(one + other)) == list("abcdef")


def test_key_shared_keeps_each_key_with_one_consumer_in_order(way, make_log):
    log = make_log()
    readers = [way.read(log, "s", "key_shared") for _ in range(2)]
    way.publish(log, [(f"{key}:{n}", {"x-key": f"k{key}"}) for n in range(3) for key in range(24)])
    shares = []
    for got in gather(72, *readers):
        by_key = {}
        for key, number in (message.text.split(":") for message in got):
            by_key[key] = by_key.get(key, "") + number
        assert set(by_key.values()) == {"012"}
        shares.append(by_key)
    assert len(shares[0] | shares[1]) == 24


def test_retention_keeps_what_was_acknowledged_for_new_readers(way, broker, client, make_log):
    kept, dropped = make_log(retention_ms=-1), make_log()
    for log in (kept, dropped):
        client.subscribe(log, "s")
        way.publish(log, plain("abc"))
        assert client.skip(log, "s", None) == 3
    run_job(broker, "consumed_ledgers")
    assert client.peek(dropped, start="first") == []
    second = client.peek(kept, start="first")[1].position
    assert texts(gather(3, way.read(kept, "late", start="first"))) == "abc"
    assert texts(gather(2, way.read(kept, start=second))) == "bc"
    newcomer = way.read(kept, "newcomer", start="next")
    way.publish(kept, plain("d"))
    assert texts(gather(1, newcomer)) == "d"


def test_retention_by_size_drops_the_oldest(broker, client, make_log):
    log = make_log(retention_bytes=2500)
    for letter in "abcdef":
        client.publish(log, letter * 1000)
    run_job(broker, "consumed_ledgers")
    assert "".join(each.text[0] for each in client.peek(log, start="first")) in ("ef", "def")


def test_seek_skip_and_peek(way, client, make_log):
    log = make_log(retention_ms=-1)
    client.subscribe(log, "s")
    way.publish(log, plain("abcde"))
    everything = client.peek(log, subscription="s")
    assert texts(everything) == "abcde" and not everything[0].ack()
    assert client.skip(log, "s", 2) == 2
    assert texts(client.peek(log, 2, subscription="s")) == "cd"
    client.seek(log, "s", everything[4].position)
    assert texts(client.peek(log, subscription="s")) == "e"
    reader = way.read(log, "s")
    gather(1, reader)[0].ack()
    reader.close()
    client.seek(log, "s", everything[1].position)
    assert texts(gather(4, way.read(log, "s"))) == "bcde"


def test_seeking_moves_a_running_consumer(way, broker, client, make_log):
    log = make_log(retention_ms=-1)
    reader = way.read(log, "s")
    way.publish(log, plain("abc"))
    gather(3, reader)[-1].ack(cumulative=True)
    stats = f"/api/topics/%2F/{log}/stats"
    eventually(lambda: not broker.http("GET", stats).json["subscriptions"][0]["unacknowledged"])
    client.seek(log, "s", "first")
    assert texts(gather(3, reader)) == "abc"


def test_unsubscribing_a_subscription_in_use_needs_force(client, make_log):
    log = make_log()
    consumer = client.consume(log, subscription="s")
    with pytest.raises(Refused):
        client.unsubscribe(log, "s")
    client.unsubscribe(log, "s", force=True)
    with pytest.raises(Refused):
        consumer.receive(15)
    assert client.subscribe(log, "s")


def test_compacted_reading_gives_the_newest_of_each_key(way, broker, make_log):
    log = make_log(retention_ms=-1)
    updates = [("a", "x"), ("b", "y"), ("c", "z"), ("d", "x"), ("", "y")]
    way.publish(log, [(text, {"x-key": key}) for text, key in updates])
    assert broker.http("POST", f"/api/topics/%2F/{log}/compact").status < 300
    way.publish(log, [("e", {"x-key": "z"})])
    got = gather(3, way.read(log, start="first", compacted=True))
    assert [message.text for message in got] == ["c", "d", "e"]
    assert len(gather(6, way.read(log, start="first"))) == 6


def test_time_and_a_crash(spare_broker, connect):
    broker = spare_broker
    client = connect(broker)
    client.declare_queue("hour", type="log", arguments={"x-retention-ms": 3_600_000})
    client.publish("hour", "a")
    broker.advance_clock(2400)
    client.publish("hour", "b")
    between = client.peek("hour", start="first")[0].time_ms / 1000 + 1200
    client.subscribe("hour", "s")
    for place, rest in ((datetime.fromtimestamp(between, UTC), "b"), ("2h", "ab"), ("20m", "b")):
        client.seek("hour", "s", place)
        assert texts(client.peek("hour", subscription="s")) == rest
    client.skip("hour", "s", None)
    broker.advance_clock(2400)
    assert texts(client.peek("hour", start="first")) == "b"

    def numbered(letters):
        return [(each, {"x-producer": "amqp", "x-sequence": ord(each)}) for each in letters]

    client.declare_queue("once", type="log")
    client.subscribe("once", "s")
    client.publish_batch("once", list("ABC"), producer="native", sequence=0).check()
    with ExitStack() as stack:
        amqp = Amqp(broker, connect, stack)
        amqp.publish("once", numbered("aba"))
        broker.kill()
        broker.start()
        result = client.publish_batch("once", list("BCD"), producer="native", sequence=1).check()
        amqp.publish("once", numbered("bc"))
    assert [each.duplicate for each in result] == [True, True, False]
    assert texts(client.peek("once", subscription="s")) == "ABCabDc"
