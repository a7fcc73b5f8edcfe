"""stomp.py with an inbox, and a bare socket for what no client library would send."""

import queue
import re
import socket
from typing import NamedTuple

import stomp

from tests.harness.support import unique

PATIENCE_SECONDS = 15
CONNECTIONS = {"1.0": stomp.Connection10, "1.1": stomp.Connection11, "1.2": stomp.Connection12}


class Inbox(stomp.ConnectionListener):
    def __init__(self):
        self.messages = queue.Queue()
        self.answers = queue.Queue()

    def on_message(self, frame):
        self.messages.put(frame)

    def on_receipt(self, frame):
        self.answers.put(frame)

    def on_error(self, frame):
        self.answers.put(frame)

    def on_disconnected(self):
        self.answers.put(None)


class Client:
    """Each request asks for a receipt, and waits for it."""

    def __init__(self, connection, vhost="/", login=("guest", "guest")):
        self.connection = connection
        self.inbox = Inbox()
        connection.set_listener("inbox", self.inbox)
        # Only the 1.0 class takes `host` from the headers; the others take their own `vhost`.
        connection.transport.vhost = vhost
        connection.connect(*login, wait=True, headers={"host": vhost})

    @classmethod
    def over_tcp(cls, broker, vhost="/", version="1.2", login=("guest", "guest")):
        address = [(broker.host, broker.stomp_port)]
        return cls(CONNECTIONS[version](address, auto_decode=False), vhost, login)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def answer(self):
        return self.inbox.answers.get(timeout=PATIENCE_SECONDS)

    def attempt(self, method, *arguments, headers=None, **keywords):
        """Returns the RECEIPT or the ERROR."""
        headers = {"receipt": unique("receipt"), **(headers or {})}
        if method in ("ack", "nack"):
            keywords["receipt"] = headers["receipt"]
        else:
            keywords["headers"] = headers
        getattr(self.connection, method)(*arguments, **keywords)
        answer = self.answer()
        assert answer is not None, "the connection closed without an answer"
        assert answer.headers.get("receipt-id") == headers["receipt"], answer
        return answer

    def do(self, method, *arguments, **keywords):
        answer = self.attempt(method, *arguments, **keywords)
        assert answer.cmd == "RECEIPT", answer

    def send(self, destination, body=b"", headers=None):
        self.do("send", destination, body, headers=headers)

    def subscribe(self, destination, ack="auto", headers=None, id="0"):
        self.do("subscribe", destination, id=id, ack=ack, headers=headers)

    def get(self):
        return self.inbox.messages.get(timeout=PATIENCE_SECONDS)

    def bodies(self, count):
        return [self.get().body for _ in range(count)]

    def bodies_until(self, destination):
        """All that comes before a marker that is sent now."""
        self.send(destination, b"the end")
        return list(iter(lambda: self.get().body, b"the end"))

    def close(self):
        if self.connection.is_connected():
            try:
                self.connection.disconnect(receipt="bye")
            except (OSError, stomp.exception.NotConnectedException):
                return
            while (answer := self.answer()) and answer.headers.get("receipt-id") != "bye":
                pass


class Received(NamedTuple):
    command: str
    headers: dict
    body: bytes


def frame(command, headers=(), body=b""):
    lines = "".join(f"{name}:{value}\n" for name, value in dict(headers).items())
    return f"{command}\n{lines}\n".encode() + body + b"\0"


def connect_frame(vhost="/", version="1.2", **more):
    login = {"accept-version": version, "host": vhost, "login": "guest", "passcode": "guest"}
    return frame("CONNECT", login | more)


class Bare:
    """Header values are left as they were on the wire."""

    def __init__(self, broker, vhost=None, version="1.2", **more):
        self.socket = socket.create_connection((broker.host, broker.stomp_port), PATIENCE_SECONDS)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.file = self.socket.makefile("rb")
        if vhost is not None:
            self.write(connect_frame(vhost, version, **more))
            self.connected = self.read()
            assert self.connected.command == "CONNECTED", self.connected

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self.file.close()
        self.socket.close()

    def write(self, *frames):
        self.socket.sendall(b"".join(frames))

    def read(self):
        """The next frame, or None at the end."""
        while (command := self.file.readline()) == b"\n":
            pass
        if not command:
            return None
        headers = {}
        for line in iter(self.file.readline, b"\n"):
            name, value = re.fullmatch(r"([^:]+):(.*)\n", line.decode()).groups()
            assert name not in headers or not name.startswith(("ack", "destination", "subscr"))
            headers.setdefault(name, value)
        body = self.file.read(int(headers.get("content-length", 0)))
        assert self.file.read(1) == b"\0"
        return Received(command.decode().strip(), headers, body)

    def rest(self):
        return list(iter(self.read, None))

    def error(self):
        """The ERROR that ends the connection."""
        last = self.rest()[-1]
        assert last.command == "ERROR", last
        return last
