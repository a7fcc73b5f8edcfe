"""The tree's promises, with real processes and a stock client."""

import os
import signal
from contextlib import closing

import apsw
import psutil
import pytest

from keepwhile.actors.model.records import Flag
from keepwhile.store.storage import FORMAT_VERSION
from keepwhile.store.storage.sqlite import FILE_NAME, SqliteStorage
from keepwhile.testing import Broker, BrokerError
from tests.harness.amqp091 import connect_pika
from tests.harness.support import eventually, unique
from tests.store.rig import Rig


@pytest.fixture(scope="module")
def own_broker():
    with Broker(gateways=2, gateway_grace_seconds=1) as broker:
        yield broker


@pytest.fixture
def channels(own_broker):
    """One channel on each gateway, by the gateway's pid."""
    own_broker.start()
    found = {}

    def connect():
        connection = connect_pika(own_broker)
        port = connection._impl._transport._sock.getsockname()[1]
        pid = next(pid for pid in own_broker.processes().values() if _serves(pid, port))
        if pid in found:
            connection.close()
        else:
            found[pid] = connection.channel()
            found[pid].confirm_delivery()
        return len(found) == 2

    eventually(connect, interval=0)
    return found


def _serves(pid, port):
    return any(
        each.raddr and each.raddr.port == port for each in psutil.Process(pid).net_connections()
    )


def exists(broker, kind, name):
    return broker.http("GET", f"/api/{kind}/%2F/{name}").status == 200


def test_a_bind_is_seen_at_once_through_another_gateway_even_a_frozen_one(channels):
    (_, binder), (pid, publisher) = channels.items()
    queue = binder.queue_declare("", exclusive=True).method.queue
    for key in map(str, range(20)):
        binder.queue_bind(queue, "amq.direct", key)
        publisher.basic_publish("amq.direct", key, b"", mandatory=True)
    os.kill(pid, signal.SIGSTOP)
    try:
        binder.queue_bind(queue, "amq.direct", "late")
        # It waits in the socket, so the gateway meets it as it wakes.
        publisher._impl.basic_publish("amq.direct", "late", b"")
        publisher.connection.process_data_events()
    finally:
        os.kill(pid, signal.SIGCONT)
    eventually(lambda: binder.queue_declare(queue, passive=True).method.message_count == 21)


def test_a_killed_gateway_is_cleaned_up_and_its_deliveries_go_to_others(own_broker, channels):
    doomed, survivor = (channels[own_broker.pid(f"gateway-{number}")] for number in (1, 0))
    shared, own, exchange = unique(), unique(), unique()
    doomed.queue_declare(shared, durable=True)
    doomed.queue_declare(own, exclusive=True)
    doomed.exchange_declare(exchange, auto_delete=True)
    doomed.queue_bind(own, exchange)
    doomed.basic_publish("", shared, b"held")
    assert next(doomed.consume(shared))[2] == b"held"
    own_broker.kill("gateway-1")
    method, _, body = next(survivor.consume(shared, inactivity_timeout=15))
    assert (body, method.redelivered) == (b"held", True)
    assert not exists(own_broker, "queues", own)
    assert not exists(own_broker, "exchanges", exchange)


def test_what_is_not_durable_outlives_a_store_crash_but_not_a_restart(own_broker, channels):
    channel, name = next(iter(channels.values())), unique()
    channel.queue_declare(name)
    channel.exchange_declare(name)
    channel.queue_bind(name, name)
    own_broker.kill("store")
    own_broker.start("store")
    channel.basic_publish(name, name, b"after", mandatory=True)
    assert channel.basic_get(name)[2] == b"after"
    own_broker.kill()
    own_broker.start()
    assert not exists(own_broker, "queues", name)
    assert not exists(own_broker, "exchanges", name)


@pytest.mark.parametrize("novelty", ["flag", "format"])
def test_a_folder_from_a_later_version_is_refused_by_name_and_untouched(tmp_path, novelty):
    rig = Rig(SqliteStorage.in_folder(tmp_path))
    if novelty == "flag":
        rig.store.metadata.write(Flag("from_the_future", enabled=True))
    rig.store.stop()
    rig.storage.close()
    if novelty == "format":
        with closing(apsw.Connection(str(tmp_path / FILE_NAME))) as database:
            database.pragma("user_version", FORMAT_VERSION + 1)

    def data():
        return {path.name: path.read_bytes() for path in tmp_path.glob(f"{FILE_NAME}*")}

    before, broker = data(), Broker(data_dir=tmp_path)
    named = "from_the_future" if novelty == "flag" else f"format {FORMAT_VERSION + 1}"
    with closing(broker), pytest.raises(BrokerError, match=named):
        broker.start("store")
    assert data() == before
