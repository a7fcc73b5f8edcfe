"""A store without a process: its clock, its disk and its peers are all in the test's hands."""

import asyncio
import itertools

from keepwhile.actors.host.clock import Clock
from keepwhile.actors.host.settings import Settings
from keepwhile.actors.jobs.checks import JOBS
from keepwhile.actors.link import commands, frames
from keepwhile.actors.link.codec import Codec, result_decoder
from keepwhile.actors.model import records
from keepwhile.actors.model.flags import FEATURE_FLAGS
from keepwhile.actors.model.messages import Messages, make_route
from keepwhile.actors.model.vocabulary import Encoding, Outcome, Refused
from keepwhile.scheduler.runner import Runner
from keepwhile.store.keeper import Keeper
from keepwhile.store.storage.sqlite import SqliteStorage
from keepwhile.store.store import Store

_TURNS_MAX = 5000


def no_headers(encoding, properties, body):
    return {}


def messages(bodies, facts=None, persistent=True, exchange="", key=""):
    route = make_route(exchange.encode(), key.encode())
    count = len(bodies)
    return Messages(Encoding.NATIVE, persistent, [route] * count, [b""] * count, bodies, facts)


def bodies_of(runs):
    found = [
        run.messages if isinstance(run, frames.Deliver) else run.batch.unpack() for run in runs
    ]
    return [body for each in found for body in each.bodies]


def check_tree(store):
    """No orphan, no leaked index entry, and the same nodes on disk as in memory."""
    tree, router = store.metadata.tree, store.metadata.router
    dependants, users, inbound = {}, {}, {}
    for node in tree.by_id.values():
        for needed in node.needs:
            assert needed in tree.by_id, f"orphan: {node}"
            dependants.setdefault(needed, set()).add(node.id)
        if node.uses:
            users[node.uses] = users.get(node.uses, 0) + 1
        if isinstance(node.record, records.Binding):
            assert node.record.source in tree.by_id, f"orphan: {node}"
            assert node.record.destination in tree.by_id, f"orphan: {node}"
            inbound.setdefault(node.record.destination, {})[node.id] = node.record
    assert tree.dependants == dependants
    assert tree.user_counts == users
    homes = [topic.vhost for _, topic in tree.all(records.Topic)]
    for _, vhost in tree.all(records.Vhost):
        assert tree.queue_count(vhost.name) == homes.count(vhost.name)
    assert tree.by_path == {node.record.path: node for node in tree.by_id.values()}
    assert router._inbound == inbound
    assert router._sources.keys() == dict(tree.all(records.Exchange)).keys()
    assert store.topics.by_id.keys() == dict(tree.all(records.Topic)).keys()
    assert {node.id: node for node in store.disk.read_tree().nodes} == tree.by_id


class StillClock(Clock):
    def __init__(self):
        super().__init__()
        self.elapsed_ms = 0

    def monotonic(self):
        return 1000 + self.elapsed_ms / 1000

    def now_ms(self):
        return 1_800_000_000_000 + self.elapsed_ms + self.offset_ms


class FaultyStorage(SqliteStorage):
    """In memory, where what was committed stands for what was synced."""

    def __init__(self):
        super().__init__(None)
        self.before_commit = self.after_commit = None  # An exception, raised once.
        self.during_commit = lambda: None
        self.entries_staged = 0

    def stage(self, writes):
        self.entries_staged += len(writes.entries)
        super().stage(writes)

    def commit(self):
        fault, self.before_commit = self.before_commit, None
        if fault:
            raise fault
        self.during_commit()
        super().commit()
        fault, self.after_commit = self.after_commit, None
        if fault:
            raise fault

    def execute(self, sql, *values):
        self._db.execute(sql, values)

    def rows(self, table):
        return self._db.execute(f"SELECT * FROM {table}").fetchall()

    def dump(self):
        """All but the store's own cells, which follow its links."""
        cells = [row for row in self.rows("cells") if row[0]]
        journal = list(self.journal([0]))
        return self.rows("nodes"), cells, self.rows("entries"), self.rows("payloads"), journal


