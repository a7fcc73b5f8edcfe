"""Frames, and the three performatives that every message needs (part 2 of the specification).

    0        4      5      6         8
    | size   | doff | type | channel | ... | 00 53 code | list of fields | payload |
                                           ^ at 4 * doff

The size counts the whole frame. A frame that ends at its data offset is a heartbeat. Only a
transfer has a payload: a message, or a part of one. The other performatives are in `composites`.
"""

# Compiled by mypyc.

from typing import Final, final

from librt.strings import BytesWriter, read_u32_be, write_u16_be, write_u32_be
from mypy_extensions import i64, mypyc_attr, u8, u16, u32

from keepwhile.gateway.amqp10 import codec
from keepwhile.gateway.amqp10.codec import BINARIES, LISTS, MAPS, UINT_MAX
from keepwhile.gateway.amqp10.errors import framing_error
from keepwhile.gateway.amqp10.reader import ABSENT, Reader

SASL_HEADER: Final = b"AMQP\3\1\0\0"
AMQP_HEADER: Final = b"AMQP\0\1\0\0"
HEADER_BYTES: Final = 8  # Of a protocol header, and of a frame's.
AMQP_FRAME: Final = 0
SASL_FRAME: Final = 1
FRAME_BYTES_MIN: Final = 512
FRAME_BYTES_MAX: Final = 128 * 1024
TRANSFER_BYTES: Final = 33  # A transfer frame takes this much beside its payload.
DISPOSITION_BYTES: Final = 32  # A disposition frame takes this much beside its state.

FLOW: Final = 0x13
TRANSFER: Final = 0x14
DISPOSITION: Final = 0x15
RECEIVED: Final = 0x23
ACCEPTED: Final = 0x24
REJECTED: Final = 0x25
RELEASED: Final = 0x26
MODIFIED: Final = 0x27
CODES_BY_NAME: Final = {
    "amqp:flow:list": FLOW,
    "amqp:transfer:list": TRANSFER,
    "amqp:disposition:list": DISPOSITION,
    "amqp:received:list": RECEIVED,
    "amqp:accepted:list": ACCEPTED,
    "amqp:rejected:list": REJECTED,
    "amqp:released:list": RELEASED,
    "amqp:modified:list": MODIFIED,
}


def serial_difference(later: i64, earlier: i64) -> i64:
    """Subtracts 32-bit counters that wrap around."""
    return (later - earlier + 0x80000000 & UINT_MAX) - 0x80000000


def frame_size(data: bytes, at: i64, kind: i64) -> i64:
    """Checks the header of the frame at `at`, which must be of type `kind`."""
    size: i64 = int(read_u32_be(data, at))
    words: i64 = data[at + 4]
    if size > FRAME_BYTES_MAX:
        raise framing_error(f"a frame of {size} bytes exceeds the limit of {FRAME_BYTES_MAX}")
    if not HEADER_BYTES <= words * 4 <= size or data[at + 5] != kind:
        raise framing_error(f"a frame has size {size}, data offset {words} and type {data[at + 5]}")
    return size


# Each of these classes takes a reader that has just read its descriptor.


@final
@mypyc_attr(acyclic=True)
class Transfer:
    """It leaves the reader at the payload."""

    def __init__(self, reader: Reader) -> None:
        reader.enter("transfer", LISTS)
        self.handle = reader.mandatory_number("handle")
        self.delivery_id = reader.number("delivery-id")
        tag_at = reader.field("delivery-tag", BINARIES)
        self.delivery_tag = codec.bytes_at(reader.data, tag_at) if tag_at else None
        self.message_format = reader.number("message-format")
        self.settled = reader.flag("settled")
        self.more = reader.flag("more")
        self.resume = self.aborted = False
        if reader.items_left:
            reader.number("rcv-settle-mode", 255)
            reader.item()  # The state matters only in transactions, and to resumed deliveries.
            self.resume = reader.flag("resume")
            self.aborted = reader.flag("aborted")
        reader.leave()


