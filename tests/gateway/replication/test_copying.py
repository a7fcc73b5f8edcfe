"""Replication between two real brokers."""

import pika
import pytest

from keepwhile.actors.link import curve
from keepwhile.client import Code, Refused
from tests.gateway.replication.clusters import access_to, numbers
from tests.harness.support import eventually

pytestmark = pytest.mark.long


def channel_to(cluster):
    url = cluster.broker.amqp_url_for(cluster.vhost)
    return pika.BlockingConnection(pika.URLParameters(url)).channel()


def test_a_backlog_and_all_that_follows_arrive_in_order_and_stay_here_too(blue, green):
    blue.declare()
    bodies = [*numbers(0, 6000), bytes(3_000_000), *[bytes(200_000)] * 20]
    blue.client.publish_batch("q", bodies).check()
    blue.set_policy(replicate_to=["green"])
    for number, body in enumerate(numbers(6000, 6020)):
        blue.client.publish("q", body, persistent=number % 2 == 0).check()
        bodies.append(body)
    assert blue.caught_up()["copied"] == len(bodies)
    assert [message.body for message in green.take_all()] == bodies
    assert [message.body for message in blue.take_all()] == bodies
    eventually(lambda: blue.stats()["stored"] == 0)


def test_a_copy_keeps_its_route_properties_and_priority_and_the_queue_its_arguments(blue, green):
    arguments = {"x-max-priority": 5}
    here, there = channel_to(blue), channel_to(green)
    with here.connection, there.connection:
        here.confirm_delivery()
        here.queue_declare("q", durable=True, arguments=arguments)
        here.queue_bind("q", "amq.topic", "#")
        sent = [
            pika.BasicProperties(priority=priority, headers={"n": [1, "é"]}, message_id="m")
            for priority in (0, 5, 3)
        ]
        for properties in sent:
            here.basic_publish("amq.topic", "a.b", b"body", properties)
        blue.set_policy(replicate_to=["green"])
        blue.caught_up()
        assert there.queue_declare("q", durable=True, arguments=arguments).method.message_count == 3
        for expected in (sent[1], sent[2], sent[0]):
            method, properties, body = there.basic_get("q", auto_ack=True)
            assert (method.exchange, method.routing_key, body) == ("amq.topic", "a.b", b"body")
            assert properties == expected


def test_two_way_replication_does_not_loop(blue, green):
    blue.declare(replicate_to=["green"])
    green.declare(replicate_to=["blue"])
    for number in range(300):  # More gaps between sequences than deduplication keeps.
        blue.client.submit("q", [b"blue %d" % number])
        green.client.publish("q", b"green %d" % number).check()
    eventually(lambda: len(blue.bodies()) >= 600 and len(green.bodies()) >= 600)
    assert blue.caught_up()["copied"] == green.caught_up()["copied"] == 300
    for side in (blue, green):
        for origin in (b"blue", b"green"):
            from_there = [body for body in side.bodies() if body.startswith(origin)]
            assert from_there == [b"%b %d" % (origin, number) for number in range(300)]


def test_the_policy_starts_and_stops_it_and_nothing_is_missed_before_the_job_runs(blue, green):
    blue.broker.kill("scheduler")
    blue.declare()
    policy = f"/api/policies/{blue.vhost}/copy"
    definition = {"pattern": "^q$", "definition": {"replicate-to": ["green"]}}
    assert blue.broker.http("PUT", policy, definition).status == 201
    blue.client.publish_batch("q", numbers(0, 3)).check()
    assert len(blue.take_all()) == 3
    blue.call("POST", "/unload")
    blue.broker.start()
    blue.caught_up()
    assert green.bodies() == numbers(0, 3)

    blue.broker.http("DELETE", policy)
    eventually(lambda: blue.subscriptions() == ["default"])
    blue.client.publish_batch("q", numbers(3, 5)).check()
    assert blue.stats()["replication"] == []
    blue.client.get("q").ack()
    blue.client.sync()
    blue.set_policy(replicate_to=["green"])
    blue.caught_up()
    assert green.bodies() == [*numbers(0, 3), b"4"]


def test_a_queue_made_again_is_not_taken_for_its_predecessor(blue, green):
    for body in (b"first", b"second"):
        blue.declare(replicate_to=["green"])
        blue.client.publish("q", body).check()
        blue.caught_up()
        blue.call("DELETE")  # Without force: a replicator is no user.
    assert green.bodies() == [b"first", b"second"]


def test_a_remote_queue_that_is_deleted_is_made_again(blue, green):
    blue.declare(type="stream", replicate_to=["green"])
    blue.caught_up()
    green.call("DELETE")
    blue.client.publish("q", b"after").check()
    blue.caught_up()
    assert (green.stats()["type"], green.bodies()) == ("stream", [b"after"])


def test_order_is_kept_while_the_remote_queue_is_fenced_or_full(blue, green):
    green.declare("dead")
    dead_letters = {"dead_letter_exchange": "", "dead_letter_routing_key": "dead"}
    green.declare(max_length_bytes=1000, overflow="reject-publish-dlx", **dead_letters)
    green.call("POST", "/fence")
    blue.declare(replicate_to=["green"])
    bodies = [body.ljust(600 if at % 3 == 0 else 5) for at, body in enumerate(numbers(0, 12))]
    for body in bodies:
        blue.client.publish("q", body).check()
    blue.replicator(state="retrying", backlog=12)
    green.call("POST", "/unfence")
    blue.replicator(backlog=9, last_error="the remote queue 'q' exceeded maximum length")
    with green.client.consume("q") as consumer:
        assert [consumer.receive(15).body for _ in bodies] == bodies
    blue.caught_up()
    assert green.bodies("dead") == []


