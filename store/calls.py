"""Relays a call from one process to others, and gathers their answers."""

# Compiled by mypyc.

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from keepwhile.actors.link.commands import Answer, Call
from keepwhile.actors.link.frames import Called
from keepwhile.store.peers import Peer, Peers
from keepwhile.store.turn import Turn


class _Open(NamedTuple):
    done: Callable[[dict[str, Any]], None]
    awaited: list[Peer]
    results: dict[str, Any]
    deadline: float


class Calls:
    def __init__(self, turn: Turn, peers: Peers) -> None:
        self._turn = turn
        self._peers = peers
        # An answer that is sent again after a restart must not match a new call.
        self._numbers = itertools.count(turn.epoch.number << 32)
        self._open: dict[int, _Open] = {}

    def start(self, call: Call, done: Callable[[dict[str, Any]], None]) -> None:
        peers = self._peers.by_address.values()
        awaited = [peer for peer in peers if call.who in (peer.role, peer.name)]
        number = next(self._numbers)
        deadline = self._turn.now + call.timeout_ms / 1000
        self._open[number] = _Open(done, awaited, {}, deadline)
        for peer in awaited:
            peer.notify(Called(number, call.method, call.argument))

    def answered(self, peer: Peer, answer: Answer) -> None:
        call = self._open.get(answer.call)
        if call is not None and peer in call.awaited:
            call.awaited.remove(peer)
            call.results[peer.name] = answer.result

    def work(self) -> None:
        now = self._turn.now
        for number, call in list(self._open.items()) if self._open else ():
            if now >= call.deadline or all(peer.address is None for peer in call.awaited):
                del self._open[number]
                call.done(call.results)
