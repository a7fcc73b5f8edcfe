"""Unmodified stomp.py against a broker with two gateways."""

import json

import pytest

from tests.harness.stomp import Client
from tests.harness.support import eventually

VERSIONS = ["1.0", "1.1", "1.2"]


def queues(broker, vhost):
    return {queue["name"]: queue for queue in broker.http("GET", f"/api/queues/{vhost}").json}


@pytest.mark.parametrize("version", VERSIONS)
def test_a_message_keeps_its_body_and_headers(connect, version):
    headers = {
        "persistent": "true",
        "content-type": "application/octet-stream",
        "correlation-id": "c-1",
        "priority": "3",
        "expiration": "600000",
        "url": "http://example.org/ü",
        "empty": "",
    }
    body = bytes(range(256)) * 2
    connect(version).send("/queue/q", body, headers)
    consumer = connect(version)
    consumer.subscribe("/queue/q", id="mine")
    message = consumer.get()
    assert message.body == body
    assert message.headers.pop("message-id")
    assert message.headers == headers | {
        "destination": "/queue/q",
        "subscription": "mine",
        "redelivered": "false",
        "content-length": "512",
    }


@pytest.mark.parametrize("version", ["1.1", "1.2"])
def test_escaped_headers_arrive_as_they_were(connect, version):
    client = connect(version)
    client.subscribe("/queue/a:b%2Fc", id="100%d:\n")
    client.send("/queue/a:b%2Fc", b"", {"tricky": "back\\slash\nline:colon"})
    headers = client.get().headers
    assert headers["tricky"] == "back\\slash\nline:colon"
    assert (headers["destination"], headers["subscription"]) == ("/queue/a:b%2Fc", "100%d:\n")


@pytest.mark.parametrize(
    ("subscribe_to", "send_to", "arrives_as"),
    [
        ("/queue/q", "/amq/queue/q", "/queue/q"),
        ("q", "q", "/queue/q"),
        ("/topic/a.*", "/topic/a.b", "/topic/a.b"),
        ("/topic/#", "/exchange/amq.topic/a.b", "/topic/a.b"),
        ("/exchange/amq.direct/k", "/exchange/amq.direct/k", "/exchange/amq.direct/k"),
        ("/exchange/amq.fanout", "/exchange/amq.fanout", "/exchange/amq.fanout"),
    ],
)
def test_destinations(connect, subscribe_to, send_to, arrives_as):
    consumer = connect()
    consumer.subscribe(subscribe_to)
    connect().send(send_to, b"hello")
    message = consumer.get()
    assert (message.headers["destination"], message.body) == (arrives_as, b"hello")


def test_each_topic_subscriber_gets_a_copy_and_leaves_nothing_behind(broker, vhost, connect):
    # With this many connections both gateways have some.
    consumers = [connect() for _ in range(8)]
    for consumer in consumers:
        consumer.subscribe("/topic/news.*")
    publisher = connect()
    for key in ("news.a", "sport.a", "news.b"):
        publisher.send(f"/topic/{key}", key)
    for consumer in consumers:
        assert consumer.bodies(2) == [b"news.a", b"news.b"]
        consumer.close()
    eventually(lambda: not queues(broker, vhost))


def test_headers_describe_the_queue(broker, vhost, connect):
    headers = {
        "durable": "false",
        "x-max-length": "2",
        "x-dead-letter-exchange": "123",
        "x-single-active-consumer": "true",
    }
    client = connect()
    for body in "abc":
        client.send("/queue/q", body, headers)
    queue = queues(broker, vhost)["q"]
    expected = {
        "x-max-length": 2,
        "x-dead-letter-exchange": "123",
        "x-single-active-consumer": True,
    }
    assert not queue["durable"]
    assert expected.items() <= queue["arguments"].items()
    client.subscribe("/queue/q")
    assert client.bodies(2) == [b"b", b"c"]
    refused = connect().attempt("send", "/queue/q", "", headers=headers | {"x-max-length": "3"})
    assert refused.headers["x-code"] == "inequivalent"


