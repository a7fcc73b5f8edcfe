"""What a client is told when a queue, or a permission, is in the way."""

import pytest

from tests.harness.mqtt import PUBACK, PUBREC, Will, payloads
from tests.harness.support import eventually, unique


def put(broker, path, body):
    answer = broker.http("PUT", path, body)
    assert answer.status < 300, answer


@pytest.fixture
def full_queue(broker, topic):
    """Makes queues that take one message on `topic`, and refuse more."""
    names = []

    def make():
        name = unique("full")
        arguments = {"x-max-length": 1, "x-overflow": "reject-publish"}
        put(broker, f"/api/queues/%2F/{name}", {"durable": True, "arguments": arguments})
        bound = broker.http(
            "POST", f"/api/bindings/%2F/e/amq.topic/q/{name}", {"routing_key": topic}
        )
        assert bound.status == 201, bound
        names.append(name)
        return name

    yield make
    for name in names:
        broker.http("DELETE", f"/api/queues/%2F/{name}")


@pytest.mark.parametrize("qos", [1, 2])
def test_a_rejection_names_each_queue_and_its_reason(broker, connect, topic, full_queue, qos):
    client = connect()
    assert client.publish(topic, qos=qos).reason == 0x10
    queue = full_queue()
    assert client.publish(topic, qos=qos).reason == 0
    answer = client.publish(topic, qos=qos)
    assert answer.reason == 0x97
    assert answer.properties == {
        "ReasonString": f"queue '{queue}' exceeded maximum length",
        "UserProperty": [("queue", queue), ("reason", "maxlen")],
    }
    fenced = full_queue()
    broker.fence(fenced)
    pairs = client.publish(topic, qos=qos).properties["UserProperty"]
    named = {pairs[at][1]: pairs[at + 1][1] for at in (0, 2)}
    assert named == {queue: "maxlen", fenced: "unavailable"}
    broker.http("DELETE", f"/api/queues/%2F/{queue}")
    assert client.publish(topic, qos=qos).reason == 0x83


def test_a_rejection_says_no_more_than_the_client_allows(connect, topic, full_queue):
    queue = full_queue()
    connect().publish(topic)
    discreet = connect(RequestProblemInformation=0).publish(topic)
    assert (discreet.reason, discreet.properties) == (0x97, {})
    brief = connect(MaximumPacketSize=60).publish(topic)
    assert brief.properties == {"UserProperty": [("queue", queue), ("reason", "maxlen")]}
    tiny = connect(MaximumPacketSize=16).publish(topic)
    assert (tiny.reason, tiny.properties) == (0x97, {})


def test_mqtt_3_is_closed_without_an_acknowledgement(broker, connect, topic, full_queue):
    queue, client = full_queue(), connect(version=4)
    client.send(client.publish_packet(topic, b"fits", 1) + client.publish_packet(topic, b"no", 1))
    assert [(word.kind, word.id) for word in client.last_words()] == [(PUBACK, 1)]
    eventually(lambda: f"queue '{queue}' exceeded maximum length (maxlen)" in broker.logs())


def test_a_refused_qos_2_message_is_new_when_sent_again(broker, connect, topic, full_queue):
    queue, client = full_queue(), connect.lasting(topic, 4)
    client.publish(topic)
    client.send(client.publish_packet(topic, b"again", 2, id=5))
    assert client.last_words() == []
    broker.http("DELETE", f"/api/queues/%2F/{queue}")
    subscriber, client = connect(), connect.lasting(topic, 4)
    subscriber.subscribe(topic)
    client.send(client.publish_packet(topic, b"again", 2, id=5, dup=True))
    client.expect(PUBREC)
    assert subscriber.receive().payload == b"again"


def test_an_absent_subscriber_loses_its_oldest_and_fails_nobody(broker, connect, vhost, topic):
    login = {"user": f"{vhost}:guest", "password": "guest"}
    policy = {"pattern": "^mqtt-session-", "definition": {"max-length": 2}}
    put(broker, f"/api/policies/{vhost}/small", policy)
    subscriber, publisher = connect.lasting("away", **login), connect(**login)
    subscriber.subscribe(topic)
    subscriber.disconnect()
    assert [publisher.publish(topic, body).reason for body in (b"1", b"2", b"end")] == [0, 0, 0]
    assert payloads(connect.lasting("away", **login).receive_until(b"end")) == [b"2"]
    (event,) = eventually(lambda: broker.http("GET", f"/api/why?vhost={vhost}").json)
    assert (event["name"], event["fate"], event["count"]) == ("mqtt-session-away", "overflowed", 1)


def test_deleting_a_sessions_queue_sends_its_client_away(broker, connect, client_id):
    client = connect.lasting(client_id)
    broker.http("DELETE", f"/api/queues/%2F/mqtt-session-{client_id}")
    assert [word.reason for word in client.last_words()] == [0x98]


@pytest.fixture
def user(broker, vhost):
    name = unique("user")
    put(broker, f"/api/users/{name}", {"password": "secret", "tags": ""})
    everything = dict.fromkeys(("configure", "write", "read"), ".*")
    put(broker, f"/api/permissions/{vhost}/{name}", everything)
    yield name
    broker.http("DELETE", f"/api/users/{name}")


def allow_topics(broker, vhost, user, pattern):
    rule = {"exchange": "amq.topic", "write": pattern, "read": pattern}
    put(broker, f"/api/topic-permissions/{vhost}/{user}", rule)


