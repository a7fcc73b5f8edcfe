"""Shovels, and what all bridges share: who may make one, passwords, and outages."""

import json
from urllib.parse import quote

import pika
import pytest
import trustme

from tests.gateway.bridges.sites import Site
from tests.harness.amqp091 import connect_pika
from tests.harness.cli import Cli
from tests.harness.http import Api, names
from tests.harness.support import eventually, quick_hash, unique

EVERYTHING = {"configure": ".*", "write": ".*", "read": ".*"}


def test_messages_go_there_and_back_in_order_and_unchanged(here, there, channel):
    headers = {"small": 1, "large": 1 << 40, "nested": {"list": ["a", None]}, "raw": b"\xff"}
    sent = pika.BasicProperties("text/plain", headers=headers, delivery_mode=2, timestamp=7)
    channel.queue_declare("out", durable=True)
    channel.queue_declare("back", durable=True)
    bodies = [str(number).encode() for number in range(30)]
    for body in bodies:
        channel.basic_publish("", "out", body, sent)
    here.shovel("push", src_uri=here.local, src_queue="out", dest_uri=there.uri, dest_queue="far")
    here.shovel("pull", src_uri=there.uri, src_queue="far", dest_uri=here.local, dest_queue="back")
    here.wait_for(state="running", moved=30, pending=0, lag=0)
    got = [channel.basic_get("back", auto_ack=True) for _ in bodies]
    assert [body for _, _, body in got] == bodies
    assert vars(got[0][1]) == vars(sent)
    row = here.get("/api/shovels/vhost/~/push")
    assert (row["type"], row["forwarded"], row["dest_queue"]) == ("dynamic", 30, "far")


@pytest.mark.parametrize("pushes", [True, False])
def test_what_a_full_queue_refuses_stays_at_the_source(here, there, pushes):
    source, destination = (here, there) if pushes else (there, here)
    uris = (here.local, there.uri) if pushes else (there.uri, here.local)
    source.declare("q")
    destination.declare("q", max_length=2, overflow="reject-publish")
    source.publish("q", *"abcde")
    here.shovel("s", src_uri=uris[0], src_queue="q", dest_uri=uris[1], dest_queue="q")
    here.wait_for(state="retrying", moved=2)
    here.delete("/api/shovels/vhost/~/s")
    eventually(lambda: source.get("/api/queues/~/q")["messages_ready"] == 3)
    assert destination.bodies("q", 2) + source.bodies("q", 3) == list("abcde")


def test_failed_attempts_do_not_use_up_a_delivery_limit(here, there):
    here.declare("q", delivery_limit=0)
    here.publish("q", "kept")
    ends = {"src_uri": here.local, "src_queue": "q", "dest_uri": there.uri}
    here.shovel("s", **ends, dest_exchange="later", reconnect_delay=0.05)
    assert "NOT_FOUND" in here.wait_for(state="retrying")[0]["last_error"]
    there.put("/api/exchanges/~/later", {"type": "fanout"})
    here.wait_for(state="running", moved=1)


@pytest.mark.long
def test_a_message_that_cannot_pass_is_held_and_those_before_it_arrive(make_broker, there):
    here = Site(make_broker(message_bytes_max=1000), "/")
    there.declare("q", delivery_limit=0)
    there.publish("q", "small", "x" * 1001, "behind")
    here.shovel("s", src_uri=there.uri, src_queue="q", dest_uri=here.local, dest_queue="q")
    (row,) = here.wait_for(state="retrying", moved=1, pending=2)
    assert "message size 1001" in row["last_error"]
    eventually(lambda: here.bridges()[0]["last_error_ms"] > row["last_error_ms"])
    assert there.get("/api/queues/~/q")["messages_unacknowledged"] == 2
    assert here.bodies("q", 1) == ["small"]


