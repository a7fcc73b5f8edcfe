"""Which of the servers in a URL is the primary, when a deposed one still says that it is.

A promotion starts a new timeline, so of two primaries the one on the higher timeline counts.
"""

import contextlib
import logging
import os
import socket
import threading
import time
from typing import Any

import psycopg

log = logging.getLogger(__name__)

Server = dict[str, str]

_WATCH_SECONDS = 3.0


def _timeline(connection: psycopg.Connection[Any]) -> int:
    ((segment,),) = connection.execute("SELECT pg_walfile_name(pg_current_wal_lsn())")
    return int(segment[:8], 16)


class Primaries:
    """Watches the other servers, and cuts this process's connections to a deposed primary.

    Commits there wait for ever for the standby that was promoted, so nothing else would end them.
    """

    def __init__(self, options: dict[str, Any], servers: list[Server]) -> None:
        self._options = options
        self._servers = servers  # The last known primary comes first.
        self._timeline = 0
        self._open: dict[psycopg.Connection[Any], int] = {}  # Each connection's timeline.
        self._turn = threading.Lock()
        threading.Thread(target=self._watch, name="primaries", daemon=True).start()

    def in_order(self) -> dict[str, Any]:
        """Options that try the last primary first, and so wait for no lost host before it."""
        servers = self._servers
        return {key: ",".join(server[key] for server in servers) for key in servers[0]}

    def admit(self, connection: psycopg.Connection[Any]) -> None:
        timeline = _timeline(connection)
        reached = {key: str(getattr(connection.info, key)) for key in self._servers[0]}
        with self._turn:
            if timeline < self._timeline:
                raise psycopg.OperationalError("the only primary that answers has been deposed")
            self._follow(reached, timeline)
            self._open[connection] = timeline

    def release(self, connection: psycopg.Connection[Any]) -> None:
        """Call it before closing, since the descriptor may then become another's."""
        with self._turn:
            self._open.pop(connection, None)

    def _follow(self, primary: Server, timeline: int) -> None:
        def is_other(server: Server) -> bool:
            return any(value not in ("", primary[key]) for key, value in server.items())

        self._servers, self._timeline = sorted(self._servers, key=is_other), timeline
        for connection in [each for each, own in self._open.items() if own < timeline]:
            del self._open[connection]
            with (
                contextlib.suppress(OSError, psycopg.Error),
                socket.socket(fileno=os.dup(connection.fileno())) as wire,
            ):
                wire.shutdown(socket.SHUT_RDWR)

    def _watch(self) -> None:
        while True:
            time.sleep(_WATCH_SECONDS)
            for server in self._servers[1:] if self._open else ():
                with contextlib.suppress(psycopg.Error):  # It is a standby, or it is away.
                    self._probe(server)

    def _probe(self, server: Server) -> None:
        options: dict[str, Any] = self._options | server | {"application_name": "keepwhile"}
        with psycopg.connect(autocommit=True, **options) as connection:
            timeline = _timeline(connection)
        with self._turn:
            if timeline > self._timeline:
                log.warning("leaving the deposed primary for %s", ":".join(server.values()))
                self._follow(server, timeline)
