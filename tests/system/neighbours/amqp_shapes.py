"""What one AMQP client, or an administrator, may do within the limits."""

import os
import random
import tempfile
import time

from pamqp import commands

from bench.generator import amqp091
from bench.generator.amqp091_setup import (
    Channel,
    RefusedError,
    answer,
    call_all,
    durable_queue,
    encode,
)
from bench.generator.contents import uniform
from bench.generator.flow import Flow
from bench.generator.ledger import Expected, Ledger
from bench.generator.link import Link
from tests.harness.support import eventually
from tests.system.neighbours.scene import PATIENCE_SECONDS, drop

_FRAMES_OF_A_DELIVERY = 3
_BACKTRACKING = r"^([a-z0-9]+[._-]?)+\.dlq$"
_IMPORT_QUEUES_MAX = 250_000  # They fit in one request.


def _hold(scene, count):
    """Fills a queue, and returns a connection that has all of it unacknowledged."""
    port = scene.broker.amqp_port
    call_all(port, [durable_queue("held")])
    with Flow(amqp091.publishers(port, ["held"], uniform(100), window=2000), []) as flow:
        flow.run(messages=count)
    holder = Channel(port)
    holder.call(commands.Basic.Consume(queue="held"))
    for _ in range(count * _FRAMES_OF_A_DELIVERY):
        answer(holder.link)
    return holder


def _acknowledge_and_leave(scene, count, tags):
    with _hold(scene, count) as holder:
        holder.link.send_all(b"".join(encode(commands.Basic.Ack(tag)) for tag in tags))
        holder.message_count("held")  # Its answer follows the acknowledgements.
    with Channel(scene.broker.amqp_port) as monitor:
        eventually(lambda: monitor.message_count("held") == count - len(tags), PATIENCE_SECONDS)


def gaps(scene, count):
    """A consumer acknowledges every second delivery, and disconnects."""
    _acknowledge_and_leave(scene, count, range(1, count + 1, 2))


def random_acks(scene, count):
    """A consumer acknowledges all its deliveries in random order."""
    _acknowledge_and_leave(scene, count, random.Random(0).sample(range(1, count + 1), count))


def patterns(scene, count):
    """Queues are declared against a policy and a permission that backtrack without end."""
    names = [f"orders.payment_confirmation.europe_west.retry{index}" for index in range(count)]
    policy = {"pattern": _BACKTRACKING, "definition": {"max-length": 10}}
    scene.http("PUT", "/api/policies/%2F/backtracking", policy)
    call_all(scene.broker.amqp_port, map(durable_queue, names))
    rights = {"configure": _BACKTRACKING, "write": ".*", "read": ".*"}
    scene.http("PUT", "/api/permissions/%2F/guest", rights)
    for name in names:
        with Channel(scene.broker.amqp_port) as channel:
            try:
                channel.call(durable_queue(f"new.{name}"))
            except RefusedError as refusal:
                assert refusal.code == 403, refusal
            else:
                raise AssertionError(f"new.{name} does not match the permission, but was declared")


def _import_queues(scene, count):
    for first in range(0, count, _IMPORT_QUEUES_MAX):
        numbers = range(first, min(first + _IMPORT_QUEUES_MAX, count))
        queues = [{"name": f"queue-{each}", "vhost": "/", "durable": True} for each in numbers]
        scene.http("POST", "/api/definitions", {"queues": queues})
    assert scene.http("GET", "/api/queues?page=1&page_size=1")["total_count"] == count + 1


def definitions(scene, count):
    """An administrator imports queues."""
    _import_queues(scene, count)


def many_queues(scene, count):
    """With many queues, monitors poll, a policy changes and the store restarts."""
    _import_queues(scene, count)
    deepest = "/api/queues?page=1&page_size=100&sort=messages"
    for path in ("/metrics", "/metrics/per-object", "/api/queues", deepest):
        scene.http("GET", path)
    policy = {"pattern": "^queue-", "definition": {"max-length": 10}}
    scene.http("PUT", "/api/policies/%2F/all", policy)
    scene.await_calm()
    scene.restart_store()


def _seconds_to_sync(folder, size):
    with tempfile.TemporaryFile(dir=folder) as file:
        content, started = os.urandom(size), time.monotonic()
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
        return time.monotonic() - started


def large_message(scene, megabytes):
    """One large message passes through a queue."""
    port, size = scene.broker.amqp_port, megabytes * 1_000_000
    with scene.outage():
        # SQLite writes it to its log, and then to its main file.
        scene.wait_seconds_max += 2 * _seconds_to_sync(scene.broker.data_dir, size)
    contents = uniform(size, count=1)
    call_all(port, [durable_queue("large")])
    consumer = amqp091.consumer(port, "large", Ledger(Expected(contents)), prefetch=1)
    with Flow(amqp091.publishers(port, ["large"], contents, window=1), [consumer]) as flow:
        flow.run(messages=1)


def unread_log(scene, count):
    """Nobody reads the broker's standard error, while clients make it log."""
    for _ in range(count):
        with Channel(scene.broker.amqp_port) as channel:
            assert not channel.exists(commands.Queue.Declare(queue="absent", passive=True))
        link = Link(scene.broker.mqtt_port)
        link.send_all(b"\xff\x00")
        link.socket.recv(100)
        drop(link)
