"""Where is my message? Stories, traces, and the record of failures."""

import pika
import pytest

from tests.harness.amqp091 import connect_pika
from tests.harness.http import Api
from tests.harness.support import eventually


def story(api, query):
    return api.get(f"/api/story?vhost=~&{query}")


def fates(told):
    return [(step["fate"], step["name"]) for step in told["steps"]]


def user_with(api, name, write, read):
    name = f"{name}-{api.vhost}"
    api.put(f"/api/users/{name}", {"password": "p", "tags": "management"})
    api.put(f"/api/permissions/~/{name}", {"configure": "", "write": write, "read": read})
    return Api(api.broker, api.vhost, (name, "p"))


def test_a_trace_tells_a_whole_story(api, channel):
    api.declare("work")
    api.declare("full", max_length=0, overflow="reject-publish")
    for queue in ("work", "full"):
        api.post(f"/api/bindings/~/e/amq.topic/q/{queue}", {"routing_key": "jobs.*"})
    assert api.post("/api/traces/~/start", {})["on"]
    properties = pika.BasicProperties(message_id="m", correlation_id="c", headers={"id": "task"})
    with pytest.raises(pika.exceptions.NackError):
        channel.basic_publish("amq.topic", "jobs.1", b"", properties)
    told = story(api, "header=id=task")
    published = told["steps"][0]
    assert (published["client"]["user"], published["client"]["protocol"]) == ("guest", "AMQP 0-9-1")
    assert {(hop["routing_key"], hop["destination"]) for hop in published["path"]} == {
        ("jobs.*", "work"),
        ("jobs.*", "full"),
    }
    assert told["summary"] == (
        "It waits in queue 'work'; was rejected at queue 'full' (the queue was full)."
    )

    channel.basic_nack(channel.basic_get("work")[0].delivery_tag)
    tag = eventually(lambda: channel.basic_get("work")[0]).delivery_tag
    (place,) = story(api, "correlation_id=c")["now"]
    assert (place["state"], place["client"]) == ("held", published["client"])
    channel.basic_ack(tag)
    eventually(lambda: not story(api, "message_id=m")["now"])
    assert not api.post("/api/traces/~/stop", {})["on"]
    channel.connection.close()
    told = story(api, "routing_key=jobs.1&queue=work")
    order = ["published", "queued", "delivered", "returned", "delivered", "acknowledged"]
    assert [step["fate"] for step in told["steps"]] == order
    assert told["steps"][-2]["client"] == published["client"]
    api.publish("work", "", message_id="after")
    assert fates(story(api, "message_id=after")) == []


def test_a_trace_covers_only_its_subject(api):
    for queue in "ab":
        api.declare(queue)
        api.post(f"/api/bindings/~/e/amq.direct/q/{queue}", {"routing_key": queue})
    api.post("/api/traces/~/start", {"queue": "a"})
    for queue in "ab":
        api.publish(queue, "", message_id=queue)
    api.post("/api/traces/~/start", {"exchange": "amq.direct"})
    api.publish("b", "", exchange="amq.direct", message_id="direct")
    api.publish("b", "", message_id="default")
    assert fates(story(api, "message_id=a")) == [("published", ""), ("queued", "a")]
    assert fates(story(api, "message_id=direct")) == [("published", "amq.direct"), ("queued", "b")]
    assert fates(story(api, "message_id=b")) == fates(story(api, "message_id=default")) == []
    assert [each["name"] for each in api.get("/api/traces/~")] == ["a", "amq.direct"]
    assert "typo" in api.refusal(404, "POST", "/api/traces/~/start", {"queue": "typo"})


