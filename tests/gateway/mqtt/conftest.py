from contextlib import ExitStack

import pytest

from keepwhile.testing import Broker
from tests.harness.mqtt import Clients
from tests.harness.postgres import postgres  # noqa: F401
from tests.harness.support import unique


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
