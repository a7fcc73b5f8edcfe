"""A session's subscriptions, and what they grant a message with a given topic name."""

from typing import NamedTuple

from keepwhile.actors.model.matchers import PatternTrie
from keepwhile.actors.model.messages import mqtt_name
from keepwhile.gateway.mqtt.names import is_shared
from keepwhile.gateway.mqtt.packets import NO_LOCAL, QOS, RETAIN_AS_PUBLISHED, Subscription
from keepwhile.gateway.mqtt.properties import P, encode_property
from keepwhile.gateway.mqtt.wire import RETAIN

_CACHED_MAX = 1000
_CACHED_ROUTE_BYTES_MAX = 300


class Grant(NamedTuple):
    qos: int
    retain_as_published: bool = False
    identifiers: bytes = b""  # Encoded as properties.

    def flags(self, published: int) -> int:
        """The QoS and RETAIN bits for a message that was published with these."""
        return min(published & 6, self.qos << 1) | (published & RETAIN & self.retain_as_published)


def grant_of(*matching: Subscription) -> Grant:
    """Overlapping subscriptions get one copy, at their highest QoS [MQTT-3.3.4-2]."""
    identifiers = sorted({each.identifier for each in matching} - {0})
    return Grant(
        max(each.options & QOS for each in matching),
        any(each.options & RETAIN_AS_PUBLISHED for each in matching),
        b"".join(encode_property(P.SUBSCRIPTION_ID, number) for number in identifiers),
    )


class Grants:
    """The exchange decides which messages a session gets. This decides how it gets them."""

    __slots__ = ("_cache", "_numbered", "_trie", "by_filter", "no_local", "uniform")

    def __init__(self) -> None:
        self.by_filter: dict[str, Subscription] = {}
        self.no_local = False  # Whether any subscription has it.
        # The grant for every message, where that takes no matching.
        self.uniform: Grant | None = Grant(1)
        self._numbered: list[Subscription] = []
        self._trie: PatternTrie | None = None
        self._cache: dict[bytes, Grant] = {}

    def refresh(self) -> None:
        """Call it after changing `by_filter`."""
        own = [each for each in self.by_filter.values() if not is_shared(each.filter)]
        self.no_local = any(each.options & NO_LOCAL for each in own)
        self._numbered, self._trie, self._cache = own, None, {}
        if own:  # Else what is still queued keeps the grant that it had.
            kinds = {each.options & (QOS | RETAIN_AS_PUBLISHED) for each in own}
            alike = len(kinds) == 1 and not any(each.identifier for each in own)
            self.uniform = grant_of(own[0]) if alike else None

    def for_route(self, route: bytes) -> Grant:
        grant = self.uniform or self._cache.get(route)
        if grant is None:
            matching = self._matching(route)
            # What no filter matches was queued before an UNSUBSCRIBE, or sent to the queue itself.
            grant = grant_of(*matching) if matching else Grant(1)
            if len(self._cache) >= _CACHED_MAX:
                self._cache.clear()
            if len(route) <= _CACHED_ROUTE_BYTES_MAX:
                self._cache[route] = grant
        return grant

    def for_own_message(self, route: bytes) -> Grant | None:
        """For a message that this client published [MQTT-3.8.3-3]."""
        matching = [each for each in self._matching(route) if not each.options & NO_LOCAL]
        return grant_of(*matching) if matching else None

    def _matching(self, route: bytes) -> list[Subscription]:
        if self._trie is None:
            self._trie = PatternTrie(b"+")
            for number, each in enumerate(self._numbered):
                self._trie.add(each.filter.encode().split(b"/"), number, number)
        name = mqtt_name(route)
        numbers = self._trie.match(name.split(b"/"), name.startswith(b"$"))
        return [self._numbered[number] for number in numbers]
