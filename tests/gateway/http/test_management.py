"""RabbitMQ's management API, as its tools call it."""

import base64
from urllib.parse import quote

import pika
import pytest
from prometheus_client.parser import text_string_to_metric_families

from keepwhile.gateway.http.rates import Rates
from tests.harness.http import Api, names, payloads
from tests.harness.support import eventually

QUEUE_FIELDS = {"name", "vhost", "type", "durable", "auto_delete", "exclusive", "arguments"}


def counts(queue):
    return queue["messages"], queue["messages_ready"], queue["messages_unacknowledged"]


def test_flowers_call(api, channel):
    api.declare("celery")
    api.publish("celery", *"abc")
    channel.basic_get("celery")
    (queue,) = api.get("/api/queues/~")
    assert (queue["name"], counts(queue), queue["consumers"]) == ("celery", (3, 2, 1), 0)
    assert queue.keys() >= QUEUE_FIELDS


def test_kedas_calls(api):
    for name in ("work.1", "work.2", "workshop"):
        api.declare(name)
    query = f"page=1&use_regex=true&pagination=false&name={quote(r'^work[.][0-9]+$')}&page_size=100"
    page = api.get(f"/api/queues/~?{query}")
    assert (names(page["items"]), page["page_count"]) == (["work.1", "work.2"], 1)
    assert page["items"][0]["message_stats"]["deliver_get_details"]["rate"] == 0

    def rate():
        api.publish("work.1", "job")
        return api.get("/api/queues/~/work.1")["message_stats"]["publish_details"]["rate"]

    assert eventually(rate) > 0


def test_rates_are_averages_over_a_recent_window():
    now = [0.0]
    rates = Rates(lambda: now[0])

    def read(at, value):
        now[0] = at
        return rates.detailed("q", {"n": value})["n_details"]["rate"]

    readings = [(0, 100), (1, 110), (3, 130), (6, 430), (6.5, 480), (9.5, 5), (1000, 9000)]
    assert [read(*each) for each in readings] == [0, 10, 10, 100, 100, 0, 0]


def test_the_overview_has_what_rabbitmqadmin_requires(api, channel):
    overview = api.get("/api/overview")
    required = """cluster_name node erlang_version erlang_full_version rabbitmq_version product_name
        product_version statistics_db_event_queue churn_rates queue_totals object_totals
        message_stats listeners"""
    assert overview.keys() >= set(required.split())
    assert overview["object_totals"]["channels"] >= 1
    listeners = {(each["protocol"], each["port"]) for each in overview["listeners"]}
    assert ("amqp", api.broker.amqp_port) in listeners
    processes = api.get("/api/processes")
    assert {each["name"]: each["pid"] for each in processes} == api.broker.processes()
    assert all(each["rss_bytes"] > 1_000_000 for each in processes)


def test_lists_are_paged_sorted_and_filtered(api):
    api.post("/api/definitions/~", {"queues": [{"name": f"q{n:04}"} for n in range(1200)]})
    api.publish("q0700", "a", "b")
    api.publish("q0003", "a")
    page = api.get("/api/queues/~?page=3&page_size=500")
    assert names(page["items"]) == [f"q{n:04}" for n in range(1000, 1200)]
    assert (page["page_count"], page["total_count"], page["item_count"]) == (3, 1200, 200)
    busiest = (
        "page=1&page_size=2&sort=messages&sort_reverse=true&columns=name,message_stats.publish"
    )
    assert api.get(f"/api/queues/~?{busiest}")["items"] == [
        {"name": "q0700", "message_stats": {"publish": 2}},
        {"name": "q0003", "message_stats": {"publish": 1}},
    ]
    assert api.get("/api/topics/~?name=Q119")["filtered_count"] == 10
    assert len(api.get("/api/queues/~")) == 1200
    assert "page" in api.refusal(400, "GET", "/api/queues/~?page=0")


def test_no_pattern_makes_a_filter_backtrack(api):
    api.declare("a" * 200 + "b")
    assert api.get(f"/api/queues/~?use_regex=true&name={quote('(a+)+$')}") == []
    assert "regular expression" in api.refusal(400, "GET", "/api/queues/~?use_regex=true&name=(")


@pytest.mark.parametrize("name", ["a/b", "..", "%2F", "{x}", "a b+c?#", "<b>\t", "köln😀"])
def test_any_name_survives_the_path(api, channel, name):
    path = "/api/queues/~/" + quote(name, safe="")
    api.put(path)
    assert api.get(path)["name"] == channel.queue_declare(name, passive=True).method.queue == name


