"""From PUBLISH to PUBLISH: matching, QoS, properties, options and flow control."""

import pytest

from tests.harness.mqtt import (
    NO_LOCAL,
    PUBACK,
    PUBCOMP,
    PUBLISH,
    PUBREC,
    PUBREL,
    RETAINED_NEVER,
    packet,
    payloads,
    string,
)
from tests.harness.support import eventually


@pytest.mark.parametrize(("sender", "receiver"), [(3, 5), (5, 4), (4, 3), (5, 5)])
def test_a_message_arrives_at_the_lower_of_two_qos(connect, topic, sender, receiver):
    publisher, subscriber = connect(version=sender), connect(version=receiver)
    for granted in range(3):
        assert subscriber.subscribe(topic, options=granted) == [granted]
        for qos in range(3):
            publisher.publish(topic, b"%d" % qos, qos, ContentType="text/plain")
            message = subscriber.receive()
            assert (message.topic, message.payload) == (topic, b"%d" % qos)
            assert (message.qos, message.dup, message.retain) == (min(qos, granted), False, False)


NAMES = ["a", "a/", "/a", "a/b", "a.b", "a//b", "a/b/c", "a/*", "A", "ä ü/😀", "$app/a", "l" * 999]
MATCHES = {
    "#": [name for name in NAMES if name != "$app/a"],
    "+": ["a", "a.b", "A", "l" * 999],
    "+/+": ["a/", "/a", "a/b", "a/*", "ä ü/😀"],
    "a/#": ["a", "a/", "a/b", "a//b", "a/b/c", "a/*"],
    "a/+/b": ["a//b"],
    "a/b": ["a/b"],
    "a.b": ["a.b"],
    "a/*": ["a/*"],
    "+/a": ["/a"],
    "$app/#": ["$app/a"],
    "l" * 999: ["l" * 999],
}


def test_live_and_retained_messages_match_by_mqtt_rules(connect, vhost):
    def subscriber(topic_filter):
        client = connect(user=f"{vhost}:guest", password="guest")
        client.subscribe(topic_filter, "$end")
        return client

    live = {topic_filter: subscriber(topic_filter) for topic_filter in MATCHES}
    publisher = connect(user=f"{vhost}:guest", password="guest")
    for name in NAMES:
        publisher.publish(name, retain=True)
    late = {topic_filter: subscriber(topic_filter) for topic_filter in MATCHES}
    publisher.publish("$end", b"end")
    for topic_filter, names in MATCHES.items():
        assert [each.topic for each in live[topic_filter].receive_until(b"end")] == names
        assert [each.topic for each in late[topic_filter].receive_until(b"end")] == sorted(names)


BAD_FILTERS = ["", "a#", "#/a", "a/+b", "$share/g", "$share//a", "$share/+/a", "/" * 256]


def test_a_bad_filter_fails_alone_in_mqtt_5_and_closes_in_mqtt_3(connect, topic):
    assert connect().subscribe(*BAD_FILTERS, topic) == [0x8F] * len(BAD_FILTERS) + [1]
    old = connect(version=4)
    old.send(packet(0x82, b"\0\x01" + string("a#") + b"\0"))
    assert old.last_words() == []


def test_unsubscribing_stops_messages_and_says_what_existed(connect, topic):
    client = connect()
    client.subscribe(f"{topic}/+", f"{topic}/end")
    assert client.unsubscribe(f"{topic}/+", f"{topic}/#", "a#") == [0, 0x11, 0x8F]
    assert client.publish(f"{topic}/a").reason == 0x10
    client.publish(f"{topic}/end", b"end")
    assert client.receive_until(b"end") == []
    assert connect(version=4).unsubscribe(topic) == []


def test_properties_arrive_unaltered_and_in_order(connect, topic):
    given = {
        "PayloadFormatIndicator": 1,
        "ContentType": "application/json",
        "ResponseTopic": "reply/a.b",
        "CorrelationData": b"\0\xff",
        "UserProperty": [("b", "1"), ("a", "2"), ("b", "3"), ("CC", "")],
    }
    client = connect()
    client.subscribe(topic)
    client.publish(topic, **given)
    assert client.receive().properties == given


def test_a_topic_alias_stands_for_its_latest_name_and_is_not_passed_on(connect, topic):
    client = connect()
    client.subscribe(f"{topic}/+")
    for name in (f"{topic}/a", "", f"{topic}/b", ""):
        client.publish(name, TopicAlias=client.connack.properties["TopicAliasMaximum"])
    received = [client.receive() for _ in range(4)]
    assert [message.topic[-1] for message in received] == list("aabb")
    assert all(message.properties == {} for message in received)


def test_overlapping_subscriptions_get_one_copy_with_all_identifiers(connect, topic):
    client = connect()
    client.subscribe(f"{topic}/#", options=0, SubscriptionIdentifier=7)
    client.subscribe(f"{topic}/a", options=2, SubscriptionIdentifier=268_435_455)
    client.publish(f"{topic}/a", qos=2)
    client.publish(f"{topic}/b", qos=2)
    client.subscribe(f"{topic}/#", options=1)
    client.publish(f"{topic}/b", qos=2)
    received = [client.receive() for _ in range(3)]
    assert [(each.qos, each.properties.get("SubscriptionIdentifier")) for each in received] == [
        (2, [7, 268_435_455]),
        (0, [7]),
        (1, None),
    ]


