"""Paging and filtering a topic's messages, the dry run, and what a publish answers."""

import pytest

from tests.harness.http import Api, payloads


def browse(api, query):
    found, after = [], ""
    while after is not None:
        page = api.get(f"/api/topics/~/q/browse?{query}&after={after}")
        found, after = found + page["items"], page["next"]
        assert len(found) <= 100
    return found


def test_paging_through_priorities_shows_each_message_once(api):
    api.declare("q", max_priority=9)
    for number in range(20):
        api.publish("q", str(number), priority=number % 3 * 4)
    in_order = [str(n) for n in sorted(range(20), key=lambda n: -(n % 3))]
    for count in (1, 7, 20):
        assert payloads(browse(api, f"subscription=default&count={count}")) == in_order
    assert api.get("/api/topics/~/q/browse?count=20")["next"] is None
    seen, position = [], 0
    while page := api.get(f"/api/topics/~/q/peek?count=6&position={position}"):
        seen, position = seen + payloads(page), page[-1]["position"] + 1
        assert len(seen) <= 20
    assert seen == in_order


def test_large_messages_fill_a_page(api, channel):
    api.declare("q")
    channel.confirm_delivery()
    for number in range(30):
        channel.basic_publish("", "q", b"%02d" % number + b"x" * 1_000_000)
    expected = [f"{number:02}" for number in range(30)]
    assert payloads(api.get("/api/topics/~/q/peek?count=50&truncate=2")) == expected
    assert payloads(browse(api, "count=25&truncate=2")) == expected


def test_peek_and_replay_take_the_same_filters(api):
    api.declare("q")
    api.declare("home")
    api.post("/api/bindings/~/e/amq.topic/q/q", {"routing_key": "#"})
    for n in range(12):
        more = {"message_id": f"m{n}", "correlation_id": f"c{n % 2}"}
        headers = {"id": f"task={n}", "n": n % 4, "odd": bool(n % 2)}
        api.publish(f"k.{n % 3}", str(n), exchange="amq.topic", headers=headers, **more)
    for query, expected in {
        "message_id=m1": [1],
        "header=id=task=1": [1],
        "header=n=3": [3, 7, 11],
        "header=odd=false&routing_key=k.0": [0, 6],
        "correlation_id=c1&routing_key=k/2": [5, 11],
        "header=absent=None": [],
    }.items():
        assert payloads(api.get(f"/api/topics/~/q/peek?{query}")) == list(map(str, expected))
        assert payloads(browse(api, f"count=1&{query}")) == list(map(str, expected))
    assert "NAME=VALUE" in api.refusal(400, "GET", "/api/topics/~/q/peek?header=id")
    report = api.post("/api/queues/~/q/replay", {"to": "home", "header": "n=3", "count": 2})
    assert (report["replayed"], report["remaining"]) == (2, 10)
    assert api.peek("home") == ["3", "7"]
    left = api.take("q")
    assert payloads(left) == [str(n) for n in range(12) if n not in (3, 7)]
    assert not any(message["redelivered"] for message in left)


def test_a_publish_says_who_took_it_and_who_refused(api):
    for queue in "ab":
        api.declare(queue)
    api.declare("small", max_length=1, overflow="reject-publish")
    for queue in ("a", "b", "small"):
        api.post(f"/api/bindings/~/e/amq.fanout/q/{queue}", {})
    path, body = "/api/exchanges/~/amq.fanout/publish", {"routing_key": "", "payload": ""}
    taken = api.post(path + "?explain=true", body)
    assert (taken["routed"], taken["queues"]) == (True, ["a", "b", "small"])
    assert api.take("a")[0]["properties"]["message_id"] == taken["message_id"]
    answer = api.try_publish("", exchange="amq.fanout", message_id="mine")
    assert answer.status == 409
    assert answer.json["rejections"] == [{"queue": "small", "reason": "maxlen"}]
    assert (answer.json["queues"], answer.json["message_id"]) == (["a", "b"], "mine")


@pytest.fixture
def routed(api):
    """A topic exchange feeds a queue and a headers exchange, which has an alternate."""
    alternate = {"alternate-exchange": "amq.fanout"}
    api.put("/api/exchanges/~/sorter", {"type": "headers", "arguments": alternate})
    for queue in ("eu", "big", "rest"):
        api.declare(queue)
    api.post("/api/bindings/~/e/amq.topic/q/eu", {"routing_key": "eu.*"})
    api.post("/api/bindings/~/e/amq.topic/e/sorter", {"routing_key": "#"})
    api.post("/api/bindings/~/e/sorter/q/big", {"arguments": {"size": 9, "kind": "box"}})
    api.post("/api/bindings/~/e/amq.fanout/q/rest", {})


def dry_run(api, key, **headers):
    body = {"routing_key": key, "properties": {"headers": headers}}
    return api.post("/api/exchanges/~/amq.topic/dry-run", body)


def test_a_dry_run_tells_the_way_and_why_a_binding_did_not_match(api, routed):
    answer = dry_run(api, "us.1", size="9")
    assert answer["queues"] == ["rest"]
    assert [(hop["destination"], hop["alternate"], hop["why"]) for hop in answer["path"]] == [
        ("sorter", False, ""),
        ("amq.fanout", True, ""),
        ("rest", False, ""),
        ("eu", False, "the routing key 'us.1' does not fit the pattern 'eu.*'"),
        ("big", False, "header 'size' is '9', not 9; header 'kind' is missing"),
    ]
    assert dry_run(api, "eu.1", size=9, kind="box")["queues"] == ["big", "eu"]
    assert api.peek("rest") == api.get("/api/why?vhost=~") == []
    assert "nope" in api.refusal(404, "POST", "/api/exchanges/~/nope/dry-run", {"routing_key": ""})


def test_a_dry_run_hides_what_the_user_may_not_see(api, routed):
    user = f"dry-{api.vhost}"
    api.put(f"/api/users/{user}", {"password": "p", "tags": "management"})
    api.put(f"/api/permissions/~/{user}", {"configure": "", "write": "topic", "read": "^eu$"})
    answer = dry_run(Api(api.broker, api.vhost, (user, "p")), "eu.1")
    assert answer["queues"] == [hop["destination"] for hop in answer["path"]] == ["eu"]
    assert "Your permissions hide some of its way." in answer["notices"]
