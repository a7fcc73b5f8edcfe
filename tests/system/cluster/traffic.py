"""Numbered messages through queues on every store, on one connection that must never break."""

import threading
from concurrent.futures import ThreadPoolExecutor

from keepwhile.client import Client
from tests.harness.support import eventually, unique

_BATCH = 10
_PATIENCE_SECONDS = 60


class Traffic:
    """On leaving its `with`, checks that each queue gave every message once, and in order.

    Consumers lag behind the publisher and hold deliveries, so that there is something to lose.
    """

    def __init__(self, broker, queues, persistent=True):
        self._client = Client(broker.zmq_url, reconnect_seconds=0, timeout=_PATIENCE_SECONDS)
        self._exchange = unique("traffic")
        self._persistent = persistent
        self._stopping = threading.Event()
        self._received = {queue: [] for queue in queues}
        self._sent = 0

    def __enter__(self):
        self._client.declare_exchange(self._exchange, "fanout")
        for queue in self._received:
            self._client.bind(self._exchange, queue)
        self._consumers = {
            queue: self._client.consume(queue, prefetch=3 * _BATCH) for queue in self._received
        }
        self._threads = ThreadPoolExecutor(1)
        self._running = self._threads.submit(self._run)
        self.await_progress()
        return self

    def _submit(self):
        numbers = range(self._sent, self._sent + _BATCH)
        self._sent += _BATCH
        # Some batches are large enough for the queues to share their payload.
        bodies = [b"%d" % number + b" " * (number % 200) for number in numbers]
        return self._client.submit("", bodies, exchange=self._exchange, persistent=self._persistent)

    def _receive(self, backlog):
        for queue, consumer in self._consumers.items():
            while len(self._received[queue]) < self._sent - backlog:
                message = consumer.receive(_PATIENCE_SECONDS)
                assert message, f"{queue} stopped after {self._received[queue][-3:]}"
                self._received[queue].append(int(message.body))
                message.ack()

    def _run(self):
        while not self._stopping.wait(0.01):
            for future in [self._submit() for _ in range(2)]:
                future.result(_PATIENCE_SECONDS).check()
            self._receive(backlog=6 * _BATCH)
        self._receive(backlog=0)
        self._client.sync()

    def await_progress(self):
        wanted = self._sent + 10 * _BATCH
        eventually(lambda: self._sent > wanted or self._running.done(), _PATIENCE_SECONDS)
        if self._running.done():
            self._running.result()

    def __exit__(self, failure, *_):
        self._stopping.set()
        with self._threads, self._client:
            if failure is None:
                self._running.result()
                for queue, numbers in self._received.items():
                    assert numbers == list(range(self._sent))
                    self._consumers[queue].cancel()
                    assert self._client.inspect_queue(queue).messages == 0
