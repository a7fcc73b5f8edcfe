"""The store's loop: one thread that receives, commits and sends, in turns.

Commits run on this thread too. Whatever arrives during one waits in the socket and makes up
the next turn, which is group commit without a hand-over between threads.
"""

import os
import signal
import time
from collections.abc import Callable
from types import FrameType

from keepwhile.actors.host.settings import Settings
from keepwhile.store.alarms import Alarms
from keepwhile.store.keeper import Keeper
from keepwhile.store.routers import Incoming, Router
from keepwhile.store.store import Store

_TURN_SECONDS_MAX = 0.01
# A larger commit saves little, and leaves gateways and clients with nothing to do meanwhile.
_TURN_BYTES_MAX = 2 * 1024 * 1024
_IDLE_AFTER_SECONDS = 0.5
# When all processes are stopped at once, gateways get this long to say goodbye.
_LINGER_SECONDS = 0.3
_STALL_SECONDS = 1.0


class Server:
    def __init__(self, settings: Settings) -> None:
        self._alarms = Alarms(settings)
        self._stop_at: float | None = None
        # Readable after a signal, which would otherwise wait for the poll to time out.
        self._signalled, writer = os.pipe()
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer)
        signal.signal(signal.SIGTERM, self._on_signal)
        signal.signal(signal.SIGINT, self._on_signal)

    @property
    def stopping(self) -> bool:
        return self._stop_at is not None

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self._stop_at = self._stop_at or time.monotonic() + _LINGER_SECONDS

    def serve(
        self,
        router: Router,
        keeper: Keeper,
        must_end: Callable[[Store, float], bool] | None = None,
        wait_seconds_max: float = 1.0,
    ) -> None:
        """Until a signal comes, or `must_end`, which is asked before each turn, says so."""
        commits, committed_at, turned_at = 0, 0.0, time.monotonic()
        while True:
            now = time.monotonic()
            if now - turned_at > _STALL_SECONDS:
                keeper.store.peers.excuse_silence(now - turned_at)
            turned_at = now
            if must_end is not None and keeper.attempt(must_end, keeper.store, now):
                return
            outgoing = keeper.turn(_until(now + _TURN_SECONDS_MAX, router.receive()))
            store = keeper.store
            for address, parts in outgoing:
                if not router.send(address, parts):
                    store.peers.link_lost(address)
            if store.commits != commits:
                commits, committed_at = store.commits, now
            wake_at = min(store.next_wake, now + wait_seconds_max)
            if not store.disk.dirty:
                idle = now - committed_at > _IDLE_AFTER_SECONDS
                self._alarms.check(store, now, idle)
                if store.disk.storage.maintain(idle or bool(store.alarms)):
                    wake_at = now
            if self._stop_at is not None:
                if now > self._stop_at or not any(peer.address for peer in store.peers.gateways()):
                    return
                wake_at = min(wake_at, now + 0.02)
            if (seconds := wake_at - time.monotonic()) > 0:
                router.wait(int(seconds * 1000) + 1, None if self.stopping else self._signalled)


def _until(deadline: float, incoming: Incoming) -> Incoming:
    size = 0
    for message in incoming:
        yield message
        size += sum(map(len, message[1]))
        if size >= _TURN_BYTES_MAX or time.monotonic() > deadline:
            return
