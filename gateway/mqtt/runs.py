"""The hot loops: runs of PUBLISH and PUBACK packets, read and written without per-packet calls."""

import functools
import re
import struct
from collections.abc import Callable
from operator import add

from keepwhile.actors.model.messages import Facts
from keepwhile.gateway.mqtt.names import ROUTES
from keepwhile.gateway.mqtt.wire import malformed, protocol_error, read_varint, varint

# A delivery from a session's own queue has the packet identifier (position % OWN_IDS) + 1.
OWN_IDS = 32_768

_PUBACKS = re.compile(rb"(?:\x40\x02..){1,4096}", re.DOTALL)
_CACHED_LENGTH_MAX = 16_384
_ALIKE_MIN = 12

# From a topic name and MQTT 5 properties: the route, the stored properties and the facts.
Describe = Callable[[bytes, bytes], tuple[bytes, bytes, Facts | None]]


class Publishes:
    """Consecutive PUBLISH packets with the same first byte, as columns."""

    def __init__(self) -> None:
        self.routes: list[bytes] = []
        self.bodies: list[bytes] = []
        self.packet_ids: list[bytes] = []
        # The stored properties and facts of those that have MQTT 5 properties, by index.
        self.described: dict[int, tuple[bytes, Facts | None]] = {}


def read_publishes(
    data: bytes, at: int, v5: bool, body_bytes_max: int, describe: Describe, run: Publishes
) -> int:
    """Reads whole packets into `run`, and returns where they end. It stops before a body that
    is too large. After an error, `run` holds what came before the bad packet."""
    routes, bodies, packet_ids = run.routes, run.bodies, run.packet_ids
    size, first = len(data), data[at]
    id_bytes = 2 if first & 6 else 0
    # The last packet up to the end of its topic name. The next mostly starts the same way.
    head = name = route = b""
    head_bytes = packet_bytes = 0
    may_be_alike = True
    while at < size:
        if not head_bytes or not data.startswith(head, at):
            if data[at] != first or at + 2 > size:
                break
            length, start = data[at + 1], at + 2
            if length > 127:
                if start < size and data[start] < 128:
                    length += (data[start] << 7) - 128
                    start += 1
                else:
                    length, start = read_varint(data, at + 1)
            if length < 0 or start + length > size:
                break
            name_end = start + 2 + (data[start] << 8 | data[start + 1] if length > 1 else 0)
            if name_end + id_bytes + v5 > start + length:
                raise malformed("PUBLISH ends within its header")
            head, name, route = data[at:name_end], data[start + 2 : name_end], b""
            head_bytes, packet_bytes = name_end - at, start + length - at
        end = at + packet_bytes
        if end > size:
            break
        id_at = at + head_bytes
        body_at = id_at + id_bytes
        if id_bytes:
            packet_id = data[id_at:body_at]
            if packet_id == b"\0\0":
                raise protocol_error("packet identifier 0")
        if v5 and data[body_at]:
            length, start = read_varint(data, body_at)
            body_at = start + length
            if length < 0 or body_at > end:
                raise malformed("PUBLISH ends within its properties")
            if end - body_at > body_bytes_max:
                break
            aliased_route, properties, facts = describe(name, data[start:body_at])
            run.described[len(routes)] = (properties, facts)
            routes.append(aliased_route)
        else:
            body_at += v5
            if end - body_at > body_bytes_max:
                break
            if not route:
                route = ROUTES[name]
            routes.append(route)
        bodies.append(data[body_at:end])
        if id_bytes:
            packet_ids.append(packet_id)
        at = end
        if may_be_alike and size - at >= _ALIKE_MIN * packet_bytes and not run.described:
            may_be_alike = False
            at = _read_alike(data, at, head, id_bytes, v5, run)
    return at


def _read_alike(data: bytes, at: int, head: bytes, id_bytes: int, v5: bool, run: Publishes) -> int:
    """Takes all the whole packets left, if they have the last one's name and length.

    They then lie at a fixed stride, and no Python code runs per packet.
    """
    cutter = _cutter(len(head), id_bytes, v5, len(run.bodies[-1]))
    count = (len(data) - at) // cutter.size
    end = at + count * cutter.size
    if not data.startswith(head, at) or not data.startswith(head, end - cutter.size):
        return at
    heads, packet_ids, properties, bodies = zip(*cutter.iter_unpack(data[at:end]), strict=True)
    if heads.count(head) < count or b"".join(properties).strip(b"\0") or b"\0\0" in packet_ids:
        return at
    run.routes += run.routes[-1:] * count
    run.bodies += bodies
    if id_bytes:
        run.packet_ids += packet_ids
    return end


@functools.lru_cache(256)
def _cutter(head_bytes: int, id_bytes: int, v5: bool, body_bytes: int) -> struct.Struct:
    return struct.Struct(f"{head_bytes}s{id_bytes}s{v5:d}s{body_bytes}s")


def read_pubacks(data: bytes, at: int) -> tuple[int, ...]:
    """The packet identifiers of the four-byte PUBACKs at `at`."""
    found = _PUBACKS.match(data, at)
    if found is None:
        return ()
    return struct.unpack_from(f">{(found.end() - at) // 2}H", data, at)[1::2]


class _Lengths(dict[int, bytes]):
    def __missing__(self, length: int) -> bytes:
        encoded = varint(length)
        if length < _CACHED_LENGTH_MAX:
            self[length] = encoded
        return encoded


LENGTHS: dict[int, bytes] = _Lengths()


@functools.cache
def own_packet_ids() -> list[bytes]:
    """The encoded packet identifier of each position, modulo OWN_IDS."""
    return [number.to_bytes(2) for number in range(1, OWN_IDS + 1)]


def write_publishes(
    first: int,
    names: bytes | list[bytes],
    packet_ids: list[bytes] | None,
    properties: bytes | list[bytes],
    bodies: list[bytes],
) -> bytes:
    """PUBLISH packets. `names` and `properties` are whole fields: one for all, or one each."""
    count = len(bodies)
    id_bytes = 2 if packet_ids else 0
    lengths = list(map(len, bodies))
    equally_long = lengths.count(lengths[0]) == count
    if equally_long and isinstance(names, bytes) and isinstance(properties, bytes):
        length = len(names) + id_bytes + len(properties) + lengths[0]
        head = b"%c%b%b" % (first, LENGTHS[length], names)
        if not packet_ids:
            head += properties
            return head + head.join(bodies)
        parts = [head, b"", properties, b""] * count
        parts[1::4], parts[3::4] = packet_ids, bodies
        return b"".join(parts)
    parts = [b"%c" % first, b"", b"", b"", b"", b""] * count
    shared_bytes = id_bytes
    for column, field in ((2, names), (4, properties)):
        if isinstance(field, bytes):
            shared_bytes += len(field)
            parts[column::6] = [field] * count
        else:
            lengths = list(map(add, lengths, map(len, field)))
            parts[column::6] = field
    parts[1::6] = [LENGTHS[length + shared_bytes] for length in lengths]
    if packet_ids:
        parts[3::6] = packet_ids
    parts[5::6] = bodies
    return b"".join(parts)
