"""Moving in from RabbitMQ. The fixture is what RabbitMQ 4.2.5 exported."""

import json
from pathlib import Path

import pytest

from keepwhile.testing import BrokerError
from tests.harness.http import Api, names
from tests.harness.support import eventually

EXPORT = Path(__file__).with_name("rabbitmq-4.2.5-definitions.json")
SMALL = """{
  "exchanges": [{"name": "Café", "type": "topic", "durable": true}],
  "queues": [
    {"name": "Jobs", "auto_delete": false, "arguments": {"x-overflow": "reject-publish"}}
  ],
  "bindings": [{"source": "Café", "destination": "Jobs", "destination_type": "queue"}],
  "policies": [{"name": "p", "pattern": "J", "definition": {"max-length": 5}, "apply-to": "all"}]
}
"""


def shouted(text):
    for word in ("queues", "auto_delete", "topic", "true", "x-overflow", "reject-publish", "all"):
        text = text.replace(word, word.upper())
    return text.replace("max-length", "Max_Length").replace("destination_type", "destinationType")


def sections(document, *wanted):
    return {
        name: sorted(json.dumps(entry, sort_keys=True) for entry in document[name])
        for name in wanted
    }


def test_a_real_export_is_imported_at_start_and_exported_again(make_broker):
    broker = make_broker(definitions_file=str(EXPORT))
    original, admin = json.loads(EXPORT.read_text()), Api(broker, "shop")
    for user in original["users"]:
        del user["limits"]
    exported = admin.get("/api/definitions")
    same = [
        "users",
        "permissions",
        "topic_permissions",
        "policies",
        "exchanges",
        "queues",
        "bindings",
    ]
    assert sections(exported, *same) == sections(original, *same)
    assert admin.get("/api/vhosts/audit")["default_queue_type"] == "quorum"

    orders = Api(broker, "shop", ("orders", "orders-secret"))
    orders.publish("order.new", "m", exchange="events", headers={"city": "Köln"})
    assert orders.peek("orders") == orders.peek("orders.k%C3%B6ln") == ["m"]
    assert orders.try_publish("refund.new", exchange="events").status == 401
    assert admin.status("POST", "/api/definitions", exported) == 204

    admin.delete("/api/users/watcher")
    broker.stop("gateway")
    broker.start("gateway")
    assert names(admin.get("/api/users")) == ["guest", "orders"]


@pytest.mark.long
def test_the_file_is_imported_again_after_a_restart_but_not_after_a_store_crash(make_broker):
    api = Api(broker := make_broker(definitions_file=str(EXPORT)))
    api.delete("/api/users/watcher")
    broker.kill("store")
    broker.start("store")
    eventually(lambda: api.status("GET", "/api/stores") == 200)
    broker.start("gateway-1")
    assert "watcher" not in names(api.get("/api/users"))
    broker.restart()
    assert "watcher" in names(api.get("/api/users"))


def test_a_bad_file_stops_the_start(make_broker, tmp_path):
    (file := tmp_path / "definitions.json").write_text('{\n"queus": []}')
    with pytest.raises(BrokerError, match=r"definitions.json: .*line 2, queus.*mean 'queues'"):
        make_broker(definitions_file=str(file), http_port=0)


@pytest.mark.parametrize(
    "data",
    [
        SMALL.encode(),
        SMALL.replace("\n", "\r\n").encode("utf-8-sig"),
        SMALL.encode("utf-16"),
        SMALL.encode("utf-16-be"),
        shouted(SMALL).encode(),
        SMALL.replace("5", "5.0").encode(),
        SMALL.replace("5", '"5"').encode(),
    ],
    ids=["clean", "bom-crlf", "utf-16", "utf-16-be", "letter-case", "point", "quoted"],
)
def test_however_it_was_saved_the_result_is_the_same(api, data):
    assert api.status("POST", "/api/definitions/~", data) == 204
    applied = api.get("/api/topics/~/Jobs/policy?applied=true")
    assert (applied["overflow"], applied["max-length"]) == ("reject-publish", 5)
    api.publish("", "m", exchange="Caf%C3%A9")


