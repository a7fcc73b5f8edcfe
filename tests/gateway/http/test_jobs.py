"""Each job's effect on real processes, feature flags, and a broker with a process away."""

import pytest

from keepwhile.testing import Broker
from tests.harness.http import Api, names, payloads
from tests.harness.support import eventually, unique

T = "/api/topics/~/t"
FLAG = "tie_binding_to_dest_with_keep_while_cond"
JOBS = [
    "backlog_quota",
    "inactive_topics",
    "message_expiry",
    "compaction",
    "consumed_ledgers",
    "dedup_producers",
    "dedup_snapshot",
    "inactive_subscriptions",
    "backlogged_cursors",
]


@pytest.fixture(scope="module")
def broker():
    """Its clock may be moved, and its jobs run only when they are asked to."""
    with Broker(job_intervals=dict.fromkeys(JOBS, 86_400), feature_flags=[]) as private:
        yield private


def run(api, job):
    return api.post(f"/api/jobs/{job}/run")


def stats(api):
    return api.get(T + "/stats")


def numbered(sequence):
    return {"x-producer": "p", "x-sequence": sequence}


def test_all_jobs_are_listed_and_count_their_runs(api):
    assert set(JOBS) <= set(names(api.get("/api/jobs")))
    before = api.get("/api/jobs/compaction")
    run(api, "compaction")
    after = api.get("/api/jobs/compaction")
    assert (after["runs"], after["interval_seconds"]) == (before["runs"] + 1, 86_400)
    assert not after["last_error"]
    assert api.status("POST", "/api/jobs/nothing/run") == 404


def test_backlog_quota_evicts_the_oldest_but_skips_a_fenced_topic(api):
    api.put(T)
    api.publish("t", "aaaa", "bbbb", "cccc")
    api.post(T + "/fence")
    api.put(T + "/policy", {"backlog-quota-bytes": 8, "backlog-quota-action": "evict"})
    assert run(api, "backlog_quota")["effects"] == 0
    assert api.get(T)["messages"] == 3
    api.post(T + "/unfence")
    assert run(api, "backlog_quota")["effects"] > 0
    assert api.peek("t", "default") in (["bbbb", "cccc"], ["cccc"])


def test_backlog_quota_by_age_rejects_until_the_backlog_is_gone(api):
    api.put(T, {"policy": {"backlog-quota-ms": 10_000, "backlog-quota-action": "reject"}})
    api.publish("t", "old")
    api.broker.advance_clock(11)
    assert api.try_publish("t").json["rejections"] == [{"queue": "t", "reason": "maxlen"}]
    api.take("t")
    run(api, "backlog_quota")
    api.publish("t", "new")


def test_inactive_topics_go_only_when_caught_up(api):
    policy = {"inactive-delete": "caught-up", "inactive-after-ms": 30_000}
    for name in ("idle", "behind"):
        api.put(f"/api/topics/~/{name}", {"policy": policy})
    api.publish("behind", "unread")
    api.declare("expiring", expires=30_000)
    api.declare("plain")
    run(api, "inactive_topics")
    assert len(api.get("/api/queues/~")) == 4
    api.broker.advance_clock(31)
    assert names(api.get("/api/queues/~")) == ["behind", "plain"]


def test_message_expiry_dead_letters(api):
    api.declare("dead")
    api.declare("t", message_ttl=60_000, dead_letter_exchange="", dead_letter_routing_key="dead")
    api.publish("t", "stale", message_id="m-expired")
    api.broker.advance_clock(61)
    (dead,) = api.take("dead")
    assert dead["properties"]["headers"]["x-first-death-reason"] == "expired"
    (event,) = api.get("/api/why?vhost=~&message_id=m-expired")
    assert (event["name"], event["fate"]) == ("t", "dead-lettered")
    assert "TTL" in event["detail"]


@pytest.mark.parametrize("path", ["/api/jobs/compaction/run", T + "/compact"])
def test_compaction_keeps_the_newest_of_each_key(api, path):
    api.put(T, {"type": "log", "policy": {"retention-ms": -1, "compaction-threshold-bytes": 1}})
    for key, value in [("a", "1"), ("b", "2"), ("a", "3"), ("c", "4"), ("b", "")]:
        api.publish("t", value, headers={"x-key": key})
    api.post(path)
    assert stats(api)["uncompacted_bytes"] == 0
    api.put(T + "/subscriptions/table", {"compacted": True})
    assert payloads(api.take("t", subscription="table")) == ["3", "4"]


def test_consumed_ledgers_trims_what_retention_has_released(api):
    api.put(T, {"policy": {"retention-ms": 60_000}})
    api.publish("t", "read", "unread")
    api.take("t", 1)
    run(api, "consumed_ledgers")
    assert api.peek("t") == ["read", "unread"]
    api.broker.advance_clock(61)
    assert (api.peek("t"), stats(api)["stored"]) == (["unread"], 1)


