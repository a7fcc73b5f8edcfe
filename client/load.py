"""The load test: publishers and consumers on one event loop, with every message checked."""

import asyncio
import secrets
import time
from collections import deque
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from keepwhile.client.asynchronous import AsyncClient
from keepwhile.client.consumer import AsyncConsumer
from keepwhile.client.engine import ConnectionLost
from keepwhile.client.ledger import STREAM_SHIFT, Ledger
from keepwhile.client.publishing import BatchResult

_BATCH_BYTES_MAX = 512 * 1024
_PACED_BATCHES_PER_SECOND = 1000
_WATCH_SECONDS = 0.1
_PERCENTILES = {"p50": 0.5, "p90": 0.9, "p99": 0.99, "p999": 0.999, "max": 1.0}


@dataclass(frozen=True)
class Plan:
    messages: int
    publishers: int
    consumers: int
    queues: int
    size: int
    rate: float  # Of all publishers together. 0 is as fast as they can.
    durable: bool
    batch: int
    in_flight: int
    prefetch: int
    backlog: int  # How far publishers may get ahead of consumers. 0 is any distance.
    patience_seconds: float


class LoadTest:
    def __init__(self, plan: Plan, make_client: Callable[[], AsyncClient]) -> None:
        self.plan = plan
        self.ledger = Ledger(plan.size)
        self.rejected = 0
        self.resent = 0
        self._make_client = make_client
        self._started = self._last_received = 0.0
        self._advanced = asyncio.Event()

    async def run(
        self,
        on_start: Callable[[], None],
        on_progress: Callable[[], None],
        on_end: Callable[[], None],
    ) -> None:
        plan = self.plan
        prefix = f"keepwhile-load-{secrets.token_hex(4)}"
        queues = [f"{prefix}-{number}" for number in range(plan.queues)]
        async with AsyncExitStack() as stack:
            admin, *clients = [
                await stack.enter_async_context(self._make_client())
                for _ in range(1 + plan.publishers + plan.consumers)
            ]
            stack.push_async_callback(_delete, admin, queues)
            for queue in queues:
                await admin.declare_queue(queue, durable=plan.durable)
            consumers = [
                await client.consume(queue, prefetch=plan.prefetch)
                for client, queue in _pairs(clients[plan.publishers :], queues)
            ]
            on_start()
            await self._drive(_pairs(clients[: plan.publishers], queues), consumers, on_progress)
            on_end()

    async def _drive(
        self,
        streams: list[tuple[AsyncClient, str]],
        consumers: list[AsyncConsumer],
        on_progress: Callable[[], None],
    ) -> None:
        ledger = self.ledger
        self._started = self._last_received = active_at = time.perf_counter()
        share, extra = divmod(self.plan.messages, len(streams))
        publishing = [
            asyncio.create_task(self._publish(*stream, number, share + (number < extra)))
            for number, stream in enumerate(streams)
        ]
        consuming = [asyncio.create_task(self._consume(*each)) for each in enumerate(consumers)]
        running = {*publishing, *consuming}
        counts = (0, 0, 0)
        try:
            while True:
                done, running = await asyncio.wait(running, timeout=_WATCH_SECONDS)
                for task in done:
                    task.result()
                on_progress()
                if running.isdisjoint(publishing) and not ledger.lost:
                    return
                now = time.perf_counter()
                idle = ledger.sent == ledger.confirmed + self.rejected and not ledger.lost
                if idle or counts != (ledger.sent, ledger.confirmed, ledger.received):
                    counts, active_at = (ledger.sent, ledger.confirmed, ledger.received), now
                elif now - active_at > self.plan.patience_seconds:
                    return
        finally:
            for task in running:
                task.cancel()

    async def _publish(self, client: AsyncClient, queue: str, stream: int, count: int) -> None:
        plan, ledger = self.plan, self.ledger
        rate = plan.rate * count / plan.messages
        batch = min(plan.batch, plan.in_flight, max(1, _BATCH_BYTES_MAX // plan.size))
        if rate:
            batch = min(batch, max(1, int(rate / _PACED_BATCHES_PER_SECOND)))
        unconfirmed: deque[asyncio.Future[BatchResult]] = deque()
        for done in range(0, count, batch):
            first, size = (stream << STREAM_SHIFT) + done, min(batch, count - done)
            if rate:
                await asyncio.sleep(self._started + done / rate - time.perf_counter())
            bodies = ledger.bodies(first, size)
            if (len(unconfirmed) + 1) * batch > plan.in_flight:
                await unconfirmed.popleft()
            while 0 < plan.backlog <= ledger.confirmed - ledger.received:
                self._advanced.clear()
                await self._advanced.wait()
            ledger.note_sent(first, size, time.perf_counter())
            answered = await client.submit(queue, bodies, persistent=plan.durable)
            answered.add_done_callback(partial(self._note_answer, first))
            unconfirmed.append(answered)
        for answered in unconfirmed:
            await answered

    def _note_answer(self, first: int, answered: "asyncio.Future[BatchResult]") -> None:
        if answered.cancelled() or answered.exception():
            return
        result = answered.result()
        if not result.problems:
            self.ledger.note_confirmed(first, len(result))
            return
        for index, each in enumerate(result):
            self.resent += each.resent
            if each.accepted:
                self.ledger.note_confirmed(first + index, 1)
            else:
                self.rejected += 1

    async def _consume(self, number: int, consumer: AsyncConsumer) -> None:
        async for batch in consumer.batches():
            self._last_received = now = time.perf_counter()
            self.ledger.note_received(number, batch.bodies, batch.redelivered, now)
            batch.ack()
            self._advanced.set()

    def report(self) -> dict[str, Any]:
        ledger = self.ledger
        seconds = self._last_received - self._started
        rate = ledger.received / seconds if seconds else 0.0
        return {
            "sent": ledger.sent,
            "confirmed": ledger.confirmed,
            "received": ledger.received,
            "lost": ledger.lost,
            "duplicated": ledger.duplicated,
            "corrupted": ledger.corrupted,
            "out_of_order": ledger.out_of_order,
            "rejected": self.rejected,
            "unconfirmed": ledger.sent - ledger.confirmed - self.rejected,
            "resent": self.resent,
            "seconds": round(seconds, 3),
            "messages_per_second": round(rate, 1),
            "bytes_per_second": round(rate * self.plan.size),
            "latency_ms": {name: ledger.latency_ms(part) for name, part in _PERCENTILES.items()},
        }


def _pairs(clients: list[AsyncClient], queues: list[str]) -> list[tuple[AsyncClient, str]]:
    """Every client gets a queue, and every queue a client."""
    count = max(len(clients), len(queues))
    return [(clients[at % len(clients)], queues[at % len(queues)]) for at in range(count)]


async def _delete(admin: AsyncClient, queues: list[str]) -> None:
    with suppress(ConnectionLost):
        for queue in queues:
            await admin.delete_queue(queue)