def test_messages_cross_between_http_and_amqp(api, channel):
    api.declare("q")
    sent = {
        "message_id": "m1",
        "priority": 3,
        "timestamp": 1_700_000_000,
        "expiration": "600000",
        "headers": {"n": 1, "nested": {"list": [True, None, "é"]}},
    }
    api.publish("q", "hé", **sent)
    _, properties, body = channel.basic_get("q", auto_ack=True)
    assert ({name: getattr(properties, name) for name in sent}, body) == (sent, "hé".encode())
    channel.basic_publish("", "q", b"\xff\x00", pika.BasicProperties(**sent))
    channel.basic_publish("", "q", b"next")
    (got,) = api.take("q", 1)
    assert got["properties"] == sent | {"delivery_mode": 1}
    assert (base64.b64decode(got["payload"]), got["message_count"]) == (b"\xff\x00", 1)
    assert api.try_publish("nowhere").json == {"routed": False}
    assert api.try_publish("q", exchange="missing").status == 404
    assert api.try_publish("q", user_id="someone-else").status == 400
    api.delete("/api/queues/~/q/contents")
    assert api.take("q") == []


def test_declarations_are_checked_as_over_amqp(api):
    api.declare("q", max_length=1)
    assert "inequivalent" in api.refusal(400, "PUT", "/api/queues/~/q", {"durable": True})
    assert "reserved" in api.refusal(401, "PUT", "/api/queues/~/amq.mine")
    assert "nonsense" in api.refusal(400, "PUT", "/api/exchanges/~/x", {"type": "nonsense"})
    api.publish("q", "a")
    assert api.status("DELETE", "/api/queues/~/q?if-empty=true") == 400
    assert api.status("PUT", "/api/queues/nowhere/q") == 404


def test_bindings_are_named_by_their_properties_key(api):
    api.declare("q")
    between = "/api/bindings/~/e/amq.topic/q/q"
    bodies = [{"routing_key": "a/#"}, {"routing_key": "a/#", "arguments": {"n": 1}}, {}]
    locations = [api.call("POST", between, body).headers["Location"] for body in bodies]
    assert [each["source"] for each in api.get("/api/queues/~/q/bindings")] == [""] + [
        "amq.topic"
    ] * 3
    assert api.get(between.removesuffix("q") + locations[1])["arguments"] == {"n": 1}
    for left, binding in zip((2, 1, 0), api.get(between), strict=True):
        api.delete(f"{between}/{quote(binding['properties_key'], safe='')}")
        assert len(api.get("/api/exchanges/~/amq.topic/bindings/source")) == left


def test_any_gateway_lists_and_closes_every_connection(api):
    api.declare("q")
    parameters = pika.URLParameters(api.broker.amqp_url_for(api.vhost))
    connections, nodes = [], set()
    while len(nodes) < 2:
        connections.append(pika.BlockingConnection(parameters))
        connections[-1].channel(7).basic_consume("q", lambda *_: None, consumer_tag="<tag>")
        listed = api.get("/api/vhosts/~/connections")
        assert len(listed) == len(connections) < 40
        nodes = {each["node"] for each in listed}
    assert {(each["user"], each["protocol"]) for each in listed} == {("guest", "AMQP 0-9-1")}
    consumers = api.get("/api/queues/~/q")["consumer_details"]
    seen = [(each["consumer_tag"], each["channel_details"]["number"]) for each in consumers]
    assert seen == [("<tag>", 7)] * len(connections)
    for each in listed:
        path = "/api/connections/" + quote(each["name"])
        assert api.call("DELETE", path, headers={"X-Reason": "tidying"}).status == 204
    for connection in connections:
        with pytest.raises(pika.exceptions.ConnectionClosedByBroker, match=r"320.*tidying"):
            eventually(connection.process_data_events)
    assert api.get("/api/vhosts/~/channels") == api.get("/api/consumers/~") == []


def test_why_tells_the_fate_of_a_message(api):
    api.declare("full", max_length=0, overflow="reject-publish")
    api.declare("short", max_length=1)
    api.try_publish("nowhere", message_id="m1")
    api.try_publish("full", message_id="m10")
    for message_id in ("m2", "m3"):
        api.publish("short", "", message_id=message_id)

    def fates(message_id):
        events = api.get(f"/api/why?vhost=~&message_id={message_id}")
        return [(each["kind"], each["name"], each["fate"]) for each in events]

    assert eventually(lambda: fates("m1")) == [("exchange", "", "unroutable")]
    assert fates("m10") == [("queue", "full", "rejected")]
    assert fates("m2") == [("queue", "short", "overflowed")]
    assert fates("m3") == []
    (event,) = api.get("/api/why?vhost=~&queue=full")
    assert (event["detail"], event["messages"][0]["message_id"]) == ("maxlen", "m10")
    assert len(api.get("/api/rejections?vhost=~")) == 3