def test_it_follows_its_topic_through_a_fence_and_an_unload(blue, green):
    blue.declare(arguments={"x-single-active-consumer": True}, replicate_to=["green"])
    for number, steps in enumerate((["/fence", "/unfence"], ["/unload"], [])):
        blue.client.publish_batch("q", numbers(100 * number, 100 * number + 100)).check()
        for step in steps:
            blue.call("POST", step)
    blue.caught_up()
    assert green.bodies() == numbers(0, 300)


def test_a_replicator_is_neither_a_consumer_nor_a_backlog_of_the_users(blue, green):
    green.declare()
    green.call("POST", "/fence")
    blue.client.declare_queue("q", auto_delete=True)
    blue.set_policy(replicate_to=["green"], max_length=2, overflow="reject-publish")
    for body in numbers(0, 6):
        blue.client.publish("q", body).check()
        assert len(blue.take_all()) == 1
    blue.replicator(state="retrying", backlog=6)
    info = blue.client.inspect_queue("q")
    assert (info.messages, info.consumers, blue.client.purge("q")) == (0, 0, 0)
    assert blue.broker.http("GET", f"/api/consumers/{blue.vhost}").json == []
    green.call("POST", "/unfence")
    blue.caught_up()
    assert green.bodies() == numbers(0, 6)
    blue.client.consume("q").cancel()
    assert blue.broker.http("GET", f"/api/topics/{blue.vhost}/q").status == 404


def test_a_log_without_subscriptions_keeps_what_was_copied(blue, green):
    blue.declare(type="log", replicate_to=["green"])
    blue.client.publish_batch("q", numbers(0, 3)).check()
    blue.caught_up()
    assert blue.bodies() == green.bodies() == numbers(0, 3)


def test_a_copy_has_only_the_rest_of_its_time_to_live(blue, green):
    blue.declare("dead")
    dead_letters = {"dead_letter_exchange": "", "dead_letter_routing_key": "dead"}
    blue.declare(replicate_to=[later := f"{blue.vhost}-later"], **dead_letters)
    for ttl_ms in (50_000, 150_000, 300_000):
        blue.client.publish("q", str(ttl_ms), ttl_ms=ttl_ms).check()
    blue.replicator(state="waiting", backlog=3, last_error=f"cluster '{later}' is not defined")
    blue.broker.advance_clock(100)
    assert blue.bodies("dead") == [b"50000"]
    blue.broker.http("PUT", f"/api/clusters/{later}", access_to(green.broker))
    blue.caught_up()
    assert green.bodies() == [b"150000", b"300000"]
    green.broker.advance_clock(100)
    assert green.bodies() == [b"300000"]


def test_the_remote_queue_does_not_expire_while_it_is_replicated_to(blue, green):
    expires = {"x-expires": 300_000}
    blue.declare(arguments=expires, replicate_to=["green"])
    blue.client.publish("q", b"kept").check()
    blue.caught_up()
    used_ms = green.call("GET")["idle_since_ms"]
    green.broker.advance_clock(200)
    eventually(lambda: green.call("GET")["idle_since_ms"] >= used_ms + 200_000)
    green.broker.advance_clock(200)
    assert green.bodies() == [b"kept"]
    assert not green.client.declare_queue("q", arguments=expires).created


def test_users_cannot_touch_the_cursor_nor_ask_for_replication_with_an_argument(blue):
    blue.declare(replicate_to=["green"])
    for attempt in (
        lambda: blue.client.consume("q", subscription="replicator:green"),
        lambda: blue.client.get("q", subscription="replicator:green"),
        lambda: blue.client.subscribe("q", "replicator:red"),
        lambda: blue.client.declare_queue("other", arguments={"x-replicate-to": ["green"]}),
        lambda: blue.client.declare_queue("other", arguments={"x-migrate-to": "green"}),
    ):
        with pytest.raises(Refused) as refusal:
            attempt()
        assert refusal.value.code is Code.INVALID


def test_curve_and_a_login_that_is_corrected(blue, make_broker, tmp_path):
    ours, theirs = tmp_path / "blue.key", tmp_path / "secured.key"
    allowed, server_key = curve.create_key_file(ours), curve.create_key_file(theirs)
    secured = make_broker(curve_key_file=str(theirs), curve_allowed_keys=[allowed])
    secured.http("PUT", f"/api/vhosts/{blue.vhost}")
    access = access_to(secured, key_file=str(ours), server_key=server_key)
    path = f"/api/clusters/{blue.vhost}"
    assert blue.broker.http("PUT", path, access | {"password": "wrong"}).status == 201
    blue.declare(replicate_to=[blue.vhost])
    blue.client.publish("q", b"secret").check()
    assert "guest" in blue.replicator(state="retrying", backlog=1)["last_error"]
    blue.broker.http("PUT", path, access)
    blue.caught_up()
    assert secured.http("GET", f"/api/topics/{blue.vhost}/q/stats").json["stored"] == 1
    blue.call("DELETE")


@pytest.mark.parametrize(
    ("mistake", "reason"),
    [
        ({"key_file": "blue.key"}, "needs both"),
        ({"key_file": "blue.key", "server_key": "short"}, "40 characters"),
        ({"advertise": {"ampq": "green:5672"}}, "'ampq'"),
    ],
)
def test_a_mistake_in_a_cluster_is_refused(brokers, mistake, reason):
    blue, green = brokers
    answer = blue.http("PUT", "/api/clusters/mistaken", access_to(green) | mistake)
    assert (answer.status, reason in answer.json["reason"]) == (400, True)
