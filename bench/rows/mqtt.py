"""MQTT workloads."""

import time

from bench.brokers.base import Broker
from bench.generator.contents import bare
from bench.generator.flow import Flow
from bench.generator.ledger import Expected, Ledger
from bench.generator.mqtt import MqttClients
from bench.lab import Lab
from bench.model import Trials
from bench.rows.queues import BODY_BYTES, lead_for, ledgers
from bench.rows.timing import rates, sample_of

_DEVICES = 2000
_WINDOW = 150
# Every broker here drops messages once a subscriber is far enough behind.
_LEAD = 1000


def _fleet(lab: Lab, broker: Broker, listeners: int) -> tuple[Flow, float]:
    """Devices with one report in flight each; also the seconds that connecting all took."""
    name, devices, contents = lab.new_name(), lab.size(_DEVICES), bare(40, 300)
    listeners = min(listeners, devices)
    clients = MqttClients(broker.ports["mqtt"], name)
    due = ledgers(contents, devices, listeners, shared=False)
    topics = [[f"{name}-{device % listeners}/{device}/state"] for device in range(devices)]
    started = time.perf_counter()
    consumers = [clients.consumer(f"{name}-{at}/+/state", due[at]) for at in range(listeners)]
    publishers = clients.publishers(topics, contents, window=1)
    seconds = time.perf_counter() - started
    return Flow(publishers, consumers, lead=lead_for(devices, 1)), seconds


def fleet(listeners: int, kind: type[Broker], lab: Lab) -> Trials:
    broker = lab.shared(kind)
    try:
        with _fleet(lab, broker, listeners)[0] as flow:
            yield from rates(lab, broker, flow)
    except GeneratorExit:
        broker.settle()
        raise


def connecting(kind: type[Broker], lab: Lab) -> Trials:
    broker = lab.shared(kind)
    while True:
        flow, seconds = _fleet(lab, broker, _DEVICES)
        with flow:
            flow.run(messages=lab.size(_DEVICES))  # One for each subscription, to prove it.
        broker.settle()
        yield sample_of(broker, connect=seconds)


def one_to_one(qos: int, kind: type[Broker], lab: Lab) -> Trials:
    broker, name, contents = lab.shared(kind), lab.new_name(), bare(BODY_BYTES, BODY_BYTES)
    clients = MqttClients(broker.ports["mqtt"], name, qos, version_5=True)
    consumer = clients.consumer(f"bench/{name}", Ledger(Expected(contents)))
    publishers = clients.publishers([[f"bench/{name}"]], contents, _WINDOW if qos else _LEAD)
    with Flow(publishers, [consumer], lead=_LEAD, gathers=True) as flow:
        yield from rates(lab, broker, flow)


def fan_out(kind: type[Broker], lab: Lab) -> Trials:
    broker, name, contents = lab.shared(kind), lab.new_name(), bare(BODY_BYTES, BODY_BYTES)
    clients = MqttClients(broker.ports["mqtt"], name, qos=0, version_5=True)
    topic, expected, ahead = f"bench/{name}", Expected(contents), 50
    consumers = [clients.consumer(topic, Ledger(expected)) for _ in range(lab.size(1000))]
    publishers = clients.publishers([[topic]], contents, window=ahead)
    with Flow(publishers, consumers, copies=len(consumers), lead=ahead, gathers=True) as flow:
        yield from rates(lab, broker, flow)


def many_connections(kind: type[Broker], lab: Lab) -> Trials:
    """Each run has a new broker, since a used one has memory to spare."""
    count, contents = lab.size(10_000), bare(BODY_BYTES, BODY_BYTES)
    topics = [f"devices/{index:06}" for index in range(count)]
    while True:
        with lab.fresh(kind) as broker:
            clients = MqttClients(broker.ports["mqtt"], lab.new_name(), version_5=True)
            publishers = clients.publishers([topics], contents, _WINDOW)
            broker.settle()
            bytes_before = broker.resident_bytes()
            due = ledgers(contents, count, count, shared=False)
            consumers = [clients.consumer(*each) for each in zip(topics, due, strict=True)]
            with Flow(publishers, consumers, lead=_LEAD, gathers=True) as flow:
                broker.settle()
                kilobytes_each = (broker.resident_bytes() - bytes_before) / count / 1000
                sample = next(rates(lab, broker, flow))
        sample.figures["memory"] = kilobytes_each
        yield sample