def test_a_dry_run_shows_what_why_later_explains(api, channel):
    channel.exchange_declare("brief", "fanout", auto_delete=True)
    channel.queue_declare("mine", exclusive=True)
    channel.queue_bind("mine", "brief", "k")
    path = "/api/connections/" + quote(api.get("/api/vhosts/~/connections")[0]["name"])

    def preview(path):
        removals = api.delete(path + "?dry_run=true")["removals"]
        return {(each["kind"], each["name"]) for each in removals}

    chain = {("queue", "mine"), ("binding", "brief -> mine (k)"), ("exchange", "brief")}
    assert preview("/api/queues/~/mine") == chain
    assert preview("/api/exchanges/~/brief") == chain - {("queue", "mine")}
    assert preview(path) == chain | {("connection", "")}
    assert preview("/api/vhosts/~") > chain
    assert "password" not in str(api.delete("/api/users/guest?dry_run=true"))
    assert api.get("/api/exchanges/~/brief")["auto_delete"]
    channel.connection.close()
    (event,) = eventually(lambda: api.get("/api/why?vhost=~&queue=mine"))
    assert event["count"] == 0
    assert "connection" in event["detail"]
    assert len(api.get("/api/why?vhost=~&exchange=brief")) == 1


def test_a_replay_returns_dead_letters_to_their_own_queues_only(api):
    api.declare("dead")
    for queue in ("a", "b", "gone"):
        api.declare(queue, dead_letter_exchange="", dead_letter_routing_key="dead")
        api.post(f"/api/bindings/~/e/amq.fanout/q/{queue}")
    for sequence in range(3):
        headers = {"x-producer": "p", "x-sequence": sequence}
        api.publish("order.new", str(sequence), exchange="amq.fanout", headers=headers)
    api.publish("dead", "stray")
    api.take("gone", 1, "reject_requeue_false")
    api.delete("/api/queues/~/gone")
    api.take("a", ackmode="reject_requeue_false")
    report = api.post("/api/queues/~/dead/replay")
    assert (report["queues"], report["remaining"], len(report["kept"])) == ({"a": 3}, 2, 2)
    back = api.take("a")
    assert payloads(back) == api.peek("b") == ["0", "1", "2"]
    assert {(each["exchange"], each["routing_key"]) for each in back} == {
        ("amq.fanout", "order.new")
    }
    api.post("/api/topics/~/a/fence")
    assert api.post("/api/queues/~/dead/replay", {"to": "a"})["replayed"] == 0
    assert api.post("/api/queues/~/dead/replay", {"to": "b", "count": 1})["replayed"] == 1
    assert (api.peek("dead", "default"), api.peek("b")[-1]) == (["0"], "stray")


def test_metrics_cover_all_processes_and_name_nothing_of_a_clients(api):
    def scrape():
        text = api.call("GET", "/metrics").text
        assert api.vhost not in text and "my-queue" not in text
        families = text_string_to_metric_families(text)
        return {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}

    before = scrape()
    api.declare("my-queue", max_length=2, overflow="reject-publish")
    assert [api.try_publish("my-queue").status for _ in range(3)] == [200, 200, 409]
    after = scrape()
    for key, growth in {
        ("keepwhile_messages_published_total", "store-0"): 2,
        ("keepwhile_messages_rejected_total", "store-0", "maxlen"): 1,
    }.items():
        assert after[key] - before[key] == growth
    for process in api.broker.processes():
        assert after["keepwhile_process_cpu_seconds_total", process] > 0
    assert ("keepwhile_job_runs_total", "compaction") in after


def test_health_checks_can_fail(api):
    checks = "/api/health/checks/"
    assert api.get(f"{checks}port-listener/{api.broker.amqp_port}") == {"status": "ok"}
    assert api.call("GET", checks + "port-listener/1").json["status"] == "failed"
    assert "amqps" in api.refusal(503, "GET", checks + "protocol-listener/mqtt,amqps")
    api.declare("q")
    api.post("/api/topics/~/q/fence")
    assert "FENCED" in api.refusal(503, "GET", checks + "topics")


def test_an_alarm_fails_its_check_and_turns_publishes_away(make_broker):
    api = Api(make_broker(disk_free_min_bytes=1 << 60))
    eventually(lambda: api.status("GET", "/api/health/checks/alarms") == 503)
    alarms = api.call("GET", "/api/health/checks/alarms").json["alarms"]
    assert alarms == [{"node": "store-0", "resource": "disk"}]
    assert api.get("/api/nodes/store-0")["disk_free_alarm"]
    assert "blocked" in eventually(lambda: api.try_publish("q").json.get("reason"))
    assert api.status("GET", "/health/ready") == 200