def test_without_a_trace_it_tells_what_it_knows_and_no_more(api):
    api.declare("q")
    delaying = {"type": "x-delayed-message", "arguments": {"x-delayed-type": "direct"}}
    api.put("/api/exchanges/~/later", delaying)
    api.publish("q", "", message_id="m")
    api.publish("q", "", exchange="later", message_id="d", headers={"x-delay": 3_600_000})
    assert story(api, "message_id=m")["summary"] == "It waits in queue 'q'."
    assert story(api, "message_id=d")["summary"].startswith("It is delayed by exchange 'later'")
    api.take("q")
    told = story(api, "message_id=m")
    assert (told["steps"], told["now"]) == ([], [])
    assert "does not tell whether it was delivered" in told["summary"]
    assert any("There is no trace" in notice for notice in told["notices"])


def unconfirmed(api, publishes):
    with connect_pika(api.broker, api.vhost) as connection:
        channel = connection.channel()
        for exchange, key, message_id in publishes:
            channel.basic_publish(exchange, key, b"", pika.BasicProperties(message_id=message_id))


def totals(api):
    return api.get("/api/rejections/totals?vhost=~")


def test_each_unroutable_message_is_under_its_own_exchange_and_key(api):
    exchanges = ("amq.direct", "amq.topic", "amq.fanout")
    unconfirmed(api, [(exchanges[n % 3], f"k{n}", f"m{n}") for n in range(300)])
    eventually(lambda: totals(api)["totals"] == {"unroutable": 300})
    (event,) = api.get("/api/why?vhost=~&message_id=m1")
    assert (event["name"], event["detail"]) == ("amq.topic", "no binding matched 'k1'")
    found, before = [], ""
    while page := api.get(f"/api/rejections?vhost=~&limit=70&before={before}"):
        found, before = found + page, page[-1]["id"]
    assert [event["messages"][0]["message_id"] for event in found[::-1]] == [
        f"m{n}" for n in range(300)
    ]
    assert len(api.get("/api/rejections?vhost=~&text=m29")) == 11
    assert len(api.get("/api/rejections?vhost=~&text=FANOUT&limit=1000")) == 100


def test_a_user_sees_only_what_their_permissions_allow(api):
    for queue in ("mine", "secret"):
        api.declare(queue)
        api.post(f"/api/bindings/~/e/amq.fanout/q/{queue}", {})
    limited = user_with(api, "limited", "^$", "^mine$")
    assert limited.status("POST", "/api/traces/~/start", {}) == 401
    assert "secret" in limited.refusal(401, "POST", "/api/traces/~/start", {"queue": "secret"})
    api.post("/api/traces/~/start", {})
    api.publish("", "", exchange="amq.fanout", message_id="m")
    api.take("mine", ackmode="ack_requeue_true")
    told = story(limited, "message_id=m")
    assert [step["name"] for step in told["steps"]] == ["mine"] * 3
    assert "secret" not in str(told) and "guest" not in str(told)
    assert limited.try_publish("", exchange="amq.topic", message_id="denied").status == 401
    assert "write access to exchange 'amq.topic'" in story(limited, "message_id=denied")["summary"]
    assert story(user_with(api, "third", "^$", "^$"), "message_id=denied")["steps"] == []


def test_a_key_that_a_user_may_not_use_is_hidden(api):
    limited = user_with(api, "keyed", ".*", ".*")
    keys = {"exchange": "amq.topic", "write": "^own", "read": "^own"}
    api.put(f"/api/topic-permissions/~/{limited.auth[0]}", keys)
    for key in ("own.1", "other.1"):
        api.try_publish(key, exchange="amq.topic")
    assert [e["messages"][0]["routing_key"] for e in limited.get("/api/why?vhost=~")] == ["own.1"]


@pytest.mark.long
def test_failures_outlive_a_crash_and_a_restart(make_broker):
    broker = make_broker()
    api = Api(broker)
    api.try_publish("nowhere", message_id="m")
    before = api.get("/api/why?message_id=m")
    broker.kill("store")
    broker.start()
    assert eventually(lambda: api.call("GET", "/api/why?message_id=m").json == before)
    api.try_publish("nowhere", message_id="m")
    broker.restart()
    assert api.get("/api/why?message_id=m")[1:] == before and len(before) == 1
    assert totals(api)["totals"] == {"unroutable": 2}
