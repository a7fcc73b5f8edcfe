"""Workloads on durable queues, over AMQP 0-9-1, AMQP 1.0 and STOMP."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pamqp import commands

from bench.brokers.base import Broker
from bench.generator import amqp091, amqp10, stomp
from bench.generator.amqp091_setup import call_all, durable_queue
from bench.generator.contents import STAMP_TEXT, Content, bare, tasks, uniform
from bench.generator.endpoints import Consumer, Publisher
from bench.generator.flow import Flow
from bench.generator.ledger import Expected, Ledger
from bench.generator.mqtt import MqttClients
from bench.lab import Lab
from bench.model import Trials
from bench.rows.timing import rates

BODY_BYTES = 100
WINDOW = 2000
PREFETCH = 2000
_LEAD_MIN = 2000

# Connects publishers and consumers to queues that exist.
Wiring = Callable[[Lab, Broker, list[str]], Flow]


@dataclass(frozen=True)
class Workload:
    wire: Wiring
    queues: int = 1
    measure: Callable[[Lab, Broker, Flow], Trials] = rates

    def on_shared(self, kind: type[Broker], queue_type: str, lab: Lab) -> Trials:
        broker = lab.shared(kind)
        queues = self._declare(lab, broker, queue_type)
        try:
            yield from self._run(lab, broker, queues)
        except GeneratorExit:  # The row is over. After an error, the whole broker goes instead.
            call_all(broker.ports["amqp"], (commands.Queue.Delete(0, queue) for queue in queues))
            broker.settle()
            raise

    def on_fresh(self, make: Callable[[], Broker], queue_type: str, lab: Lab) -> Trials:
        with lab.fresh(make) as broker:
            yield from self._run(lab, broker, self._declare(lab, broker, queue_type))

    def _declare(self, lab: Lab, broker: Broker, queue_type: str) -> list[str]:
        name = lab.new_name()
        queues = [f"{name}-{index:03}" for index in range(self.queues)]
        call_all(broker.ports["amqp"], (durable_queue(queue, queue_type) for queue in queues))
        return queues

    def _run(self, lab: Lab, broker: Broker, queues: list[str]) -> Trials:
        with self.wire(lab, broker, queues) as flow:
            yield from self.measure(lab, broker, flow)


class Protocol(NamedTuple):
    port: str
    publishers: Callable[[int, Sequence[str], Sequence[Content], int], list[Publisher]]
    consumer: Callable[[int, str, Ledger, int], Consumer]


AMQP091 = Protocol("amqp", amqp091.publishers, amqp091.consumer)
AMQP10 = Protocol("amqp", amqp10.publishers, amqp10.consumer)
STOMP = Protocol("stomp", stomp.publishers, stomp.consumer)


def lead_for(publishers: int, window: int) -> int:
    """Enough that publishers seldom wait for consumers, and too little for a backlog."""
    return max(_LEAD_MIN, 2 * publishers * window)


def ledgers(contents: Sequence[Content], lanes: int, queues: int, shared: bool) -> list[Ledger]:
    """One for each queue, where lane n goes to queue n % `queues`."""
    expected = Expected(contents)
    return [Ledger(expected, range(at, lanes, queues), lanes, shared) for at in range(queues)]


@dataclass(frozen=True)
class Crowd:
    """Varied messages. Each client has a connection, and the clients are dealt over the queues."""

    publishers: int
    window: int
    consumers: int
    prefetch: int
    publish_in: Protocol = AMQP091
    consume_in: Protocol = AMQP091

    def __call__(self, lab: Lab, broker: Broker, queues: list[str]) -> Flow:
        contents, port = tasks(), broker.ports[self.publish_in.port]
        targets = [queues[index % len(queues)] for index in range(self.publishers)]
        publishers = self.publish_in.publishers(port, targets, contents, self.window)
        return self._flow(broker, queues, contents, publishers)

    def from_devices(self, lab: Lab, broker: Broker, queues: list[str]) -> Flow:
        """The publishers are MQTT clients instead, whose topics are bound to the queues."""
        bindings = (commands.Queue.Bind(0, queue, "amq.topic", f"{queue}.*") for queue in queues)
        call_all(broker.ports["amqp"], bindings)
        contents, clients = bare(40, 300), MqttClients(broker.ports["mqtt"], lab.new_name())
        topics = [[f"{queues[index % len(queues)]}/{index}"] for index in range(self.publishers)]
        publishers = clients.publishers(topics, contents, self.window)
        return self._flow(broker, queues, contents, publishers)

    def _flow(
        self, broker: Broker, queues: list[str], contents: list[Content], senders: list[Publisher]
    ) -> Flow:
        due = ledgers(contents, self.publishers, len(queues), self.consumers > len(queues))
        port, connect = broker.ports[self.consume_in.port], self.consume_in.consumer
        turns = (index % len(queues) for index in range(self.consumers))
        consumers = [connect(port, queues[at], due[at], self.prefetch) for at in turns]
        return Flow(senders, consumers, lead=lead_for(self.publishers, self.window))


def _consumer_per_queue(port: int, queues: list[str], contents: list[Content]) -> list[Consumer]:
    due = ledgers(contents, len(queues), len(queues), shared=False)
    return [amqp091.consumer(port, queue, due[at], PREFETCH) for at, queue in enumerate(queues)]


def pairs(size: int = BODY_BYTES, window: int = WINDOW, persistent: bool = True) -> Wiring:
    """Uniform messages, with one publisher and one consumer for each queue."""

    def wire(lab: Lab, broker: Broker, queues: list[str]) -> Flow:
        port, contents = broker.ports["amqp"], uniform(size, persistent)
        return Flow(
            amqp091.publishers(port, queues, contents, window),
            _consumer_per_queue(port, queues, contents),
            lead=10 * window * len(queues),
            gathers=window > 200,
        )

    return wire


def topic_exchange(lab: Lab, broker: Broker, queues: list[str]) -> Flow:
    """Each key matches one of 10,000 patterns, which are dealt out over the queues."""
    port, exchange, regions = broker.ports["amqp"], lab.new_name(), range(lab.size(10_000))
    call_all(port, [commands.Exchange.Declare(0, exchange, "topic", durable=True)])
    call_all(
        port,
        (
            commands.Queue.Bind(0, queues[region % len(queues)], exchange, f"orders.{region:06}.*")
            for region in regions
        ),
    )
    contents = uniform(BODY_BYTES, headers=lambda _: {"trace": STAMP_TEXT, "span": STAMP_TEXT})
    keys = [f"orders.{region:06}.{STAMP_TEXT}" for region in regions]
    publisher = amqp091.exchange_publisher(port, exchange, keys, contents, WINDOW)
    consumers = _consumer_per_queue(port, queues, contents)
    return Flow([publisher], consumers, lead=10 * WINDOW, gathers=True)


def fan_out(lab: Lab, broker: Broker, queues: list[str]) -> Flow:
    port, contents, exchange = broker.ports["amqp"], uniform(BODY_BYTES), lab.new_name()
    call_all(port, [commands.Exchange.Declare(0, exchange, "fanout", durable=True)])
    call_all(port, (commands.Queue.Bind(0, queue, exchange) for queue in queues))
    publisher = amqp091.exchange_publisher(port, exchange, [""], contents, window=200)
    expected = Expected(contents)
    consumers = [amqp091.consumer(port, queue, Ledger(expected), PREFETCH) for queue in queues]
    return Flow([publisher], consumers, copies=len(queues), lead=400, gathers=True)
