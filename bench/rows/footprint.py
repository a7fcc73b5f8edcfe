"""What Keepwhile needs at rest and at size: time to start, memory and idle CPU time."""

import time

from pamqp import commands

from bench.brokers.base import Broker
from bench.brokers.keepwhile import Keepwhile
from bench.brokers.peers import RabbitMQ
from bench.errors import VerificationError
from bench.generator import amqp091
from bench.generator.amqp091_setup import Channel, call_all, durable_queue
from bench.generator.contents import Content, uniform
from bench.generator.flow import Flow
from bench.generator.ledger import Expected, Ledger
from bench.lab import Lab
from bench.model import Sample, Trials
from bench.rows.companions import bystander, companion
from bench.rows.queues import BODY_BYTES, PREFETCH, WINDOW
from bench.rows.timing import MB, Meter, sample_of

_CONTENTS = uniform(BODY_BYTES)
_QUEUE = "backlog"
_DELAY_MS = 3_600_000


def _fill(
    broker: Broker,
    messages: int,
    exchange: str = "",
    key: str = _QUEUE,
    contents: list[Content] = _CONTENTS,
) -> None:
    publisher = amqp091.exchange_publisher(broker.ports["amqp"], exchange, [key], contents, WINDOW)
    with Flow([publisher], [], gathers=True) as flow:
        flow.run(messages=messages)


def _consumer(broker: Broker) -> Flow:
    consumer = amqp091.consumer(broker.ports["amqp"], _QUEUE, Ledger(Expected(_CONTENTS)), PREFETCH)
    return Flow([], [consumer], gathers=True)


def _drain(broker: Broker, flow: Flow, messages: int) -> Sample:
    meter, before = Meter(broker), flow.received
    flow.await_deliveries(messages)
    return meter.sample(messages - before)


def _idle_percent(broker: Broker, before: dict[str, float], started: float) -> dict[str, float]:
    elapsed = time.perf_counter() - started
    return {
        role: 100 * (cpu - before[role]) / elapsed for role, cpu in broker.cpu_seconds().items()
    }


def idle(lab: Lab) -> Trials:
    while True:
        with lab.fresh(Keepwhile) as broker:
            broker.settle()
            before, started = broker.cpu_seconds(), time.perf_counter()
            time.sleep(2 * lab.options.seconds)
            sample = sample_of(
                broker,
                cpu=sum(_idle_percent(broker, before, started).values()),
                ready=broker.ready_at - broker.launched_at,
                memory=broker.resident_bytes() / MB,
            )
        yield sample


def backlog(lab: Lab) -> Trials:
    messages = lab.size(5_000_000)
    while True:
        with lab.fresh(Keepwhile) as broker:
            call_all(broker.ports["amqp"], [durable_queue(_QUEUE)])
            _fill(broker, messages)
            peak_filling = broker.peak_resident_bytes("store")
            broker.restart()
            with _consumer(broker) as flow:
                flow.await_deliveries(1)
                first_delivery = time.perf_counter() - broker.launched_at
                sample = _drain(broker, flow, messages)
            peak = max(peak_filling, broker.peak_resident_bytes("store"))
        sample.figures |= {"memory": peak / MB, "first_delivery": first_delivery}
        yield sample


def peer_backlog(lab: Lab) -> Trials:
    broker, messages = lab.shared(RabbitMQ), lab.size(lab.options.peer_backlog)
    while True:
        call_all(broker.ports["amqp"], [durable_queue(_QUEUE)])
        _fill(broker, messages)
        broker.settle()
        with _consumer(broker) as flow:
            sample = _drain(broker, flow, messages)
        call_all(broker.ports["amqp"], [commands.Queue.Delete(0, _QUEUE)])
        broker.settle()
        sample.note = f"a backlog of {messages:,}"
        yield sample


def idle_topics(lab: Lab) -> Trials:
    with lab.fresh(Keepwhile) as broker:
        names = [_QUEUE, *(f"idle-{index}" for index in range(lab.size(100_000) - 1))]
        call_all(broker.ports["amqp"], map(durable_queue, names))
        while True:
            broker.settle()
            jobs = [job["name"] for job in broker.api("GET", "/api/jobs")]
            before, started = broker.cpu_seconds(), time.perf_counter()
            for job in jobs:  # Some intervals are longer than this measurement.
                broker.api("POST", f"/api/jobs/{job}/run")
            time.sleep(2 * lab.options.seconds)
            percent = _idle_percent(broker, before, started)
            peak = broker.peak_resident_bytes("store")
            broker.restart()
            _fill(broker, 1)
            with _consumer(broker) as flow:
                flow.await_deliveries(1)
                serving = time.perf_counter() - broker.launched_at
                broker.settle()
            _expect_count(broker, names[-1], 0)
            peak = max(peak, broker.peak_resident_bytes("store"))
            cpu = percent["store"] + percent["scheduler"]
            yield sample_of(broker, cpu=cpu, memory=peak / MB, restart=serving)


def _expect_count(broker: Broker, queue: str, expected: int) -> None:
    with Channel(broker.ports["amqp"]) as channel:
        if (count := channel.message_count(queue)) != expected:
            raise VerificationError(f"queue {queue} holds {count} messages, not {expected}")


def compaction(lab: Lab) -> Trials:
    messages, keys = lab.size(1_000_000), lab.size(10_000)
    with lab.fresh(Keepwhile) as broker:
        while True:
            port, stream = broker.ports["amqp"], lab.new_name()
            call_all(port, [durable_queue(stream, "stream")])
            contents = uniform(BODY_BYTES, headers=lambda key: {"x-key": f"{key:06}"}, count=keys)
            _fill(broker, messages, key=stream, contents=contents)
            broker.settle()
            with companion(bystander, port, lab.new_name()) as watcher:
                started = time.perf_counter()
                removed = broker.api("POST", f"/api/topics/%2F/{stream}/compact")["count"]
                duration = time.perf_counter() - started
                watcher.tell()
                worst_ms = watcher.answer() * 1000
            if removed != messages - keys:
                raise VerificationError(f"compaction removed {removed}, not {messages - keys}")
            yield sample_of(broker, duration=duration, bystander=worst_ms)


def delayed(lab: Lab) -> Trials:
    messages = lab.size(1_000_000)
    declare = commands.Exchange.Declare(
        0, "later", "x-delayed-message", durable=True, arguments={"x-delayed-type": "direct"}
    )
    contents = uniform(BODY_BYTES, headers=lambda _: {"x-delay": _DELAY_MS})
    while True:
        with lab.fresh(Keepwhile) as broker:
            setup = [declare, durable_queue(_QUEUE), commands.Queue.Bind(0, _QUEUE, "later", "key")]
            call_all(broker.ports["amqp"], setup, connections=1)
            meter = Meter(broker)
            _fill(broker, messages, "later", "key", contents)
            sample = meter.sample(messages)
            _expect_count(broker, _QUEUE, 0)
            held = broker.api("GET", "/api/exchanges/%2F/later/delayed?limit=1")["total_count"]
            if held != messages:
                raise VerificationError(f"the exchange delays {held} of {messages} messages")
            sample.figures["memory"] = broker.peak_resident_bytes("store") / MB
        yield sample
