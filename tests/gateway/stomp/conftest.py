from contextlib import ExitStack

import pytest

from tests.harness.stomp import Bare, Client


@pytest.fixture
def connect(broker, vhost):
    with ExitStack() as stack:
        yield lambda version="1.2": stack.enter_context(Client.over_tcp(broker, vhost, version))


@pytest.fixture
def bare(broker, vhost):
    with ExitStack() as stack:

        def make(version="1.2", login=True, **more):
            return stack.enter_context(Bare(broker, vhost if login else None, version, **more))

        yield make