def test_a_deleted_queue_is_declared_again(broker, vhost, connect):
    client = connect()
    for body in "ab":
        client.send("/queue/q", body)
    broker.http("DELETE", f"/api/queues/{vhost}/q")
    client.send("/queue/q", "c")
    client.subscribe("/amq/queue/q")
    assert client.get().body == b"c"


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize(
    ("mode", "left"),
    [("auto", []), ("client", [b"2", b"3"]), ("client-individual", [b"0", b"2", b"3"])],
)
def test_ack_modes(connect, version, mode, left):
    first = connect(version)
    for body in "0123":
        first.send("/queue/q", body)
    first.subscribe("/queue/q", mode)
    second_message = [first.get() for _ in range(4)][1].headers
    if mode != "auto":
        ids = {"1.0": ["message-id"], "1.1": ["message-id", "subscription"], "1.2": ["ack"]}
        first.connection.ack(*(second_message[name] for name in ids[version]))
    first.close()
    second = connect()
    second.subscribe("/queue/q")
    for body in left:
        message = second.get()
        assert (message.body, message.headers["redelivered"]) == (body, "true")
    assert second.bodies_until("/queue/q") == []


def test_nack_requeues_or_dead_letters(connect):
    client = connect()
    client.subscribe("/queue/dead", id="dead")
    forward = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"}
    client.subscribe("/queue/q", "client-individual", forward)
    client.send("/queue/q", "job", {"expiration": "600000", "mine": "kept"})
    client.do("nack", client.get().headers["ack"])
    again = client.get().headers
    assert (again["subscription"], again["redelivered"]) == ("0", "true")
    client.connection.nack(again["ack"], requeue="false")
    dead = client.get().headers
    assert (dead["subscription"], dead["mine"]) == ("dead", "kept")
    assert dead["x-first-death-reason"] == "rejected"
    assert json.loads(dead["x-death"])[0]["queue"] == "q"
    assert "expiration" not in dead


def test_prefetch_leaves_the_rest_for_others(connect):
    slow, other = connect(), connect()
    slow.subscribe("/queue/q", "client-individual", {"prefetch-count": "2"})
    for body in "0123":
        slow.send("/queue/q", body)
    held = [slow.get(), slow.get()]
    slow.do("ack", held[0].headers["ack"])
    assert slow.get().body == b"2"
    other.subscribe("/queue/q")
    assert other.get().body == b"3"


def test_unsubscribe_requeues_and_a_late_ack_does_no_harm(connect):
    client = connect()
    client.subscribe("/queue/q", "client-individual")
    client.send("/queue/q", "job")
    late = client.get().headers["ack"]
    client.do("unsubscribe", "0")
    client.connection.ack(late)
    client.subscribe("/queue/q")
    assert client.get().headers["redelivered"] == "true"
    assert "requeued" in client.attempt("ack", late).headers["message"]


def test_priorities(connect):
    client = connect()
    for priority in "152":
        client.send("/queue/q", priority, {"x-max-priority": "5", "priority": priority})
    client.subscribe("/queue/q")
    assert client.bodies(3) == [b"5", b"2", b"1"]


def test_a_stream_is_read_from_an_offset(connect):
    client = connect()
    for body in "abc":
        client.send("/queue/s", body, {"x-queue-type": "stream"})
    client.subscribe("/amq/queue/s", "client", {"prefetch-count": "9", "x-stream-offset": "first"})
    offsets = [client.get().headers["x-stream-offset"] for _ in range(3)]
    start = {"prefetch-count": "9", "x-stream-offset": f"offset={offsets[1]}"}
    client.subscribe("/amq/queue/s", "client", start, id="1")
    assert client.bodies(2) == [b"b", b"c"]


def test_a_transaction_takes_effect_at_commit_and_not_after_abort(connect):
    client, watcher = connect(), connect()
    watcher.subscribe("/queue/out")
    client.send("/queue/in", "job")
    client.subscribe("/queue/in", "client-individual")
    job = client.get().headers["ack"]
    for name in ("aborted", "committed"):
        client.do("begin", name)
        client.connection.ack(job, transaction=name)
        client.connection.send("/queue/out", name, transaction=name, receipt=name)
    client.do("abort", "aborted")
    assert watcher.bodies_until("/queue/out") == []
    client.connection.commit("committed", receipt="commit")
    assert [client.answer().headers["receipt-id"] for _ in range(2)] == ["committed", "commit"]
    assert watcher.bodies_until("/queue/out") == [b"committed"]
    client.close()
    watcher.subscribe("/queue/in", id="1")
    assert watcher.bodies_until("/queue/in") == []


def test_an_aborted_ack_leaves_the_message_unacknowledged(connect):
    client = connect()
    client.send("/queue/q", "job")
    client.subscribe("/queue/q", "client")
    client.do("begin", "t")
    client.connection.ack(client.get().headers["ack"], transaction="t")
    client.do("abort", "t")
    client.close()
    other = connect()
    other.subscribe("/queue/q")
    assert other.get().body == b"job"


