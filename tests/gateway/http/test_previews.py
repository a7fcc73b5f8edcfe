"""What the console's pages ask of the API beyond the usual lists."""

from contextlib import ExitStack

import pytest

from tests.harness.http import Api, payloads
from tests.harness.mqtt import Clients
from tests.harness.support import eventually, unique


def affected(api, path):
    rows = api.delete(path + "?dry_run=true")["affected"]
    return {(row["kind"], row["name"], row["messages"]) for row in rows}


def test_a_dry_run_names_what_stays_and_suffers(api, channel):
    api.put("/api/topics/~/s", {"type": "stream"})
    api.put("/api/topics/~/s/subscriptions/reader")
    api.publish("s", *"ab")
    assert affected(api, "/api/topics/~/s") == {("subscription", "reader", 2)}

    api.put("/api/exchanges/~/spare", {"type": "fanout"})
    api.put("/api/exchanges/~/x", {"type": "direct", "arguments": {"alternate-exchange": "spare"}})
    api.declare("q", dead_letter_exchange="spare")
    api.declare("direct", dead_letter_exchange="", dead_letter_routing_key="q")
    assert affected(api, "/api/exchanges/~/spare") == {
        ("exchange", "x", None),
        ("queue", "q", None),
    }
    assert affected(api, "/api/queues/~/q") == {("queue", "direct", None)}
    assert {kind for kind, *_ in affected(api, "/api/vhosts/~")} == {"connection", "subscription"}


def test_a_stream_has_the_backlog_of_its_slowest_subscription(api, channel):
    api.put("/api/topics/~/s", {"type": "stream"})
    api.publish("s", *"abc")
    backlogs = [api.get("/api/topics/~/s")["messages"]]
    for name in "xy":
        api.put(f"/api/topics/~/s/subscriptions/{name}")
    for name in "xy":
        api.post(f"/api/topics/~/s/subscriptions/{name}/skip", {"count": "all"})
        backlogs.append(api.get("/api/topics/~/s")["messages"])
    assert backlogs == [3, 3, 0]
    assert channel.queue_declare("s", passive=True).method.message_count == 3
    api.refusal(400, "DELETE", "/api/queues/~/s?if-empty=true")


@pytest.mark.long
def test_an_idle_queue_has_no_rate(make_broker):
    api = Api(make_broker())
    api.declare("q")
    api.publish("q", "m")
    api.get("/api/queues/~")
    api.publish("q", *"abc")
    assert api.get("/api/queues/~")[0]["message_stats"]["publish_details"]["rate"] > 0
    api.broker.advance_clock(10)
    stats = api.get("/api/queues/~")[0]["message_stats"]
    assert (stats["publish"], stats["publish_details"]["rate"]) == (4, 0)


def test_connections_are_found_by_client_user_and_protocol(api, broker, channel):
    def found(query):
        return [row["client"] for row in api.get(f"/api/connections?{query}")]

    with ExitStack() as stack:
        connect, sensor = Clients(broker, stack), unique("sensor")
        connect(sensor)
        connect(unique("other"))
        assert found(f"client={sensor.upper()}") == found(f"search={sensor}") == [sensor]
        assert found(f"client={sensor}&protocol=mqtt&user=guest") == [sensor]
        assert found(f"client={sensor}&protocol=amqp") == found("user=gues") == []


def test_delayed_messages_are_searched_page_by_page(api):
    delaying = {"type": "x-delayed-message", "arguments": {"x-delayed-type": "fanout"}}
    api.put("/api/exchanges/~/later", delaying)
    for number in range(9):
        delay = {"x-delay": (number + 1) * 600_000}
        api.publish(f"k{number % 3}", str(number), exchange="later", headers=delay)
    path = "/api/exchanges/~/later/delayed?routing_key=k2&limit=2"
    first = api.get(path)
    second = api.get(f"{path}&after={first['next']}")
    assert (payloads(first["items"]), payloads(second["items"])) == (["2", "5"], ["8"])
    assert second["next"] is None


def test_the_overview_has_only_ones_own_vhosts(api, broker):
    elsewhere = Api(broker, unique("vhost"))
    elsewhere.put("/api/vhosts/~")
    for each in (api, elsewhere):
        each.declare("q", max_length=2, overflow="reject-publish")
        for key in ("q", "q", "q", "nowhere"):
            each.try_publish(key)
    api.put(f"/api/users/{(user := unique('user'))}", {"password": "p", "tags": "management"})
    api.put(f"/api/permissions/~/{user}", {"configure": "", "write": "", "read": ".*"})
    theirs = Api(broker, auth=(user, "p"))
    eventually(lambda: theirs.get("/api/overview")["discards"])
    own = theirs.get("/api/overview")
    assert own["queue_totals"]["messages"] == own["message_stats"]["publish"] == 2
    assert (own["object_totals"]["queues"], own["object_totals"]["vhosts"]) == (1, 1)
    assert (own["rejections"], own["discards"]) == ({"maxlen": 1}, {"unroutable": 1})
    assert api.get("/api/overview")["queue_totals"]["messages"] >= 4
    api.delete(f"/api/users/{user}")
    elsewhere.delete("/api/vhosts/~")


def test_users_learn_their_own_rights(api):
    api.put(f"/api/users/{(user := unique('user'))}", {"password": "p", "tags": "management"})
    api.put(f"/api/permissions/~/{user}", {"configure": "^$", "write": "^own", "read": ".*"})
    theirs = Api(api.broker, api.vhost, (user, "p"))
    assert theirs.get("/api/rights/~?name=q") == {"named": ["read"], "any": ["write", "read"]}
    assert theirs.get("/api/rights/~?name=own")["named"] == ["write", "read"]
    api.delete(f"/api/users/{user}")
