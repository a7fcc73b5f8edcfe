"""Limits on a vhost's publish rate and stored bytes.

A publish is judged from memory. A few times a second each gateway learns what the others have let
through and what the stores hold, so a limit can be overshot by what arrives in between.
"""

import asyncio
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

from keepwhile.actors.link.commands import Call, Describe
from keepwhile.actors.link.stores import Stores
from keepwhile.actors.model import limits, records
from keepwhile.actors.model.nodes import Nodes
from keepwhile.actors.model.vocabulary import Code, Refused
from keepwhile.gateway.core.turns import Turns

METHOD = "metered_publishes"

_SECONDS_BETWEEN_ROUNDS = 0.25
_QUEUES_PER_ROUND = 500


class Meter:
    """One vhost's allowance. Its bucket of tokens holds one second's publishes, or a debt."""

    def __init__(self, vhost: str, clock: Callable[[], float]) -> None:
        self.vhost = vhost
        self.rate: int | None = None
        self.bytes_max: int | None = None
        self.stored_bytes = 0
        self._clock = clock
        self._tokens = float("inf")
        self._filled_at = clock()

    def allowance(self, wanted: int) -> int:
        """How many of these messages may be published now."""
        if self._is_full():
            return 0
        if self.rate is None:
            return wanted
        self.charge(0)
        return max(0, min(wanted, int(self._tokens)))

    def charge(self, count: int) -> None:
        if self.rate is not None:
            now = self._clock()
            refilled = self._tokens + (now - self._filled_at) * self.rate
            self._tokens, self._filled_at = min(refilled, self.rate) - count, now

    def refusal(self) -> Refused:
        if self._is_full():
            why = f"stores {self.stored_bytes} bytes, and its limit {limits.MAX_STORED_BYTES} is "
            why += f"{self.bytes_max}; consume or purge its queues, or have the limit raised"
        else:
            why = f"has reached its limit {limits.MAX_PUBLISH_RATE} of {self.rate} messages a "
            why += "second; slow down, or have the limit raised"
        return Refused(Code.LIMIT, f"publish refused: vhost '{self.vhost}' {why}")

    def _is_full(self) -> bool:
        return self.bytes_max is not None and self.stored_bytes >= self.bytes_max


class Meters:
    """`by_vhost` has exactly the vhosts with such a limit, and nothing runs while it is empty."""

    def __init__(self, replica: Nodes, stores: Stores, turns: Turns) -> None:
        self.by_vhost: dict[str, Meter] = {}
        self._replica = replica
        self._stores = stores
        self._turns = turns
        self._unreported: Counter[str] = Counter()  # Publishes that the others have to hear of.
        self._running = False

    def refresh(self) -> None:
        """Call it after a parameter has changed."""
        before = dict(self.by_vhost)
        self.by_vhost.clear()
        for _, parameter in self._replica.all(records.Parameter):
            if parameter.component == limits.OF_VHOST and parameter.vhost not in self.by_vhost:
                vhost = parameter.vhost
                meter = before.get(vhost) or Meter(vhost, self._turns.loop.time)
                meter.rate, meter.bytes_max = (
                    limits.limit(self._replica, limits.OF_VHOST, vhost, name)
                    for name in (limits.MAX_PUBLISH_RATE, limits.MAX_STORED_BYTES)
                )
                if (meter.rate, meter.bytes_max) != (None, None):
                    self.by_vhost[vhost] = meter
        if self.by_vhost and not self._running:
            self._running = True
            self._turns.spawn(self._keep_up())

    def admit(self, vhost: str, count: int, overdraw: bool) -> int:
        """Charges for as many of these publishes as are allowed, and returns their number."""
        meter = self.by_vhost.get(vhost)
        if meter is None:
            return count
        allowed = count if overdraw else meter.allowance(count)
        if allowed and meter.rate is not None:
            meter.charge(allowed)
            self._unreported[vhost] += allowed
        return allowed

    def check(self, vhost: str) -> None:
        """Raises if not even one message could be published now."""
        meter = self.by_vhost.get(vhost)
        if meter is not None and not meter.allowance(1):
            raise meter.refusal()

    def hear(self, report: tuple[str, dict[str, int]]) -> None:
        gateway, published = report
        if gateway != self._stores.identity.incarnation:
            for vhost, count in published.items():
                if meter := self.by_vhost.get(vhost):
                    meter.charge(count)

    async def _keep_up(self) -> None:
        try:
            while self.by_vhost:
                with suppress(Refused):  # While a store is away, the last figures stand.
                    await self._measure()
                await self._rest()
        finally:
            self._running = False

    async def _rest(self) -> None:
        await asyncio.sleep(_SECONDS_BETWEEN_ROUNDS)
        published, self._unreported = self._unreported, Counter()
        if published and self._replica.count(records.Gateway) > 1:
            report = (self._stores.identity.incarnation, dict(published))
            self._stores.send(Call("gateway", METHOD, report))

    async def _measure(self) -> None:
        bounded = {name: each for name, each in self.by_vhost.items() if each.bytes_max is not None}
        if not bounded:
            return
        queues = [at for at, each in self._replica.all(records.Topic) if each.vhost in bounded]
        stored: Counter[str] = Counter()
        for first in range(0, len(queues), _QUEUES_PER_ROUND):
            if first:
                await self._rest()
            for row in await self._stores.ask(Describe(queues[first : first + _QUEUES_PER_ROUND])):
                stored[row.vhost] += row.stored_bytes
        for name, meter in bounded.items():
            meter.stored_bytes = stored[name]
        # Finding them took a walk over all queues, which must stay a small share of the time.
        for _ in range(self._replica.count(records.Topic) // 5000):
            await self._rest()