@final
@mypyc_attr(acyclic=True)
class Flow:
    def __init__(self, reader: Reader) -> None:
        reader.enter("flow", LISTS)
        self.next_incoming_id = reader.number("next-incoming-id")
        self.incoming_window = reader.mandatory_number("incoming-window")
        reader.mandatory_number("next-outgoing-id")
        reader.mandatory_number("outgoing-window")
        self.handle = reader.number("handle")
        self.delivery_count = reader.number("delivery-count")
        self.link_credit = reader.number("link-credit")
        reader.number("available")
        self.drain = reader.flag("drain")
        self.echo = reader.flag("echo")
        reader.field("properties", MAPS)
        reader.leave()


@final
@mypyc_attr(acyclic=True)
class Disposition:
    """`outcome` is the code of a terminal state, or ABSENT. That state is at `state_at`."""

    def __init__(self, reader: Reader) -> None:
        reader.enter("disposition", LISTS)
        if reader.at == reader.end or reader.data[reader.at] == codec.NULL:
            raise codec.malformed("disposition lacks its field role")
        self.from_receiver = reader.flag("role")
        self.first = reader.mandatory_number("first")
        last = reader.number("last")
        self.last = self.first if last == ABSENT else last
        self.settled = reader.flag("settled")
        self.data = reader.data
        self.state_at = reader.item()
        self.outcome = _outcome(reader.data, self.state_at, reader.at) if self.state_at else ABSENT
        reader.leave()


def _outcome(data: bytes, at: i64, end: i64) -> i64:
    state = Reader(data, at, end)
    code = state.descriptor(CODES_BY_NAME)
    if code < RECEIVED or code > MODIFIED or data[state.at] not in LISTS:
        raise codec.malformed("field state of disposition has the wrong type")
    return ABSENT if code == RECEIVED else code


def _begin_frame(size: i64, kind: i64, channel: i64) -> BytesWriter:
    out = BytesWriter()
    write_u32_be(out, u32(size))
    out.append(HEADER_BYTES // 4)
    out.append(u8(kind))
    write_u16_be(out, u16(channel))
    return out


def frame(channel: i64, body: bytes, kind: i64 = AMQP_FRAME) -> bytes:
    return _begin_frame(HEADER_BYTES + len(body), kind, channel).getvalue() + body


def transfer_start(
    channel: i64, handle: i64, delivery_id: i64, settled: bool, more: bool, payload_bytes: i64
) -> bytes:
    """Makes all of a transfer frame but its payload. The delivery's tag is its id."""
    out = _begin_frame(TRANSFER_BYTES + payload_bytes, AMQP_FRAME, channel)
    out.write(b"\0\x53\x14\xc0\x14\x06")  # The descriptor, and a list of 20 bytes and 6 fields.
    codec.write_uint(out, handle)
    codec.write_uint(out, delivery_id)
    codec.write_size(out, codec.BINARY, 4)
    write_u32_be(out, u32(delivery_id & UINT_MAX))
    out.append(0x43)  # The message format is 0.
    codec.write_flag(out, settled)
    codec.write_flag(out, more)
    return out.getvalue()


def disposition(channel: i64, from_receiver: bool, first: i64, last: i64, state: bytes) -> bytes:
    """Makes the frame that settles a range of deliveries with an encoded state."""
    out = _begin_frame(DISPOSITION_BYTES + len(state), AMQP_FRAME, channel)
    codec.write_descriptor(out, DISPOSITION)
    out.append(codec.LIST)
    start = codec.begin_items(out)
    codec.write_flag(out, from_receiver)
    codec.write_uint(out, first)
    codec.write_uint(out, last)
    codec.write_flag(out, True)
    out.write(state)
    codec.end_items(out, start, 5)
    return out.getvalue()


def bare_state(code: i64) -> bytes:
    """Encodes an outcome that has no fields."""
    return bytes([0, 0x53, code, codec.EMPTY_LIST])
