from contextlib import ExitStack

import psutil
import pytest

from keepwhile.testing import Broker
from tests.gateway.mqtt.raw import CONNACK, Raw, connect_packet
from tests.harness.postgres import postgres  # noqa: F401
from tests.harness.support import eventually, unique


class Clients:
    """Connects raw clients to one broker. They are closed with the test."""

    def __init__(self, broker, stack):
        self.broker = broker
        self._stack = stack

    def socket(self, version=5, gateway=None):
        """A connection that has sent nothing yet, to any gateway or to the named one."""
        while True:
            client = Raw(self.broker.mqtt_port, version)
            self._stack.callback(client.close)
            if gateway is None or eventually(lambda c=client: self._gateway_of(c)) == gateway:
                return client
            client.close()

    def __call__(self, client_id=None, version=5, *, gateway=None, reason=0, **options):
        client = self.socket(version, gateway)
        client_id = unique("client") if client_id is None else client_id
        client.send(connect_packet(client_id, version, **options))
        client.connack = client.read()
        assert (client.connack.kind, client.connack.reason) == (CONNACK, reason), client.connack
        return client

    def lasting(self, client_id, version=5, **options):
        """A client that resumes its session, and leaves it behind."""
        expiry = {"SessionExpiryInterval": 3600} if version == 5 else {}
        return self(client_id, version, **{"clean": False} | expiry | options)

    def _gateway_of(self, client):
        for name, pid in self.broker.processes().items():
            if name.startswith("gateway"):
                connections = psutil.Process(pid).net_connections("tcp4")
                if any(each.raddr and each.raddr.port == client.local_port for each in connections):
                    return name
        return None


@pytest.fixture
def clients_of():
    with ExitStack() as stack:
        yield lambda broker: Clients(broker, stack)


@pytest.fixture
def connect(broker, clients_of):
    return clients_of(broker)


@pytest.fixture(scope="package")
def own_broker():
    """For the tests that kill processes or move the clock."""
    with Broker(gateways=2, message_bytes_max=10_000) as private:
        yield private


@pytest.fixture
def connect_own(own_broker, clients_of):
    own_broker.start()
    return clients_of(own_broker)


@pytest.fixture
def topic():
    """A topic name, and the root of others, that no other test uses."""
    return unique("topic")


@pytest.fixture
def client_id():
    return unique("client")
