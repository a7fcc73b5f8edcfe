"""The store's end of its links: what the loop needs of it, and the default, a Unix socket."""

# Compiled by mypyc.

import contextlib
import os
import select
import socket
from collections.abc import Iterator, Sequence
from typing import Protocol, cast

from keepwhile.actors.link.frames import Buffer
from keepwhile.actors.link.pipes import Pipe
from keepwhile.store.peers import Address

# A message without parts tells that its connection has ended.
Incoming = Iterator[tuple[Address, list[Buffer]]]


class Router(Protocol):
    def wait(self, timeout_ms: int, also: int | None) -> None:
        """Until a message may have come, or the descriptor `also` is readable."""

    def receive(self) -> Incoming:
        """What has come, and what comes meanwhile. The caller may stop at any point."""

    def send(self, address: Address, parts: Sequence[Buffer]) -> bool:
        """Never blocks. Returns False if the connection is known to have ended."""


class PipeRouter:
    def __init__(self, endpoint: str) -> None:
        """The caller holds the lock that makes the endpoint its own."""
        path = endpoint.removeprefix("ipc://")
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(path)
        self._listener.listen()
        self._listener.setblocking(False)
        self._poll = select.poll()
        self._poll.register(self._listener, select.POLLIN)
        self._also: int | None = None
        self._pipes: dict[int, Pipe] = {}
        self._ready: list[tuple[int, int]] = []
        self._unread: list[tuple[Address, list[Buffer]]] = []  # The next is last.

    def wait(self, timeout_ms: int, also: int | None) -> None:
        if also != self._also:
            if self._also is not None:
                self._poll.unregister(self._also)
            if also is not None:
                self._poll.register(also, select.POLLIN)
            self._also = also
        if not self._unread:
            self._ready = self._poll.poll(timeout_ms)

    def receive(self) -> Incoming:
        while True:
            while self._unread:
                yield self._unread.pop()
            ready, self._ready = self._ready or self._poll.poll(0), []
            busy = False
            for descriptor, events in ready:
                if pipe := self._pipes.get(descriptor):
                    self._serve(pipe, events)
                    busy = True
                elif descriptor != self._also:
                    self._accept()
            self._unread.reverse()
            if not busy:
                return

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            pipe = Pipe(self._listener.accept()[0], b"ROUTER")
            self._pipes[pipe.descriptor] = pipe
            self._poll.register(pipe.descriptor, select.POLLIN | select.POLLOUT)

    def _serve(self, pipe: Pipe, events: int) -> None:
        try:
            if events & ~select.POLLOUT:
                self._unread += [(pipe, parts) for parts in pipe.receive()]
            if events & select.POLLOUT and not events & select.POLLHUP:
                self._flush(pipe)
        except OSError:
            del self._pipes[pipe.descriptor]
            self._poll.unregister(pipe.descriptor)
            pipe.socket.close()
            self._unread.append((pipe, []))

    def _flush(self, pipe: Pipe) -> None:
        self._poll.modify(
            pipe.descriptor, select.POLLIN if pipe.flush() else select.POLLIN | select.POLLOUT
        )

    def send(self, address: Address, parts: Sequence[Buffer]) -> bool:
        pipe = cast(Pipe, address)
        if self._pipes.get(pipe.descriptor) is not pipe:
            return False
        pipe.queue(parts)
        try:
            if not pipe.flush():
                self._poll.modify(pipe.descriptor, select.POLLIN | select.POLLOUT)
        except OSError:
            pipe.unsent.clear()
            return False
        return True
