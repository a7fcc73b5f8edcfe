"""Who may do what, and what bad requests get."""

import socket
from urllib.parse import quote

import pytest
from aiohttp.test_utils import make_mocked_request

from keepwhile.gateway.http import pages
from tests.harness.http import Api, names
from tests.harness.support import unique


@pytest.mark.parametrize("header", ["Basic !", "Basic /w==", "Bearer x", "Basic Z3Vlc3Q6bm8=", ""])
def test_bad_credentials_are_challenged(broker, header):
    answer = broker.http("GET", "/api/overview", auth=False, headers={"Authorization": header})
    assert (answer.status, answer.headers["WWW-Authenticate"][:5]) == (401, "Basic")


def test_guest_cannot_come_through_a_proxy(api, make_user):
    proxied = {"X-Forwarded-For": "192.0.2.1"}
    assert "loopback" in api.call("GET", "/api/whoami", headers=proxied).json["reason"]
    assert make_user("management").call("GET", "/api/whoami", headers=proxied).status == 200


@pytest.mark.parametrize(
    ("host", "status"),
    [
        *((name, 200) for name in ("LocalHost:1", "app.localhost", "127.0.0.1", "[::1]:80")),
        *((name, 401) for name in ("rebound.example:1", "localhost.example", "xlocalhost", "[")),
    ],
)
def test_guest_cannot_come_through_a_name_that_was_pointed_here(api, host, status):
    assert api.call("GET", "/api/whoami", headers={"Host": host}).status == status


def test_other_users_may_come_through_any_name(make_user):
    named = {"Host": "broker.example"}
    assert make_user("management").call("GET", "/api/whoami", headers=named).status == 200


def test_permissions_hold_over_http(api, make_user):
    api.declare("theirs", max_length=1)
    api.publish("theirs", "secret", "secret", message_id="hidden")
    user = make_user("management", "^mine", "^$", "^mine")
    user.declare("mine")
    assert names(user.get("/api/vhosts")) == [api.vhost]
    assert user.get("/api/why?vhost=~") == [] != api.get("/api/why?vhost=~")
    assert user.try_publish("mine").status == 401
    for method, path, body in [
        ("PUT", "/api/queues/~/other", None),
        ("DELETE", "/api/queues/~/theirs", None),
        ("DELETE", "/api/topics/~/theirs?dry_run=true", None),
        ("DELETE", "/api/queues/~/theirs/contents", None),
        ("GET", "/api/topics/~/theirs/peek", None),
        ("POST", "/api/queues/~/theirs/get", {"ackmode": "ack_requeue_true"}),
        ("POST", "/api/queues/~/mine/replay", {"to": "theirs"}),
        ("POST", "/api/topics/~/theirs/fence", None),
        ("POST", "/api/topics/~/theirs/subscriptions/default/skip", {"count": 1}),
        ("PUT", "/api/topics/~/mine2", {"policy": {"dead-letter-exchange": ""}}),
        ("POST", "/api/bindings/~/e/amq.topic/q/mine", None),
        ("GET", "/api/queues/%2F", None),
    ]:
        user.refusal(401, method, path, body)
    assert api.peek("theirs", "default") == ["secret"]
    api.delete(f"/api/permissions/~/{user.auth[0]}")
    user.refusal(401, "GET", "/api/queues/~/mine")


def test_an_exclusive_queue_is_closed_to_all_but_administrators(api, channel, make_user):
    channel.queue_declare("theirs", exclusive=True)
    channel.basic_publish("", "theirs", b"secret")
    user, topic = make_user("policymaker", ".*", ".*", ".*"), "/api/topics/~/theirs"
    for method, path, body in [
        ("DELETE", "/api/queues/~/theirs", None),
        ("DELETE", topic + "?force=true", None),
        ("GET", topic + "/peek", None),
        ("POST", topic + "/fence", None),
        ("PUT", topic + "/policy", {"max-length": 0}),
        ("PUT", topic + "/subscriptions/tap", None),
        ("DELETE", topic + "/subscriptions/default?force=true", None),
        ("POST", topic + "/subscriptions/default/skip", {"count": "all"}),
        ("POST", topic + "/subscriptions/default/seek", {"position": "next"}),
    ]:
        assert "locked" in user.refusal(400, method, path, body)
    assert user.get(topic + "/stats")["exclusive"]
    assert api.peek("theirs", "default") == ["secret"]
    api.delete(topic + "?force=true")


def test_monitoring_sees_all_and_changes_nothing(api, channel, make_user):
    api.declare("q")
    watcher, other = make_user("monitoring"), make_user("policymaker", ".*", ".*", ".*")
    assert watcher.get("/api/topics/~/q/stats")["name"] == "q"
    path = "/api/connections/" + quote(watcher.get("/api/vhosts/~/connections")[0]["name"])
    for target in (path, "/api/connections/username/guest", "/api/topics/~/q?force=true"):
        watcher.refusal(401, "DELETE", target)
    watcher.refusal(401, "GET", "/api/topics/~/q/peek")
    assert other.get("/api/connections") == []
    assert other.status("DELETE", path) == 404
    policy = {"pattern": "q", "definition": {"max-length": 1}}
    assert [other.status("PUT", f"/api/policies/{v}/p", policy) for v in ("~", "%2F")] == [201, 401]


