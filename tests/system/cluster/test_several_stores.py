"""What must work alike wherever a topic is."""

from contextlib import ExitStack

import pytest

from keepwhile.actors.model.vocabulary import Code
from keepwhile.client import Client, Refused
from keepwhile.testing import Broker
from tests.harness.cluster import owner, queue_on, stores, topic_path, tree_store
from tests.harness.mqtt import Clients, Will
from tests.harness.support import eventually, unique
from tests.system.cluster.traffic import Traffic

pytestmark = pytest.mark.long

either_store = pytest.mark.parametrize("with_tree", [True, False], ids=["tree", "other"])


@pytest.fixture(scope="module")
def broker(postgres):
    with Broker(storage=postgres.create_database(), stores=2) as cluster:
        yield cluster
        assert "Traceback" not in cluster.logs()


@pytest.fixture
def client(broker):
    with Client(broker.zmq_url, reconnect_seconds=0, timeout=30) as connected:
        yield connected


def transfer(broker, name):
    """Moves a topic to the other store, and returns all that was seen of it meanwhile."""
    path, seen = topic_path(name), set()
    before = broker.http("GET", path).json
    answer = broker.http("POST", path + "/transfer", {})
    assert answer.status == 202, answer

    def arrived():
        stats, topic = broker.http("GET", path + "/stats"), broker.http("GET", path)
        seen.add(topic.status)
        seen.update({stats.status, topic.json.get("state")})
        return topic.json["owner"] == answer.json["to"] != before["owner"] and topic.json

    assert eventually(arrived)["epoch"] > before["epoch"]
    return seen


def bodies(client, queue, count):
    with client.consume(queue) as consumer:
        messages = [consumer.receive(15) for _ in range(count)]
        messages[-1].ack(cumulative=True)
    return [message.body for message in messages]


@pytest.mark.parametrize("persistent", [True, False])
def test_a_transfer_under_load_loses_doubles_and_reorders_nothing(broker, client, persistent):
    queues = [queue_on(broker, client, with_tree) for with_tree in (True, False)]
    seen = set()
    with Traffic(broker, queues, persistent) as traffic:
        # A busy machine can miss the moment of CLOSING, and then gets more chances.
        for moves, queue in enumerate(queues * 20, 1):
            seen |= transfer(broker, queue)
            traffic.await_progress()
            if moves >= 4 and 503 in seen:
                break
    assert {200, 503, "ACTIVE"} <= seen <= {200, 503, "ACTIVE", "CLOSING"}


def test_a_transfer_needs_a_store_that_exists(broker, client):
    queue = queue_on(broker, client, False)
    answer = broker.http("POST", topic_path(queue) + "/transfer", {"to": "store-7"})
    assert answer.status == 400
    assert all(store["name"] in answer.json["reason"] for store in stores(broker))


@either_store
def test_dead_letters_cross_in_order_also_while_their_target_moves(broker, client, with_tree):
    target = queue_on(broker, client, with_tree)
    onward = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": target}
    source = queue_on(broker, client, not with_tree, arguments=onward | {"x-max-length": 0})
    letters = [b"%d" % number for number in range(60)]
    for number, letter in enumerate(letters):
        client.publish(source, letter).check()
        if number == 20:
            assert broker.http("POST", topic_path(target) + "/transfer", {}).status == 202
    eventually(lambda: owner(broker, target) == owner(broker, source))
    client.publish(source, b"last").check()
    assert bodies(client, target, 61) == [*letters, b"last"]
    assert client.get(target) is None


def test_delayed_messages_reach_queues_on_every_store(broker, client):
    exchange = unique("later")
    client.declare_exchange(exchange, "x-delayed-message", arguments={"x-delayed-type": "fanout"})
    queues = [queue_on(broker, client, with_tree) for with_tree in (True, False)]
    for queue in queues:
        client.bind(exchange, queue)
    for body, delay in ((b"second", 200_000), (b"first", 100_000)):
        client.publish("", body, exchange=exchange, headers={"x-delay": delay}).check()
    assert [client.get(queue) for queue in queues] == [None, None]
    broker.advance_clock(200)
    assert [bodies(client, queue, 2) for queue in queues] == [[b"first", b"second"]] * 2


def test_a_dry_run_counts_messages_on_every_store(broker):
    vhost = unique("vhost")
    assert broker.http("PUT", f"/api/vhosts/{vhost}").status == 201
    with Client(broker.zmq_url, vhost=vhost) as client:
        # Ids that follow each other lie in all bundles, and so on both stores.
        for name in map(str, range(32)):
            client.declare_queue(name)
            client.publish(name, b"ready").check()
            client.declare_exchange(
                name, "x-delayed-message", arguments={"x-delayed-type": "topic"}
            )
            client.publish("", b"later", exchange=name, headers={"x-delay": 10**9}).check()
    assert broker.http("DELETE", f"/api/vhosts/{vhost}?dry_run=true").json["messages"] == 64
    assert broker.http("DELETE", f"/api/vhosts/{vhost}").status == 204


