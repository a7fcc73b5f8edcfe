"""Bridges and moves, with a real RabbitMQ. Only `make test-rabbitmq` runs these."""

import json
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress

import pika
import psutil
import pytest

from bench.brokers.base import accepts, family
from bench.brokers.peers import RabbitMQ
from keepwhile.cli.admin.api import Api, Tls
from tests.gateway.bridges.sites import Site
from tests.harness.cli import Cli
from tests.harness.support import eventually, unique

pytestmark = pytest.mark.timeout(400)

PATIENCE = 120
KEEPWHILE = [sys.executable, "-P", "-m", "keepwhile"]
PERSISTENT = pika.BasicProperties(delivery_mode=2)
QUORUM = {"x-queue-type": "quorum"}


class Rabbit(RabbitMQ):
    plugins = "rabbitmq_management,rabbitmq_federation,rabbitmq_shovel," + RabbitMQ.plugins

    def __init__(self):
        super().__init__()
        port = self.ports["http"]
        self.more_settings = f"management.tcp.ip = 127.0.0.1\nmanagement.tcp.port = {port}\n"
        self.http_url = f"http://guest:guest@127.0.0.1:{port}"
        self.api = Api(self.http_url, None, None, Tls(None, None, None))

    def spawn(self, *arguments):
        self._latest = arguments
        super().spawn(*arguments)

    def crash(self):
        server = self._children.pop()
        for process in family(server.pid):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        server.wait()
        self.api.close()
        self.spawn(*self._latest)
        self.wait_until(lambda: self.output().count("completed with") > 1)
        self.wait_until(lambda: accepts(self.ports["amqp"]))


@pytest.fixture(scope="module")
def rabbit():
    server = Rabbit()
    try:
        server.start()
        yield server
    finally:
        server.destroy()


@pytest.fixture
def name(rabbit):
    """A vhost of RabbitMQ's."""
    vhost = unique("v")
    rabbit.api.put(f"/api/vhosts/{vhost}", {})
    yield vhost
    rabbit.api.call("DELETE", f"/api/vhosts/{vhost}")


@pytest.fixture
def uri(rabbit, name):
    return f"amqp://guest:guest@127.0.0.1:{rabbit.ports['amqp']}/{name}"


@contextmanager
def channel_to(uri):
    with pika.BlockingConnection(pika.URLParameters(uri)) as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        yield channel


def receive(channel, queue, count, **arguments):
    got = []
    channel.basic_qos(prefetch_count=1000)
    for method, properties, body in channel.consume(queue, False, False, arguments, PATIENCE):
        assert method, f"only {len(got)} of {count} came"
        got.append((method.exchange, method.routing_key, vars(properties), body))
        channel.basic_ack(method.delivery_tag)
        if len(got) == count:
            channel.cancel()
            return got


def depth(channel, queue):
    return channel.queue_declare(queue, passive=True).method.message_count


def test_exchanges_and_queues_federate_both_ways(rabbit, name, uri, here):
    with channel_to(uri) as theirs, channel_to(here.uri) as ours:
        for channel in (theirs, ours):
            channel.exchange_declare("news", "topic", durable=True)
            for queue in ("q", "jobs"):
                channel.queue_declare(queue, durable=True)
            channel.queue_bind("q", "news", "a.*")
        here.federate("^(news|jobs)$", uri)
        rabbit.api.put(
            f"/api/parameters/federation-upstream/{name}/k", {"value": {"uri": here.uri}}
        )
        policy = {"pattern": "^(news|jobs)$", "definition": {"federation-upstream": "k"}}
        rabbit.api.put(f"/api/policies/{name}/p", policy)
        here.wait_for(state="running")
        eventually(lambda: here.keys_bound_to("news") == ["a.*", "a.*"], PATIENCE)
        for body, sender in ((b"1", theirs), (b"2", ours), (b"3", theirs), (b"4", ours)):
            sender.basic_publish("news", "a.b", body)
            for channel in (theirs, ours):
                assert [each[3] for each in receive(channel, "q", 1)] == [body]
        for sender, receiver in ((theirs, ours), (ours, theirs)):
            sender.basic_publish("", "jobs", b"job")
            assert receive(receiver, "jobs", 1)[0][3] == b"job"
        assert depth(theirs, "q") == depth(ours, "q") == 0


