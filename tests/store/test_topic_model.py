"""Random histories of one topic against a list. Each is seeded, and a failure names its seed."""

import random
from dataclasses import dataclass

import pytest

from keepwhile.actors.link import commands
from keepwhile.actors.link.commands import Start, Verdict
from keepwhile.actors.model.messages import Facts
from keepwhile.actors.model.records import Topic
from keepwhile.actors.model.vocabulary import Outcome
from keepwhile.store.topic import compaction, lookahead
from tests.store.rig import Rig, bodies_of


@dataclass(eq=False)
class Message:
    number: int
    body: bytes
    priority: int
    key: str | None
    due_ms: float
    persistent: bool
    delivered: bool = False


class History:
    """What is common to queues and logs: one subscription, read by one getter."""

    def __init__(self, seed, kind, arguments):
        self.random = random.Random(seed)
        self.rig = Rig(cache_bytes=self.random.choice((1, 1500, 1 << 26)))
        self.gateway = self.rig.gateway
        self.arguments = arguments
        self.topic = self.gateway.put(Topic("/", "q", kind, arguments=arguments))
        self.reader = self.gateway.reader(self.topic)
        self.ready, self.held, self.count = [], {}, 0
        self.gateway.reports = lambda: [commands.Restore(self.reader, None, self._bounds(), 0)]

    def _bounds(self):
        edges = {*self.held} ^ {position + 1 for position in self.held}
        return sorted(edges)

    def make(self, ttl_ms=None, key=None, persistent=True, empty=False):
        self.count += 1
        body = b"" if empty else b"%d" % self.count + b"." * self.random.choice((0, 9, 800))
        priority = self.random.randrange(4)
        ttls = [each for each in (ttl_ms, self.arguments.get("x-message-ttl")) if each]
        due_ms = self.rig.clock.elapsed_ms + min(ttls, default=float("inf"))
        lane = min(priority, self.arguments.get("x-max-priority", 0))
        facts = Facts(priority, ttl_ms, key) if lane or ttl_ms or key else None
        return Message(self.count, body, lane, key, due_ms, persistent), facts

    def send(self, made):
        sent, facts = zip(*made, strict=True)
        bodies = [each.body for each in sent]
        return list(sent), self.gateway.publish(self.topic, bodies, list(facts), sent[0].persistent)

    def tidy(self):
        self.ready.sort(key=lambda each: (-each.priority, each.number))

    def get(self):
        count = self.random.randint(1, 6)
        deliveries = self.gateway.get(self.reader, count)
        expected, self.ready = self.ready[:count], self.ready[count:]
        assert bodies_of(deliveries) == [each.body for each in expected]
        for delivery in deliveries:
            for position in range(delivery.position, delivery.position + len(delivery.messages)):
                self.held[position] = message = expected.pop(0)
                assert delivery.redelivered or not message.delivered
                message.delivered = True

    def settle(self):
        if self.held:
            first = self.random.choice(list(self.held))
            end = first + self.random.choice((1, 1, 4))
            outcome = self.random.choice((Outcome.ACK, Outcome.REQUEUE, Outcome.REJECT))
            settled = [self.held.pop(each) for each in range(first, end) if each in self.held]
            self.gateway.settle(self.reader, first, end, outcome)
            if outcome is Outcome.REQUEUE:
                self.ready += settled

    def skip(self):
        count = self.random.randint(1, 5)
        skipped = self.gateway.ask(commands.Skip(self.topic, "default", count))
        assert skipped == len(self.ready[:count])
        del self.ready[:count]

    def wait(self):
        self.rig.advance(self.random.choice((10, 60, 400)))

    def unload(self):
        self.gateway.ask(commands.Unload(self.topic))

    def trim_journal(self):
        self.rig.store.upkeep.begin_trim()
        self.rig.advance(0)

    def crash(self):
        self.rig.crash()

    def restart(self):
        self.rig.restart()
        self.rig.gateway.reports = self.gateway.reports
        self.gateway = self.rig.gateway
        self.ready += self.held.values()
        self.held = {}

    def play(self, steps):
        for _ in range(80):
            self.random.choice(steps)()
            self.tidy()
            self.compare()

    def compare(self):
        (found,) = self.gateway.stats(self.topic).subscriptions
        assert self.gateway.peek(self.topic, "default") == [each.body for each in self.ready]
        assert (found.ready, found.unacknowledged) == (len(self.ready), len(self.held))
        assert found.backlog_bytes == sum(len(m.body) for m in (*self.ready, *self.held.values()))