def test_changes_to_a_user_take_effect_at_once(api, make_user):
    user = make_user("management")
    path = f"/api/users/{user.auth[0]}"
    api.put(path, {"tags": ["Monitoring", "Custom"]})
    assert user.get("/api/whoami")["tags"] == ["monitoring", "Custom"]
    api.put(path, {"password": "other"})
    user.refusal(401, "GET", "/api/whoami")
    assert Api(api.broker, auth=(user.auth[0], "other")).get("/api/whoami")["tags"]
    assert (api.get(path)["password_hash"], api.get(path)["has_password"]) == ("", True)


def test_a_user_that_is_read_changed_and_written_back_keeps_the_password(api, make_user):
    user = make_user("management")
    path = f"/api/users/{user.auth[0]}"
    api.put(path, api.get(path) | {"tags": ["monitoring"]})
    assert user.get("/api/whoami")["tags"] == ["monitoring"]

    api.put(path, api.get(path) | {"password": user.auth[1]})
    known_to_rabbitmq = {key: api.get(path)[key] for key in ("password_hash", "hashing_algorithm")}
    api.put(path, known_to_rabbitmq | {"tags": "policymaker"})
    assert user.get("/api/whoami")["tags"] == ["policymaker"]


@pytest.mark.parametrize("more", [{}, {"hashing_algorithm": "SHA256"}, {"has_password": False}])
def test_an_empty_hash_on_purpose_removes_the_password(api, make_user, more):
    user = make_user("management")
    api.put(f"/api/users/{user.auth[0]}", {"password_hash": ""} | more)
    user.refusal(401, "GET", "/api/whoami")


def test_a_clusters_password_is_never_shown(api):
    path = f"/api/clusters/{unique()}"
    api.put(path, {"url": "tcp://127.0.0.1:1", "user": "u", "password": "hunter2"})
    shown = [api.get(each) for each in (path, "/api/clusters", "/api/definitions")]
    api.delete(path)
    assert shown[0]["user"] == "u"
    assert "hunter2" not in str(shown) + api.broker.logs()
    api.refusal(400, "PUT", path, {"url": "tcp://u:hunter2@127.0.0.1:1"})


@pytest.mark.parametrize(
    "mistake",
    [
        *({"url": url} for url in ("nonsense", "amqp://127.0.0.1:1", "tcp://127.0.0.1:65536")),
        *({"advertise": {"amqp": place}} for place in ("amqp://green:5672/", "green:x", "::1", "")),
        {"advertise": {"zmq": "green:5570"}},
    ],
    ids=str,
)
def test_a_clusters_addresses_are_checked(api, mistake):
    body = {"url": "tcp://127.0.0.1:1"} | mistake
    assert "should look like" in api.refusal(400, "PUT", "/api/clusters/mistaken", body)


def test_other_sites_change_nothing(api):
    for headers in ({"Origin": "http://example.org"}, {"Sec-Fetch-Site": "same-site"}):
        answer = api.call("PUT", "/api/queues/~/q", headers=headers)
        assert answer.status == 403
        assert not [name for name in answer.headers if name.startswith("Access-Control")]
    assert api.call("PUT", "/api/queues/~/q", headers={"Origin": api.broker.http_url}).status == 201


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"{", 400),
        (b"\xff", 400),
        (b'{"arguments": {"a": ' + b"[" * 100_000, 400),
        (b'{"arguments": {"a": "\\ud800"}}', 400),
        (b'{"arguments": {"a": 1' + b"0" * 30 + b"}}", 400),
        (b" " * (1024 * 1024 + 1), 413),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bad_bodies_are_refused(api, body, status):
    api.refusal(status, "PUT", "/api/queues/~/q", body)
    assert api.get("/api/queues/~") == []


def test_paths_that_are_no_routes(broker):
    for path in ("/api/nothing", "/../server.py", "/%2E%2E/server.py", "/console/../pages.py"):
        assert broker.http("GET", path).status == 404
    assert broker.http("GET", "/api/queues/%FF").status == 400
    assert broker.http("POST", "/api/overview").headers["Allow"] == "GET"


@pytest.mark.parametrize("name", ["{a}", "a/b", "%2F", "%", "a+b c", "line\nend", "ü?#", ".."])
def test_a_name_in_a_path_may_hold_any_character(api, name):
    path = f"/api/queues/{api.vhost}/{quote(name, safe='')}"
    assert api.broker.http("PUT", path).status == 201
    assert api.broker.http("GET", path + "/").json["name"] == name
    assert names(api.broker.http("GET", f"/api/queues/{api.vhost}/").json) == [name]


def test_a_client_that_sends_no_request_is_dropped(strict_broker):
    broker = strict_broker
    with socket.create_connection((broker.host, broker.http_port), timeout=15) as silent:
        silent.sendall(b"GET /api/overview HTTP/1.1\r\n")
        assert silent.recv(1) == b""


def test_the_console_may_load_nothing_from_elsewhere(tmp_path, monkeypatch):
    (tmp_path / "index.html").write_text("<p>")
    (tmp_path / "notes.py").write_text("private")
    monkeypatch.setattr(pages, "_FOLDER", tmp_path)
    monkeypatch.setattr(pages, "_files", pages._files.__wrapped__)
    page = pages.find(make_mocked_request("GET", "/"), "/")
    assert (page.body, page.content_type) == (b"<p>", "text/html")
    sources = {
        rule.split(maxsplit=1)[1] for rule in page.headers["Content-Security-Policy"].split(";")
    }
    assert sources == {"'self'", "'none'"}
    again = make_mocked_request("GET", "/", {"If-None-Match": page.headers["ETag"]})
    assert pages.find(again, "/").status == 304
    assert pages.find(again, "/notes.py") is None
