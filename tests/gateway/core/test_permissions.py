"""Patterns and topic permissions, as clients of a real broker meet them."""

from urllib.parse import quote

import pytest

from tests.harness.http import Api, names
from tests.harness.protocols import Amqp091, Amqp10, Denied, Login, Stomp, ZeroMq, denied_by
from tests.harness.support import unique

BACKTRACKING = r"^([a-z0-9]+[._-]?)+\.dlq$"
COSTLY = "orders.payment_confirmation.europe_west.dlq.retry"


@pytest.fixture
def user(api):
    name = unique("user")
    api.put(f"/api/users/{name}", {"password": "secret", "tags": "management"})
    yield name
    api.delete(f"/api/users/{name}")


def grant(api, user, pattern):
    api.put(f"/api/permissions/~/{user}", dict.fromkeys(("configure", "write", "read"), pattern))
    return Api(api.broker, api.vhost, (user, "secret"))


def test_a_permission_is_read_as_rabbitmq_reads_it(api, user):
    theirs = grant(api, user, "^(?![[:upper:]]+[.]).*")
    assert theirs.status("PUT", "/api/queues/~/HR.salaries") == 401
    assert theirs.status("PUT", "/api/queues/~/hr.salaries") == 201


def test_a_backtracking_pattern_is_answered_and_grants_nothing(api, user):
    api.put("/api/policies/~/slow", {"pattern": BACKTRACKING, "definition": {"max-length": 1}})
    theirs = grant(api, user, BACKTRACKING)
    theirs.declare("orders.payment_confirmation.europe_west.dlq")
    assert theirs.status("PUT", f"/api/queues/~/{COSTLY}") == 401
    api.declare(COSTLY)
    api.publish(COSTLY, "one", "two")
    assert api.peek(COSTLY) == ["one", "two"]
    filtered = "/api/queues/~?use_regex=true&name="
    assert COSTLY not in names(api.get(filtered + quote(BACKTRACKING)))
    assert names(api.get(filtered + quote(r"(?<=[.])RETRY\z"))) == [COSTLY]


def consume(client, queue):
    match client:
        case Amqp091():
            with denied_by(*client.ERRORS):
                client.channel.basic_consume(queue, print)
        case Amqp10():
            with client.refusals():
                client.connection.create_receiver(f"/queues/{queue}")
        case Stomp():
            client.ask("subscribe", f"/amq/queue/{queue}", "s", receipt="r")
        case ZeroMq():
            with denied_by(*client.ERRORS):
                client.client.consume(queue)


def test_a_topic_permission_keeps_a_device_out_of_other_sessions(api, user):
    queue = "mqtt-session-other"
    api.declare(queue)
    theirs = grant(api, user, r"^(mqtt-|amq[.]topic$)")
    login = Login(user, "secret", api.vhost)
    limits = {"exchange": "amq.topic", "write": "^{username}[.]", "read": "^{username}[.]"}
    api.put(f"/api/topic-permissions/~/{user}", limits)
    assert "only MQTT" in theirs.refusal(401, "GET", f"/api/topics/~/{queue}/peek")
    get = {"ackmode": "ack_requeue_true"}
    assert "only MQTT" in theirs.refusal(401, "POST", f"/api/queues/~/{queue}/get", get)
    tapped = {"arguments": {"x-dead-letter-exchange": "amq.topic"}}
    assert "only MQTT" in theirs.refusal(401, "PUT", "/api/queues/~/mqtt-session-next", tapped)
    protocols = (Amqp091, Stomp, ZeroMq, Amqp10)
    for protocol in protocols:
        with protocol(api.broker, login) as client, pytest.raises(Denied):
            consume(client, queue)
    api.put(f"/api/topic-permissions/~/{user}", limits | {"read": ".*"})
    for protocol in protocols:
        with protocol(api.broker, login) as client:
            consume(client, queue)
