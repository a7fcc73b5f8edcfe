"""What the console's pages ask of the API beyond the usual lists."""

from contextlib import ExitStack

from tests.harness.http import Api, payloads
from tests.harness.mqtt import Clients
from tests.harness.support import unique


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


def test_users_learn_their_own_rights(api):
    api.put(f"/api/users/{(user := unique('user'))}", {"password": "p", "tags": "management"})
    api.put(f"/api/permissions/~/{user}", {"configure": "^$", "write": "^own", "read": ".*"})
    theirs = Api(api.broker, api.vhost, (user, "p"))
    assert theirs.get("/api/rights/~?name=q") == {"named": ["read"], "any": ["write", "read"]}
    assert theirs.get("/api/rights/~?name=own")["named"] == ["write", "read"]
    api.delete(f"/api/users/{user}")
