"""The audit log says who logged in, and who changed what, from where."""

import json
from dataclasses import replace

import pytest

from keepwhile.client import Client
from keepwhile.testing import Broker
from tests.harness.protocols import PROTOCOLS, Denied, Login
from tests.harness.support import eventually


@pytest.fixture(scope="module")
def audited():
    with Broker(audit_log="all", log_level="error", log_format="json") as broker:
        yield broker


def entries(broker, **wanted):
    records = (json.loads(line) for line in broker.logs().splitlines() if '"action"' in line)
    return [record for record in records if record.items() >= wanted.items()]


def actions(broker, **wanted):
    return [record["action"] for record in entries(broker, **wanted)]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_logins_and_refused_ones_are_logged(audited, protocol):
    login = Login(protocol.__name__, "secret")
    audited.http("PUT", f"/api/users/{login.user}", {"password": "secret"})
    rights = dict.fromkeys(("configure", "write", "read"), ".*")
    audited.http("PUT", f"/api/permissions/%2F/{login.user}", rights)
    with protocol(audited, login):
        [entry] = eventually(lambda: entries(audited, user=login.user))
    assert (entry["action"], entry["host"], entry["vhost"]) == ("logged in", "127.0.0.1", "/")
    with pytest.raises(Denied), protocol(audited, replace(login, password="hunter2")):
        pass
    eventually(lambda: entries(audited, action=f"login refused for user '{login.user}'"))
    assert "hunter2" not in audited.logs() and "secret" not in audited.logs()


def test_a_clients_changes_are_logged_but_not_its_private_queues(audited):
    with Client(audited.zmq_url) as client:
        client.bind("amq.direct", client.declare_queue(exclusive=True).name)
        for _ in range(2):
            client.declare_exchange("x")
            client.declare_queue("line\nbreak")
            client.bind("x", "line\nbreak", "key")
        client.publish("key", "1", exchange="x").check()
        client.purge("line\nbreak")
        client.skip("line\nbreak", "default", 1)
        client.unbind("x", "line\nbreak", "key")
        client.delete_exchange("x")
        client.delete_queue("line\nbreak")
    assert actions(audited, user="guest", protocol="ZeroMQ") == [
        "logged in",
        "declared exchange 'x'",
        r"declared queue 'line\nbreak'",
        r"bound 'line\nbreak' to exchange 'x' with key 'key'",
        r"purged queue 'line\nbreak' of 1 messages",
        r"asked for skip on subscription 'default' of queue 'line\nbreak'",
        r"unbound 'line\nbreak' from exchange 'x' with key 'key'",
        "deleted exchange 'x'",
        r"deleted queue 'line\nbreak' with 0 messages",
    ]


def test_requests_that_change_something_are_logged_with_their_outcome(audited):
    audited.http("PUT", "/api/vhosts/v")
    audited.http("PUT", "/api/queues/v/q", {})
    audited.http("GET", "/api/queues/v/q")
    audited.http("POST", "/api/queues/v/q/replay", {})
    audited.http("DELETE", "/api/queues/v/missing/contents")
    assert actions(audited, vhost="v", protocol="HTTP") == [
        "PUT /api/vhosts/v: 201",
        "PUT /api/queues/v/q: 201",
        "POST /api/queues/v/q/replay: 200",
        "DELETE /api/queues/v/missing/contents: 404",
    ]
    audited.http("GET", "/api/whoami", auth=("intruder", "x"))
    assert "login refused for user 'intruder'" in actions(audited, protocol="HTTP")
    assert actions(audited, user="guest", protocol="HTTP").count("logged in") == 1


def test_by_default_changes_are_logged_and_logins_are_not(broker, vhost):
    with Client(broker.zmq_url, vhost=vhost) as client:
        client.declare_queue("q")
    line = f"audit: user 'guest' at 127.0.0.1 over ZeroMQ in vhost '{vhost}': "
    assert line + "declared queue 'q'" in broker.logs()
    assert line + "logged in" not in broker.logs()
