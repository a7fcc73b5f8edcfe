"""Steps for tests that break a broker, or work on its data folder."""

import json
import subprocess
import sys
from contextlib import closing

import apsw
import pika

from keepwhile.actors.host.settings import Settings
from keepwhile.client import Client
from keepwhile.store.tools.repair import examine
from keepwhile.testing import Broker
from tests.harness.support import eventually

PATIENCE_SECONDS = 30
PERSISTENT = pika.BasicProperties(delivery_mode=2)


class LeanBroker(Broker):
    """Starts its scheduler only when asked to by name."""

    def start(self, *names, wait=True):
        missing = [name for name in ("store-0", "gateway-0") if name not in self.processes()]
        if names or missing:
            super().start(*(names or missing), wait=wait)


def connect(broker, **options):
    """A client that would not hide a lost connection."""
    return Client(broker.zmq_url, reconnect_seconds=0, timeout=PATIENCE_SECONDS, **options)


def take(client, queue, count):
    """Consumes and acknowledges so many messages, and returns their bodies."""
    bodies = []
    with client.consume(queue, prefetch=min(count, 2000)) as consumer:
        while len(bodies) < count:
            batch = consumer.receive_batch(PATIENCE_SECONDS)
            assert batch, f"only {len(bodies)} of {count} messages came"
            bodies += batch.bodies
            batch.ack()
    client.sync()
    return bodies


def topic(broker, name):
    def described():
        answer = broker.http("GET", f"/api/topics/%2F/{name}")
        assert answer.status == 200, answer
        return answer.json

    return eventually(described)


def keepwhile(*arguments):
    command = [sys.executable, "-m", "keepwhile", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def check(data_dir, *options):
    """The exit status and the report."""
    ran = keepwhile("check", "--json", "--data-dir", data_dir, *options)
    assert ran.stdout, ran.stderr
    return ran.returncode, json.loads(ran.stdout)


def findings(data_dir, **settings):
    """What `check` finds, without starting a process for it."""
    return examine(Settings(data_dir=str(data_dir), **settings), lambda *_: None).findings


def database(data_dir):
    return closing(apsw.Connection(str(data_dir / "keepwhile.sqlite")))


def flip(data_dir, found):
    """Changes one bit of a stopped broker's file, wherever these bytes are."""
    path = data_dir / "keepwhile.sqlite"
    content = path.read_bytes()
    assert found in content
    path.write_bytes(content.replace(found, found[:-1] + bytes([found[-1] ^ 1])))
