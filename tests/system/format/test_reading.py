"""Opens a copy of each fixture, and reads everything in it through clients."""

from contextlib import closing

import pytest

from keepwhile.testing import Broker
from tests.harness.amqp091 import connect_pika
from tests.harness.mqtt import CONNACK, PUBCOMP, PUBLISH, PUBREC, PUBREL, Raw, connect_packet
from tests.harness.steps import connect, take, topic
from tests.harness.support import eventually
from tests.system.format import (
    DAY_SECONDS,
    LARGE_BODY,
    LONG_NAME,
    MADE_SECONDS,
    postgres_copy,
    set_clock,
    sqlite_copy,
)


@pytest.fixture(scope="module", params=[1, 2])
def version(request):
    return request.param


@pytest.fixture(
    scope="module", params=["sqlite", pytest.param("postgresql", marks=pytest.mark.long)]
)
def open_copy(request, version, tmp_path_factory):
    def open_copy():
        if request.param == "sqlite":
            return Broker(data_dir=sqlite_copy(version, tmp_path_factory.mktemp("format") / "data"))
        empty = request.getfixturevalue("postgres").create_database()
        return Broker(storage=postgres_copy(version, empty))

    return open_copy


@pytest.fixture(scope="module")
def opened(open_copy):
    with open_copy() as broker:
        yield broker


@pytest.fixture
def client(opened):
    with connect(opened) as connected:
        yield connected


def resume(broker, client_id, present=True):
    raw = Raw(broker.mqtt_port)
    raw.send(connect_packet(client_id, clean=False, SessionExpiryInterval=0xFFFFFFFF))
    assert raw.expect(CONNACK).present == present
    return closing(raw)


def texts(messages):
    return [message.text for message in messages]


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("vhosts/shop", {"description": "The shop", "tags": ["live"]}),
        ("permissions/shop/ann", {"configure": "", "write": ".*", "read": "^reports"}),
        ("policies/%2F/limit", {"pattern": "^limited", "priority": 3, "apply-to": "queues"}),
        ("global-parameters/colour", {"value": {"name": "teal"}}),
        ("exchanges/%2F/by-header", {"type": "headers", "auto_delete": True}),
        (
            "topics/%2F/limited/policy?applied=true",
            {"max-length": 5, "delivery-limit": 7, "lagging-messages": 123},
        ),
    ],
)
def test_definitions(opened, path, expected):
    found = opened.http("GET", f"/api/{path}").json
    assert {name: found.get(name) for name in expected} == expected


def test_users_and_flags(opened):
    assert opened.http("GET", "/api/whoami", auth=("ann", "secret")).json["tags"] == ["monitoring"]
    assert opened.http("GET", "/api/whoami", auth=("ann", "wrong")).status == 401
    (limit,) = opened.http("GET", "/api/topic-permissions/shop/ann").json
    assert (limit["exchange"], limit["write"]) == ("amq.topic", "^ann")
    flags = {each["name"]: each["state"] for each in opened.http("GET", "/api/feature-flags").json}
    assert flags["tie_binding_to_dest_with_keep_while_cond"] == "enabled"


def test_bindings_and_delivery_counts(client):
    assert client.publish("onward", "small", exchange="amq.direct", headers={"size": 3}).unroutable
    client.publish("onward", "routed", exchange="amq.direct", headers={"size": 4}).check()
    found = [(each.text, each.delivery_count) for each in client.get_many("limited", 9)]
    assert found == [("returned twice", 2), ("routed", 0)]


def test_every_encoding(client):
    messages = client.get_many("encodings", 9)
    assert texts(messages) == ["Amqp091", "Amqp10", "Mqtt", "Stomp", "ZeroMq"]
    for message in messages:
        assert (message.exchange, message.routing_key) == ("amq.topic", f"encoded.{message.text}")
        found = message.properties
        assert (found.headers["h"], found.content_type) == ("é", "text/plain")
        assert found.correlation_id in ("c", b"c")
        assert 0 <= message.time_ms / 1000 - MADE_SECONDS < 600


def test_queues(client):
    assert texts(client.get_many("priorities", 9)) == ["9", "4", "0"]
    holes = [(each.text, each.redelivered) for each in client.get_many("holes", 9)]
    assert holes == [("b", True), ("d", True), ("e", False)]
    assert not client.get("spilled").persistent
    assert take(client, "left", 2) == [LARGE_BODY, LARGE_BODY[::-1]]
    client.delete_queue("left")
    assert take(client, "right", 1) == [LARGE_BODY]


