"""What MQTT keeps in the store's keyed tables. These layouts are part of storage format 1.

Every value is a version byte, 1, and then a msgpack array of the fields of its struct.

| Table of  | Key                            | Value        | While                              |
|-----------|--------------------------------|--------------|------------------------------------|
| a vhost   | `retained:` and the topic name | `Retained`   | it is the name's retained message  |
| a session | `i` and a packet identifier    | no fields    | a QoS 2 publish awaits its PUBREL  |
| a session | `o` and a packet identifier    | `Unfinished` | a delivery awaits its last answer  |

A packet identifier is two bytes, high one first. The `data` of a membership, which stands for a
shared subscription, is a value of the same kind: the filter, the options and the identifier.
"""

from typing import Any, TypeVar

from msgspec import Struct, msgpack

from keepwhile.actors.model.records import CellWrite
from keepwhile.actors.model.vocabulary import Code, Refused

T = TypeVar("T")

RETAINED, INCOMING, OUTGOING = b"retained:", b"i", b"o"

_VERSION = b"\x01"


class Retained(Struct, array_like=True, gc=False):
    time_ms: int  # When it was published; 0 for a will, which is written before that is known.
    properties: bytes  # As `content` stores them.
    body: bytes


class Letter(Struct, array_like=True, gc=False):
    """One message as one subscriber is to get it."""

    flags: int  # QoS and RETAIN, as in PUBLISH.
    name_field: bytes
    properties: bytes  # MQTT 5's, without their length and the expiry interval.
    expires_ms: int | None
    body: bytes


class Unfinished(Struct, array_like=True, gc=False):
    """A delivery that the session's queue cannot repeat.

    With a `letter`, a retained or shared message whose PUBLISH is unanswered. Without, a QoS 2
    delivery whose PUBREL is.
    """

    order: int
    letter: Letter | None = None
    position: int = -1  # Where it was in the session's queue, if it came from there.


def pack(value: Any) -> bytes:
    return _VERSION + msgpack.encode(value)


def unpack(data: bytes, kind: type[T]) -> T:
    if data[:1] != _VERSION:
        raise Refused(Code.NOT_IMPLEMENTED, "MQTT state was written by a newer Keepwhile")
    return msgpack.decode(memoryview(data)[1:], type=kind)


def retain(vhost_id: int, name: bytes, message: Retained) -> CellWrite:
    """An empty message removes the retained one [MQTT-3.3.1-6]."""
    return CellWrite(vhost_id, RETAINED + name, pack(message) if message.body else None)


def incoming(queue_id: int, packet_id: bytes, awaited: bool) -> CellWrite:
    return CellWrite(queue_id, INCOMING + packet_id, pack(()) if awaited else None)


def outgoing(queue_id: int, packet_id: int, delivery: Unfinished | None) -> CellWrite:
    value = None if delivery is None else pack(delivery)
    return CellWrite(queue_id, OUTGOING + packet_id.to_bytes(2), value)
