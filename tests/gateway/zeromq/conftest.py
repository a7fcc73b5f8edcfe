import pytest

from tests.harness.zeromq import Dealer, client, connect, queue  # noqa: F401


@pytest.fixture
def dealer(broker):
    with Dealer(broker.zmq_url) as plain:
        plain.hello()
        yield plain
