"""Sessions that outlive a connection, takeover, wills and shared subscriptions."""

import pytest

from tests.harness.mqtt import (
    DISCONNECT,
    PUBCOMP,
    PUBLISH,
    PUBREC,
    PUBREL,
    Will,
    packet,
    payloads,
)
from tests.harness.support import eventually


@pytest.mark.parametrize("version", [3, 4, 5])
def test_a_session_collects_messages_while_its_client_is_away(connect, topic, client_id, version):
    client = connect.lasting(client_id, version)
    assert not client.connack.present
    client.subscribe(topic, options=2)
    client.disconnect()
    publisher = connect()
    for qos in (1, 2, 0):
        publisher.publish(topic, b"%d" % qos, qos)
    client = connect.lasting(client_id, version)
    assert client.connack.present == (version != 3)
    received = [client.receive() for _ in range(3)]
    assert [(each.qos, each.dup) for each in received] == [(1, False), (2, False), (0, False)]


def test_subscription_options_are_part_of_the_session(connect, topic, client_id):
    client = connect.lasting(client_id)
    client.subscribe(topic, options=2)
    client.subscribe(topic, options=0x0D, SubscriptionIdentifier=3)
    client.disconnect()
    client = connect.lasting(client_id)
    client.publish(topic, b"own")
    connect().publish(topic, b"other", 2, retain=True)
    message = client.receive()
    assert (message.payload, message.qos, message.retain) == (b"other", 1, True)
    assert message.properties == {"SubscriptionIdentifier": [3]}
    assert client.unsubscribe(topic) == [0]
    assert client.publish(topic).reason == 0x10


def test_a_clean_start_discards_the_session(connect, topic, client_id):
    connect.lasting(client_id).subscribe(topic)
    client = connect(client_id)
    assert not client.connack.present
    assert client.publish(topic).reason == 0x10
    assert not connect.lasting(client_id).connack.present


def test_a_session_can_be_told_to_end_with_its_connection(connect, client_id):
    connect.lasting(client_id).disconnect(SessionExpiryInterval=0)
    assert not connect.lasting(client_id).connack.present
    assert connect(client_id, clean=False).connack.present
    assert not connect(client_id, clean=False).connack.present


def test_unfinished_deliveries_resume_with_their_packet_ids(connect, topic, client_id):
    client, publisher = connect.lasting(client_id, gateway="gateway-0"), connect()
    client.subscribe(topic, options=2)
    for body, qos in ((b"released", 2), (b"one", 1), (b"two", 2)):
        publisher.publish(topic, body, qos)
    released, *unanswered = [client.expect(PUBLISH) for _ in range(3)]
    client.ack(PUBREC, released.id)
    client.expect(PUBREL)

    resumed = connect.lasting(client_id, gateway="gateway-1")
    assert [(word.kind, word.reason) for word in client.last_words()] == [(DISCONNECT, 0x8E)]
    first = resumed.read()
    assert (first.kind, first.id) == (PUBREL, released.id)
    resumed.ack(PUBCOMP, released.id)
    again = [resumed.receive(), resumed.receive()]
    assert [(each.id, each.payload, each.dup) for each in again] == [
        (each.id, each.payload, True) for each in unanswered
    ]
    resumed.disconnect()
    publisher.publish(topic, b"end")
    assert connect.lasting(client_id).read().payload == b"end"


def test_a_message_that_was_never_sent_is_not_a_duplicate(connect, topic, client_id):
    client = connect.lasting(client_id, ReceiveMaximum=1)
    client.subscribe(topic)
    client.publish(topic, b"sent")
    client.publish(topic, b"waiting")
    client.disconnect()
    client = connect.lasting(client_id)
    assert [client.receive().dup, client.receive().dup] == [True, False]


@pytest.mark.parametrize("version", [4, 5])
def test_a_will_is_sent_unless_the_client_disconnects_normally(connect, topic, version):
    watcher = connect()
    watcher.subscribe(topic, options=2)
    connect(version=version, will=Will(topic, b"polite")).disconnect()
    connect(version=version, will=Will(topic, b"vanished", 2)).close()
    message = watcher.receive()
    assert (message.payload, message.qos) == (b"vanished", 2)
    connect(version=version, will=Will(topic, b"rude", 0)).send(packet(0xE1))
    assert watcher.receive().payload == b"rude"


