"""Prints who may log in from an address other than loopback. Run it in a new network namespace."""

import json
import subprocess
import sys
import tempfile

import pytest

from keepwhile.client import create_key_file
from keepwhile.testing import Broker
from tests.harness.protocols import PROTOCOLS, Denied, Http, Login, MqttOverWebSocket

ADDRESS = "192.0.2.1"
USERS = {"guest": "guest", None: "", "alice": "secret"}


def admitted(broker, protocol, host, curve):
    users = []
    for user, password in USERS.items():
        try:
            protocol(broker, Login(user, password, host=host, curve=curve)).close()
        except Denied:
            continue
        users.append(user)
    return users


def main():
    links = json.loads(subprocess.check_output(["ip", "-json", "link", "show", "up"]))
    if any(links):
        sys.exit("this network namespace is in use")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    subprocess.run(["ip", "address", "add", ADDRESS, "dev", "lo"], check=True)
    found = {}
    with tempfile.TemporaryDirectory() as keys:
        curve = {"key": f"{keys}/client", "server_key": create_key_file(f"{keys}/broker")}
        allowed = [create_key_file(curve["key"])]
        secured = {"curve_key_file": f"{keys}/broker", "curve_allowed_keys": allowed}
        with Broker(host="0.0.0.0", **secured) as broker:
            broker.http("PUT", "/api/users/alice", {"password": "secret", "tags": "management"})
            everything = dict.fromkeys(["configure", "write", "read"], ".*")
            broker.http("PUT", "/api/permissions/%2F/alice", everything)
            for protocol in [*PROTOCOLS, MqttOverWebSocket, Http]:
                try:
                    found[protocol.__name__] = {
                        "remote": admitted(broker, protocol, ADDRESS, curve),
                        "loopback": admitted(broker, protocol, "127.0.0.1", curve),
                    }
                except pytest.skip.Exception:
                    continue
    print(json.dumps(found))


if __name__ == "__main__":
    main()