def test_dead_letters(opened, client):
    with connect_pika(opened) as connection:
        _, properties, body = connection.channel().basic_get("dead")
    (death,) = properties.headers["x-death"]
    assert (body, death["queue"], death["reason"]) == (b"from dying", "dying", "rejected")
    assert "for the fixture" in topic(opened, "fenced")["cause"]
    opened.unfence("fenced")
    assert take(client, "fenced", 1) == [b"from dying-slowly"]


def test_deduplication(client):
    again = client.publish_batch("once", ["0", "1", "new"], producer="meter", sequence=0)
    assert [each.duplicate for each in again] == [True, True, False]
    assert texts(client.get_many("once", 9)) == ["in the snapshot", "in the journal", "new"]


def test_subscriptions_and_compaction(opened, client):
    def ready(subscription):
        return texts(client.peek("prices", subscription=subscription))

    assert (ready("behind"), ready("ahead"), ready("latest")) == (list("123"), ["3"], ["2", "3"])
    client.publish("prices", "4", key="jam").check()
    assert opened.http("POST", "/api/topics/%2F/prices/compact").status < 300
    assert ready("latest") == ["3", "4"]
    assert texts(client.peek("events", start="first")) == ["first", "second"]


@pytest.mark.parametrize("version", [2], indirect=True)
def test_what_format_2_added(opened, client):
    early, late = client.get_many("joined", 9)
    assert (early.text, late.text, late.time_ms - early.time_ms >= 10_000) == (
        "early",
        "late",
        True,
    )
    assert texts(client.get_many("carried", 9)) == ["carried"]
    *returned, last = client.get_many("gaps", 999)
    assert texts(returned) == [str(number) for number in range(3, 200, 2)]
    assert {each.delivery_count for each in returned} == {1}
    assert (last.text, last.redelivered) == ("journaled", False)
    with resume(opened, "receiver-of-large", present=False) as reader:
        reader.subscribe("large")
        assert reader.receive().payload == LARGE_BODY


def test_what_belonged_to_the_last_run_is_gone(opened):
    for name in ("exclusive", "not-durable", "auto-delete"):
        assert opened.http("GET", f"/api/topics/%2F/{name}").status == 404


def test_an_mqtt_session_with_its_messages_and_a_will(opened):
    with resume(opened, "sleeper") as sleeper:
        got = {each.topic: each for each in (sleeper.receive() for _ in range(3))}
    bodies = {name: each.payload for name, each in got.items()}
    assert bodies == {"news/today": b"queued", "jobs": b"shared", "wills/present": b"crashed"}
    properties = got["news/today"].properties
    assert (properties["ContentType"], properties["SubscriptionIdentifier"]) == ("text/plain", [7])


def test_retained_messages(opened):
    with resume(opened, "present") as reader:
        reader.subscribe("kept/#")
        short = reader.receive()
        assert (short.payload, short.properties["UserProperty"]) == (b"retained", [("unit", "C")])
        for name, payload in ((LONG_NAME, b"long"), ("wills/present", b"crashed")):
            reader.subscribe(name)
            message = reader.receive()
            assert (message.topic, message.payload, message.retain) == (name, payload, True)


def test_unfinished_exchanges_of_packets_go_on(opened):
    with resume(opened, "sender") as sender, resume(opened, "receiver") as receiver:
        receiver.ack(PUBCOMP, receiver.expect(PUBREL).id)
        unanswered = receiver.expect(PUBLISH)
        assert (unanswered.payload, unanswered.dup) == (b"retained", True)
        sender.send(sender.publish_packet("exact", b"once", qos=2, id=41, dup=True))
        sender.expect(PUBREC)
        sender.ack(PUBREL, 41)
        assert sender.expect(PUBCOMP).reason == 0
        sender.publish("exact", b"end")
        assert receiver.receive_until(b"end") == []


def test_what_falls_due_a_day_after_it_was_made(open_copy):
    with open_copy() as broker, connect(broker) as client:
        assert texts(client.peek("deadlines")) == ["lasting", "fleeting"]
        assert client.get("reminders") is None
        set_clock(broker, MADE_SECONDS + 2 * DAY_SECONDS)
        eventually(lambda: topic(broker, "deadlines")["messages"] == 1)
        assert take(client, "reminders", 1) == [b"tomorrow"]
        assert client.peek("mqtt-session-sleeper")[-1].text == "overdue"