def test_dedup_producers_forgets_the_long_silent(api):
    api.put(T, {"policy": {"producer-expiry-ms": 60_000}})
    api.publish("t", "first", "duplicate", headers=numbered(1))
    run(api, "dedup_producers")
    assert stats(api)["producers"] == 1
    api.broker.advance_clock(61)
    assert stats(api)["producers"] == 0
    api.publish("t", "again", headers=numbered(1))
    assert api.peek("t") == ["first", "again"]


def test_dedup_snapshot_leaves_nothing_to_replay(api):
    api.put(T, {"policy": {"dedup-snapshot-entries": 2}})
    for sequence in range(3):
        api.publish("t", "m", headers=numbered(sequence))
    assert stats(api)["unsnapshotted_entries"] == 3
    run(api, "dedup_snapshot")
    assert stats(api)["unsnapshotted_entries"] == 0


def test_inactive_subscriptions_go_unless_they_have_a_consumer(api, channel):
    api.put(T, {"type": "log", "policy": {"subscription-expiry-ms": 60_000}})
    api.put(T + "/subscriptions/idle")
    channel.basic_consume("t", lambda *_: None, arguments={"x-subscription": "busy"})
    api.broker.advance_clock(61)
    assert names(api.get(T + "/subscriptions")) == ["busy"]


def test_backlogged_cursors_are_set_aside_and_readmitted(api):
    api.put(T, {"policy": {"lagging-messages": 2}})
    api.publish("t", *"abcd")
    run(api, "backlogged_cursors")
    assert api.get(T + "/subscriptions/default")["lagging"]
    assert payloads(api.take("t")) == list("abcd")
    run(api, "backlogged_cursors")
    assert not api.get(T + "/subscriptions/default")["lagging"]


def test_delayed_messages_are_listed_cancelled_and_rescheduled(api):
    delayed = "/api/exchanges/~/later/delayed"
    kind = {"type": "x-delayed-message", "arguments": {"x-delayed-type": "fanout"}}
    api.put("/api/exchanges/~/later", kind)
    api.declare("t")
    api.post("/api/bindings/~/e/later/q/t")
    for hours, payload in [(3, "moved"), (1, "cancelled"), (2, "left")]:
        api.publish("", payload, exchange="later", headers={"x-delay": hours * 3_600_000})
    first = api.get(delayed + "?limit=2")
    rest = api.get(f"{delayed}?after={first['next']}")
    assert (first["total_count"], rest["next"]) == (3, None)
    assert payloads(first["items"] + rest["items"]) == ["cancelled", "left", "moved"]
    api.delete(f"{delayed}/{first['items'][0]['id']}")
    assert api.status("DELETE", f"{delayed}/{first['items'][0]['id']}") == 404
    api.put(f"{delayed}/{rest['items'][0]['id']}", {"delay_ms": 30_000})
    api.broker.advance_clock(31)
    assert eventually(lambda: api.peek("t")) == ["moved"]
    assert payloads(api.get(delayed)["items"]) == ["left"]


def test_broker_defaults_govern_every_topic(api):
    api.put(T)
    api.put("/api/default-policy", {"max-length": 1})
    try:
        api.publish("t", "a", "b")
        assert (api.peek("t", "default"), api.get("/api/default-policy")) == (
            ["b"],
            {"max-length": 1},
        )
    finally:
        api.delete("/api/default-policy")
    assert api.get(T + "/policy?applied=true")["max-length"] is None


def test_a_feature_flag_is_enabled_once_and_migrates_what_exists(api):
    def state():
        return {flag["name"]: flag["state"] for flag in api.get("/api/feature-flags")}[FLAG]

    api.put("/api/exchanges/~/brief", {"type": "fanout", "auto_delete": True})
    api.declare("t")
    api.post("/api/bindings/~/e/brief/q/t")
    assert state() == "disabled"
    assert [api.status("PUT", f"/api/feature-flags/{FLAG}/enable") for _ in "12"] == [204, 204]
    eventually(lambda: state() == "enabled")
    api.delete(T)
    assert api.status("GET", "/api/exchanges/~/brief") == 404
    assert "unsupported" in api.refusal(400, "PUT", "/api/feature-flags/khepri_db/enable")


def test_a_process_that_is_away_means_retry(make_broker):
    api = Api(make_broker(test_clock=False))
    api.put(T)
    assert api.status("POST", "/api/test/clock", {"advance_seconds": 1}) == 404
    api.broker.stop("scheduler")
    assert "scheduler" in api.refusal(503, "GET", "/api/jobs")
    assert "scheduler" in api.refusal(503, "GET", "/api/health/checks/processes")
    api.broker.kill("store")
    assert "the store does not answer" in api.refusal(503, "GET", T + "/stats")
    assert [api.status("GET", "/health/live"), api.status("GET", "/health/ready")] == [200, 503]
    api.broker.start("store")
    eventually(lambda: api.status("GET", "/health/ready") == 200)
    assert api.status("PUT", f"/api/topics/~/{unique()}") == 201
