"""`keepwhile mqtt`."""

from contextlib import ExitStack
from functools import partial

import pytest

from tests.harness.mqtt import Clients
from tests.harness.support import eventually


@pytest.fixture
def clients(broker):
    with ExitStack() as stack:
        yield Clients(broker, stack)


@pytest.fixture
def login(vhost):
    return {"user": f"{vhost}:guest", "password": "guest"}


def test_rules_are_set_listed_and_deleted(cli, clients, login):
    cli("mqtt rules set user:guest", "topic write living room/#", "topic a")
    rules = ["topic write living room/#", "topic readwrite a"]
    assert [(row["name"], row["rules"]) for row in cli.json("mqtt rules list")] == [
        ("user:guest", rules)
    ]
    assert "did you mean 'read'" in cli.fails(1, "mqtt rules set user:guest", "topic raed a")
    assert all(rule in cli("mqtt rules list") for rule in rules)
    assert clients(**login).publish("b").reason == 0x87
    cli("mqtt rules delete user:guest")
    assert cli.json("mqtt rules list") == []
    assert clients(**login).publish("b").reason < 0x80


def test_retained_messages_are_listed_and_deleted(cli, clients, login):
    client = clients(**login)
    for name in ("a/1", "a/2", "b"):
        client.publish(name, b"on", retain=True)
    assert [row["topic"] for row in cli.json("mqtt retained list a/+")] == ["a/1", "a/2"]
    first = cli.run("mqtt retained list --limit 1")
    assert "a/1" in first.stdout and "a/2" not in first.stdout and "more" in first.stderr
    assert "2 retained messages deleted" in cli("mqtt retained delete", "a/#")
    assert [row["topic"] for row in cli.json("mqtt retained list")] == ["b"]


def test_sessions_are_listed_and_deleted(cli, clients, login):
    connect = partial(clients.lasting, "a/lamp", **login)
    client = connect()
    client.subscribe("light/#")
    client.disconnect()
    eventually(lambda: [row["connected"] for row in cli.json("mqtt sessions list")] == [False])
    assert "light/#" in cli("mqtt sessions list")
    cli("mqtt sessions delete a/lamp")
    assert not connect().connack.present
