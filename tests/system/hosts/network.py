"""Network namespaces on one switch. Nothing is added to the machine's own network."""

import ctypes
import os
import subprocess
from contextlib import ExitStack, contextmanager

_CLONE_NEWNET = 0x40000000


def _run(*command, text=None):
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    assert done.returncode == 0, f"{' '.join(command)}: {done.stderr}"


def _join(file):
    if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


class Place:
    def __init__(self, name, address=""):
        self.name = name
        self.address = address
        self.namespace = f"keepwhile-{os.getpid()}-{name}"

    def ip(self, arguments):
        _run("ip", "-n", self.namespace, *arguments.split())

    @contextmanager
    def entered(self):
        """The sockets, threads and processes that this thread makes meanwhile stay here."""
        with open("/proc/thread-self/ns/net") as back, open(f"/run/netns/{self.namespace}") as here:
            _join(here)
            try:
                yield
            finally:
                _join(back)

    def ignore(self, *others):
        """Silently drops all that comes from these places, and from no other."""
        drops = "".join(f"ip saddr {other.address} drop;" for other in others)
        chain = f"chain input {{ type filter hook input priority 0; {drops} }}"
        rules = f"flush ruleset\ntable ip partition {{\n{chain}\n}}\n"
        _run("ip", "netns", "exec", self.namespace, "nft", "-f", "-", text=rules)


@contextmanager
def network(names):
    """Gives a `Place` for each name."""
    switch = Place("switch")
    places = [Place(name, f"10.0.0.{number}") for number, name in enumerate(names, 1)]
    with ExitStack() as stack:
        for place in (switch, *places):
            _run("ip", "netns", "add", place.namespace)
            stack.callback(_run, "ip", "netns", "delete", place.namespace)
        switch.ip("link add name switch up type bridge")
        for place in places:
            peer = f"peer name eth0 netns {place.namespace}"
            switch.ip(f"link add name to-{place.name} master switch up type veth {peer}")
            place.ip(f"address add {place.address}/24 dev eth0")
            place.ip("link set eth0 up")
            place.ip("link set lo up")
        yield places
