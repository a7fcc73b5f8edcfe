"""Timing a flow, and charging CPU time to each process."""

import time
from statistics import median, quantiles

from bench.brokers.base import Broker
from bench.generator.flow import Flow
from bench.lab import Lab
from bench.model import Sample, Trials

MB = 1e6
_QUIET_RATE = 500.0


def sample_of(broker: Broker, **figures: float) -> Sample:
    return Sample(f"{broker.name} {broker.version}", figures)


class Meter:
    """Measures from its creation."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._cpu_before = broker.cpu_seconds() | {"generator": time.process_time()}
        self._started = time.perf_counter()

    def sample(self, messages: int) -> Sample:
        sample = sample_of(self._broker, rate=messages / (time.perf_counter() - self._started))
        generator = time.process_time()
        for role, seconds in (self._broker.cpu_seconds() | {"generator": generator}).items():
            sample.cpu_us[role] = (seconds - self._cpu_before[role]) / messages * 1e6
        return sample


def rates(lab: Lab, broker: Broker, flow: Flow) -> Trials:
    """Deliveries a second, from the first publish until all is confirmed and delivered."""
    flow.run(seconds=lab.options.seconds / 3)
    while True:
        meter = Meter(broker)
        sample = meter.sample(flow.run(seconds=lab.options.seconds) * flow.copies)
        broker.settle()
        yield sample


def latencies(lab: Lab, broker: Broker, flow: Flow) -> Trials:
    """The time from publish to delivery, at a rate that leaves the broker mostly idle."""
    messages = max(100, round(_QUIET_RATE * lab.options.seconds))
    flow.pace(_QUIET_RATE, messages // 3)
    while True:
        meter = Meter(broker)
        times_us = [seconds * 1e6 for seconds in flow.pace(_QUIET_RATE, messages)]
        sample = meter.sample(messages)
        sample.figures = {"median": median(times_us), "p99": quantiles(times_us, n=100)[-1]}
        broker.settle()
        yield sample