def test_a_move_keeps_every_message_as_it_was(rabbit, name, uri, make_broker):
    full = pika.BasicProperties(
        "text/plain",
        "utf-8",
        {"n": 1 << 40, "l": [1, "a"]},
        2,
        3,
        "c",
        "r",
        None,
        "m",
        7,
        "t",
        "guest",
    )
    with channel_to(uri) as theirs:
        theirs.queue_declare(
            "work", durable=True, arguments={"x-dead-letter-exchange": "amq.fanout"}
        )
        for queue in ("dead", "witness"):
            theirs.queue_declare(queue, durable=True, arguments=QUORUM)
            theirs.queue_bind(queue, "amq.fanout")
        theirs.queue_declare("log", durable=True, arguments={"x-queue-type": "stream"})
        theirs.queue_declare("fleeting", durable=True, auto_delete=True)
        theirs.queue_declare("", exclusive=True)
        for queue in ("work", "log", "fleeting"):
            theirs.queue_bind(queue, "amq.topic", "#")
        for number in range(50):
            theirs.basic_publish("amq.topic", f"key.{number}", str(number), full)
        for _ in range(20):
            theirs.basic_reject(theirs.basic_get("work")[0].delivery_tag, requeue=False)
        dead = receive(theirs, "witness", 20)
        ends = {"src-uri": f"amqp:///{name}", "dest-uri": f"amqp:///{name}"}
        shovel = ends | {"src-queue": "witness", "dest-queue": "other"}
        rabbit.api.put(f"/api/parameters/shovel/{name}/s", {"value": shovel})
        rabbit.api.put("/api/users/app", {"password": "old", "tags": "management"})

        broker = make_broker()
        cli, command = Cli(broker), f"migrate rabbitmq {rabbit.http_url}"
        plan = cli(f"{command} --plan")
        assert "limit of 20 deliveries" in plan and "server-named queues stay behind" in plan
        moved = cli(command)
        assert "Moved 150 messages, and left 0" in moved
        assert depth(theirs, "work") == depth(theirs, "fleeting") == 0
        theirs.basic_publish("", "log", "later")
        assert "Moved 1 message, and left 0" in cli(command)

    here = Site(broker, name)
    here.wait_for(name="s", state="running")
    published = [("amq.topic", f"key.{n}", vars(full), str(n).encode()) for n in range(50)]
    with channel_to(here.uri) as ours:
        assert receive(ours, "dead", 20) == dead
        assert receive(ours, "fleeting", 50) == published
        assert here.get("/api/queues/~/log")["messages"] == 51
    here.put("/api/users/app", {"password": "new", "tags": "management"})
    assert "Moved 30 messages" in cli(f"{command} --back")
    assert Api(rabbit.http_url, "app", "old", Tls(None, None, None)).get("/api/whoami")
    cli(command)
    with channel_to(here.uri) as ours:
        assert receive(ours, "work", 30) == published[20:]


def test_a_vhost_that_cannot_be_read_is_not_passed_over(rabbit, name, uri, make_broker):
    rabbit.api.put("/api/users/boss", {"password": "s3cr3t", "tags": "administrator"})
    with channel_to(uri) as theirs:
        theirs.queue_declare("q", durable=True)
        theirs.basic_publish("", "q", "kept")
    cli = Cli(make_broker())
    command = f"migrate rabbitmq {rabbit.http_url.replace('guest:guest', 'boss:s3cr3t')}"
    assert f"no permissions in some of RabbitMQ's vhosts: '{name}'" in cli(f"{command} --plan")
    told = cli.run(command, status=1).output
    assert "1 queue could not be emptied" in told and "s3cr3t" not in told
    assert "Moved 1 message," in cli(f"{command} --amqp {uri}")
    assert "as an administrator" in cli.fails(5, command.replace("s3cr3t", "wrong"))