class Caller:
    """The least that a gateway or a scheduler must do on its link."""

    def __init__(self, rig, name, role="gateway", flags=None):
        self.rig, self.name, self.role = rig, name, role
        self.incarnation = f"{name}/{next(rig.numbers)}"
        self.flags = list(FEATURE_FLAGS) if flags is None else flags
        self.revision = self.sequence = self.sent = 0
        self.address = self.reset = None
        self.attached = False
        self.unanswered, self.answers, self.notices, self.outgoing = {}, {}, [], []
        self.reports = list  # Gives what it restores on a new link.

    def greet(self):
        returning, self.address = self.address is not None, next(self.rig.numbers)
        self.rig.callers[self.address] = self
        self.sent, self.attached, self.reset = 0, False, None
        names = (self.role, self.name, self.incarnation)
        hello = frames.Hello(frames.LINK_VERSION, *names, returning, self.flags, self.revision)
        self.rig.turn([(self.address, self.rig.codec.encode(hello))])
        while not self.attached and not self.reset:
            self.rig.advance(100)

    def attach(self):
        self.greet()
        reports = [commands.Resync([]), *self.reports()] if self.role == "gateway" else []
        self.outgoing = [(0, each) for each in reports] + list(self.unanswered.items())
        if not self.reset:
            self.flush()
        return self

    def send(self, command):
        self.sequence += 1
        self.outgoing.append((self.sequence, command))
        if not isinstance(command, commands.Settle):
            self.unanswered[self.sequence] = command
        return self.sequence

    def frame(self):
        encoded = [(number, self.rig.codec.encode(each)) for number, each in self.outgoing]
        self.outgoing = []
        self.sent += 1
        answered = next(iter(self.unanswered), self.sequence + 1) - 1
        turn = frames.Turn(self.sent, self.revision, answered, self.rig.clock.monotonic())
        return self.address, self.rig.codec.encode_turn(turn, encoded)

    def flush(self):
        self.rig.turn([self.frame()])

    def result(self, sequence):
        self.flush()
        for _ in range(_TURNS_MAX):
            if sequence in self.answers:
                answer = self.answers.pop(sequence)
                if isinstance(answer, Refused):
                    raise answer
                return answer
            self.rig.ping()
        raise AssertionError(f"no answer to {self.unanswered[sequence]}")

    def ask(self, command):
        return self.result(self.send(command))

    def hear(self, frame):
        if isinstance(frame, frames.Reset):
            self.attached, self.reset = False, frame
            return
        self.attached = True
        for notice in frame.notices:
            if isinstance(notice, frames.Delta):
                self.revision = notice.revision
            elif not isinstance(notice, frames.Reply | frames.Failure):
                self.notices.append(notice)
            elif (command := self.unanswered.pop(notice.sequence, None)) is not None:
                self.answers[notice.sequence] = (
                    Refused(notice.code, notice.text, notice.state)
                    if isinstance(notice, frames.Failure)
                    else result_decoder(type(command))(notice.result)
                )

    def deliveries(self):
        found = [each for each in self.notices if isinstance(each, frames.Deliver)]
        self.notices = []
        return found

    # Shorthands.

    def put(self, record):
        return self.ask(commands.Put(record)).id

    def connection(self, number=1):
        return records.Connection(self.incarnation, number)

    def declare(self, name="q", kind="classic", **policy):
        policy = {key.replace("_", "-"): value for key, value in policy.items()}
        return self.put(records.Topic("/", name, kind, policy=policy))

    def publish(self, topic, bodies, facts=None, persistent=True):
        return self.ask(commands.Publish([(topic,)], [messages(bodies, facts, persistent)]))

    def reader(self, topic, subscription="default", **rest):
        return commands.Reader(next(self.rig.numbers), 1, topic, subscription, **rest)

    def get(self, reader, count):
        self.ask(commands.Fetch(reader, count))
        return self.deliveries()

    def settle(self, reader, first, end, outcome=Outcome.ACK):
        where = (reader.topic, reader.number, reader.subscription)
        self.send(commands.Settle([commands.Settlement(*where, outcome, [first, end])]))
        self.ask(commands.Sync())

    def peek(self, topic, subscription=None):
        return bodies_of(self.ask(commands.Peek(topic, subscription, count=10_000)))

    def stats(self, topic):
        return self.ask(commands.Stats(topic))


class Rig:
    def __init__(self, storage=None, **settings):
        patient = {"gateway_silence_seconds": 1e9, "default_user": ""}
        self.settings = Settings(**patient | settings)
        self.storage = storage or FaultyStorage()
        self.clock = StillClock()
        self.codec = Codec()
        self.numbers = itertools.count(1)
        self.callers = {}
        self._boot()
        self.gateway = self.join("gateway-0")

    @property
    def store(self):
        return self.keeper.store

    @property
    def tree(self):
        return self.store.metadata.tree

    def _boot(self):
        parts = ("store-0", self.settings, self.storage, self.clock, no_headers)
        self.keeper = Keeper(self.storage, lambda heir: Store(*parts, heir))

    def join(self, name, role="gateway", flags=None):
        return Caller(self, name, role, flags).attach()

    def live(self):
        return [each for at, each in self.callers.items() if at == each.address and each.attached]

    def turn(self, incoming=()):
        for address, parts in self.keeper.turn(incoming):
            if address in self.callers:
                self.callers[address].hear(self.codec.decode_down(parts))

    def ping(self):
        self.turn([each.frame() for each in self.live()])

    def advance(self, ms):
        """Returns in how many turns the store did all that fell due."""
        self.clock.elapsed_ms += ms
        for turns in range(1, _TURNS_MAX):
            self.turn()
            if self.store.next_wake > self.clock.monotonic():
                return turns
        raise AssertionError("the store never becomes idle")

    def drop(self, caller):
        del self.callers[caller.address]
        self.store.receive(caller.address, [])

    def reattach(self):
        for caller in self.live():
            caller.attached = False
            caller.attach()

    def crash(self, reattach=True):
        """Only the store dies, and with it all that was not committed."""
        self.storage.rollback()
        self._boot()
        if reattach:
            self.reattach()

    def restart(self):
        """The whole broker stops and starts."""
        self.store.stop()
        self.callers = {}
        self._boot()
        self.gateway = self.join("gateway-0")

    def run_job(self, name, before_step=None, error=None):
        """One run of the real job, and its report. `before_step` follows the listing."""
        scheduler = self.join("scheduler-0", "scheduler")

        async def ask(command):
            if before_step is not None and isinstance(command, commands.RunStep):
                before_step()
            return scheduler.ask(command)

        report = asyncio.run(Runner(name, JOBS[name], 1, lambda: [ask]).run_now())
        assert error in report["last_error"] if error else report["last_error"] is None
        return report