def test_a_shovel_deletes_itself_after_its_count(here):
    here.declare("q")
    here.publish("q", *"abcde")
    ends = {"src_uri": here.local, "dest_uri": here.local, "src_queue": "q", "dest_queue": "r"}
    here.shovel("s", **ends, src_delete_after=3, dest_publish_properties={"app_id": "mover"})
    eventually(lambda: here.get("/api/parameters/shovel/~") == [])
    moved = [(each["payload"], each["properties"]["app_id"]) for each in here.collect("r", 3)]
    assert moved == [(body, "mover") for body in "abc"]
    here.shovel("s", **ends, src_delete_after="queue-length")
    eventually(lambda: here.get("/api/parameters/shovel/~") == [])
    assert here.bodies("r", 2) == ["d", "e"]


@pytest.mark.long
def test_a_shovel_goes_on_in_a_stream_where_its_connection_was_lost(here, there):
    there.declare("log", queue_type="stream")
    there.publish("log", "a", "b")
    ends = {"src_uri": there.uri, "dest_uri": here.local, "src_queue": "log", "dest_queue": "q"}
    here.shovel("s", **ends, src_consumer_args={"x-stream-offset": "first"})
    here.wait_for(moved=2)
    (connection,) = there.get("/api/vhosts/~/connections")
    there.delete(f"/api/connections/{quote(connection['name'])}")
    there.publish("log", "c")
    assert here.bodies("q", 3) == ["a", "b", "c"]


def test_two_shovels_between_exchanges_do_not_loop(here, there):
    topic = {"src_exchange": "amq.topic", "src_exchange_key": "#"}
    here.shovel("out", src_uri=here.local, dest_uri=there.uri, **topic)
    here.shovel("in", src_uri=there.uri, dest_uri=here.local, **topic)
    there.listen("seen", "amq.topic", "a.b")
    here.wait_for(state="running")
    here.publish("a.b", "once", exchange="amq.topic")
    eventually(lambda: [row["looped"] for row in here.bridges()] == [0, 1])
    assert there.bodies("seen", 1) == ["once"]
    here.delete("/api/parameters/shovel/~/out")
    eventually(lambda: here.get("/api/queues/~") == [])


def test_passwords_are_never_shown_and_survive_an_export_and_import(broker, here, there):
    user, password = unique("user"), "s3cr3t/word"
    there.put(f"/api/users/{user}", {"password_hash": quick_hash(password)})
    uri = there.uri.replace("guest:guest", f"{user}:s3cr3t%2Fword")
    here.shovel("s", src_uri=uri, src_queue="q", dest_uri=here.local, dest_queue="q")
    assert "refused" in here.wait_for(state="retrying")[0]["last_error"]
    for path in ("parameters", "parameters/shovel/~/s", "shovels", "bridges", "definitions"):
        text = here.call("GET", f"/api/{path}").text
        assert f"{user}@" in text and "s3cr3t" not in text
    here.post("/api/definitions/~", here.get("/api/definitions/~"))
    there.put(f"/api/permissions/~/{user}", EVERYTHING)
    here.delete("/api/shovels/vhost/~/s/restart")
    here.wait_for(state="running")
    assert "s3cr3t" not in broker.logs()


def test_only_a_policymaker_of_each_local_vhost_makes_a_shovel(broker, here, there):
    def put(tag, destination):
        name = unique(tag)
        here.put(f"/api/users/{name}", {"password_hash": quick_hash("p"), "tags": tag})
        here.put(f"/api/permissions/~/{name}", EVERYTHING)
        api = Api(broker, here.vhost, (name, "p"))
        value = {"src-uri": here.local, "src-queue": "a", "dest-uri": destination}
        status = api.status("PUT", "/api/parameters/shovel/~/s", {"value": value})
        return status, names(api.get("/api/parameters"))

    assert put("policymaker", here.local) == (201, ["s"])
    assert put("policymaker,monitoring", there.local)[0] == 401
    assert put("management", here.local) == (401, [])


