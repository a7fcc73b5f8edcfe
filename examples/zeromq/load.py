"""Sends messages through a broker and back, with nothing but pyzmq and msgpack.

    python examples/zeromq/load.py --messages 1000000

docs/zeromq-protocol.md describes the protocol. Every message is confirmed, received in order,
compared with what was sent, and acknowledged.
"""

import argparse
import itertools
import secrets
import sys
import time
from typing import Any

import msgpack
import zmq

PATIENCE_SECONDS = 30
# The broker drops a client that publishes with 4 MiB unconfirmed, and a window stays below that.
WINDOW_BATCHES = 4
BATCH_BYTES = 256 * 1024
BATCH_MESSAGES_MAX = 500


class Connection:
    def __init__(self, address: str) -> None:
        self.socket = zmq.Context.instance().socket(zmq.DEALER)
        self.socket.linger = self.socket.sndhwm = self.socket.rcvhwm = 0
        self.socket.rcvtimeo = PATIENCE_SECONDS * 1000
        self.socket.connect(address)
        self.numbers = itertools.count(1)

    def send(self, op: str, **fields: Any) -> int:
        number = next(self.numbers)
        self.socket.send(msgpack.packb({"op": op, "n": number, **fields}))
        return number

    def receive(self) -> Any:
        try:
            notice = msgpack.unpackb(self.socket.recv())
        except zmq.Again:
            sys.exit(f"the broker has been silent for {PATIENCE_SECONDS} s")
        if "error" in notice:
            sys.exit(notice["error"]["text"])
        return notice

    def call(self, op: str, **fields: Any) -> None:
        number = self.send(op, **fields)
        while self.receive().get("re") != number:
            pass


def bodies(first: int, count: int, size: int) -> list[bytes]:
    return [str(number).encode().ljust(size, b".") for number in range(first, first + count)]


def pump(broker: Connection, queue: str, total: int, size: int) -> None:
    batch = max(1, min(BATCH_MESSAGES_MAX, BATCH_BYTES // max(size, 1)))
    window = 1 if size > BATCH_BYTES else WINDOW_BATCHES
    sent = received = unconfirmed = 0
    while received < total or unconfirmed:
        while sent < total and unconfirmed < window and sent - received < 2 * window * batch:
            count = min(batch, total - sent)
            broker.send("publish", routing_keys=[queue], bodies=bodies(sent, count, size))
            sent, unconfirmed = sent + count, unconfirmed + 1
        notice = broker.receive()
        if notice["op"] == "ok":
            if notice["result"]:
                sys.exit(f"not all were accepted: {notice['result']}")
            unconfirmed -= 1
        elif notice["op"] == "deliver":
            position, got = notice["run"]["position"], notice["run"]["bodies"]
            if got != bodies(received, len(got), size):
                sys.exit(f"the messages from number {received} on are not those that were sent")
            broker.send("settle", consumer=1, ranges=[[position, position + len(got)]])
            received += len(got)


def main() -> None:
    parser = argparse.ArgumentParser(description="A small load test over ZeroMQ.")
    parser.add_argument("--address", default="tcp://127.0.0.1:5570")
    parser.add_argument("--user", default="guest")
    parser.add_argument("--password", default="guest")
    parser.add_argument("--messages", type=int, default=100_000)
    parser.add_argument("--size", type=int, default=100, help="bytes in each body")
    options = parser.parse_args()

    broker, queue = Connection(options.address), f"load-{secrets.token_hex(4)}"
    broker.call("hello", version=1, user=options.user, password=options.password)
    broker.call("declare_queue", queue=queue, auto_delete=True)
    broker.call("consume", consumer=1, queue=queue, prefetch=WINDOW_BATCHES * BATCH_MESSAGES_MAX)
    started = time.perf_counter()
    pump(broker, queue, options.messages, options.size)
    seconds = time.perf_counter() - started
    broker.call("close")
    print(f"{options.messages} messages, {options.messages / seconds:.0f} a second")


if __name__ == "__main__":
    main()
