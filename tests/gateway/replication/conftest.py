"""Two clusters that know each other. A test that kills part of one starts it again."""

from contextlib import ExitStack

import pytest

from keepwhile.client import Client
from keepwhile.testing import Broker
from tests.gateway.replication.clusters import Cluster, access_to
from tests.harness.support import unique

QUICK = {"job_intervals": {"replication": 0.05, "cluster_migration": 0.05}}


@pytest.fixture(scope="package")
def brokers():
    with (
        Broker(cluster_name="blue", gateways=2, gateway_grace_seconds=0.3, **QUICK) as blue,
        Broker(cluster_name="green", **QUICK) as green,
    ):
        assert blue.http("PUT", "/api/clusters/green", access_to(green)).status == 201
        assert green.http("PUT", "/api/clusters/blue", access_to(blue)).status == 201
        yield blue, green


@pytest.fixture
def clusters(brokers):
    vhost = unique("vhost")
    with ExitStack() as stack:

        def connect(broker, **options):
            return stack.enter_context(Client(broker.zmq_url, vhost=vhost, timeout=15, **options))

        for broker in brokers:
            assert broker.http("PUT", f"/api/vhosts/{vhost}").status == 201
            stack.callback(broker.http, "DELETE", f"/api/vhosts/{vhost}")
        yield [Cluster(broker, vhost, connect) for broker in brokers]
        for broker in brokers:
            broker.start()
    for broker in brokers:
        assert "Traceback" not in broker.logs()


@pytest.fixture
def blue(clusters):
    return clusters[0]


@pytest.fixture
def green(clusters):
    return clusters[1]
