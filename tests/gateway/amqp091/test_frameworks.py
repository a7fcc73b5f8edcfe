"""Unmodified aio-pika, Celery and Dramatiq."""

import asyncio
import contextlib
import os
import queue
import subprocess
import sys
from pathlib import Path

import aio_pika
import aio_pika.patterns
import dramatiq
import pytest
from dramatiq.brokers.rabbitmq import RabbitmqBroker

from tests.gateway.amqp091.celery_app import make_app
from tests.harness.amqp091 import ready, take
from tests.harness.support import eventually


def test_aio_pika(url):
    async def main():
        async with await aio_pika.connect_robust(url) as connection:
            channel = await connection.channel(on_return_raises=True)
            await channel.set_qos(prefetch_count=10)
            exchange = await channel.declare_exchange("events", "topic")
            inbox = await channel.declare_queue("q", durable=True)
            await inbox.bind(exchange, "a.#")
            sent = [
                aio_pika.Message(b"%d" % n, headers={"n": n * 1000, "f": 0.5}) for n in range(100)
            ]
            await asyncio.gather(*(exchange.publish(message, "a.b") for message in sent))
            with pytest.raises(aio_pika.exceptions.PublishError):
                await exchange.publish(aio_pika.Message(b"lost"), "b")
            received = []
            async with inbox.iterator() as messages:
                async for message in messages:
                    await message.ack()
                    received.append((message.body, message.headers))
                    if len(received) == len(sent):
                        break
            assert received == [(message.body, message.headers) for message in sent]
            assert (await inbox.declare()).message_count == 0

            async def double(*, value):
                return value * 2

            rpc = await aio_pika.patterns.JsonRPC.create(await connection.channel())
            await rpc.register("double", double, auto_delete=True)
            assert await rpc.call("double", {"value": 21}) == 42

    asyncio.run(asyncio.wait_for(main(), 30))


@contextlib.contextmanager
def celery_worker(url, tmp_path, quorum=False):
    command = [sys.executable, "-m", "celery", "-A", "tests.gateway.amqp091.celery_app", "worker"]
    options = [
        "--pool=solo",
        "--concurrency=1",
        "--task-events",
        "--without-mingle",
        "--loglevel=info",
    ]
    environment = os.environ | {"TEST_BROKER_URL": url} | ({"TEST_QUORUM": "1"} if quorum else {})
    log = tmp_path / "worker.log"
    with log.open("w") as output:
        worker = subprocess.Popen(
            command + options,
            env=environment,
            cwd=Path(__file__).parents[3],
            stdout=output,
            stderr=output,
        )
    try:
        eventually(lambda: " ready." in log.read_text() or worker.poll() is not None, timeout=60)
        with make_app(url, quorum) as app:
            yield app, worker
    finally:
        worker.kill()
        worker.wait()
        print(log.read_text())


def test_celery(url, channel, tmp_path):
    with celery_worker(url, tmp_path) as (app, worker):
        add = app.tasks["add"]
        assert list(app.control.inspect(timeout=15, limit=1).ping().values()) == [{"ok": "pong"}]
        channel.queue_declare("events", exclusive=True)
        channel.queue_bind("events", "celeryev", "task.#")
        result = add.delay(1, 2)
        assert result.get(timeout=15) == 3
        assert result.id.encode() in take(channel, "events")[2]
        assert add.apply_async((2, 2), countdown=0.2).get(timeout=15) == 4

        # More waiting tasks than the prefetch must not hold up one that is due.
        for _ in range(5):
            add.apply_async((0, 0), countdown=600)
        assert add.delay(2, 3).get(timeout=15) == 5
        assert ready(channel, "celery") == 0
        app.control.inspect(timeout=15, limit=1).ping()  # By now the last late ack has left.
        worker.kill()
        eventually(lambda: ready(channel, "celery") == 5)


def test_celery_delays_in_the_broker_on_quorum_queues(url, channel, tmp_path):
    with celery_worker(url, tmp_path, quorum=True) as (app, _):
        add = app.tasks["add"]
        add.apply_async((0, 0), countdown=2**27)
        eventually(lambda: ready(channel, "celery_delayed_27") == 1)
        assert add.apply_async((20, 22), countdown=1).get(timeout=15) == 42


def test_dramatiq(url, channel):
    broker = RabbitmqBroker(url=url, confirm_delivery=True, max_priority=10)
    done = queue.Queue()

    @dramatiq.actor(broker=broker, max_retries=0)
    def work(value):
        done.put(1 / value)

    worker = dramatiq.Worker(broker, worker_threads=1, worker_timeout=50)
    worker.start()
    try:
        work.send(2)
        assert done.get(timeout=15) == 0.5
        work.send_with_options(args=(4,), delay=100, broker_priority=5)
        assert done.get(timeout=15) == 0.25
        failing = work.send(0)
        assert failing.message_id.encode() in take(channel, "default.XQ")[2]
    finally:
        worker.stop()
        broker.close()
