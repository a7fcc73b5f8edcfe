"""Clients of the gateway core. Each is one connection's life, and is replaced when it ends."""

import asyncio
from collections import deque

from keepwhile.actors.model.messages import Facts, Messages, make_route
from keepwhile.actors.model.vocabulary import Encoding, Outcome
from keepwhile.gateway.core.access import Peer
from keepwhile.gateway.core.account import PassiveClient
from keepwhile.gateway.core.outcomes import Rejected, Unroutable
from keepwhile.gateway.core.transaction import Transaction
from tests.store.rig import messages

QUEUES = {
    "plain": {},
    "ordered": {},
    "ranked": {"x-max-priority": 2},
    "capped": {"x-max-length": 6, "x-overflow": "reject-publish"},
    "retry": {
        "x-dead-letter-exchange": "",
        "x-dead-letter-routing-key": "dead",
        "x-message-ttl": 400,
        "x-max-length": 12,
        "x-delivery-limit": 2,
    },
    "dead": {},
    "stream": {"x-queue-type": "stream", "x-compaction-threshold-bytes": 100},
    "work": {"x-queue-type": "quorum"},
    "done": {},
}
FANOUT = ("plain", "ordered", "stream")
PUBLISHED = ("plain", "ordered", "ranked", "capped", "retry", "work", "fanout")
_ENCODINGS = (Encoding.AMQP091, Encoding.AMQP091, Encoding.MQTT)
_DEAD_ROUTE = make_route(b"", b"dead")


