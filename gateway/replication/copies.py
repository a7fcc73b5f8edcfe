"""Turns deliveries into the copies that one request carries. No I/O."""

from collections import deque
from dataclasses import dataclass

from msgspec.structs import replace

from keepwhile.actors.model.messages import Facts, Messages, pack
from keepwhile.actors.model.policy import TopicPolicy
from keepwhile.actors.model.vocabulary import LANE_SHIFT, OFFSET_MASK
from keepwhile.gateway.core.delivery import Delivery

# A request must reach the remote store as one run: of several, a later one could be accepted
# after an earlier one was refused. So these are below the sizes at which either side cuts one up.
MESSAGES_MAX = 4096
BYTES_MAX = 900 * 1024
_BYTES_PER_MESSAGE = 48  # For lengths, the sequence and the facts' empty fields.


@dataclass(frozen=True, slots=True)
class Source:
    """The topic that is copied."""

    cluster: str
    identity: str  # Tells it from every other topic, also one of the same name.
    policy: TopicPolicy
    is_stream: bool


@dataclass(slots=True)
class Request:
    messages: Messages  # May be empty.
    positions: list[int]  # Of the messages, in the source.
    first: int  # From here to `end`, every position is either in `messages` or needs no copy.
    end: int


def next_request(held: deque[Delivery], source: Source, now_ms: int) -> Request:
    """The copies of the oldest held messages: of one lane, encoding and durability."""
    head = held[0]
    lane, kind = head.position >> LANE_SHIFT, (head.messages.encoding, head.messages.persistent)
    # One producer for each lane, as only within a lane do positions rise.
    producer = f"{source.cluster}/{source.identity}/{lane}"
    facts: list[Facts | None] = []
    request = Request(Messages(*kind, [], [], [], facts), [], head.position, head.position)
    copies, room = request.messages, BYTES_MAX
    overhead = _BYTES_PER_MESSAGE + len(producer.encode()) + len(source.cluster.encode())
    for delivery in held:
        messages = delivery.messages
        age_ms = max(now_ms - delivery.time_ms, 0)
        if delivery.position >> LANE_SHIFT != lane or delivery.position != request.end:
            break
        for index, body in enumerate(messages.bodies):
            own = messages.facts[index] if messages.facts else None
            position = delivery.position + index
            if not (own and own.origin) and not _expired(own, source, age_ms):
                route, properties = messages.routes[index], messages.properties[index]
                room -= overhead + len(route) + len(properties) + len(body)
                room -= len(pack(own)) if own else 0
                if not facts:
                    copies.encoding, copies.persistent = messages.encoding, messages.persistent
                elif (
                    room < 0
                    or len(facts) == MESSAGES_MAX
                    or messages.encoding is not copies.encoding
                    or messages.persistent != copies.persistent
                ):
                    return request
                copies.routes.append(route)
                copies.properties.append(properties)
                copies.bodies.append(body)
                facts.append(_facts(own, source, age_ms, producer, position & OFFSET_MASK))
                request.positions.append(position)
            request.end = position + 1
    return request


def _expired(own: Facts | None, source: Source, age_ms: int) -> bool:
    """The store delivers nothing expired, but a message can expire while it is held here."""
    if (limit := source.policy.message_ttl) is not None and age_ms > limit:
        return True
    return bool(own and own.ttl_ms is not None and age_ms > own.ttl_ms and not source.is_stream)


def _facts(own: Facts | None, source: Source, age_ms: int, producer: str, offset: int) -> Facts:
    if own is None:
        return Facts(producer=producer, sequence=offset, origin=source.cluster)
    # Its own producer gives way. This topic has judged that already, and the other, which forgets
    # producers at other times, could take a new message for a repeat.
    ttl_ms = own.ttl_ms and max(own.ttl_ms - age_ms, 0)
    return replace(own, ttl_ms=ttl_ms, producer=producer, sequence=offset, origin=source.cluster)


def take(held: deque[Delivery], first: int, end: int) -> list[Messages]:
    """Removes what a request covered, from its `first` position up to `end`, and returns that."""
    taken: list[Messages] = []
    while held and first <= held[0].position < end:
        head = held[0]
        messages, count = head.messages, end - head.position
        if count < len(messages):
            head.messages, head.position = messages.slice(count, len(messages)), end
            return [*taken, messages.slice(0, count)]
        first = head.position + len(messages)
        taken.append(held.popleft().messages)
    return taken
