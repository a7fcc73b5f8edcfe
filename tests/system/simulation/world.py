"""Virtual time, links that fail, and the processes at their ends."""

import asyncio
import itertools
from collections import deque
from types import SimpleNamespace

from keepwhile.actors.host.clock import AwakeClock, Clock
from keepwhile.store.keeper import Keeper
from keepwhile.store.storage import OutcomeUnknown
from keepwhile.store.store import Store
from tests.store.rig import FaultyStorage, check_tree, no_headers

_LATENCIES = (0.0001, 0.0001, 0.0005, 0.002, 0.02)


class PowerCut(BaseException):
    pass


class VirtualLoop(asyncio.BaseEventLoop):
    """Where a real loop would wait, this one moves its clock."""

    def __init__(self):
        super().__init__()
        self._now = 1000.0
        self._selector = SimpleNamespace(select=self._skip)

    def _skip(self, seconds):
        self._now += seconds
        return ()

    def time(self):
        return self._now

    def _process_events(self, events):
        pass

    def _write_to_self(self):
        pass


class LoopClock(Clock):
    def __init__(self, loop):
        super().__init__()
        self.monotonic = loop.time

    def now_ms(self):
        return 1_800_000_000_000 + int(self.monotonic() * 1000) + self.offset_ms


class _StoreClock(AwakeClock):
    def now_ms(self):
        return 1_800_000_000_000 + int(self._read() * 1000) + self.offset_ms


class _Pipe:
    """One way of one connection: late, but in order."""

    def __init__(self, wire, deliver):
        self._wire, self._deliver = wire, deliver
        self._free_at = 0.0
        self.frames = deque()

    def put(self, *frame, not_before=0.0):
        server = self._wire.server
        earliest = max(server.loop.time() + server.random.choice(_LATENCIES), not_before)
        self._free_at = max(self._free_at, earliest, self._wire.host.cut_off_until)
        self.frames.append(frame)
        server.loop.call_at(self._free_at, self._arrive)

    def _arrive(self):
        if self.frames:
            self._deliver(*self.frames.popleft())


class Wire:
    """As a ZeroMQ socket does, it silently makes a new connection when it loses one."""

    def __init__(self, server, host, on_message):
        self.server, self.host, self._on_message = server, host, on_message
        self.closed = False
        self._connect()

    def _connect(self):
        self.address = next(self.server.addresses)
        self.server.wires[self.address] = self
        self.up = _Pipe(self, self.server.receive)
        self.down = _Pipe(self, self._hear)

    def _hear(self, parts):
        if not self.closed:
            self._on_message(parts)

    def send(self, parts):
        if not self.closed:
            self.up.put(self.address, [bytes(part) for part in parts])

    def _disconnect(self):
        """Of what is on its way, only a first part arrives."""
        del self.server.wires[self.address]
        for pipe in (self.up, self.down):
            for _ in range(self.server.random.randint(0, len(pipe.frames))):
                pipe.frames.pop()

    def cut(self):
        self._disconnect()
        self.down.frames.clear()  # Else they could arrive after those of the next connection.
        self._connect()

    def close(self):
        if not self.closed:
            self.closed = True
            self._disconnect()


class Host:
    """Where one gateway or scheduler runs."""

    def __init__(self, server, name):
        self.server, self.name = server, name
        self.cut_off_until = 0.0
        self.deaf_until = 0.0
        self.process = None

    def dial(self, on_message):
        return Wire(self.server, self, on_message)

    def cut(self):
        for wire in [each for each in self.server.wires.values() if each.host is self]:
            wire.cut()


class StoreServer:
    """What the store's process does around the state machine."""

    def __init__(self, loop, random, settings):
        self.loop, self.random, self._settings = loop, random, settings
        self.storage = FaultyStorage()
        self.addresses = itertools.count(1)
        self.wires = {}
        self.recoveries = 0
        self.on_recovered = lambda store: None
        self.failed_writes = 0
        self._inbox = []
        self._timer = None
        self.running = self._frozen = False
        self.dies_after_answering = False
        self.next_stall_seconds = 0.0  # Its next commit takes this long.
        self._stalled_until = 0.0
        self.storage.during_commit = self._stall
        self._start()

    @property
    def store(self):
        return self._keeper.store

    def _build(self, heir):
        self.recoveries += 1
        self.failed_writes += heir is not None
        clock = _StoreClock(lambda: max(self.loop.time(), self._stalled_until))
        store = Store("store-0", self._settings, self.storage, clock, no_headers, heir)
        self.on_recovered(store)
        return store

    def _start(self):
        self._keeper = Keeper(self.storage, self._build)
        self.running, self._frozen = True, False
        self._wake(self.loop.time())

    def receive(self, address, parts):
        if self.running and not self._frozen:
            self._inbox.append((address, parts))
            self._wake(self.loop.time() + self.random.choice(_LATENCIES))

    def _stall(self):
        """Virtual time cannot pass within a turn, so the store runs ahead, and then waits."""
        if self.next_stall_seconds:
            self._stalled_until = self.loop.time() + self.next_stall_seconds
            self.next_stall_seconds = 0.0

    def _wake(self, at):
        at = max(at, self._stalled_until)
        if self._timer is None or at < self._timer.when():
            if self._timer is not None:
                self._timer.cancel()
            self._timer = self.loop.call_at(at, self._turn)

    def _turn(self):
        self._timer = None
        incoming = []
        # A process that was frozen finds its socket empty at first.
        if self.loop.time() > self._stalled_until:
            incoming, self._inbox = self._inbox, []
        entries_before = self.storage.entries_staged
        try:
            outgoing = self._keeper.turn(incoming)
        except (PowerCut, OutcomeUnknown):
            self.crash()
            return
        for address, parts in outgoing:
            if wire := self.wires.get(address):
                not_before = max(wire.host.deaf_until, self._stalled_until)
                wire.down.put([bytes(part) for part in parts], not_before=not_before)
            else:
                self.store.receive(address, [])
        if self.dies_after_answering and self.storage.entries_staged > entries_before:
            # The worst moment for a promise: it arrives, and the store does nothing more.
            self.dies_after_answering, self._frozen = False, True
            self._timer = self.loop.call_later(2 * max(_LATENCIES), self.crash)
        else:
            seconds = 0 if self._inbox else self.store.next_wake - self.store.clock.monotonic()
            seconds = min(max(seconds, 0.001), AwakeClock.STEP_SECONDS_MAX / 2)
            self._wake(self.loop.time() + seconds)

    def check(self):
        if self.running and not self.store.disk.dirty:
            check_tree(self.store)

    def crash(self):
        if self.running:
            self.running = False
            self.recoveries += 1
            self.storage.rollback()
            if self._timer is not None:
                self._timer.cancel()
            self._timer, self._inbox = None, []
            for wire in list(self.wires.values()):
                wire.cut()
            self.loop.call_later(self.random.choice((0.01, 0.05, 0.3, 1.0)), self._start)

    def knows(self, incarnation):
        """Whether what a gateway holds, and has settled, must still count."""
        return incarnation in self.store.peers.by_incarnation