class QueueHistory(History):
    def __init__(self, seed):
        choose = random.Random(seed).choice
        arguments = choose([{}, {"x-max-priority": 2}]) | choose([{}, {}, {"x-message-ttl": 500}])
        arguments |= choose([{}, {}, {"x-max-length": 9}, {"x-max-length-bytes": 3000}])
        arguments |= choose([{}, {"x-overflow": "reject-publish"}])
        super().__init__(seed, "classic", arguments)
        self.ttls = choose([[None], [None, 50, 300, 2000]])

    def _over(self, messages):
        too_many = len(messages) > self.arguments.get("x-max-length", 1e9)
        size = sum(len(each.body) for each in messages)
        return too_many or size > self.arguments.get("x-max-length-bytes", 1e9)

    def tidy(self):
        super().tidy()
        while "x-overflow" not in self.arguments and self._over(self.ready):
            del self.ready[0]
        self.ready = [each for each in self.ready if each.due_ms > self.rig.clock.elapsed_ms]

    def publish(self):
        persistent, count = self.random.random() < 0.5, self.random.randint(1, 6)
        made = [self.make(self.random.choice(self.ttls), None, persistent) for _ in range(count)]
        sent, refusals = self.send(made)
        unfit = []
        for index, message in enumerate(sent):
            if "x-overflow" in self.arguments and self._over([*self.ready, message]):
                unfit.append(index)
            else:
                self.ready.append(message)
        expected = [(Verdict.MAXLEN, unfit)] if unfit else []
        assert [(each.verdict, each.indexes) for each in refusals or ()] == expected

    def purge(self):
        assert self.gateway.ask(commands.Purge(self.topic)) == len(self.ready)
        self.ready = []

    def _lose_transients(self):
        """Those that had not been spilled."""
        kept = self.gateway.peek(self.topic, "default")
        self.ready = [each for each in self.ready if each.persistent or each.body in kept]

    def crash(self):
        if all(each.persistent for each in self.held.values()):
            super().crash()
            self._lose_transients()

    def restart(self):
        # It takes a while, and limits apply to what comes back before its deadlines do.
        if not {"x-max-length", "x-max-length-bytes"} & self.arguments.keys():
            super().restart()
            self._lose_transients()


class LogHistory(History):
    """With retention, and half of them read compacted."""

    def __init__(self, seed):
        super().__init__(seed, "log", {"x-retention-ms": -1})
        self.compacted = seed % 2 == 0
        self.gateway.ask(commands.Subscribe(self.topic, "default", compacted=self.compacted))
        self.log = []

    def publish(self):
        keys = [self.random.choice(("a", "b", "c", None)) for _ in range(self.random.randint(1, 6))]
        sent, _ = self.send([self.make(key=key, empty=self.random.random() < 0.1) for key in keys])
        self.log += sent
        self.ready += sent

    def compact(self):
        while self.gateway.ask(commands.Compact(self.topic)).more:
            if self.random.random() < 0.1:
                self.crash()
        if self.compacted:
            newest = {each.key: each for each in self.log}
            self.log = [m for m in self.log if m.key is None or (newest[m.key] is m and m.body)]
            self.ready = [each for each in self.ready if each in self.log]

    def tidy(self):
        super().tidy()
        self.ready = [each for each in self.ready if each in self.log]

    def seek(self):
        position = self.random.randint(0, self.count)
        self.gateway.ask(commands.Seek(self.topic, "default", Start("position", position)))
        self.ready, self.held = [each for each in self.log if each.number > position], {}
        for each in self.ready:
            each.delivered = False

    def compare(self):
        stats = self.gateway.stats(self.topic)
        (found,) = stats.subscriptions
        assert self.gateway.peek(self.topic, "default") == [each.body for each in self.ready]
        assert (found.ready, stats.stored) == (len(self.ready), self.count)


@pytest.mark.parametrize("seed", range(16))
def test_a_queue_follows_the_model(seed):
    h = QueueHistory(seed)
    h.play(
        [h.publish, h.get, h.settle, h.settle, h.wait] * 3
        + [h.skip, h.purge, h.unload, h.trim_journal, h.crash, h.restart]
    )
    h.gateway.ask(commands.Detach(h.reader.number, True))
    h.gateway.ask(commands.Purge(h.topic))
    h.rig.advance(1100)
    assert not h.rig.storage.rows("entries") + h.rig.storage.rows("payloads")
    assert h.rig.store.topics.memory.used_bytes == 0


@pytest.mark.parametrize("seed", range(8))
def test_a_log_follows_the_model(seed, monkeypatch):
    if seed % 4 == 0:
        monkeypatch.setattr(lookahead, "_KEYS_MAX", 2)
        for module in (compaction, lookahead):
            monkeypatch.setattr(module, "MESSAGES_READ_PER_STEP", 2)
            monkeypatch.setattr(module, "MESSAGES_WRITTEN_PER_STEP", 2)
    h = LogHistory(seed)
    h.play(
        [h.publish, h.get, h.settle, h.compact] * 2
        + [h.skip, h.seek, h.wait, h.unload, h.trim_journal, h.crash, h.restart]
    )
