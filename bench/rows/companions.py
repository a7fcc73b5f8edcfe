"""Clients in processes of their own, which neither delay nor are delayed by the main generator."""

import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any

from pamqp import commands

from bench.errors import BenchError
from bench.generator import amqp091
from bench.generator.amqp091_setup import LOGIN, call_all, converse, durable_queue, encode
from bench.generator.contents import uniform
from bench.generator.flow import Flow
from bench.generator.ledger import Expected, Ledger
from bench.generator.link import Link
from bench.rows.queues import BODY_BYTES

QUEUES_PER_CLIENT = 4
_CLIENTS_AT_ONCE = 100
_BYSTANDER_PAUSE_SECONDS = 0.005


class Companion:
    """Answers once when it is ready, and once for each `tell`."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe

    def tell(self) -> None:
        self._pipe.send(None)

    def answer(self) -> float:
        answer = self._pipe.recv()
        if isinstance(answer, Exception):
            raise answer
        return float(answer)


def _serve(work: Callable[..., None], pipe: Connection, *arguments: Any) -> None:
    try:
        work(pipe, *arguments)
    except Exception as error:
        pipe.send(BenchError(f"{work.__name__}: {error}"))
    pipe.poll(None)  # Its exit would take CPU time from what is being measured.


@contextmanager
def companion(work: Callable[..., None], *arguments: Any) -> Iterator[Companion]:
    context = multiprocessing.get_context("spawn")  # A fork would hold our sockets open.
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(work, theirs, *arguments))
    with ours:
        with theirs:
            process.start()
        try:
            started = Companion(ours)
            started.answer()
            yield started
        finally:
            process.kill()
            process.join()


def bystander(pipe: Connection, port: int, queue: str) -> None:
    """Send persistent messages through a queue of its own; when told, answer the worst seconds."""
    call_all(port, [durable_queue(queue)])
    contents = uniform(BODY_BYTES)
    publishers = amqp091.publishers(port, [queue], contents, window=1)
    consumer = amqp091.consumer(port, queue, Ledger(Expected(contents)), prefetch=1)
    with Flow(publishers, [consumer], patience_seconds=300.0) as flow:
        flow.run(messages=20)
        pipe.send(0)
        worst = flow.pace(1.0, messages=1)[0]
        while not pipe.poll(_BYSTANDER_PAUSE_SECONDS):
            worst = max(worst, flow.pace(1.0, messages=1)[0])
        pipe.recv()
        pipe.send(worst)


def crowd_queue(exchange: str, client: int, index: int) -> str:
    return f"{exchange}-{client}-{index}"


def _crowd_script(exchange: str, client: int) -> Sequence[bytes]:
    script = list(LOGIN)
    for index in range(QUEUES_PER_CLIENT):
        queue = crowd_queue(exchange, client, index)
        script.append(encode(commands.Queue.Declare(queue=queue, exclusive=True)))
        script.append(encode(commands.Queue.Bind(0, queue, exchange, f"client.{client}.{index}")))
    return script


def crowd(pipe: Connection, port: int, source: str | None, exchange: str, clients: range) -> None:
    """When told, connect clients with bound exclusive queues; when told again, drop them all."""
    scripts = [_crowd_script(exchange, client) for client in clients]
    pipe.send(0)
    pipe.recv()
    links: list[Link] = []
    for start in range(0, len(scripts), _CLIENTS_AT_ONCE):
        share = scripts[start : start + _CLIENTS_AT_ONCE]
        links += [Link(port, source) for _ in share]
        converse(links[start:], share)
    pipe.send(0)
    pipe.recv()
    for link in links:
        link.close()
    pipe.send(0)
