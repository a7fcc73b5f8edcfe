"""A client that minds its own business. It has its own process, so only the broker can delay it."""

import multiprocessing
import time
from contextlib import contextmanager

from bench.generator import amqp091
from bench.generator.amqp091_setup import call_all, durable_queue
from bench.generator.contents import uniform
from bench.generator.flow import Flow
from bench.generator.ledger import Expected, Ledger

_QUEUE = "bystander"
_PAUSE_SECONDS = 0.02
_PATIENCE_SECONDS = 300.0


def _send_until_told(pipe, port):
    contents, waits = uniform(100), []
    try:
        call_all(port, [durable_queue(_QUEUE)])
        publishers = amqp091.publishers(port, [_QUEUE], contents, window=1)
        consumer = amqp091.consumer(port, _QUEUE, Ledger(Expected(contents)), prefetch=10)
        with Flow(publishers, [consumer], patience_seconds=_PATIENCE_SECONDS) as flow:
            flow.run(messages=5)
            pipe.send([])
            while not waits or not pipe.poll(_PAUSE_SECONDS):
                started = time.monotonic()
                flow.run(messages=1)
                waits.append((started, time.monotonic()))
        pipe.send(waits)
    except Exception as error:
        pipe.send(repr(error))


def _answer(pipe):
    answer = pipe.recv()
    assert isinstance(answer, list), f"the bystander failed: {answer}"
    return answer


@contextmanager
def bystander(port):
    """Gives a list, which at the end gets the times of each publish and of its outcome.

    The outcome is the confirm and the delivery, whichever comes last.
    """
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_send_until_told, args=(theirs, port))
    with ours:
        with theirs:
            process.start()
        try:
            waits = _answer(ours)
            yield waits
            if not ours.poll():
                ours.send(None)
            waits += _answer(ours)
        finally:
            process.kill()
            process.join()