def test_a_move_of_many_queues_resumes_after_it_was_killed(rabbit, name, uri, make_broker):
    with pika.BlockingConnection(pika.URLParameters(uri)) as connection:
        theirs = connection.channel()
        for number in range(100):
            theirs.queue_declare(f"q{number}", durable=True)
            theirs.basic_publish("", f"q{number}", bytes(3 << 20 if number < 5 else 1), PERSISTENT)
        for number in range(20_000):
            theirs.basic_publish("", "q0", str(number), PERSISTENT)
        eventually(lambda: depth(theirs, "q0") == 20_001, PATIENCE)
    broker = make_broker()
    here, command = Site(broker, name), ["migrate", "rabbitmq", rabbit.http_url]
    with subprocess.Popen([*KEEPWHILE, *command, "--url", broker.http_url]) as first:
        try:
            eventually(lambda: any(row["moved"] > 1 for row in here.get("/api/bridges")), PATIENCE)
        finally:
            first.kill()
    rows = Cli(broker).json("", *command)["queues"]
    assert [(row["left"], row["after"]) for row in rows] == [(0, 20_001)] + [(0, 1)] * 99
    assert here.bridges() == []


def publish_until(stop, uri, queue, confirmed):
    while not stop.is_set():
        with suppress(pika.exceptions.AMQPError), channel_to(uri) as channel:
            while not stop.wait(0.002):
                channel.basic_publish("", queue, str(len(confirmed)), PERSISTENT, mandatory=True)
                confirmed.append(str(len(confirmed)))
        stop.wait(0.2)


def test_nothing_is_lost_under_traffic_when_each_side_is_killed(rabbit, name, uri, make_broker):
    broker = make_broker(gateways=2, gateway_grace_seconds=0.3)
    with channel_to(uri) as theirs:
        for queue in ("in", "out"):
            theirs.queue_declare(queue, durable=True, arguments=QUORUM if queue == "out" else {})
    assert broker.http("PUT", "/api/vhosts/local").status == 201
    local = Site(broker, "local")
    local.declare("out")
    local.shovel("out", src_uri=local.local, src_queue="out", dest_uri=uri, dest_queue="out")
    command = [*KEEPWHILE, "migrate", "rabbitmq", rabbit.http_url]
    command += ["--url", broker.http_url, "--json"]
    stop, confirmed = threading.Event(), {"in": [], "out": []}
    publishers = [
        threading.Thread(target=publish_until, args=(stop, to, queue, confirmed[queue]))
        for queue, to in (("in", uri), ("out", local.uri))
    ]

    def traffic_flows():
        goals = {queue: len(sent) + 200 for queue, sent in confirmed.items()}
        eventually(lambda: all(len(confirmed[q]) > goals[q] for q in goals), PATIENCE)
        eventually(lambda: len(local.get("/api/bridges")) == 3, PATIENCE)
        eventually(lambda: all(row["moved"] for row in local.get("/api/bridges")), PATIENCE)

    following = subprocess.Popen([*command, "--follow"], stdout=subprocess.PIPE)
    try:
        for publisher in publishers:
            publisher.start()
        traffic_flows()
        broker.kill(local.bridges()[0]["gateway"])
        traffic_flows()
        rabbit.crash()
        traffic_flows()
        broker.kill()
        broker.start()
        traffic_flows()
        following.send_signal(signal.SIGINT)
        assert json.loads(following.communicate(timeout=PATIENCE)[0])["queues"]
        assert following.returncode == 0
    finally:
        following.kill()
        stop.set()
        for publisher in publishers:
            publisher.join()
    local.wait_for(state="running", lag=0, pending=0)
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    with channel_to(broker.amqp_url_for(name)) as ours:
        for queue, sent in confirmed.items():
            got = [each[3].decode() for each in receive(ours, queue, depth(ours, queue))]
            print(f"{queue}: {len(sent)} confirmed, {len(got) - len(set(got))} repeated")
            assert list(dict.fromkeys(got))[: len(sent)] == sent
