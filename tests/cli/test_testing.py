"""The broker that users get for their own tests."""

import socket
import stat
import subprocess
import sys

import pika
import pytest

from keepwhile.actors.host.runtime import runtime_dir
from keepwhile.testing import Broker, BrokerError
from tests.harness.amqp091 import connect_pika
from tests.harness.launching import gone, names, receive, send


def test_a_broker_survives_faults_and_leaves_nothing_behind():
    with Broker(default_user="a@b", default_password="p/w:%") as broker:
        private = [broker.data_dir, runtime_dir(broker.settings)]
        assert [stat.S_IMODE(folder.stat().st_mode) for folder in private] == [0o700, 0o700]
        with connect_pika(broker) as connection:
            queue = send(connection)

        crashed = broker.pid("store")
        broker.kill("store")
        with pytest.raises(BrokerError, match="store is not running"):
            broker.pid("store")
        broker.start("store")
        assert broker.pid("store-0") != crashed

        broker.restart(gateways=2)
        pids = broker.processes()
        assert pids.keys() == names(2)
        with connect_pika(broker) as connection:
            assert receive(connection, queue) == queue

    assert gone(*pids.values())
    assert not any(folder.exists() for folder in private)


@pytest.mark.keepwhile(cluster_name="marked")
def test_the_fixture_fences_queues_and_advances_the_clock(keepwhile_broker):
    assert keepwhile_broker.http("GET", "/api/overview").json["cluster_name"] == "marked"
    with connect_pika(keepwhile_broker) as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        channel.queue_declare("a/b", durable=True, arguments={"x-message-ttl": 3_600_000})

        keepwhile_broker.fence("a/b")
        with pytest.raises(pika.exceptions.NackError):
            channel.basic_publish("", "a/b", b"refused")
        keepwhile_broker.unfence("a/b")
        channel.basic_publish("", "a/b", b"kept for an hour")

        keepwhile_broker.advance_clock(3000)
        assert channel.queue_declare("a/b", passive=True).method.message_count == 1
        keepwhile_broker.advance_clock(601)
        assert channel.queue_declare("a/b", passive=True).method.message_count == 0

    with pytest.raises(BrokerError, match="404"):
        keepwhile_broker.fence("absent")


def test_a_broker_that_cannot_start_says_why():
    with pytest.raises(BrokerError, match="did you mean gateways"):
        Broker(gateway=2)
    with socket.create_server(("127.0.0.1", 0)) as stranger:
        broker = Broker(amqp_port=stranger.getsockname()[1])
        with pytest.raises(BrokerError, match=r"amqp_port.*in use"), broker:
            pass
    assert broker.processes() == {}
    assert not broker.data_dir.exists()


def test_the_plugin_imports_nothing_but_itself():
    program = (
        "import sys, pytest; before = set(sys.modules); import keepwhile.cli.pytest_plugin; "
        "print(*sorted(set(sys.modules) - before))"
    )
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert loaded == ["keepwhile", "keepwhile.cli", "keepwhile.cli.pytest_plugin"]