@pytest.mark.parametrize(
    ("old", "new", "told"),
    [
        ("auto_delete", "auto_delte", ["line 4, queues[0] 'Jobs'", "mean 'auto_delete'"]),
        ('"topic"', '"topik"', ["line 2, exchanges[0]", "mean 'topic'"]),
        ('"destination": "Jobs"', '"destination": "Job"', ["line 6, bindings[0]", "mean 'Jobs'"]),
        ("max-length", "max-lenght", ["line 7", "mean 'max-length'"]),
        ("true", '"sure"', ["line 2", "'durable'"]),
        ("reject-publish", "refuse", ["line 4", "x-overflow"]),
        ('"J"', '"("', ["line 7", "pattern"]),
        ("}}\n", "}},\n", ["not JSON", "remove the last comma"]),
        ('"bindings"', '"queues"', ["line 6", "'queues' appears twice"]),
        ("5", "NaN", ["line 7", "NaN"]),
        ('"x-overflow": "reject-publish"', '"x-queue-type": "other"', ["'Jobs'", "'other'"]),
    ],
)
def test_a_mistake_gets_its_place_and_nothing_is_imported(api, old, new, told):
    before = api.get("/api/definitions/~")
    reason = api.refusal(400, "POST", "/api/definitions/~", SMALL.replace(old, new).encode())
    assert all(words in reason for words in told), reason
    assert api.get("/api/definitions/~") == before


def test_what_cannot_be_honoured_is_named_and_can_be_skipped(api):
    document = {
        "parameters": [{"component": "sharding", "name": "s", "value": {"uri": "amqp://u:pw@"}}],
        "policies": [
            {"name": "p", "pattern": "", "definition": {"ha-mode": "all", "max-length": 9}}
        ],
        "exchanges": [{"name": "dice", "type": "x-recent-history"}],
        "queues": [{"name": "q", "arguments": {"x-mesage-ttl": 1}}],
        "bindings": [{"source": "dice", "destination": "q"}],
    }
    refused = api.call("POST", "/api/definitions/~", document)
    assert refused.status == 400
    for word, problem in zip(
        ("sharding", "ha-mode", "x-recent-history", "dice"),
        refused.json["unsupported"],
        strict=True,
    ):
        assert word in problem
    assert "pw@" not in refused.text
    assert api.get("/api/queues/~") == []
    report = api.post("/api/definitions/~?skip_unsupported=true", document)
    assert report["skipped"] == refused.json["unsupported"]
    assert "'x-message-ttl'?" in report["warnings"][0]
    assert api.get("/api/queues/~/q")["effective_policy_definition"] == {"max-length": 9}


@pytest.mark.parametrize(
    ("component", "value", "cause"),
    [
        ("shovel", {"src-uri": "amqp://u:pw@"}, "dest-uri"),
        ("federation-upstream", {"expires": 1000}, "uri"),
        ("operator_policy", {"pattern": "(", "definition": {"max-length": 1}}, "'('"),
        ("vhost-limits", {"max-queues": 5, "max-gadgets": 1}, "max-gadgets"),
    ],
)
def test_any_refused_parameter_can_be_skipped(api, component, value, cause):
    parameter = {"component": component, "name": "limits", "value": value}
    document = {"parameters": [parameter], "queues": [{"name": "q"}]}
    assert cause in api.refusal(400, "POST", "/api/definitions/~", document)
    assert api.get("/api/queues/~") == []
    (skipped,) = api.post("/api/definitions/~?skip_unsupported=true", document)["skipped"]
    assert cause in skipped
    exported = api.get("/api/definitions/~")
    assert (names(exported["queues"]), exported.get("parameters", [])) == (["q"], [])
    assert api.get("/api/vhost-limits/~") == []


def test_an_export_leaves_out_what_belongs_to_a_connection(api, channel):
    channel.queue_declare("mine", exclusive=True)
    channel.queue_bind("mine", "amq.topic")
    api.put("/api/topics/~/log", {"type": "log", "policy": {"retention-ms": 5}})
    exported = api.get("/api/definitions/~")
    assert (names(exported["queues"]), exported["bindings"]) == (["log"], [])
    api.delete("/api/topics/~/log")
    api.post("/api/definitions/~", exported)
    assert api.get("/api/topics/~/log")["type"] == "log"
    assert api.get("/api/topics/~/log/policy") == {"retention-ms": 5}


def test_bindings_from_rabbitmqs_own_exchanges_can_be_skipped(api):
    sources = ["amq.rabbitmq.event", "amq.rabbitmq.log", "amq.rabbitmq.trace"]
    bindings = [{"source": source, "destination": "audit"} for source in sources]
    document = {"queues": [{"name": "audit"}], "bindings": bindings}
    assert "amq.rabbitmq.event" in api.refusal(400, "POST", "/api/definitions/~", document)
    assert len(api.post("/api/definitions/~?skip_unsupported=true", document)["skipped"]) == 2
    assert [each["source"] for each in api.get("/api/definitions/~")["bindings"]] == sources[2:]
