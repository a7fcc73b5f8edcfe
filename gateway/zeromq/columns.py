"""Between the wire's columns and the core's, with no work per message where it can be avoided."""

from msgspec.structs import replace

from keepwhile.actors.model import native
from keepwhile.actors.model.messages import (
    KEY_BYTES_MAX,
    NO_FACTS,
    Facts,
    Messages,
    make_route,
    split_route,
)
from keepwhile.actors.model.policy import TTL_MS_MAX
from keepwhile.actors.model.vocabulary import Code, Encoding, Refused
from keepwhile.gateway.core import encodings
from keepwhile.gateway.core.consumer import Delivery
from keepwhile.gateway.core.publisher import Problem, Receipt
from keepwhile.gateway.core.session import Session
from keepwhile.gateway.zeromq import content


def published(request: native.Publish, session: Session) -> Messages:
    count = _check_bodies(request.bodies, session)
    _check_length("routing_keys", len(request.routing_keys), count, 1)
    _check_length("properties", len(request.properties), count, 0)
    exchange = request.exchange.encode()
    keys = list(map(str.encode, request.routing_keys))
    if max(len(exchange), max(map(len, keys))) > KEY_BYTES_MAX:
        text = f"an exchange name or routing key is longer than {KEY_BYTES_MAX} bytes"
        raise Refused(Code.INVALID, text)
    prefix = make_route(exchange, b"")[:-1]
    routes = [b"%b%c%b" % (prefix, len(key), key) for key in keys]
    if len(routes) < count:
        routes *= count
    properties, facts = request.properties or [b""] * count, None
    if request.properties:
        limit = native.PROPERTIES_BYTES_PER_PUBLISH_MAX
        if sum(map(len, properties)) > limit:
            raise Refused(Code.TOO_LARGE, f"a publish has more than {limit} bytes of properties")
        facts, users = content.admit(properties)
        for user in users:
            session.check_user_id(user)
    return Messages(Encoding.NATIVE, request.persistent, routes, properties, request.bodies, facts)


def replicated(request: native.Replicate, session: Session) -> Messages:
    """Properties are taken on trust: their own cluster validated them on entry."""
    count = _check_bodies(request.bodies, session)
    _check_length("routes", len(request.routes), count, 1)
    _check_length("properties", len(request.properties), count, count)
    for route in set(request.routes):
        key_at = route[0] + 2 if route else 2
        if len(route) < key_at or len(route) < key_at + route[key_at - 1]:
            raise Refused(Code.INVALID, "a route is shorter than its lengths say")
    bare = replace(NO_FACTS, origin=request.origin)
    facts: list[Facts | None] = [bare] * count
    if request.facts is not None:
        _check_length("facts", len(request.facts), count, count)
        facts = [_adopt(each, request.origin) if each else bare for each in request.facts]
    routes = request.routes * (count // len(request.routes))
    return Messages(
        request.encoding, request.persistent, routes, request.properties, request.bodies, facts
    )


def _adopt(facts: Facts, origin: str) -> Facts:
    if not (
        0 <= facts.priority <= 255
        and 0 <= (facts.ttl_ms or 0) <= TTL_MS_MAX
        and 0 <= facts.delay_ms <= TTL_MS_MAX
        and 0 <= facts.sequence < 1 << 63
    ):
        raise Refused(Code.INVALID, "a priority, TTL, delay or sequence is out of range")
    content.check_value(facts.annotations, "annotations")
    return facts if facts.origin else replace(facts, origin=origin)


def _check_bodies(bodies: list[bytes], session: Session) -> int:
    if not bodies:
        raise Refused(Code.INVALID, "'bodies' is empty")
    session.check_size(max(map(len, bodies)))
    return len(bodies)


def _check_length(column: str, length: int, count: int, short: int) -> None:
    if length not in (count, short):
        raise Refused(Code.INVALID, f"'{column}' has {length} items for {count} bodies")


def problems(receipt: Receipt) -> list[native.Problem]:
    """Messages that fared alike share one item."""
    alike: dict[object, native.Problem] = {}
    duplicates = set(receipt.duplicates)
    for index in sorted(receipt.problems.keys() | duplicates):
        each = receipt.problems.get(index) or Problem()
        error = each.error
        fate = (each.unroutable, index in duplicates, *each.rejections, error and error.text)
        if fate not in alike:
            refusals = [native.Refusal(*rejection) for rejection in each.rejections]
            fault = native.Fault.of(error) if error else None
            alike[fate] = native.Problem([], each.unroutable, index in duplicates, refusals, fault)
        alike[fate].indexes.append(index)
    return list(alike.values())


def run_of(delivery: Delivery) -> native.Run:
    messages = delivery.messages
    routes, properties, bodies = messages.routes, messages.properties, messages.bodies
    if messages.encoding is not Encoding.NATIVE or (
        messages.facts and any(f and (f.deaths or f.annotations) for f in messages.facts)
    ):
        pairs = [content.encode(encodings.neutral(messages, at)) for at in range(len(routes))]
        properties, bodies = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    if routes.count(routes[0]) == len(routes):
        routes = routes[:1]
    names = list(map(split_route, routes))
    return native.Run(
        delivery.position,
        delivery.time_ms,
        messages.persistent,
        delivery.redelivered,
        delivery.returns,
        [exchange.decode(errors="replace") for exchange, _ in names],
        [key.decode(errors="replace") for _, key in names],
        properties if any(properties) else [],
        bodies,
    )
