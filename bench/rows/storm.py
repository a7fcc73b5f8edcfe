"""Clean-up: a crowd of clients that vanishes at once, and a queue with very many bindings."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack

from pamqp import commands
from pamqp.base import Frame

from bench.brokers.base import Broker
from bench.brokers.keepwhile import Keepwhile
from bench.errors import BenchError
from bench.generator.amqp091_setup import Channel, call_all, durable_queue
from bench.lab import Lab
from bench.model import Sample, Trials
from bench.rows.companions import (
    QUEUES_PER_CLIENT,
    Companion,
    bystander,
    companion,
    crowd,
    crowd_queue,
)
from bench.rows.timing import sample_of

# Within a limit of 20,000 descriptors a process, and half of one address's ephemeral ports.
_CLIENTS_PER_PROCESS = 12_500
_CLEAN_UP_SECONDS_MAX = 900


def storms_on_fresh(queues: int, make: Callable[[], Broker], lab: Lab) -> Trials:
    with lab.fresh(make) as broker:
        while True:
            yield _storm(lab, broker, lab.size(queues))


def storms_on_shared(queues: int, kind: type[Broker], lab: Lab) -> Trials:
    while True:
        yield _storm(lab, lab.shared(kind), lab.size(queues))


def _storm(lab: Lab, broker: Broker, queues: int) -> Sample:
    port, exchange, clients = broker.ports["amqp"], lab.new_name(), queues // QUEUES_PER_CLIENT
    with ExitStack() as stack:
        monitor = stack.enter_context(Channel(port))
        monitor.call(commands.Exchange.Declare(0, exchange, "topic", auto_delete=True))
        crowds = list(_crowds(stack, port, exchange, clients))
        started = time.perf_counter()
        _tell_all(crowds)
        for part in crowds:
            part.answer()
        set_up = time.perf_counter() - started

        broker.settle()
        watcher = stack.enter_context(companion(bystander, port, lab.new_name()))
        started = time.perf_counter()
        _tell_all(crowds)
        _await_gone(monitor, commands.Exchange.Declare(0, exchange, passive=True))
        clean_up = time.perf_counter() - started
        for client in range(0, clients, max(clients // 25, 1)):
            queue = crowd_queue(exchange, client, client % QUEUES_PER_CLIENT)
            _await_gone(monitor, commands.Queue.Declare(0, queue, passive=True))
        broker.settle()
        watcher.tell()
        worst_ms = watcher.answer() * 1000
    return sample_of(broker, set_up=set_up, clean_up=clean_up, bystander=worst_ms)


def _crowds(stack: ExitStack, port: int, exchange: str, clients: int) -> Iterator[Companion]:
    for index, first in enumerate(range(0, clients, _CLIENTS_PER_PROCESS)):
        source = f"127.0.0.{index + 1}" if index else None
        share = range(first, min(first + _CLIENTS_PER_PROCESS, clients))
        yield stack.enter_context(companion(crowd, port, source, exchange, share))


def _tell_all(crowds: list[Companion]) -> None:
    for part in crowds:
        part.tell()


def _await_gone(monitor: Channel, passive_declare: Frame) -> None:
    started = time.perf_counter()
    while monitor.exists(passive_declare):
        elapsed = time.perf_counter() - started
        if elapsed > _CLEAN_UP_SECONDS_MAX:
            raise BenchError(f"the clean-up was not over after {elapsed:.0f} s")
        time.sleep(max(0.002, elapsed / 100))


def many_bindings(make: Callable[[], Keepwhile], lab: Lab) -> Trials:
    with lab.fresh(make) as broker, Channel(broker.ports["amqp"]) as channel:
        while True:
            name = lab.new_name()
            channel.call(durable_queue(name))
            channel.call(
                commands.Exchange.Declare(0, name, "topic", durable=True, auto_delete=True)
            )
            keys = (f"key.{index}" for index in range(lab.size(100_000)))
            call_all(
                broker.ports["amqp"], (commands.Queue.Bind(0, name, name, key) for key in keys)
            )
            broker.settle()
            started = time.perf_counter()
            channel.call(commands.Queue.Delete(0, name))
            _await_gone(channel, commands.Exchange.Declare(0, name, passive=True))
            sample = sample_of(broker, delete=time.perf_counter() - started)
            broker.settle()
            yield sample
