"""Limits on connections and channels, which hold across all gateways.

Each gateway counts its own. Where a limit applies, it asks all gateways for their counts, itself
included, and takes the seat only when its own question comes back. The store relays questions to
all gateways in one order, so of two that race for the last seat exactly one gets it.
"""

import asyncio
from collections import Counter
from typing import Any

from keepwhile.actors.link.commands import Call
from keepwhile.actors.link.stores import Stores
from keepwhile.actors.model import limits, records
from keepwhile.actors.model.nodes import Nodes
from keepwhile.actors.model.vocabulary import Code, Refused

# The kind of owner, its name, and the name of the limit.
Quota = tuple[str, str, str]

METHOD = "seats"


class Seat:
    """One connection, or one channel."""

    __slots__ = ("quotas", "taken", "user", "vhost")

    def __init__(self, user: str, vhost: str, channel: bool = False) -> None:
        self.user = user
        self.vhost = vhost
        self.taken = False
        self.quotas: tuple[Quota, ...] = ((limits.OF_USER, user, limits.MAX_CHANNELS),)
        if not channel:
            self.quotas = (
                (limits.OF_VHOST, vhost, limits.MAX_CONNECTIONS),
                (limits.OF_USER, user, limits.MAX_CONNECTIONS),
            )

    def refusal(self, quota: Quota, most: int) -> Refused:
        if quota[0] == limits.OF_VHOST:
            text = f"access to vhost '{self.vhost}' refused for user '{self.user}': connection"
        elif quota[2] == limits.MAX_CONNECTIONS:
            text = f"connection refused for user '{self.user}': user connection"
        else:
            text = f"channel refused for user '{self.user}': user channel"
        return Refused(Code.LIMIT, f"{text} limit ({most}) is reached")


class Seats:
    """Seats are counted with or without a limit, since one may be set at any time."""

    def __init__(self, replica: Nodes, stores: Stores) -> None:
        self._replica = replica
        self._stores = stores
        self._taken: Counter[Quota] = Counter()
        self._asking: dict[int, Seat] = {}
        self._tickets = 0

    def take_at_once(self, seat: Seat) -> bool:
        """Returns False, and does nothing, if the other gateways have to be asked."""
        if self._replica.count(records.Parameter) and (limited := self._limits_on(seat)):
            if self._replica.count(records.Gateway) > 1:
                return False
            _judge(seat, limited, [self._taken[quota] for quota in limited])
        self._occupy(seat)
        return True

    async def take(self, seat: Seat) -> None:
        if self.take_at_once(seat):
            return
        limited = self._limits_on(seat)
        ticket = self._tickets = self._tickets + 1
        self._asking[ticket] = seat
        try:
            question = [self._stores.identity.incarnation, ticket, list(limited)]
            answers = await asyncio.shield(self._stores.ask(Call("gateway", METHOD, question)))
            counts = [each for each in answers.values() if each]
            if not seat.taken:
                raise Refused(Code.UNAVAILABLE, "the gateways could not be asked about a limit")
            _judge(seat, limited, [sum(column) for column in zip(*counts, strict=True)])
        except BaseException:
            self.release(seat)
            raise
        finally:
            del self._asking[ticket]

    def answer(self, question: Any) -> list[int]:
        """How many seats were taken here before this question."""
        asker, ticket, quotas = question
        ours = self._asking.get(ticket) if asker == self._stores.identity.incarnation else None
        if ours is not None:
            self.release(ours)  # A question is sent again if the store restarts.
        counts = [self._taken[tuple(quota)] for quota in quotas]
        if ours is not None:
            self._occupy(ours)
        return counts

    def release(self, seat: Seat) -> None:
        if seat.taken:
            seat.taken = False
            for quota in seat.quotas:
                self._taken[quota] -= 1
                if not self._taken[quota]:
                    del self._taken[quota]

    def _occupy(self, seat: Seat) -> None:
        seat.taken = True
        for quota in seat.quotas:
            self._taken[quota] += 1

    def _limits_on(self, seat: Seat) -> dict[Quota, int]:
        found = {quota: limits.limit(self._replica, *quota) for quota in seat.quotas}
        return {quota: most for quota, most in found.items() if most is not None}


def _judge(seat: Seat, limited: dict[Quota, int], counts: list[int]) -> None:
    for (quota, most), count in zip(limited.items(), counts, strict=False):
        if count >= most:
            raise seat.refusal(quota, most)