def test_a_durable_subscription_collects_until_it_is_removed(broker, vhost, connect):
    durable = {"durable": "true", "auto-delete": "false"}
    first = connect()
    first.subscribe("/topic/t", headers=durable, id="mine")
    first.close()
    second = connect()
    second.send("/topic/t", "while away")
    second.subscribe("/topic/t", headers=durable, id="mine")
    assert second.get().body == b"while away"
    second.do("unsubscribe", "mine")
    assert len(queues(broker, vhost)) == 1
    second.subscribe("/topic/t", headers=durable, id="mine")
    second.do("unsubscribe", "mine", headers=durable)
    assert not queues(broker, vhost)


def test_x_queue_name_lets_topic_subscribers_share_the_work(broker, vhost, connect):
    for client in (connect(), connect()):
        client.subscribe("/topic/t", headers={"x-queue-name": "workers"})
    assert list(queues(broker, vhost)) == ["workers"]


def test_a_reply_reaches_the_temporary_queue(connect):
    server, client = connect(), connect()
    server.subscribe("/queue/rpc")
    for question in ("a", "b"):
        client.send("/queue/rpc", question, {"reply-to": "/temp-queue/answers"})
    requests = [server.get(), server.get()]
    assert requests[0].headers["reply-to"] == requests[1].headers["reply-to"]
    assert requests[0].headers["reply-to"].startswith("/reply-queue/")
    server.send(requests[0].headers["reply-to"], "answer")
    reply = client.get()
    assert (reply.headers["subscription"], reply.body) == ("/temp-queue/answers", b"answer")


@pytest.mark.parametrize("reason", ["maxlen", "unavailable"])
def test_a_rejection_names_the_queue_and_the_reason(broker, vhost, connect, reason):
    client = connect()
    client.send("/queue/q", "fits", {"x-max-length": "1", "x-overflow": "reject-publish"})
    if reason == "unavailable":
        broker.fence("q", vhost)
    error = client.attempt("send", "/queue/q", "refused")
    wording = {"maxlen": "exceeded maximum length", "unavailable": "is unavailable"}[reason]
    assert (error.cmd, error.headers["message"]) == ("ERROR", f"queue 'q' {wording}")
    assert (error.headers["x-queue"], error.headers["x-reason"]) == ("q", reason)
    assert client.answer() is None


def test_a_rejection_fails_the_commit(connect):
    client = connect()
    client.send("/queue/q", "fits", {"x-max-length": "1", "x-overflow": "reject-publish"})
    client.do("begin", "t")
    client.connection.send("/queue/q", "refused", transaction="t")
    assert client.attempt("commit", "t").headers["x-reason"] == "maxlen"


def test_an_unroutable_message_gets_its_receipt(connect):
    assert connect().attempt("send", "/amq/queue/absent", "").cmd == "RECEIPT"


def test_deleting_the_queue_ends_the_subscriber(broker, vhost, connect):
    client = connect()
    client.subscribe("/queue/q", id="mine")
    broker.http("DELETE", f"/api/queues/{vhost}/q")
    headers = client.answer().headers
    assert (headers["x-code"], headers["subscription"]) == ("not_found", "mine")


def test_what_has_a_receipt_survives_a_crash(spare_broker):
    broker = spare_broker
    client = Client.over_tcp(broker)
    for body in "abc":
        client.send("/queue/q", body, {"persistent": "true"})
    client.subscribe("/queue/q", "client-individual")
    first = client.get().headers["ack"]
    broker.kill("store")
    client.connection.ack(first, receipt="ack")
    client.connection.send("/queue/q", "d", persistent="true", receipt="send")
    broker.start("store")
    assert [client.answer().headers["receipt-id"] for _ in range(2)] == ["ack", "send"]
    broker.kill()
    broker.start()
    with Client.over_tcp(broker) as client:
        client.subscribe("/amq/queue/q")
        assert client.bodies_until("/queue/q") == [b"b", b"c", b"d"]


def test_a_stream_is_filtered_by_a_list_of_values(connect):
    client = connect()
    for body in "abc":
        client.send("/queue/s", body, {"x-queue-type": "stream", "x-stream-filter-value": body})
    wanted = {"prefetch-count": "9", "x-stream-offset": "first", "x-stream-filter": "a,c"}
    client.subscribe("/amq/queue/s", "client", wanted)
    assert client.bodies(2) == [b"a", b"c"]