def test_a_will_can_be_asked_for_and_retained_with_its_properties(connect, topic):
    given = {"ContentType": "text/plain", "UserProperty": [("a", "b")]}
    watcher = connect()
    watcher.subscribe(topic)
    will = Will(topic, retain=True, properties=given | {"WillDelayInterval": 600})
    connect(will=will).disconnect(0x04)
    assert watcher.receive().properties == given
    watcher.subscribe(topic)
    message = watcher.receive()
    assert (message.payload, message.retain, message.properties) == (b"gone", True, given)


def test_takeover_sends_a_will_unless_its_delay_is_cut_by_resuming(connect, topic, client_id):
    watcher = connect()
    watcher.subscribe(topic)
    delayed = {"WillDelayInterval": 600}
    connect.lasting(client_id, gateway="gateway-0", will=Will(topic, b"at once"))
    connect.lasting(client_id, gateway="gateway-1", will=Will(topic, b"never", properties=delayed))
    connect.lasting(client_id)
    connect.lasting(client_id, will=Will(topic, b"session ended", properties=delayed))
    connect(client_id)
    assert payloads(watcher.receive_until(b"session ended")) == [b"at once"]


def test_each_group_gets_each_message_once(connect, topic):
    members = [connect(gateway=f"gateway-{number}", ReceiveMaximum=1) for number in range(2)]
    for member in members:
        assert member.subscribe(f"$share/workers/{topic}/+", SubscriptionIdentifier=5) == [1]
    auditor, publisher = connect(version=4), connect()
    auditor.subscribe(f"$share/audit/{topic}/+", f"{topic}/a")
    publisher.publish(f"{topic}/a", b"1")
    publisher.publish(f"{topic}/a", b"2")
    taken = [member.expect(PUBLISH) for member in members]
    assert sorted(payloads(taken)) == [b"1", b"2"]
    assert all(each.properties == {"SubscriptionIdentifier": [5]} for each in taken)
    assert sorted(payloads(auditor.receive() for _ in range(4))) == [b"1", b"1", b"2", b"2"]


@pytest.mark.parametrize(("qos", "passed_on"), [(1, [b"held"]), (2, [])])
def test_what_a_lost_member_held_goes_to_another_only_at_qos_1(connect, topic, qos, passed_on):
    leaving, staying = connect(topic), connect()
    leaving.subscribe(f"$share/g/{topic}", options=qos)
    staying.publish(topic, b"held", 2)
    leaving.expect(PUBLISH)
    staying.subscribe(f"$share/g/{topic}", options=qos)
    connect(topic).publish(topic, b"end")
    assert payloads(staying.receive_until(b"end")) == passed_on


def test_a_group_lasts_as_long_as_a_members_session(connect, topic, client_id):
    member, publisher = connect.lasting(client_id), connect()
    member.subscribe(f"$share/g/{topic}", options=2)
    publisher.publish(topic, b"in flight", 2)
    in_flight = member.expect(PUBLISH)
    member.disconnect()
    assert publisher.publish(topic, b"waiting").reason == 0
    member = connect.lasting(client_id)
    again = member.receive()
    assert (again.id, again.payload, again.dup) == (in_flight.id, b"in flight", True)
    assert member.receive().payload == b"waiting"
    assert member.unsubscribe(f"$share/g/{topic}") == [0]
    eventually(lambda: publisher.publish(topic).reason == 0x10)
    member.subscribe(f"$share/g/{topic}")
    connect(client_id)
    eventually(lambda: publisher.publish(topic).reason == 0x10)


def test_an_export_leaves_sessions_and_shared_groups_out(broker, connect, vhost):
    client = connect.lasting("device", user=f"{vhost}:guest", password="guest")
    assert client.subscribe("a/#", "$share/group/b") == [1, 1]
    exported = broker.http("GET", f"/api/definitions/{vhost}").json
    assert (exported["queues"], exported["bindings"]) == ([], [])
