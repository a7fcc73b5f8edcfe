"""Routing for publishers: permission checks and the router, behind a cache."""

# Compiled by mypyc.

from typing import Any

from mypy_extensions import mypyc_attr

from keepwhile.actors.model.messages import NO_FACTS, Messages, split_route
from keepwhile.actors.model.routing import Targets
from keepwhile.actors.model.vocabulary import Code, Refused
from keepwhile.gateway.core.access import Rights
from keepwhile.gateway.core.encodings import read_headers
from keepwhile.gateway.core.replica import Replica

_CACHED_MAX = 50_000


@mypyc_attr(weakrefs=True)
class Routes:
    """Shared by the sessions that have the same rights."""

    def __init__(self, replica: Replica, rights: Rights) -> None:
        self._replica = replica
        self._rights = rights
        self._version = -1
        self._targets: dict[bytes, Targets] = {}
        # By name: the id, and whether routing keys need a check too.
        self._exchanges: dict[bytes, tuple[int, bool]] = {}

    def cached(self) -> dict[bytes, Targets]:
        """Targets by route. They hold for messages without extra keys or a delay."""
        if self._version != self._replica.routing_version or len(self._targets) > _CACHED_MAX:
            self._version = self._replica.routing_version
            self._targets.clear()
            self._exchanges.clear()
        return self._targets

    def check_exchange(self, name: str) -> int:
        """The id of an exchange that this user may publish to."""
        self._rights.check("write", "exchange", name)
        exchange_id, exchange = self._replica.exchange(self._rights.vhost, name)
        if exchange.internal:
            text = f"cannot publish to internal exchange '{name}' in vhost '{exchange.vhost}'"
            raise Refused(Code.ACCESS_REFUSED, text)
        return exchange_id

    def check(self, messages: Messages) -> None:
        """Raises if one of them could not be published now, for want of an exchange or a right."""
        self.cached()
        for index in range(len(messages)):
            self.resolve(messages, index)

    def resolve(self, messages: Messages, index: int) -> Targets:
        route = messages.routes[index]
        facts = NO_FACTS if messages.facts is None else messages.facts_at(index)
        plain = facts is NO_FACTS or not (facts.cc or facts.bcc or facts.delay_ms)
        if plain and (targets := self._targets.get(route)) is not None:
            return targets
        exchange = route[1 : route[0] + 1]
        known = self._exchanges.get(exchange)
        if known is None:
            name = exchange.decode(errors="replace")
            limited = self._rights.key_pattern("write", name) is not None
            known = self._exchanges[exchange] = (self.check_exchange(name), limited)
        if known[1]:
            for key in (split_route(route)[1].decode(errors="replace"), *facts.cc, *facts.bcc):
                self._rights.check_key("write", exchange.decode(), key)
        headers = _Headers(messages, index)
        targets = self._replica.router.route(known[0], route, facts, headers.read)
        if plain and headers.decoded is None:
            self._targets[route] = targets
        return targets


class _Headers:
    """One message's headers, which are decoded only if an exchange asks for them."""

    __slots__ = ("_index", "_messages", "decoded")

    def __init__(self, messages: Messages, index: int) -> None:
        self._messages = messages
        self._index = index
        self.decoded: dict[str, Any] | None = None

    def read(self) -> dict[str, Any]:
        if self.decoded is None:
            messages, index = self._messages, self._index
            properties, body = messages.properties[index], messages.bodies[index]
            self.decoded = read_headers(messages.encoding, properties, body)
        return self.decoded
