"""Waiting for the lease on the tree's replica, without which nothing may be routed."""

# Compiled by mypyc.

import asyncio
from collections.abc import Callable

from keepwhile.actors.link.stores import Stores


class Lease:
    def __init__(self, stores: Stores) -> None:
        self._stores = stores
        self.waiters: dict[Callable[[], None], None] = {}  # Each is called at the next renewal.

    @property
    def valid(self) -> bool:
        return self._stores.tree.leased

    async def wait(self) -> None:
        while not self.valid:
            renewed = asyncio.Event()
            self.waiters[renewed.set] = None
            try:
                await renewed.wait()
            finally:
                self.waiters.pop(renewed.set, None)

    def renewed(self) -> None:
        waiters, self.waiters = self.waiters, {}
        for callback in waiters:
            callback()
