"""Tells the tree of connections that have closed, so that what they kept alive goes."""

# Compiled by mypyc.

import asyncio
from collections import deque
from functools import partial
from typing import Any, Final

from keepwhile.actors.link.commands import Delete
from keepwhile.actors.link.stores import Stores
from keepwhile.actors.model.records import Connection

# When thousands of clients leave at once, others' commands must not queue behind all the deletes.
_IN_FLIGHT_MAX: Final = 64


class Departures:
    def __init__(self, stores: Stores) -> None:
        self._stores = stores
        self._loop = asyncio.get_running_loop()
        self._waiting: deque[tuple[Connection, asyncio.Future[Any]]] = deque()
        self._in_flight = 0

    def report(self, connection: Connection) -> "asyncio.Future[Any]":
        """The future is done once all that the connection kept alive has gone."""
        gone = self._loop.create_future()
        self._waiting.append((connection, gone))
        self._send_next()
        return gone

    def _send_next(self) -> None:
        while self._waiting and self._in_flight < _IN_FLIGHT_MAX:
            connection, gone = self._waiting.popleft()
            self._in_flight += 1
            delete = Delete(connection.path, "it closed")
            self._stores.tree.send(delete, partial(self._reported, gone))

    def _reported(self, gone: "asyncio.Future[Any]", _result: object) -> None:
        self._in_flight -= 1
        if not gone.done():
            gone.set_result(None)
        self._send_next()
