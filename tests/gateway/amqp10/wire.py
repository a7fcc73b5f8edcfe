"""A frame-level client, for what no stock client lets a test control."""

import socket
import struct

from keepwhile.gateway.amqp10 import codec
from keepwhile.gateway.amqp10.sections import Sections
from keepwhile.gateway.amqp10.wire import AMQP_HEADER, SASL_HEADER
from tests.gateway.amqp10 import amqp

WIDE = 1_000_000


def greeting(vhost="/", window=WIDE, first_transfer=0, **open_fields):
    login = amqp.SaslInit("PLAIN", b"\0guest\0guest")
    return b"".join(
        (
            SASL_HEADER,
            amqp.frame(0, login, kind=amqp.SASL_FRAME),
            AMQP_HEADER,
            amqp.frame(0, amqp.Open("test", f"vhost:{vhost}", **open_fields)),
            amqp.frame(0, amqp.Begin(None, first_transfer, window, WIDE)),
        )
    )


def sender(address, handle=0, **fields):
    fields.setdefault("initial_delivery_count", 0)
    return amqp.Attach(f"s{handle}", handle, amqp.SENDER, target=amqp.Target(address), **fields)


def receiver(address, handle=1, **fields):
    return amqp.Attach(f"r{handle}", handle, amqp.RECEIVER, source=amqp.Source(address), **fields)


def transfer(number, message, handle=0, **fields):
    tag = number.to_bytes(4)
    return amqp.frame(0, amqp.Transfer(handle, number, tag, 0, **fields), message)


def data(body):
    return b"\0Su" + codec.encode(body)


def checked(message):
    sections = Sections(message, 0, len(message))
    sections.read_all()
    return sections


class Wire:
    def __init__(self, broker, first_bytes):
        self.socket = socket.create_connection((broker.host, broker.amqp_port), timeout=15)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.file = self.socket.makefile("rb")
        self.payload = b""
        self.size = self.transfers = 0
        self.socket.sendall(first_bytes)

    def close(self):
        self.file.close()
        self.socket.close()

    def send(self, *frames):
        whole = (each if isinstance(each, bytes) else amqp.frame(0, each) for each in frames)
        self.socket.sendall(b"".join(whole))

    def next(self):
        start = self.file.read(8)
        if not start:
            raise EOFError
        if start.startswith(b"AMQP"):
            return start
        self.size = struct.unpack_from(">I", start)[0]
        performative, self.payload = amqp.parse_frame(start + self.file.read(self.size - 8))
        self.transfers += isinstance(performative, amqp.Transfer)
        return performative

    def until(self, kind):
        """Skips to the next frame of a kind, but never past a transfer or an error."""
        while not isinstance(found := self.next(), kind):
            assert not isinstance(found, amqp.Transfer | amqp.Detach | amqp.End | amqp.Close), found
        return found

    def flow(self, handle=None, count=None, credit=None, window=WIDE, **fields):
        self.send(amqp.Flow(self.transfers, window, 0, WIDE, handle, count, credit, **fields))

    def attach(self, attach):
        self.send(attach)
        answer = self.until(amqp.Attach)
        if attach.role == amqp.SENDER and answer.target is not None:
            self.until(amqp.Flow)
        return answer