def test_the_owner_judges_a_conditional_delete(broker, client):
    queue = queue_on(broker, client, False)
    client.publish_batch(queue, [b"1", b"2"]).check()
    with pytest.raises(Refused, match="not empty"):
        client.delete_queue(queue, if_empty=True)
    with client.consume(queue), pytest.raises(Refused, match="in use"):
        client.delete_queue(queue, if_unused=True)
    assert client.delete_queue(queue, if_unused=True) == 2
    assert client.declare_queue(queue).created


def test_a_queue_that_goes_with_its_vhost_is_reclaimed_by_its_owner(broker, postgres):
    def stored():
        query = "SELECT count(*) FROM keepwhile_entries WHERE position('doomed' in bodies) > 0"
        return int(postgres.sql(query, broker.settings.storage.rpartition("/")[2]))

    assert broker.http("PUT", "/api/vhosts/doomed").status == 201
    owners, queues = set(), 0
    with Client(broker.zmq_url, vhost="doomed") as client:
        while len(owners) < 2:
            name = client.declare_queue(unique("queue")).name
            client.publish(name, b"doomed").check()
            # An unload moves the message from the journal to an entry.
            assert broker.http("POST", f"/api/topics/doomed/{name}/unload", {}).status == 202
            owners.add(broker.http("GET", f"/api/topics/doomed/{name}").json["owner"])
            queues += 1
    assert stored() == queues
    assert broker.http("DELETE", "/api/vhosts/doomed").status == 204
    eventually(lambda: not stored())


def test_an_idle_queue_expires_away_from_the_tree_and_can_be_declared_again(broker, client):
    arguments = {"x-expires": 60_000}
    first, second = (queue_on(broker, client, False, arguments=arguments) for _ in range(2))
    client.publish(first, b"old").check()
    broker.advance_clock(61)
    again = client.declare_queue(first, arguments=arguments)
    assert (again.created, again.messages) == (True, 0)
    with pytest.raises(Refused) as raised:
        client.inspect_queue(second)
    assert raised.value.code == Code.NOT_FOUND
    eventually(lambda: broker.http("GET", topic_path(second)).status == 404)


@either_store
def test_mqtt_sessions_wills_and_retained_messages(broker, with_tree):
    topic = unique("topic")
    with ExitStack() as stack:
        connect = Clients(broker, stack)
        reader = connect.lasting(topic)
        reader.subscribe(topic, options=2)
        reader.disconnect()
        session = f"mqtt-session-{topic}"
        if (owner(broker, session) == tree_store(broker)) != with_tree:
            transfer(broker, session)
        writer = connect.lasting(unique("writer"), will=Will(topic, retain=True))
        writer.publish(topic, b"once", 2, retain=True)
        reader = connect.lasting(topic)
        assert reader.connack.present
        assert reader.receive().payload == b"once"
        writer.close()
        assert reader.receive().payload == b"gone"
        transfer(broker, session)
        reader.subscribe(topic)
        retained = reader.receive()
        assert (retained.payload, retained.retain) == (b"gone", True)


def test_two_schedulers_do_a_job_once_and_either_will_do(broker, client):
    target = queue_on(broker, client, True)
    onward = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": target}
    source = queue_on(broker, client, False, arguments=onward | {"x-message-ttl": 60_000})
    broker.start("scheduler-1")
    for body in (b"with both", b"with the second"):
        client.publish(source, body).check()
        broker.advance_clock(61)
        assert bodies(client, target, 1) == [body]
        if body == b"with both":
            broker.kill("scheduler-0")
    broker.start()
    assert client.get(target) is None


def test_replication_follows_a_topic_from_store_to_store(broker, client):
    queue = queue_on(broker, client, with_tree=False)
    path, sent = topic_path(queue), [b"%d" % number for number in range(300)]
    with Broker(cluster_name="green") as green, Client(green.zmq_url) as there:
        login = {"url": green.zmq_url, "user": "guest", "password": "guest"}
        assert broker.http("PUT", "/api/clusters/green", login).status == 201
        assert broker.http("PUT", path + "/policy", {"replicate-to": ["green"]}).status == 204

        def caught_up():
            (report,) = broker.http("GET", path + "/stats").json["replication"]
            return (report["state"], report["backlog"]) == ("running", 0)

        eventually(caught_up)
        for first in (0, 100):
            client.publish_batch(queue, sent[first : first + 100]).check()
            transfer(broker, queue)
        client.publish_batch(queue, sent[200:]).check()
        eventually(caught_up)
        assert [message.body for message in there.peek(queue, 1000)] == sent
        broker.http("DELETE", "/api/clusters/green")
