"""A client that sends exactly the bytes it is given. Its codec is pamqp's, not the broker's."""

import socket
import struct

import pamqp.frame
from pamqp import commands

HEADER = b"AMQP\x00\x00\x09\x01"
PERSISTENT = b"\x10\x00\x02"


def frame(kind, channel, payload):
    return struct.pack(">BHI", kind, channel, len(payload)) + payload + b"\xce"


def method(value, channel=1):
    return pamqp.frame.marshal(value, channel)


def publish_frames(
    key, body=b"", properties=PERSISTENT, *, exchange=b"", channel=1, flags=0, piece=131064
):
    route = bytes([len(exchange)]) + exchange + bytes([len(key)]) + key
    return [
        frame(1, channel, b"\x00\x3c\x00\x28\0\0" + route + bytes([flags])),
        frame(2, channel, struct.pack(">HHQ", 60, 0, len(body)) + properties),
        *(frame(3, channel, body[at : at + piece]) for at in range(0, len(body), piece)),
    ]


def publish(*arguments, **options):
    return b"".join(publish_frames(*arguments, **options))


def with_headers(entries):
    """Properties that hold just these table entries."""
    return b"\x20\x00" + struct.pack(">I", len(entries)) + entries


class Wire:
    def __init__(self, port):
        self.socket = socket.create_connection(("127.0.0.1", port), timeout=15)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.input = self.socket.makefile("rb")

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.input.close()
        self.socket.close()

    def send(self, *parts):
        self.socket.sendall(b"".join(p if isinstance(p, bytes) else method(p) for p in parts))

    def read_frame(self):
        head = self.input.read(7)
        if not head:
            raise EOFError
        kind, channel, size = struct.unpack(">BHI", head)
        rest = self.input.read(size + 1)
        assert rest[-1] == 0xCE
        return kind, channel, rest[:-1]

    def read(self):
        return pamqp.frame.unmarshal(frame(*self.read_frame()))[2]

    def read_content(self):
        """The raw properties, and the payload of each body frame."""
        kind, _, header = self.read_frame()
        assert kind == 2
        pieces = []
        while sum(map(len, pieces)) < int.from_bytes(header[4:12]):
            kind, _, piece = self.read_frame()
            assert kind == 3
            pieces.append(piece)
        return header[12:], pieces

    def call(self, value, channel=1):
        self.send(method(value, channel))
        return self.read()

    def log_in(self, mechanism="PLAIN", response="\0guest\0guest"):
        self.send(HEADER)
        self.greeting = self.read()
        properties = {"capabilities": {"consumer_cancel_notify": True, "connection.blocked": True}}
        return self.call(commands.Connection.StartOk(properties, mechanism, response), 0)

    def open(self, vhost="/", frame_max=131072, heartbeat=0):
        assert self.log_in().name == "Connection.Tune"
        self.send(method(commands.Connection.TuneOk(2047, frame_max, heartbeat), 0))
        assert self.call(commands.Connection.Open(vhost), 0).name == "Connection.OpenOk"
        assert self.call(commands.Channel.Open()).name == "Channel.OpenOk"

    def declare(self, queue, **arguments):
        return self.call(commands.Queue.Declare(queue=queue, durable=True, arguments=arguments))
