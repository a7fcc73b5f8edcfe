from tests.harness.mqtt import (
    PUBLISH,
    RETAIN_AS_PUBLISHED,
    RETAINED_IF_NEW,
    RETAINED_NEVER,
    payloads,
)


def retained_for(client, topic, topic_filter=None, **options):
    client.subscribe(topic_filter or topic, **options)
    client.subscribe(f"end/{topic}")
    client.publish(f"end/{topic}", b"end")
    return client.receive_until(b"end")


def test_the_latest_retained_message_goes_to_each_new_subscription(connect, topic):
    publisher = connect()
    publisher.publish(topic, b"old", retain=True)
    publisher.publish(topic, b"new", 2, retain=True, ContentType="text/plain")
    publisher.publish(topic, b"not retained")
    publisher.publish(f"{topic}/below", retain=True)
    for granted in range(3):
        (message,) = retained_for(connect(), topic, options=granted, SubscriptionIdentifier=4)
        assert (message.payload, message.retain, message.qos) == (b"new", True, granted)
        assert message.properties == {"ContentType": "text/plain", "SubscriptionIdentifier": [4]}


def test_an_empty_message_is_delivered_and_removes_the_retained_one(connect, topic):
    client = connect(version=4)
    client.subscribe(topic)
    client.publish(topic, b"state", qos=0, retain=True)
    client.publish(topic, b"", qos=0, retain=True)
    received = [client.receive(), client.receive()]
    assert [(each.payload, each.retain) for each in received] == [(b"state", False), (b"", False)]
    assert retained_for(connect(), topic) == []


def test_retain_as_published_keeps_the_flag(connect, topic):
    client = connect()
    client.subscribe(topic, options=1 | RETAIN_AS_PUBLISHED)
    client.publish(topic, retain=True)
    client.publish(topic)
    assert [client.receive().retain, client.receive().retain] == [True, False]


def test_retain_handling(connect, topic):
    client = connect()
    client.publish(topic, retain=True)
    handlings = [RETAINED_IF_NEW, RETAINED_IF_NEW, 0, RETAINED_NEVER]
    assert [len(retained_for(client, topic, options=each)) for each in handlings] == [1, 0, 1, 0]
    assert retained_for(connect(), topic, f"$share/group/{topic}") == []


def test_many_retained_messages_all_come_before_a_newer_live_one(connect, topic):
    publisher, subscriber = connect(version=4), connect(ReceiveMaximum=500)
    names = [f"{topic}/{number:04}" for number in range(2500)]
    body = b"old".ljust(1000)
    publisher.send(b"".join(publisher.publish_packet(name, body, 1, retain=True) for name in names))
    publisher.publish(topic)
    for _ in names:
        publisher.read()
    subscriber.subscribe(f"{topic}/+")
    publisher.publish(names[-1], b"new")
    assert [message.topic for message in subscriber.receive_until(b"new")] == names


def test_an_unacknowledged_retained_message_is_sent_again(connect, topic, client_id):
    client = connect.lasting(client_id)
    client.publish(f"{topic}/1", b"1", 1, retain=True)
    client.publish(f"{topic}/2", b"2", 2, retain=True)
    client.subscribe(f"{topic}/+", options=2)
    first = [client.expect(PUBLISH), client.expect(PUBLISH)]
    client = connect.lasting(client_id, ReceiveMaximum=1)
    assert len(client.unsent()) == 1
    client = connect.lasting(client_id)
    again = [client.receive(), client.receive()]
    assert payloads(again) == [b"1", b"2"]
    assert [(each.id, each.dup, each.retain) for each in again] == [
        (each.id, True, True) for each in first
    ]
    client.disconnect()
    assert connect.lasting(client_id).unsent() == []
