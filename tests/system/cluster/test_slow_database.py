"""A store whose link to PostgreSQL is slow is still alive."""

from contextlib import closing

import pytest

from keepwhile.client import Client
from tests.harness.cluster import await_shares
from tests.store.storage.relay import Relay

pytestmark = pytest.mark.long

MIB = 1024 * 1024


def test_a_commit_that_outlasts_the_lease_does_not_end_the_term(make_broker, database):
    with closing(Relay(database, bytes_per_second=2 * MIB)) as relay:
        broker = make_broker(storage=relay.url, stores=2)
        await_shares(broker, 32, 32)
        with Client(broker.zmq_url, timeout=60) as client:
            client.declare_queue("large")
            client.publish("large", bytes(MIB)).check()
            client.publish("large", bytes(14 * MIB)).check()
            assert [len(each.body) // MIB for each in client.get_many("large", 1)] == [1]
            assert client.inspect_queue("large").messages == 1
        assert "has run out" not in broker.logs()
        assert "not serving" not in broker.logs()
        broker.stop()
