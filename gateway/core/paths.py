"""The way of one message through exchanges and bindings, told hop by hop."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

from msgspec.structs import replace

from keepwhile.actors.model import matchers
from keepwhile.actors.model.messages import Messages, make_route, mqtt_name, split_route
from keepwhile.actors.model.records import Binding, Exchange, Topic
from keepwhile.actors.model.reports import Hop
from keepwhile.gateway.core.encodings import read_headers
from keepwhile.gateway.core.message import storable
from keepwhile.gateway.core.replica import Replica


class Path:
    """The router decides where the message goes. This only finds the bindings that say so."""

    def __init__(self, replica: Replica, vhost: str, messages: Messages, index: int) -> None:
        self._replica = replica
        self._vhost = vhost
        self._messages = messages
        self._index = index
        self._facts = facts = messages.facts_at(index)
        route = messages.routes[index]
        self._exchange, key = split_route(route)
        self._key = key.decode(errors="replace")
        extra = (make_route(self._exchange, each.encode()) for each in facts.cc + facts.bcc)
        self._routes = [route, *extra]

    @cached_property
    def _headers(self) -> dict[str, Any]:
        messages, index = self._messages, self._index
        return read_headers(messages.encoding, messages.properties[index], messages.bodies[index])

    def taken(self) -> Iterator[Hop]:
        for source_id, source, destinations in self._passed():
            for destination in destinations:
                inbound = self._replica.router.bindings_to(destination).values()
                used = [b for b in inbound if b.source == source_id and self._fits(source, b)]
                if used:
                    yield from (self._hop(source, binding) for binding in used)
                elif source.name:
                    yield replace(self._hop(source, Binding(0, destination)), alternate=True)
                else:
                    hop = self._hop(source, Binding(0, destination))
                    yield replace(hop, routing_key=hop.destination)

    def missed(self) -> Iterator[Hop]:
        """The other bindings of the exchanges that it passes, each with why it did not match."""
        for source_id, source, destinations in self._passed():
            if not source.name and not destinations:
                why = f"there is no queue '{self._key}'"
                yield Hop("", source.type, self._key, "queue", self._key, {}, False, False, why)
            for binding in list(self._replica.router.bindings_from(source_id).values()):
                if binding.destination not in destinations or not self._fits(source, binding):
                    why = self._why_not(source, binding)
                    yield replace(self._hop(source, binding), matched=False, why=why)

    def _passed(self) -> Iterator[tuple[int, Exchange, dict[int, None]]]:
        replica = self._replica
        reached = [replica.id_at("exchange", self._vhost, self._exchange.decode(errors="replace"))]
        for source_id in reached:  # Grows with each exchange that the message goes on to.
            source = replica.get(Exchange, source_id)
            if source is None or (self._facts.delay_ms > 0 and source.type == matchers.DELAYED):
                continue
            found = replica.router.next_from(source_id, self._routes, lambda: self._headers)
            destinations = dict.fromkeys(found)
            yield source_id, source, destinations
            onward = [each for each in destinations if replica.get(Exchange, each)]
            reached += [each for each in onward if each not in reached]

    def _fits(self, source: Exchange, binding: Binding) -> bool:
        matcher = matchers.MATCHERS[matchers.matching_type(source)](source)
        matcher.add(0, binding)
        return any(list(matcher.match(route, lambda: self._headers)) for route in self._routes)

    def _hop(self, source: Exchange, binding: Binding) -> Hop:
        destination = self._replica.by_id[binding.destination].record
        assert isinstance(destination, Topic | Exchange)
        kind = "queue" if isinstance(destination, Topic) else "exchange"
        return Hop(source.name, source.type, destination.name, kind, binding.key, binding.arguments)

    def _why_not(self, source: Exchange, binding: Binding) -> str:
        match matchers.matching_type(source):
            case "direct":
                return f"the routing key '{self._key}' is not '{binding.key}'"
            case "topic" if matchers.MQTT_FILTER in binding.arguments:
                name = mqtt_name(self._routes[0]).decode(errors="replace")
                return f"the topic '{name}' does not fit the filter '{binding.key}'"
            case "topic":
                return f"the routing key '{self._key}' does not fit the pattern '{binding.key}'"
            case "headers":
                return "; ".join(self._unmet(source, binding)) or "the binding names no header"
        return "the hash chose another binding"

    def _unmet(self, source: Exchange, binding: Binding) -> Iterator[str]:
        conditions = dict(binding.arguments)
        mode = str(conditions.pop("x-match", "all")).replace("any", "all")
        for name, wanted in conditions.items():
            if self._fits(source, replace(binding, arguments={"x-match": mode, name: wanted})):
                continue
            if name in self._headers:
                given = storable(self._headers[name], -1)
                yield f"header '{name}' is {given!r:.200}, not {wanted!r:.200}"
            else:
                yield f"header '{name}' is missing"
