import contextlib

import pika
import pytest

from tests.gateway.amqp091.wire import Wire


@pytest.fixture
def url(broker, vhost):
    return broker.amqp_url_for(vhost)


@pytest.fixture
def connect(request):
    """Opens pika connections, by default to this test's vhost. They end with the test."""
    opened = []

    def connect(url=None):
        opened.append(
            pika.BlockingConnection(pika.URLParameters(url or request.getfixturevalue("url")))
        )
        return opened[-1]

    yield connect
    for connection in opened:
        with contextlib.suppress(pika.exceptions.AMQPError):
            connection.close()


@pytest.fixture
def wire(broker, vhost):
    """A raw connection with channel 1 open."""
    with Wire(broker.amqp_port) as wire:
        wire.open(vhost)
        yield wire
