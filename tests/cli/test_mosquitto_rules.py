"""An access file allows here just what it allows in a real Mosquitto."""

import getpass
import random
import subprocess
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from bench.brokers.base import accepts, free_port
from tests.cli.test_migrate_mosquitto import HASH, MOSQUITTO, migrate, write
from tests.harness.mqtt import Clients
from tests.harness.support import eventually, unique

ACCESSES = ("read", "write", "readwrite", "deny")
CASES = 150


def access_file(root, user, other):
    """Returns its text and the names to try. Each case has the rules below one first level."""
    choose = random.Random(1)
    sections = {"": [], f"user {user}": [], f"user {other}": []}
    names = []
    for case in range(CASES):
        for _ in range(choose.randint(1, 5)):
            kind, access = choose.choice(("topic", "topic", "pattern")), choose.choice(ACCESSES)
            end = choose.choice(("#", "#", "+", "x", "%u", "%c"))
            choose.choice(list(sections.values())).append(f"{kind} {access} {case}/{end}")
        names += [f"{case}/{end}" for end in ("x", user, "lamp", "%u")] + [str(case)]
    sections[f"user {root}"] = ["topic #"]
    sections[""].append("pattern read end")
    return "\n".join(line for head, lines in sections.items() for line in (head, *lines)), names


def allowed(clients, prefix, root, user, names):
    """Returns the names that a user may write and those that it may read."""
    login = {"user": prefix + user, "password": "secret"} if user else {"user": prefix or None}
    client = clients("lamp", **login)
    writable = {name for name in names if client.publish(name).reason < 0x80}
    client.subscribe("#", options=0)
    publisher = clients(user=prefix + root, password="secret")
    for name in names:
        publisher.publish(name)
    publisher.publish("end", b"end")
    readable = {message.topic for message in client.receive_until(b"end")}
    client.disconnect()
    return writable, readable


@pytest.mark.long
@pytest.mark.skipif(not MOSQUITTO, reason="Mosquitto is not installed")
def test_rules_take_precedence_as_in_mosquitto(broker, api, vhost, tmp_path):
    root, user, other, unlisted = users = [unique("user") for _ in range(4)]
    (text, names), port = access_file(root, user, other), free_port()
    files = {
        "mosquitto.conf": f"user {getpass.getuser()}\nlistener {port} 127.0.0.1\n"
        "allow_anonymous true\npassword_file passwd\nacl_file acl\nset_tcp_nodelay true\n",
        "passwd": "".join(f"{name}:{HASH}\n" for name in users),
        "acl": text + "\n",
    }
    conf = write(tmp_path, files)
    with ExitStack() as stack:
        server = stack.enter_context(subprocess.Popen([MOSQUITTO, "-c", conf], cwd=tmp_path))
        stack.callback(server.kill)
        assert migrate(broker, vhost, conf).exit_code == 0
        for name in users:
            stack.callback(api.delete, f"/api/users/{name}")
        eventually(lambda: accepts(port))
        here, there = Clients(broker, stack), Clients(SimpleNamespace(mqtt_port=port), stack)
        for name in (user, unlisted, ""):
            expected = allowed(there, "", root, name, names)
            assert all(0 < len(each) < len(names) for each in expected)
            assert allowed(here, f"{vhost}:", root, name, names) == expected