def test_no_local_leaves_out_only_a_clients_own_messages(connect, topic):
    client, other = connect(), connect()
    client.subscribe(f"{topic}/#", options=1 | NO_LOCAL)
    client.subscribe(f"{topic}/echo", options=0)
    other.subscribe(f"{topic}/a")
    client.publish(f"{topic}/a", b"own")
    client.publish(f"{topic}/echo", b"echo")
    other.publish(f"{topic}/a", b"end")
    assert [(each.payload, each.qos) for each in client.receive_until(b"end")] == [(b"echo", 0)]
    assert payloads(other.receive_until(b"end")) == [b"own"]


def test_a_bridge_does_not_get_its_own_messages_back(connect, topic):
    bridge = connect(version=0x84)
    bridge.subscribe(topic)
    bridge.publish(topic, b"own")
    connect().publish(topic, b"other", retain=True)
    message = bridge.receive()
    assert (message.payload, message.retain) == (b"other", True)


def test_a_repeated_qos_2_publish_is_delivered_once(connect, topic):
    client, subscriber = connect(), connect()
    subscriber.subscribe(topic, options=2)
    first = client.publish_packet(topic, b"once", 2, id=9)
    client.send(first * 2 + client.publish_packet(topic, b"once", 2, id=9, dup=True))
    assert [client.expect(PUBREC).id for _ in range(3)] == [9, 9, 9]
    client.ack(PUBREL, 9)
    client.ack(PUBREL, 9)
    assert [client.expect(PUBCOMP).reason for _ in range(2)] == [0, 0x92]
    client.publish(topic, b"end", 2, id=9)
    assert payloads(subscriber.receive_until(b"end")) == [b"once"]


def test_receive_maximum_bounds_what_is_in_flight(connect, topic):
    subscriber, publisher = connect(ReceiveMaximum=2), connect()
    subscriber.subscribe(topic, options=2)
    for number, qos in enumerate([1, 2, 1, 2, 1]):
        publisher.publish(topic, b"%d" % number, qos)
    first, second = subscriber.expect(PUBLISH), subscriber.expect(PUBLISH)
    subscriber.ack(PUBREC, second.id)
    subscriber.expect(PUBREL)
    assert subscriber.unsent() == []
    subscriber.ack(PUBCOMP, second.id)
    assert subscriber.expect(PUBLISH).payload == b"2"
    assert subscriber.unsent() == []
    subscriber.ack(PUBACK, first.id, b"\x80")
    refused = subscriber.expect(PUBLISH)
    subscriber.ack(PUBREC, refused.id, b"\x80")
    last = subscriber.read()
    assert (refused.payload, last.payload) == (b"3", b"4")


def test_a_message_over_the_maximum_packet_size_is_skipped(broker, connect, topic, client_id):
    limit = 100
    fitting = b"f" * (limit - len(topic) - 7)
    subscriber, publisher = connect(client_id, MaximumPacketSize=limit), connect()
    subscriber.subscribe(topic)
    publisher.publish(topic, fitting + b"!")
    publisher.publish(topic, fitting)
    message = subscriber.receive()
    assert (message.payload, message.size) == (fitting, limit)
    (event,) = eventually(
        lambda: broker.http("GET", f"/api/why?queue=mqtt-session-{client_id}").json
    )
    assert (event["fate"], event["count"]) == ("dropped", 1)
    assert "maximum packet size" in event["detail"]


@pytest.mark.parametrize("qos", [0, 1])
def test_a_long_mixed_run_keeps_its_order_past_the_last_packet_id(connect, topic, qos):
    subscriber, publisher = connect(version=4), connect(version=4)
    subscriber.subscribe(f"{topic}/+")
    sent = [(f"{topic}/{n // 500 % 3 and n % 7}", b"%d" % n) for n in range(34_000 if qos else 900)]
    publisher.send(b"".join(publisher.publish_packet(*each, qos) for each in sent))
    received, acks = [], []
    for _ in sent:
        message = subscriber.read()
        received.append((message.topic, message.payload))
        acks += [packet(0x40, message.id.to_bytes(2))] * qos
        if len(acks) == 700:
            subscriber.send(b"".join(acks if len(received) % 1400 else reversed(acks)))
            acks = []
    assert received == sent


def test_a_large_message_arrives_whole(connect, topic):
    body = bytes(range(256)) * 20_000
    client = connect()
    client.subscribe(topic)
    client.publish(topic, body)
    assert client.receive().payload == body


def test_a_session_has_a_bounded_number_of_subscriptions(connect, topic):
    codes = connect().subscribe(
        *(f"{topic}/{number}" for number in range(10_001)), options=RETAINED_NEVER
    )
    assert codes == [0] * 10_000 + [0x97]


def test_a_packet_of_many_filters_is_answered_filter_by_filter(connect, topic):
    client = connect()
    filters = [f"{topic}/{number}" if number % 2 else "a#" for number in range(250)]
    assert client.subscribe(*filters) == [0x8F, 1] * 125
    assert client.unsubscribe(*filters, *filters) == [0x8F, 0] * 125 + [0x8F, 0x11] * 125
