"""Publishers and consumers that keep going through faults, and record all that they see.

    with Workload(broker, rate=3000) as workload:
        ...  # Break things, and mend them.
        workload.finish()
    assert not workload.violations()

It needs only the broker's addresses, so any number of stores and gateways will do.
"""

import importlib.util
import logging
import threading
import time
from collections import Counter
from contextlib import closing, suppress
from functools import partial
from typing import NamedTuple

from rich.table import Table

from keepwhile.client import Client
from tests.harness.support import eventually
from tests.system.chaos import clients
from tests.system.chaos.ledger import Fate, Ledger

_BATCH_PER_SHARE = 40
_PAUSE_SECONDS = 0.01
_RECONNECT_SECONDS = 0.1


class Flow(NamedTuple):
    name: str
    publisher: type
    consumer: type
    share: int  # Of the rate. The slower clients get less.
    publishers: int = 1
    consumers: int = 1
    window: int | None = None  # With one, each message also has headers of its own.

    @property
    def queue(self):
        return f"mqtt-session-{self.name}" if self.consumer is clients.MqttConsumer else self.name

    @property
    def stream(self):
        return f"{self.name}-stored"


FLOWS = [
    Flow("zeromq-to-zeromq", clients.ZeroMqPublisher, clients.ZeroMqConsumer, 70),
    Flow("amqp091-to-amqp091", clients.Amqp091Publisher, clients.Amqp091Consumer, 18),
    Flow("mqtt-to-stomp", clients.MqttPublisher, clients.StompConsumer, 5),
    Flow("stomp-to-mqtt", clients.StompPublisher, clients.MqttConsumer, 5),
]
if importlib.util.find_spec("proton"):
    FLOWS.append(Flow("amqp10-to-amqp10", clients.Amqp10Publisher, clients.Amqp10Consumer, 2))

# Everyday traffic beside those streams: many connections with a message or two in flight each.
CROWD = [
    flow._replace(
        name=f"{flow.name}-{window}",
        share=2,
        publishers=4,
        consumers=1 if flow.consumer is clients.MqttConsumer else window,
        window=window,
    )
    for flow in FLOWS
    for window in (1, 2, 3)
]


