"""kill -9 of one process or of all, with clients at work."""

import pika
import pytest

from tests.harness.amqp091 import connect_pika
from tests.harness.steps import PATIENCE_SECONDS, PERSISTENT, connect, take, topic
from tests.harness.support import eventually, unique
from tests.system.chaos.ledger import Fate
from tests.system.chaos.workload import FLOWS, Workload


def flows():
    return [flow._replace(name=unique(flow.name)) for flow in FLOWS]


def test_every_confirmed_message_outlives_kill_9_of_all_processes(own_broker):
    own_broker.start("scheduler")
    with Workload(own_broker, rate=4000, flows=flows()) as workload:
        workload.await_progress()
        eventually(lambda: workload.count(Fate.CONFIRMED) > 1000)
        own_broker.kill()
        own_broker.start()
        workload.await_progress()
        workload.finish()
    assert workload.endings
    assert workload.violations() == []


def test_clients_of_every_protocol_stay_connected_through_kill_9_of_the_store(own_broker):
    with Workload(own_broker, rate=2000, flows=flows()) as workload:
        for _ in range(2):
            workload.await_progress()
            own_broker.kill("store")
            own_broker.start()
        workload.await_progress()
        workload.finish()
    assert not workload.endings
    assert workload.count(Fate.UNKNOWN) == workload.count(Fate.REFUSED) == 0
    assert workload.violations() == []


def test_a_publish_waits_for_the_store_and_is_then_stored_once(own_broker):
    with connect(own_broker) as client:
        queue = client.declare_queue(unique()).name
        own_broker.kill("store")
        answer = client.submit(queue, [b"a", b"b"])
        with pytest.raises(TimeoutError):
            answer.result(0.2)
        own_broker.start()
        answer.result(PATIENCE_SECONDS).check()
        assert [message.body for message in client.get_many(queue, 10)] == [b"a", b"b"]


def test_acks_from_before_a_store_crash_hit_the_right_messages(own_broker):
    with connect_pika(own_broker) as connection, connect(own_broker) as client:
        channel = connection.channel()
        channel.confirm_delivery()
        queue = channel.queue_declare(unique(), durable=True).method.queue
        # The transient ones are last, so a store that reused positions would reuse theirs.
        for body in (b"acked", b"returned", b"held"):
            channel.basic_publish("", queue, body, PERSISTENT)
        for body in (b"transient 1", b"transient 2"):
            channel.basic_publish("", queue, body)
        tags = {
            body: method.delivery_tag for method, _, body in map(channel.basic_get, [queue] * 5)
        }
        own_broker.kill("store")
        channel.basic_ack(tags[b"acked"])
        own_broker.start()

        client.publish_batch(queue, [b"new 1", b"new 2", b"new 3"]).check()
        new = client.get_many(queue, 10)
        assert [message.body for message in new] == [b"new 1", b"new 2", b"new 3"]
        for message in new:
            message.nack()
        client.sync()
        channel.basic_ack(tags[b"transient 1"])
        channel.basic_reject(tags[b"transient 2"], requeue=False)
        channel.basic_reject(tags[b"returned"], requeue=True)
        channel.queue_declare(queue, passive=True)

        assert take(client, queue, 4) == [b"returned", b"new 1", b"new 2", b"new 3"]
        channel.close()
        assert take(client, queue, 1) == [b"held"]
        assert topic(own_broker, queue)["messages"] == 0


def test_connections_close_with_the_reason_when_the_store_stays_away(make_broker):
    broker = make_broker(store_timeout_seconds=1)
    connection = connect_pika(broker)
    channel = connection.channel()
    channel.confirm_delivery()
    channel.queue_declare("jobs", durable=True)
    broker.kill("store")
    # Not a nack: the gateway cannot know that the message was not stored.
    with pytest.raises(pika.exceptions.ConnectionClosedByBroker, match="store") as closed:
        channel.basic_publish("", "jobs", b"unknown", PERSISTENT)
    assert "1 s" in closed.value.reply_text

    broker.start()

    def serves():
        try:
            with connect_pika(broker) as again:
                return again.channel().queue_declare("jobs", passive=True)
        except pika.exceptions.AMQPConnectionError:
            return broker.start()

    eventually(serves)
