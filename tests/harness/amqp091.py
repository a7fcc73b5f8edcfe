"""What the tests do with pika again and again."""

import contextlib

import pika
import pytest

from tests.harness.support import eventually


def connect_pika(broker, vhost="/"):
    return pika.BlockingConnection(pika.URLParameters(broker.amqp_url_for(vhost)))


def declare(channel, name="q", **arguments):
    """A durable queue. `max_length=1` stands for the argument `x-max-length`."""
    table = {"x-" + key.replace("_", "-"): value for key, value in arguments.items()}
    return channel.queue_declare(name, durable=True, arguments=table).method


def send(channel, key, *bodies, exchange="", mandatory=False, **properties):
    for body in bodies:
        fields = pika.BasicProperties(**{"delivery_mode": 2, **properties})
        channel.basic_publish(exchange, key, body, fields, mandatory)


def ready(channel, queue="q"):
    return channel.queue_declare(queue, passive=True).method.message_count


def drain(channel, queue="q"):
    """The bodies of all ready messages, as text."""
    bodies = []
    while (got := channel.basic_get(queue, auto_ack=True))[0]:
        bodies.append(got[2].decode())
    return bodies


def take(channel, queue="q", auto_ack=False):
    """Waits for a message, and gets it."""
    return eventually(lambda: (got := channel.basic_get(queue, auto_ack))[0] and got)


def pump(channel, until):
    def done():
        channel.connection.process_data_events(0.005)
        return until()

    return eventually(done, interval=0)


class Inbox:
    """A consumer that collects what it gets."""

    def __init__(self, channel, queue="q", **options):
        self.channel = channel
        self.messages = []
        self.tag = channel.basic_consume(
            queue, lambda _, *got: self.messages.append(got), **options
        )

    @property
    def bodies(self):
        return [body.decode() for _, _, body in self.messages]

    def wait(self, count):
        pump(self.channel, lambda: len(self.messages) >= count)
        return self.bodies


@contextlib.contextmanager
def refused(code, text=""):
    """Expects the broker to close the channel."""
    with pytest.raises(pika.exceptions.ChannelClosedByBroker) as caught:
        yield
    assert caught.value.reply_code == code, caught.value
    assert text in caught.value.reply_text
