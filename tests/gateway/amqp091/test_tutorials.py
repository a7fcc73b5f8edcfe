"""The patterns of RabbitMQ's tutorials, with unmodified pika."""

import pika
import pytest

from tests.harness.amqp091 import Inbox, declare, drain, pump, ready, refused, send


def subscriber(connect, exchange, *keys):
    channel = connect().channel()
    queue = channel.queue_declare("", exclusive=True).method.queue
    assert queue.startswith("amq.gen-")
    for key in keys:
        channel.queue_bind(queue, exchange, key)
    return Inbox(channel, queue, auto_ack=True)


def test_hello_world(connect):
    sender = connect()
    channel = sender.channel()
    channel.queue_declare("hello")
    channel.basic_publish("", "hello", "Hello World!")
    sender.close()
    channel = connect().channel()
    assert channel.queue_declare("hello").method.message_count == 1
    assert Inbox(channel, "hello", auto_ack=True).wait(1) == ["Hello World!"]


def test_work_queue_dispatches_fairly_and_survives_a_worker(connect, channel):
    declare(channel)
    workers = []
    for _ in range(2):
        worker = connect().channel()
        worker.basic_qos(prefetch_count=1)
        workers.append(Inbox(worker))
    send(channel, "q", "a", "b", "c")
    assert sorted(workers[0].wait(1) + workers[1].wait(1)) == ["a", "b"]
    assert ready(channel) == 1
    workers[0].channel.connection.close()
    survivor = workers[1]
    for count in (2, 3):
        survivor.channel.basic_ack(count - 1)
        survivor.wait(count)
    assert survivor.bodies[1:] == [workers[0].bodies[0], "c"]
    assert [method.redelivered for method, _, _ in survivor.messages] == [False, True, False]


def test_publish_subscribe(connect, channel):
    channel.exchange_declare("logs", "fanout")
    inboxes = [subscriber(connect, "logs", "") for _ in range(2)]
    send(channel, "any", "one", "two", exchange="logs")
    assert [inbox.wait(2) for inbox in inboxes] == [["one", "two"]] * 2


def test_routing(connect, channel):
    channel.exchange_declare("logs", "direct")
    errors = subscriber(connect, "logs", "error")
    everything = subscriber(connect, "logs", "info", "error")
    for key in ("debug", "info", "error"):
        send(channel, key, key, exchange="logs")
    assert (errors.wait(1), everything.wait(2)) == (["error"], ["info", "error"])
    method = errors.messages[0][0]
    assert (method.exchange, method.routing_key) == ("logs", "error")


def test_topics(connect, channel):
    channel.exchange_declare("logs", "topic")
    inbox = subscriber(connect, "logs", "kern.*", "*.critical")
    for key in ("cron.info", "kern.critical", "kern.a.b", "cron.critical"):
        send(channel, key, key, exchange="logs")
    assert inbox.wait(2) == ["kern.critical", "cron.critical"]


@pytest.mark.parametrize("direct", [False, True])
def test_remote_procedure_call(connect, channel, direct):
    declare(channel, "rpc")
    requests = Inbox(channel, "rpc")
    client = connect().channel()
    if direct:
        reply_to = "amq.rabbitmq.reply-to"
        assert client.queue_declare(reply_to, passive=True).method.consumer_count == 1
    else:
        reply_to = client.queue_declare("", exclusive=True).method.queue
    replies = Inbox(client, reply_to, auto_ack=True)
    send(client, "rpc", "6", reply_to=reply_to, correlation_id="first")
    requests.wait(1)
    _, request, body = requests.messages[0]
    if direct:
        assert channel.queue_declare(request.reply_to, passive=True).method.consumer_count == 1
    send(channel, request.reply_to, str(int(body) * 7), correlation_id=request.correlation_id)
    assert replies.wait(1) == ["42"]
    assert replies.messages[0][1].correlation_id == "first"
    client.connection.close()
    with refused(404):
        channel.queue_declare(request.reply_to, passive=True)


def test_publisher_confirms(channel):
    declare(channel, max_length=1, overflow="reject-publish")
    send(channel, "q", "kept")
    with pytest.raises(pika.exceptions.NackError):
        send(channel, "q", "too many")
    with pytest.raises(pika.exceptions.UnroutableError) as caught:
        send(channel, "nowhere", "lost", mandatory=True, message_id="m1")
    (returned,) = caught.value.messages
    assert (returned.method.reply_code, returned.method.reply_text) == (312, "NO_ROUTE")
    assert (returned.properties.message_id, returned.body) == ("m1", b"lost")
    assert drain(channel) == ["kept"]


def test_deleting_a_queue_cancels_its_consumers(connect, channel):
    declare(channel)
    cancelled = []
    channel.add_on_cancel_callback(cancelled.append)
    inbox = Inbox(channel)
    connect().channel().queue_delete("q")
    assert pump(channel, lambda: cancelled)[0].method.consumer_tag == inbox.tag