class Client(PassiveClient):
    def __init__(self, run, core):
        super().__init__(Peer("127.0.0.1"))
        self.run, self.core, self.random, self.ledger = run, core, run.random, run.ledger
        self.incarnation = core.stores.identity.incarnation
        self.number = next(run.numbers)
        self.session = core.sessions.open(self, "guest", "/")
        self.closed = False
        self.task = None
        self.inbox = deque()
        self.arrived = asyncio.Event()
        self.unanswered = deque()

    def close_with(self, error):
        self.vanish()

    def vanish(self):
        self.closed = True
        if self.task is not None:
            self.task.cancel()

    def on_dismissed(self, consumer, error):
        self.ledger.violated("dismissed", f"a consumer of {consumer.queue.name}: {error.text}")

    def on_delivery(self, consumer, delivery):
        run = delivery.messages
        for index, body in enumerate(run.bodies):
            position = delivery.position + index
            place = (consumer.queue.name, position, body)
            copy = self.ledger.delivered(self, *place, delivery.redelivered)
            wrapping = (run.encoding, run.routes[index], run.properties[index])
            if copy and copy.wrapping not in (None, wrapping):
                self.ledger.violated("garbled", f"{copy} came as {wrapping}")
            self.inbox.append((position, body, copy))
        self.arrived.set()

    async def pause(self, *choices):
        await asyncio.sleep(self.random.choice(choices))

    async def next_delivery(self):
        while not self.inbox:
            self.arrived.clear()
            await self.arrived.wait()
        return self.inbox.popleft()

    def on_receipt(self, receipt):
        if not self.closed:
            if not self.unanswered or self.unanswered.popleft() is not receipt.token:
                self.ledger.violated("answered twice", "or out of order")
            self.record_answers(receipt)

    def record_answers(self, receipt):
        for index, copy in receipt.token:
            problem = receipt.problems.get(index)
            if receipt.duplicates or (problem and not isinstance(problem, Rejected)):
                self.ledger.violated("misrouted", f"{copy}: {problem}")
            refused = problem and any(each.queue == copy.queue for each in problem.rejections)
            self.ledger.answered(copy, "rejected" if refused else "accepted")

    def settle(self, consumer, position, copy):
        outcomes = [Outcome.ACK] * 6
        if not self.run.calm and consumer.queue.name not in ("ordered", "stream"):
            outcomes += [Outcome.REQUEUE] + [Outcome.REJECT] * 3 * (consumer.queue.name == "retry")
        outcome = self.random.choice(outcomes)
        self.ledger.settled(self, copy, outcome)
        consumer.settle(position, position + 1, outcome)

    def stays(self):
        return self.run.calm or self.random.random() > 0.02

    # What a client may do with its life.

    async def publish(self):
        publisher = self.session.publisher(self.on_receipt)
        targets = self.run.scenario.published
        target, encoding = self.random.choice(targets), self.random.choice(_ENCODINGS)
        while not self.run.calm:
            await self.core.leased()
            if self.random.random() < 0.3:
                target = self.random.choice(targets)
            count = self.random.choice((1, 1, 1, 2, 5))
            mixed = self.random.random() < 0.3
            each = self.random.choices(targets, k=count) if mixed else [target] * count
            persistent = "work" in each or self.random.random() < 0.7
            run, copies = Messages(encoding, persistent, [], [], [], []), []
            for one in each:
                copies += self._add_message(run, one)
            run.facts = run.facts if any(run.facts) else None
            self.unanswered.append(copies)
            publisher.publish(run, copies)
            # Publishers wake at the same instants, so that their messages share runs.
            step = self.random.choice((0.01, 0.05, 0.25, 0.5))
            now = self.run.loop.time()
            await asyncio.sleep(self.random.choice((0, *[int(now / step + 1.1) * step - now] * 5)))
        await asyncio.Event().wait()

    def _add_message(self, run, target):
        """No two are alike. Returns its index with each of its copies."""
        number = next(self.run.numbers)
        body = b"%d" % number + b"." * self.random.choice((0, 0, 0, 7, 90, 800))
        if target == "fanout":
            queues = self.random.sample(FANOUT, self.random.randint(1, len(FANOUT)))
            route = make_route(b"amq.topic", ".".join([*queues, str(number % 7)]).encode())
        else:
            queues, route = [target], make_route(b"", target.encode())
        copies = [self.ledger.sent(queue, body, run.persistent, self.number) for queue in queues]
        if target == "retry":
            dead = self.ledger.sent("dead", body, run.persistent, 0)
            dead.source, dead.wrapping = copies[0], (run.encoding, _DEAD_ROUTE, b"id=%d" % number)
        for copy in copies:
            copy.wrapping = (run.encoding, route, b"id=%d" % number)
        run.routes.append(route)
        run.properties.append(b"id=%d" % number)
        run.bodies.append(body)
        run.facts.append(self._facts(target, body))
        return [(len(run) - 1, copy) for copy in copies]

    def _facts(self, target, body):
        if target == "ranked":
            return Facts(priority=self.random.randrange(4))
        if target == "retry":
            return self.random.choice((None, Facts(ttl_ms=30)))
        if target == "capped":
            return Facts(producer="p", sequence=int(body.rstrip(b".")))
        return Facts(key=self.random.choice("abc")) if target == "fanout" else None

    async def consume(self, queue):
        prefetch = self.random.choice((0, 1, 3, 10)) if not self.run.calm else 50
        consumer = await self.session.consume(
            queue, self, prefetch=prefetch, exclusive=queue == "ordered"
        )
        consumer.start()
        while self.stays():
            position, _, copy = await self.next_delivery()
            if not self.run.calm:
                await self.pause(0, 0, 0.002, 0.02, 0.2)
            self.settle(consumer, position, copy)

    async def get(self, queue):
        getter = self.session.getter(queue)
        while not self.run.calm and self.stays():
            for delivery in (await self.session.get(getter, self.random.randint(1, 3)))[0]:
                self.on_delivery(getter, delivery)
            await self.pause(0, 0.02, 0.2)
            while len(self.inbox) > self.random.randrange(3):
                position, _, copy = self.inbox.popleft()
                self.settle(getter, position, copy)

    async def read_stream(self):
        arguments = {"x-stream-offset": self.run.stream_offset}
        consumer = await self.session.consume("stream", self, prefetch=20, arguments=arguments)
        consumer.start()
        while self.stays():
            position, body, copy = await self.next_delivery()
            if position < self.run.stream_offset:
                self.ledger.violated("doubled", f"the stream went back to {body}")
            if copy is not None:
                self.run.stream_offset = position + 1
            self.settle(consumer, position, copy)

    async def transact(self):
        consumer = await self.session.consume("work", self, prefetch=5)
        consumer.start()
        transaction = Transaction(self.session)
        while self.stays():
            position, body, copy = await self.next_delivery()
            await self.core.leased()
            body = b"%b+%d" % (body, next(self.run.numbers))
            result = self.ledger.sent("done", body, True, self.number)
            transaction.publish(messages([body], key="done"), [(0, result)])
            transaction.settle([(consumer, position, position + 1)], Outcome.ACK)
            self.ledger.settled(self, copy, Outcome.ACK)
            for receipt in await transaction.commit():
                self.record_answers(receipt)

    async def come_and_go(self):
        """Owns things that must go with it, and has its binding tried through any gateway."""
        topology, name = self.session.topology, f"own-{self.number}"
        await topology.declare_queue(name, durable=False, exclusive=True)
        await topology.declare_queue(f"idle-{self.number}", arguments={"x-expires": 300})
        await topology.bind("amq.direct", name, name)
        if cores := self.run.cores():
            other = self.run.connect(self.random.choice(cores))
            try:
                await other.core.leased()
                sent = messages([b"hello"], exchange="amq.direct", key=name)
                problem = None if other.closed else (await other.session.publish(sent)).problems
                if (
                    problem
                    and problem[0] == Unroutable()
                    and self.run.server.knows(self.incarnation)
                ):
                    self.ledger.violated("misrouted", f"the binding of {name} was not seen")
            finally:
                self.run.disconnect(other)
        await topology.declare_exchange("events", "topic", auto_delete=True)
        await topology.bind("events", name, "#")
        await self.pause(0, 0.1, 0.5)