class Workload:
    def __init__(self, broker, rate, seed=0, flows=(*FLOWS, *CROWD)):
        self.broker = broker
        self.ledgers = {
            flow: Ledger(flow.name, seed, bool(flow.window), flow.consumers > 1) for flow in flows
        }
        self.endings = Counter()  # Why connections that had been made were lost.
        self._rate_per_share = rate / sum(flow.share for flow in flows)
        self._publishing, self._consuming = threading.Event(), threading.Event()
        self._connected = set()
        self._publishers = [
            self._thread(self._publish, flow, index)
            for flow in flows
            for index in range(flow.publishers)
        ]
        self._consumers = [
            self._thread(self._consume, flow) for flow in flows for _ in range(flow.consumers)
        ]

    @staticmethod
    def _thread(work, *arguments):
        return threading.Thread(target=work, args=arguments, daemon=True)

    def __enter__(self):
        for name in ("amqp", "keepwhile.client", "pika", "proton", "stomp.py"):
            logging.getLogger(name).addHandler(logging.NullHandler())
        with Client(self.broker.zmq_url) as client:
            for flow in self.ledgers:
                client.declare_queue(flow.stream, type="stream")
                client.bind(clients.EXCHANGE, flow.stream, flow.name)
                if flow.consumer is not clients.MqttConsumer:
                    client.declare_queue(flow.queue)
                    client.bind(clients.EXCHANGE, flow.queue, flow.name)
        self._started = time.monotonic()
        self._start(self._consuming, self._consumers)
        self._start(self._publishing, self._publishers)
        return self

    def _start(self, running, threads):
        running.set()
        for thread in threads:
            thread.start()
        eventually(lambda: self._connected.issuperset(threads), clients.PATIENCE_SECONDS)

    def __exit__(self, *_):
        self._publishing.clear()
        self._consuming.clear()

    def _stay_connected(self, running, connect, work):
        while running.is_set():
            with suppress(Exception), closing(connect()) as client:
                self._connected.add(threading.current_thread())
                try:
                    while running.is_set():
                        work(client)
                except Exception as error:
                    self.endings[f"{type(client).__name__}: {error!r:.120}"] += 1
            time.sleep(_RECONNECT_SECONDS)

    def _publish(self, flow, index):
        ledger, connections = self.ledgers[flow], 0

        def connect():
            nonlocal connections
            connections += 1
            return flow.publisher(self.broker, flow.name)

        def send_what_is_due(publisher):
            due = (time.monotonic() - self._started) * self._rate_per_share * flow.share
            window = flow.window or _BATCH_PER_SHARE * flow.share
            count = min(int(due) - ledger.count(Fate.CONFIRMED), window)
            if count > 0:
                numbers = ledger.issue(count, connections, index)
                due_now = [(ledger.body(number), ledger.headers(number)) for number in numbers]
                publisher.send(due_now, partial(ledger.note_answer, numbers))
            refused = ledger.fates[-1:] == bytes([Fate.REFUSED])
            time.sleep(_RECONNECT_SECONDS if refused else _PAUSE_SECONDS * flow.publishers)

        self._stay_connected(self._publishing, connect, send_what_is_due)

    def _consume(self, flow):
        deliver = self.ledgers[flow].note_delivery
        self._stay_connected(
            self._consuming,
            lambda: flow.consumer(self.broker, flow.name, deliver),
            flow.consumer.poll,
        )

    def count(self, fate):
        return sum(ledger.count(fate) for ledger in self.ledgers.values())

    def await_progress(self):
        """Returns once every flow has had another message confirmed."""
        before = {ledger: ledger.count(Fate.CONFIRMED) for ledger in self.ledgers.values()}

        def all_went_on():
            stuck = [each.name for each in before if each.count(Fate.CONFIRMED) == before[each]]
            assert not stuck, f"no confirm for {stuck}; connections ended by {self.endings}"
            return True

        eventually(all_went_on, clients.PATIENCE_SECONDS)

    def finish(self):
        """With the broker whole again: stops publishing, drains the queues, reads the streams."""
        self._stop(self._publishing, self._publishers)
        for flow in self.ledgers:
            self._drain(flow)
        self._stop(self._consuming, self._consumers)
        with Client(self.broker.zmq_url) as client:
            for flow, ledger in self.ledgers.items():
                self._read_stream(client, flow, ledger)

    @staticmethod
    def _stop(running, threads):
        running.clear()
        for thread in threads:
            thread.join()

    def _topic(self, name):
        def described():
            answer = self.broker.http("GET", f"/api/topics/%2F/{name}/stats")
            assert answer.status == 200, answer
            return answer.json

        return eventually(described, clients.PATIENCE_SECONDS)

    def _drain(self, flow):
        """Until the broker has nothing left. What is missing by then is lost."""
        progress, deadline = None, 0
        while left := self._topic(flow.queue)["messages"]:
            if left != progress:
                progress, deadline = left, time.monotonic() + clients.PATIENCE_SECONDS
            assert time.monotonic() < deadline, f"{left} messages are stuck in {flow.queue}"
            time.sleep(0.05)

    def _read_stream(self, client, flow, ledger):
        self._topic(flow.stream)
        client.publish(flow.stream, b"end").check()
        with client.consume(flow.stream, start="first", prefetch=10_000) as consumer:
            while True:
                batch = consumer.receive_batch(clients.PATIENCE_SECONDS)
                assert batch, f"{flow.stream} stopped before its end"
                for body in batch.bodies:
                    if body == b"end":
                        return
                    ledger.note_stored(body)
                batch.ack()

    def table(self):
        table = Table("Flow", "Confirmed", "Refused", "Unknown", "Redelivered", "Violations")
        for ledger in self.ledgers.values():
            counts = [ledger.count(fate) for fate in (Fate.CONFIRMED, Fate.REFUSED, Fate.UNKNOWN)]
            counts += [ledger.redeliveries, sum(map(len, ledger.violations().values()))]
            table.add_row(ledger.name, *(f"{count:,}" for count in counts))
        return table

    def violations(self):
        """One line for each promise that a flow saw broken."""
        return [
            f"{ledger.name}: {len(found)} {promise}, such as {found[:5]}"
            for ledger in self.ledgers.values()
            for promise, found in ledger.violations().items()
            if found
        ]
