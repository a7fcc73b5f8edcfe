"""The hot path of output: from a run of stored messages to transfer frames.

Only the header and the annotations are rewritten. The bare message leaves as it came.
"""

from functools import lru_cache
from struct import Struct
from typing import Any

from keepwhile.actors.model.messages import Death, Messages, split_route
from keepwhile.actors.model.vocabulary import Encoding
from keepwhile.gateway.amqp10 import codec, content, sections
from keepwhile.gateway.amqp10.composites import Header, encoded, from_fields
from keepwhile.gateway.amqp10.values import Array, Symbol, Timestamp, UInt, ULong, symbol_keyed
from keepwhile.gateway.core.consumer import Delivery

# The frame's size, bytes up to the delivery id, the id, bytes up to the tag, the tag, the rest.
_TRANSFER = Struct(">I16sI2sI3s")
TRANSFER_BYTES = _TRANSFER.size
_transfer = _TRANSFER.pack
_offset = Struct(">q").pack
_OFFSET_ENTRY = codec.encode(Symbol("x-stream-offset")) + b"\x81" + _offset(0)
_CACHED_HEADER_BYTES_MAX = 64


def transfer_start(channel: int, handle: int) -> bytes:
    """What all of a link's transfers have between the frame's size and the delivery id."""
    return b"\2\0%b\0S\x14\xc0\x14\x06\x70%b\x70" % (channel.to_bytes(2), handle.to_bytes(4))


def _flags(settled: bool, more: bool) -> bytes:
    return b"\x43%c%c" % (0x42 - settled, 0x42 - more)


def split_into_frames(
    start: bytes, delivery_id: int, settled: bool, message: bytes, frame_max: int
) -> list[bytes]:
    room = frame_max - TRANSFER_BYTES
    frames = []
    for at in range(0, len(message), room):
        piece = message[at : at + room]
        flags = _flags(settled, more=at + room < len(message))
        size = TRANSFER_BYTES + len(piece)
        frames.append(_transfer(size, start, delivery_id, b"\xa0\4", delivery_id, flags) + piece)
    return frames


class Outbound:
    """A delivery in AMQP 1.0's encoding, and how much of it has been sent."""

    __slots__ = ("delivery", "messages", "plain", "sent")

    def __init__(self, delivery: Delivery) -> None:
        self.delivery = delivery
        self.messages = messages = delivery.messages
        self.sent = 0
        if messages.encoding is not Encoding.AMQP10:
            self.messages = _converted(delivery)
        # Whether the broker adds the same to all that have one route, but for their offsets.
        self.plain = not any(f and (f.deaths or f.annotations) for f in messages.facts or ())

    def frames(
        self, start: bytes, first_id: int, settled: bool, count: int, frame_max: int
    ) -> tuple[bytes, int]:
        """One frame each for up to `count` next messages, and how many that were.

        It stops before a message that needs several frames.
        """
        messages, first = self.messages, self.sent
        with_offsets = self.delivery.show_offsets
        id_to_index, id_to_position = first - first_id, self.delivery.position + first - first_id
        flags = _flags(settled, more=False)
        parts: list[bytes] = []
        # By route, for messages that start alike: with the same header and annotations.
        leads: dict[bytes, bytes] = {}
        known_start, cut = b"", 0
        for delivery_id, route, properties, body in zip(
            range(first_id, first_id + count),
            messages.routes[first : first + count],
            messages.properties[first : first + count],
            messages.bodies[first : first + count],
            strict=True,
        ):
            if leads and not properties.startswith(known_start):
                leads.clear()
            lead = leads.get(route)
            if lead is None:
                lead, cut, next_value_at = self._lead(delivery_id + id_to_index)
                if self.plain and next_value_at:
                    known_start, leads[route] = properties[:next_value_at], lead
            size = TRANSFER_BYTES + len(lead) + len(properties) - cut + len(body)
            if size > frame_max:
                break
            parts += (
                _transfer(size, start, delivery_id, b"\xa0\4", delivery_id, flags),
                lead[:-8] + _offset(delivery_id + id_to_position) if with_offsets else lead,
                properties[cut:],
                body,
            )
        return b"".join(parts), len(parts) // 4

    def next_message(self) -> bytes:
        index = self.sent
        lead, cut, _ = self._lead(index)
        if self.delivery.show_offsets:
            lead = lead[:-8] + _offset(self.delivery.position + index)
        return b"".join((lead, self.messages.properties[index][cut:], self.messages.bodies[index]))

    def _lead(self, index: int) -> tuple[bytes, int, int]:
        """A message's new header and annotations, which end with room for any stream offset.

        Also where its bare message starts, and where that one's first descriptor ends (or 0).
        """
        delivery, properties = self.delivery, self.messages.properties[index]
        header, annotations_at, at, value_at = b"\x45", 0, 0, 0
        while at < len(properties):
            code, value_at = sections.section_at(properties, at)
            if code >= sections.PROPERTIES:
                break
            at = codec.span(properties, value_at)[1]
            if code == sections.HEADER:
                header = properties[value_at:at]
            elif code == sections.MESSAGE_ANNOTATIONS:
                annotations_at = value_at
            value_at = 0
        added = _route_entries(self.messages.routes[index])
        dead = False
        if not self.plain or delivery.returns:
            dead = bool(delivery.messages.facts_at(index).deaths)
            added = _entries(_history(delivery, index)) | added
        if delivery.show_offsets:
            added = {key: entry for key, entry in added.items() if key != b"x-stream-offset"}
            added[b"x-stream-offset"] = _OFFSET_ENTRY
        rewrite = _cached_header if len(header) <= _CACHED_HEADER_BYTES_MAX else _header
        lead = b"%b\0\x53\x72%b" % (
            rewrite(header, delivery.redelivered, delivery.returns, dead),
            _annotations(properties[annotations_at:at] if annotations_at else b"\x40", added),
        )
        return lead, at, value_at


