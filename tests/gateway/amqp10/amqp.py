"""Every composite as a named tuple, also those that the broker reads without making one."""

from typing import NamedTuple

from keepwhile.gateway.amqp10 import codec, wire
from keepwhile.gateway.amqp10.composites import *  # noqa: F403
from keepwhile.gateway.amqp10.composites import (
    Fields,
    Terminal,
    composite,
    encoded,
    recognise,
    ubyte,
    uint,
)
from keepwhile.gateway.amqp10.reader import Reader
from keepwhile.gateway.amqp10.wire import AMQP_FRAME, SASL_FRAME  # noqa: F401


@composite(0x13, "flow")
class Flow(NamedTuple):
    next_incoming_id: uint | None
    incoming_window: uint
    next_outgoing_id: uint
    outgoing_window: uint
    handle: uint | None = None
    delivery_count: uint | None = None
    link_credit: uint | None = None
    available: uint | None = None
    drain: bool = False
    echo: bool = False
    properties: Fields | None = None


@composite(0x14, "transfer")
class Transfer(NamedTuple):
    handle: uint
    delivery_id: uint | None = None
    delivery_tag: bytes | None = None
    message_format: uint | None = None
    settled: bool = False
    more: bool = False
    rcv_settle_mode: ubyte | None = None
    state: Terminal | None = None
    resume: bool = False
    aborted: bool = False


@composite(0x15, "disposition")
class Disposition(NamedTuple):
    role: bool
    first: uint
    last: uint | None = None
    settled: bool = False
    state: Terminal | None = None


@composite(0x70, "header")
class Header(NamedTuple):
    durable: bool = False


@composite(0x73, "properties")
class Properties(NamedTuple):
    message_id: str | None = None
    user_id: bytes | None = None
    to: str | None = None


def frame(channel, performative, payload=b"", kind=AMQP_FRAME):
    return wire.frame(channel, encoded(performative) + payload, kind)


def decode(data):
    reader = Reader(data, 0, len(data))
    at = reader.skip()
    if reader.at != len(data):
        raise codec.malformed("bytes follow the value")
    return codec.value_at(data, at)


def parse_frame(whole):
    """The performative (None in an empty frame) and the payload."""
    if len(whole) == 8:
        return None, b""
    reader = Reader(whole, 8, len(whole))
    return recognise(codec.value_at(whole, reader.skip())), whole[reader.at :]
