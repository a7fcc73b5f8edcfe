"""The lifecycle, as the admin API shows it, and topics as logs."""

import pytest

from tests.harness.http import names, payloads
from tests.harness.support import eventually

T = "/api/topics/~/t"
S = T + "/subscriptions/default"
GATED = [
    ("GET", T + "/stats", None),
    ("GET", T + "/internal-stats", None),
    ("GET", T + "/backlog", None),
    ("GET", T + "/peek", None),
    ("GET", T + "/subscriptions", None),
    ("GET", S, None),
    ("GET", S + "/peek", None),
    ("POST", S + "/skip", {"count": 0}),
    ("POST", T + "/compact", None),
]


def gated_answers(api):
    answers = [api.call(*request) for request in GATED]
    return {
        (each.status, each.json.get("state") if each.status > 200 else None) for each in answers
    }


def test_a_fenced_topic_says_retry_and_a_deleted_one_says_gone(api):
    assert [api.status("PUT", T), api.status("PUT", T)] == [201, 204]
    api.publish("t", "kept")
    before = api.get(T)
    assert (before["state"], before["owner"], before["messages"]) == ("ACTIVE", "store-0", 1)
    assert gated_answers(api) == {(200, None)}

    api.post(T + "/fence", {"reason": "disk swap"})
    assert gated_answers(api) == {(503, "FENCED")}
    assert api.status("POST", S + "/seek", {"position": "first"}) == 503
    assert (api.get(T)["state"], api.get(T)["cause"]) == ("FENCED", "disk swap")
    assert names(api.get("/api/topics/~?state=FENCED")["items"]) == ["t"]
    assert api.get("/api/topics/~?state=ACTIVE")["items"] == []
    refused = api.try_publish("t")
    assert (refused.status, refused.json["rejections"]) == (
        503,
        [{"queue": "t", "reason": "unavailable"}],
    )

    api.post(T + "/unfence")
    assert api.get(T)["epoch"] > before["epoch"]
    assert api.peek("t") == ["kept"]

    api.delete(T)
    assert gated_answers(api) == {(404, None)}
    assert [api.status("GET", T), api.status("DELETE", T)] == [404, 404]


def test_an_unload_stays_closing_until_deliveries_are_settled(api, channel):
    api.put(T)
    api.publish("t", "a", "b")
    epoch = api.get(T)["epoch"]
    held = channel.basic_get("t")[0]
    assert api.status("POST", T + "/unload", {"drain_seconds": 600}) == 202
    assert api.get(T)["state"] == "CLOSING"
    assert gated_answers(api) == {(503, "CLOSING")}
    assert names(api.get("/api/topics/~?state=CLOSING")["items"]) == ["t"]
    channel.basic_ack(held.delivery_tag)
    eventually(lambda: api.get(T)["state"] == "ACTIVE")
    assert api.get(T)["epoch"] > epoch
    assert api.peek("t", "default") == ["b"]


@pytest.mark.parametrize("operation", ["fence", "unload"])
def test_a_topic_that_is_not_active_can_be_deleted_and_its_successor_inherits_nothing(
    api, channel, operation
):
    api.put(T, {"policy": {"max-length": 5}})
    api.publish("t", "old", "older")
    channel.basic_get("t")
    api.post(f"{T}/{operation}", {"drain_seconds": 600} if operation == "unload" else None)
    api.delete(T + "?force=true")
    assert gated_answers(api) == {(404, None)}
    assert api.status("PUT", T) == 201
    assert (api.get(T)["state"], api.peek("t"), api.get(T + "/policy")) == ("ACTIVE", [], {})


def test_what_is_in_use_needs_force(api, channel):
    api.put(T)
    channel.basic_consume("t", lambda *_: None)
    channel.basic_consume("t", lambda *_: None, arguments={"x-subscription": "audit"})
    for path in (T + "/subscriptions/audit", T):
        assert "force=true" in api.refusal(412, "DELETE", path)
        assert api.status("DELETE", path + "?force=true") == 204
        assert api.status("GET", path) == 404


def test_subscriptions_move_independently(api):
    api.put(T, {"type": "log", "policy": {"retention-ms": -1}})
    early, late = T + "/subscriptions/early", T + "/subscriptions/late"
    assert [api.status("PUT", early), api.status("PUT", early)] == [201, 204]
    api.publish("t", "a", "b", "c")
    api.put(late, {"position": "next"})
    api.publish("t", "d")
    assert payloads(api.get(late + "/peek")) == ["d"]
    assert api.post(early + "/skip", {"count": 2}) == {"skipped": 2}
    assert payloads(api.take("t", 1, subscription="early")) == ["c"]
    assert api.post(early + "/skip", {"count": "all"}) == {"skipped": 1}

    log = api.get(T + "/peek")
    assert payloads(log) == ["a", "b", "c", "d"]
    assert payloads(api.get(f"{T}/peek?position={log[2]['position']}&count=1")) == ["c"]
    api.post(early + "/seek", {"position": log[1]["position"]})
    api.post(late + "/seek", {"time_ms": log[0]["time_ms"]})
    backlog = api.get(T + "/backlog")
    assert {each["name"]: each["messages"] for each in backlog["subscriptions"]} == {
        "early": 3,
        "late": 4,
    }
    assert (backlog["messages"], backlog["bytes"]) == (4, 4)
    assert "position" in api.refusal(400, "POST", early + "/seek")
    assert api.status("POST", T + "/subscriptions/nobody/seek", {"position": 0}) == 404


def test_a_peek_is_not_a_delivery(api):
    api.put(T)
    api.publish("t", "é" * 10)
    (cut,) = api.get(T + "/peek?truncate=5")
    assert (cut["payload"], cut["payload_bytes"]) == ("éé", 20)
    assert [each["redelivered"] for each in api.take("t", ackmode="ack_requeue_true")] == [False]
    assert [each["redelivered"] for each in api.take("t")] == [True]
    assert api.take("t") == []


def test_a_topics_own_policy_beats_a_pattern_and_takes_effect_at_once(api):
    api.put(T)
    definition = {"max-length": 9, "overflow": "reject-publish"}
    api.put("/api/policies/~/all", {"pattern": "^t", "definition": definition})
    api.put(T + "/policy", {"max-length": 1})
    applied = api.get(T + "/policy?applied=true")
    assert (applied["max-length"], applied["overflow"]) == (1, "reject-publish")
    assert [api.try_publish("t").status for _ in range(2)] == [200, 409]
    api.delete(T + "/policy")
    assert api.try_publish("t").status == 200
    assert "'max-length'?" in api.refusal(400, "PUT", T + "/policy", {"max_lenght": 1})
    assert "`drain_seconds`?" in api.refusal(400, "POST", T + "/unload", {"drain_second": 1})


def test_a_lone_store_serves_everything_and_has_nobody_to_transfer_to(api):
    api.declare("q")
    [store] = api.get("/api/stores")
    assert (store["name"], store["bundles"], store["tree"]) == ("store-0", 64, True)
    assert store["topics"] == api.get("/api/topics")["total_count"]
    assert "no other store" in api.refusal(412, "POST", "/api/topics/~/q/transfer")
    assert api.get("/api/topics/~/q")["state"] == "ACTIVE"
    api.refusal(404, "POST", "/api/topics/~/absent/transfer", {"to": "store-1"})