@pytest.mark.parametrize(
    ("change", "told"),
    [
        ({"src-qeue": "a"}, "did you mean 'src-queue'?"),
        ({"ha-policy": "all"}, "'ha-policy' is not supported"),
        ({"src-exchange": "x"}, "either 'src-queue' or 'src-exchange'"),
        ({"dest-queue": "a"}, "to itself"),
        ({"src-uri": "amqp://u:s3cr3t/x@127.0.0.1"}, "'src-uri' should look like"),
        ({"src-uri": "amqp://u:1/s3cr3t@127.0.0.1"}, "'src-uri' should look like"),
        ({"src-uri": "amqp://u:1#s3cr3t@127.0.0.1"}, "'src-uri' should look like"),
        ({"src-uri": "amqps://127.0.0.1?password=s3cr3t"}, "option that is not supported"),
        ({"src-uri": "amqp://127.0.0.1:0"}, "the port 0"),
        ({"src-prefetch-count": -1}, "src-prefetch-count"),
        ({"dest-publish-properties": {"priority": 256}}, "cannot set 'priority'"),
        ({"dest-protocol": "amqp10"}, "AMQP 1.0 is not supported"),
    ],
)
def test_a_bad_value_is_refused_with_its_cause(here, change, told):
    value = {"src-uri": here.local, "src-queue": "a", "dest-uri": here.local, "dest-queue": "b"}
    answer = here.call("PUT", "/api/parameters/shovel/~/s", {"value": value | change})
    assert answer.status == 400 and told in answer.json["reason"] and "s3cr3t" not in answer.text
    assert here.bridges() == []


@pytest.mark.long
def test_a_shovel_over_tls_outlives_its_gateway_and_the_other_broker(make_broker, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    pem = tmp_path / "server.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    near = make_broker(gateways=2, gateway_grace_seconds=0.3)
    far = make_broker(amqps_port="free", tls_cert_file=str(pem), tls_key_file=str(pem))
    here, there = Site(near, "/"), Site(far, "/")
    ends = {"src_uri": here.local, "src_queue": "q", "dest_queue": "q", "reconnect_delay": 0.2}
    uri = f"amqps://guest:guest@127.0.0.1:{far.amqps_port}"
    here.declare("q")
    with connect_pika(near) as connection:
        channel = connection.channel()
        for number in range(500):
            channel.basic_publish("", "q", str(number), pika.BasicProperties(delivery_mode=2))
    here.shovel("s", dest_uri=uri, **ends)
    assert "certificate verify failed" in here.wait_for(state="retrying")[0]["last_error"]
    here.shovel("s", dest_uri=f"{uri}?cacertfile={tmp_path}/ca.pem", src_prefetch_count=2, **ends)
    (row,) = here.wait_for(state="running")
    near.kill(row["gateway"])
    assert here.wait_for(state="running")[0]["gateway"] != row["gateway"]
    far.kill()
    here.publish("q", "500")
    here.wait_for(state="retrying")
    far.start()
    here.wait_for(state="running", lag=0, pending=0)
    arrived = dict.fromkeys(there.bodies("q", there.get("/api/queues/~/q")["messages"]))
    assert list(arrived) == [str(number) for number in range(501)]


@pytest.mark.long
def test_an_alarm_holds_a_shovel_up(make_broker, there):
    here = Site(make_broker(memory_alarm_bytes=1), "/")
    eventually(lambda: here.status("GET", "/api/health/checks/alarms") == 503)
    there.declare("q")
    there.publish("q", "waits")
    here.shovel("s", src_uri=there.uri, src_queue="q", dest_uri=here.local, dest_queue="q")
    (row,) = here.wait_for(state="retrying", moved=0, pending=1)
    assert "low on memory" in row["last_error"]


def test_the_command_line_sets_lists_and_deletes_one(broker, here):
    cli = Cli(broker, here.vhost)
    value = {"src-uri": here.local, "src-queue": "a", "dest-uri": here.local, "dest-queue": "b"}
    assert "created" in cli("bridges set shovel s -", stdin=json.dumps(value))
    assert f"queue 'a' in vhost '{here.vhost}'" in cli("bridges")
    cli("bridges delete shovel s")
    assert cli.json("bridges list") == []
