"""The one life of a broker's process, be it a store, a gateway or a scheduler.

claim   `Actor(...)` takes a name, and sets up the log and the signals.
bind    The role opens its sockets.
ready   `report_ready` tells launchers and `keepwhile status` that the process works.
serve   The role works until a signal comes or it cannot go on.
drain   The role finishes what is under way, and says goodbye.

Meanwhile it may be asked to reload its settings, or to retire in favour of a successor.
"""

import asyncio
import contextlib
import gc
import logging
import os
import signal
import time
from collections.abc import Awaitable, Callable
from functools import partial
from types import FrameType
from typing import Any

from keepwhile.actors.cluster.map import process_name
from keepwhile.actors.host import runtime
from keepwhile.actors.host.build import why_interpreted
from keepwhile.actors.host.control import Control, Request
from keepwhile.actors.host.logs import apply_log_settings, configure_logging
from keepwhile.actors.host.reloading import LiveSettings, reload_on_hangup
from keepwhile.actors.host.tuning import tune_interpreter

log = logging.getLogger(__name__)


class Actor:
    """Owns a process's name and its signals. There is one in a process, made on the main thread."""

    def __init__(self, live: LiveSettings, role: str) -> None:
        tune_interpreter()
        settings = live.settings
        self.slot = runtime.claim_slot(settings, role)
        self.name = process_name(settings, self.slot)
        self.ready = self.retiring = False
        # It runs on another thread. A role that has clients to wait for replaces it.
        self.on_retire: Callable[[], object] = self.stop
        self.signalled_at: float | None = None
        # This descriptor becomes readable when the process is told to stop, and stays so.
        self.stop_descriptor, self._stop_writer = os.pipe()
        os.set_blocking(self._stop_writer, False)
        signal.set_wakeup_fd(self._stop_writer, warn_on_full_buffer=False)
        signal.signal(signal.SIGTERM, self._on_signal)
        signal.signal(signal.SIGINT, self._on_signal)
        handler = configure_logging(settings, self.slot.name)
        live.on_reload(lambda coming: partial(apply_log_settings, handler, coming, self.slot.name))
        reload_on_hangup(live.reload)
        handlers: dict[str, Callable[[Request], Any]] = {
            "check": lambda request: live.reload(request["environment"], only_check=True),
            "reload": lambda request: live.reload(request["environment"]),
            "retire": self._retire,
        }
        Control(settings, self.slot.name, handlers)
        # Every broker has a first store, so this is said once however the broker was launched.
        if self.slot.name == "store-0" and (reason := why_interpreted()):
            log.info("running interpreted, which is slower than the compiled build: %s", reason)

    @property
    def stopping(self) -> bool:
        return self.signalled_at is not None

    def stop(self) -> None:
        os.kill(os.getpid(), signal.SIGTERM)

    def _retire(self, request: Request) -> None:
        if not self.retiring:
            self.retiring = True
            self.slot.mark_draining()
            self.on_retire()

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if self.signalled_at is None:
            self.signalled_at = time.monotonic()
            # An event loop takes the wake-up descriptor over, so the byte is written here too.
            with contextlib.suppress(BlockingIOError):
                os.write(self._stop_writer, b"\0")

    def report_ready(self, doing: str) -> None:
        gc.freeze()  # What start-up made lives on, so the collector need never look at it.
        self.ready = True
        self.slot.mark_ready()
        log.info("%s", doing)

    async def live(
        self,
        attached: "asyncio.Future[Any]",
        refused: "asyncio.Future[Any]",
        start: Callable[[], Awaitable[str]],
        drain: Callable[[], Awaitable[None]],
    ) -> None:
        """Lives the rest of the life of a process that depends on a store.

        `start` runs once the process is `attached` to its stores, and returns what it is now
        doing. If a store turns the process away, `refused` holds the error, which is raised here.
        """
        loop = asyncio.get_running_loop()
        signalled: asyncio.Future[None] = loop.create_future()

        def on_signal() -> None:
            loop.remove_reader(self.stop_descriptor)
            signalled.set_result(None)

        loop.add_reader(self.stop_descriptor, on_signal)
        await asyncio.wait([attached, signalled, refused], return_when=asyncio.FIRST_COMPLETED)
        if attached.done():
            self.report_ready(await start())
            await asyncio.wait([signalled, refused], return_when=asyncio.FIRST_COMPLETED)
        await drain()
        if refused.done():
            raise refused.result()
