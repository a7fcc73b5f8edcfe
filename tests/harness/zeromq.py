"""Clients that know only docs/zeromq-protocol.md, and import nothing of Keepwhile."""

import socket
from contextlib import ExitStack

import msgpack
import pytest
import zmq

from keepwhile.client import Client
from tests.harness.support import unique

PATIENCE_SECONDS = 15
GREETING = b"\xff" + bytes(8) + b"\x7f\x03\x01" + b"NULL".ljust(52, b"\0")
READY = b"\x04\x1c\x05READY\x0bSocket-Type\0\0\0\x06DEALER"


class Dealer:
    def __init__(self, address, **options):
        self.socket = zmq.Context.instance().socket(zmq.DEALER)
        self.socket.linger = 0
        self.socket.rcvtimeo = PATIENCE_SECONDS * 1000
        self.socket.reconnect_ivl = 600_000
        for name, value in options.items():
            setattr(self.socket, name, value)
        self.socket.connect(address)
        self.number = 0
        self.notices = []

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.socket.close()

    def send(self, op, **fields):
        self.number += 1
        self.socket.send(msgpack.packb({"op": op, "n": self.number, **fields}))

    def receive(self):
        return msgpack.unpackb(self.socket.recv(), timestamp=3)

    def answer(self):
        while (message := self.receive()).get("re") != self.number:
            assert message["op"] != "goodbye", message
            self.notices.append(message)
        return message

    def call(self, op, **fields):
        self.send(op, **fields)
        answer = self.answer()
        assert answer["op"] == "ok", answer
        return answer["result"]

    def refused(self, op, **fields):
        self.send(op, **fields)
        answer = self.answer()
        assert answer["op"] == "error", answer
        return answer["error"]

    def hello(self, **fields):
        return self.call("hello", **{"version": 1, "user": "guest", "password": "guest", **fields})

    def notice(self):
        return self.notices.pop(0) if self.notices else self.receive()

    def bodies(self, count):
        bodies = []
        while len(bodies) < count:
            bodies += self.notice()["run"]["bodies"]
        return bodies

    def goodbye(self):
        while (message := self.receive())["op"] != "goodbye":
            self.notices.append(message)
        return message["error"]


def frame(body, flags=0):
    return bytes([flags | 2]) + len(body).to_bytes(8) + body


def until_closed(port, data):
    """Sends bytes, and returns all that comes back before the broker hangs up."""
    with socket.create_connection(("127.0.0.1", port), PATIENCE_SECONDS) as raw:
        raw.sendall(data)
        return b"".join(iter(lambda: raw.recv(65536), b""))


@pytest.fixture
def connect(request):
    """`connect()` gives a client of the shared broker, and `connect(other)` of another one."""
    with ExitStack() as stack:

        def make(to=None, **options):
            to = to or request.getfixturevalue("broker")
            return stack.enter_context(Client(to.zmq_url, **{"timeout": 20, **options}))

        yield make


@pytest.fixture
def client(broker, connect):
    return connect()


@pytest.fixture
def queue(client):
    name = client.declare_queue(unique("queue")).name
    yield name
    client.delete_queue(name)