def _annotations(own: bytes, added: dict[bytes, bytes]) -> bytes:
    """A message's own encoded map (or null), with entries added at its end or replaced."""
    if own[0] == 0xC1:
        count, kept = own[2], own[3:]
    else:
        count, kept = int.from_bytes(own[5:9]), own[9:]
    if kept and any(key in kept for key in added):
        entries = codec.entries_at(own, 0)
        others = [own[first:end] for key, first, _, end in entries if key not in added]
        count, kept = 2 * len(others), b"".join(others)
    return codec.compound(0xC1, count + 2 * len(added), kept + b"".join(added.values()))


def _converted(delivery: Delivery) -> Messages:
    source = delivery.messages
    converted = Messages(Encoding.AMQP10, source.persistent, source.routes, [], [])
    for index in range(len(source)):
        message = delivery.neutral(index)
        if source.facts_at(index).deaths:
            del message.headers["x-death"]
        properties, body = content.encode(message)
        converted.properties.append(properties)
        converted.bodies.append(body)
    return converted


def _header(fields: bytes, redelivered: bool, returns: int, dead: bool) -> bytes:
    header = from_fields(Header, codec.decode(fields))
    ttl = None if dead else header.ttl
    return encoded(Header(header.durable, header.priority, ttl, not redelivered, returns))


_cached_header = lru_cache(maxsize=256)(_header)


def _entries(annotations: dict[str, Any]) -> dict[bytes, bytes]:
    """Encoded map entries, by key."""
    return {
        key.encode(): codec.encode(Symbol(key)) + codec.encode(value)
        for key, value in annotations.items()
        if key.isascii()
    }


@lru_cache(maxsize=2048)
def _route_entries(route: bytes) -> dict[bytes, bytes]:
    exchange, key = (part.decode(errors="replace") for part in split_route(route))
    return _entries({"x-exchange": exchange, "x-routing-key": key})


def _history(delivery: Delivery, index: int) -> dict[str, Any]:
    facts = delivery.messages.facts_at(index)
    annotations = delivery.added_headers(index)
    if facts.deaths:
        del annotations["x-death"]
        annotations["x-opt-deaths"] = Array(dict, [_death(death) for death in facts.deaths])
    return annotations


def _death(death: Death) -> dict[Any, Any]:
    entries = {
        "queue": death.queue,
        "reason": Symbol(death.reason),
        "count": ULong(death.count),
        "first-time": Timestamp(death.first_ms),
        "last-time": Timestamp(death.last_ms),
        "exchange": death.exchange,
        "routing-keys": Array(str, list(death.keys)),
    }
    if death.ttl_ms is not None:
        entries["ttl"] = ULong(death.ttl_ms) if death.ttl_ms >> 32 else UInt(death.ttl_ms)
    return symbol_keyed(entries)
