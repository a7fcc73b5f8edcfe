from contextlib import ExitStack

import pytest

from tests.gateway.amqp10 import amqp
from tests.gateway.amqp10.wire import Wire, greeting


@pytest.fixture
def queue(channel):
    """The address of the durable queue `q`."""
    channel.queue_declare("q", durable=True)
    return "/queues/q"


@pytest.fixture
def connect(broker, vhost):
    """Opens Qpid Proton connections."""
    utils = pytest.importorskip("proton.utils")
    with ExitStack() as stack:

        def make(to=broker, **options):
            defaults = {"user": "guest", "password": "guest", "allowed_mechs": "PLAIN"}
            options = defaults | {"virtual_host": f"vhost:{vhost}"} | options
            made = utils.BlockingConnection(f"amqp://{to.host}:{to.amqp_port}", 15, **options)
            stack.callback(made.close)
            return made

        yield make


@pytest.fixture
def client(connect):
    return connect()


@pytest.fixture
def dial(broker, vhost):
    """Opens frame-level connections, by default with one session begun."""
    with ExitStack() as stack:

        def make(first_bytes=None, to=broker, **options):
            start = first_bytes or greeting(vhost if to is broker else "/", **options)
            wire = Wire(to, start)
            stack.callback(wire.close)
            if first_bytes is None:
                wire.opened = wire.until(amqp.Open)
                wire.until(amqp.Begin)
            return wire

        yield make