def test_topic_permissions_guard_publishes_filters_and_wills(broker, connect, vhost, user):
    allow_topics(broker, vhost, user, r"^{client_id}\.")
    login = {"user": f"{vhost}:{user}", "password": "secret"}
    client = connect("lamp", **login)
    assert client.subscribe("lamp/#", "door/#", "#", "$share/g/#") == [1, 0x87, 0x87, 0x87]
    assert client.publish("door/state", retain=True).reason == 0x87
    connect("lamp", will=Will("door/state"), reason=0x87, **login)
    assert client.publish("lamp/state").reason == 0
    old = connect("old", 4, **login)
    assert old.subscribe("door/#") == [0x80]
    old.publish("door/state", qos=0)
    assert old.last_words() == []
    guest = connect(user=f"{vhost}:guest", password="guest")
    guest.subscribe("door/#")
    guest.publish("door/end", b"end")
    assert guest.receive_until(b"end") == []


def test_a_revoked_topic_reaches_no_subscriber_live_or_retained(broker, connect, vhost, user):
    login = {"user": f"{vhost}:{user}", "password": "secret"}
    guest, live = connect(user=f"{vhost}:guest", password="guest"), connect(**login)
    live.subscribe("home/#")
    allow_topics(broker, vhost, user, r"^home\.(?!safe)")
    guest.publish("home/safe", b"secret", retain=True)
    late = connect(**login)
    late.subscribe("home/#")
    guest.publish("home/door", b"end")
    assert live.receive_until(b"end") == late.receive_until(b"end") == []


def test_revoking_the_exchange_reaches_present_and_absent_subscribers(broker, connect, vhost, user):
    login = {"user": f"{vhost}:{user}", "password": "secret"}
    present, absent = connect(**login), connect.lasting("absent", **login)
    for client in (present, absent):
        client.subscribe("home/#")
    absent.disconnect()
    rights = {"configure": ".*", "write": ".*", "read": "^mqtt-"}
    put(broker, f"/api/permissions/{vhost}/{user}", rights)
    assert [word.reason for word in present.last_words()] == [0x87]
    connect(**login).publish("home/safe", b"secret")
    absent = connect.lasting("absent", **login)
    why = f"/api/why?vhost={vhost}&queue=mqtt-session-absent"
    (event,) = eventually(lambda: broker.http("GET", why).json)
    assert event["fate"] == "dropped"
    assert absent.unsent() == []


def test_a_user_who_may_only_write_can_publish_but_take_no_session(broker, connect, vhost, user):
    rights = {"configure": "", "write": "^amq.topic$", "read": ""}
    put(broker, f"/api/permissions/{vhost}/{user}", rights)
    login = {"user": f"{vhost}:{user}", "password": "secret"}
    owner = connect.lasting("owner", user=f"{vhost}:guest", password="guest")
    owner.subscribe("readings")
    sensor = connect(**login)
    assert sensor.subscribe("readings") == [0x87]
    connect("owner", reason=0x87, **login)
    sensor.publish("readings", b"21")
    assert owner.receive().payload == b"21"


@pytest.mark.parametrize("revoked", ["topic", "exchange", "vhost", "user", "only read"])
def test_a_will_goes_with_the_right_to_publish_it(broker, connect, vhost, user, revoked):
    admin = {"user": f"{vhost}:guest", "password": "guest"}
    watcher = connect(**admin)
    watcher.subscribe("#")
    will = Will("door/open", retain=True)
    device = connect("device", will=will, user=f"{vhost}:{user}", password="secret")
    permissions = f"/api/permissions/{vhost}/{user}"
    if revoked == "topic":
        allow_topics(broker, vhost, user, "^other$")
    elif revoked in ("exchange", "only read"):
        lost = "write" if revoked == "exchange" else "read"
        put(broker, permissions, dict.fromkeys(("configure", "write", "read"), ".*") | {lost: ""})
    else:
        broker.http("DELETE", permissions if revoked == "vhost" else f"/api/users/{user}")
    successor = connect("device", **admin)  # By its CONNACK, the will has had its turn.
    device.last_words()
    successor.subscribe("door/#")
    successor.publish("door/end", b"end")
    for client in (watcher, successor):
        assert len(client.receive_until(b"end")) == (revoked == "only read")


@pytest.mark.parametrize("write", ["", ".*"])
def test_a_user_without_a_session_takes_over_only_their_own(broker, connect, vhost, user, write):
    permissions = f"/api/permissions/{vhost}/{user}"
    put(broker, permissions, {"configure": "", "write": write, "read": ""})
    theirs = connect("sensor", user=f"{vhost}:guest", password="guest")
    first, second = (connect("sensor", user=f"{vhost}:{user}", password="secret") for _ in "12")
    assert first.last_words()[-1].reason == 0x8E
    assert theirs.publish("still/here").reason == 0x10

    put(broker, permissions, dict.fromkeys(("configure", "write", "read"), ".*"))
    assert second.subscribe("a") == [1]
    assert theirs.last_words()[-1].reason == 0x8E


def test_the_manuals_permissions_keep_a_device_to_itself(broker, connect, vhost, user):
    session = f"^mqtt-session-{user}$"
    either = f"{session}|^amq\\.topic$"
    rights = {"configure": session, "write": either, "read": either}
    put(broker, f"/api/permissions/{vhost}/{user}", rights)
    allow_topics(broker, vhost, user, r"^devices\.{username}\.")
    login = {"user": f"{vhost}:{user}", "password": "secret"}
    other = connect("other", user=f"{vhost}:guest", password="guest")
    device = connect.lasting(user, will=Will(f"devices/{user}/gone"), **login)
    assert device.subscribe(f"devices/{user}/#", "devices/other/#") == [1, 0x87]
    assert [device.publish(f"devices/{name}/a").reason for name in (user, "other")] == [0, 0x87]
    assert connect("other", **login).subscribe(f"devices/{user}/#") == [0x87]
    assert other.unsent() == []
