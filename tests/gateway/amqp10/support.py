"""Helpers for tests with Qpid Proton. Importing this skips a module where Proton is missing."""

import pytest

from tests.harness.amqp091 import ready
from tests.harness.support import eventually, unique

proton = pytest.importorskip("proton")
reactor = pytest.importorskip("proton.reactor")
utils = pytest.importorskip("proton.utils")
Delivery, Message, symbol = proton.Delivery, proton.Message, proton.symbol


class Set(reactor.LinkOption):
    def __init__(self, properties=None, filters=None, capability=None, browse=False):
        self.properties, self.filters = properties, filters
        self.capability, self.browse = capability, browse

    def apply(self, link):
        if self.properties:
            link.properties = {symbol(key): value for key, value in self.properties.items()}
        if self.filters:
            filters = self.filters.items()
            link.source.filter.put_dict(
                {symbol(name): proton.Described(symbol(name), value) for name, value in filters}
            )
        if self.capability:
            link.source.capabilities.put_object(symbol(self.capability))
        if self.browse:
            link.source.distribution_mode = proton.Terminus.DIST_MODE_COPY


def receive(client, address):
    receiver = client.create_receiver(address, name=unique())
    message = receiver.receive()
    receiver.accept()
    receiver.close()
    return message


def settle(receiver, state, **fields):
    for name, value in fields.items():
        setattr(receiver.fetcher.unsettled[0].local, name, value)
    receiver.settle(state)


def get(channel, queue="q"):
    eventually(lambda: ready(channel, queue))
    return channel.basic_get(queue, auto_ack=True)[1:]
