from contextlib import ExitStack

import pytest

from keepwhile.client import Client
from tests.gateway.zeromq.plain import Dealer
from tests.harness.support import unique


@pytest.fixture
def connect(request):
    """`connect()` gives a client of the shared broker, and `connect(other)` of another one."""
    with ExitStack() as stack:

        def make(to=None, **options):
            to = to or request.getfixturevalue("broker")
            return stack.enter_context(Client(to.zmq_url, **{"timeout": 20, **options}))

        yield make


@pytest.fixture
def client(broker, connect):
    return connect()


@pytest.fixture
def queue(client):
    name = client.declare_queue(unique("queue")).name
    yield name
    client.delete_queue(name)


@pytest.fixture
def dealer(broker):
    with Dealer(broker.zmq_url) as plain:
        plain.hello()
        yield plain
