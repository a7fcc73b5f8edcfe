"""Which passwords are hashed when, and the hashes that are not scrypt."""

import asyncio
import socket
import threading

import pytest
import uvloop

from keepwhile.actors.model import passwords
from keepwhile.actors.model.records import User
from keepwhile.gateway.core.password_checks import PasswordChecks
from keepwhile.gateway.core.transport import peer_of
from tests.harness.cli import Cli
from tests.harness.http import Api
from tests.harness.protocols import Denied, Login, Mqtt
from tests.harness.support import unique

# mosquitto_passwd wrote these for the password "sécret".
MOSQUITTO = [
    "$7$101$ZdMgATSgdrcHZO6s$3BfJAMn5nhz7pRvzw4Wwm+CJqSArKJpzoc3OecSQWV9OoyO/h2J2tOY5GpJ6aHhhCnWG"
    "mrfthHeEJgQLCwH+xg==",
    "$6$CSuiLoDQOTiASpm6$SUayX2kp+Z026FiKje6uWyQI9UPf2E+RLWcKgdtV7aDq8z5HXFPkTlaNC+1W5rUgiMEvQpX8"
    "oq/RbcDLz3lr6Q==",
]
EVERYTHING = dict.fromkeys(("configure", "write", "read"), ".*")


@pytest.mark.parametrize("password_hash", MOSQUITTO, ids=["pbkdf2", "sha512"])
def test_mosquittos_hashes_log_in(api, password_hash):
    name = unique("user")
    user = {"password_hash": password_hash, "hashing_algorithm": "mosquitto"}
    damaged = user | {"password_hash": password_hash[1:]}
    assert "$6$ or $7$" in api.refusal(400, "PUT", f"/api/users/{name}", damaged)
    api.put(f"/api/users/{name}", user)
    api.put(f"/api/permissions/~/{name}", EVERYTHING)
    Mqtt(api.broker, Login(name, "sécret", api.vhost)).close()
    with pytest.raises(Denied):
        Mqtt(api.broker, Login(name, "secret", api.vhost))
    api.delete(f"/api/users/{name}")


def test_a_generated_password_logs_in_until_it_is_replaced(api):
    def logs_in(row):
        device = Api(api.broker, auth=(row["name"], row["password"]))
        return device.status("GET", "/api/whoami") == 200

    cli, names = Cli(api.broker), [unique("device"), unique("device")]
    first, second = cli.json("users generate-password --tags management", *names)
    assert logs_in(first) and logs_in(second)
    assert not logs_in(first | {"password": second["password"]})
    shown = api.get(f"/api/users/{names[0]}")
    assert shown["hashing_algorithm"] == "keepwhile_generated"
    del shown["has_password"]
    api.put(f"/api/users/{names[0]}", shown)
    assert logs_in(first)
    replaced = cli("users generate-password", names[0]).split()[-1]
    assert logs_in(first | {"password": replaced}) and not logs_in(first)
    for name in names:
        api.delete(f"/api/users/{name}")


def test_a_storm_costs_hashes_only_for_clients_that_still_wait(monkeypatch):
    hashed, may_finish, now = [], threading.Event(), [0.0]

    def scrypt(password, _salt):
        hashed.append(password)
        may_finish.wait(60)
        return bytes(32)

    async def storm():
        checks = PasswordChecks(lambda: now[0], threads=1)

        def attempt(name, has_left=False):
            user = User(name, "A" * 64, passwords.SCRYPT)
            return asyncio.create_task(checks.verify(user, name.encode(), "", lambda: has_left))

        hasty, closed, left = attempt("hasty", True), attempt("closed"), attempt("left", True)
        waiting = [attempt("again", True), attempt("again"), attempt("patient")]
        await asyncio.sleep(0)
        closed.cancel()
        now[0] += 5
        # Neither a device nor a stranger joins the queue.
        password, password_hash = passwords.generate()
        device = User("device", password_hash, passwords.GENERATED)
        assert await checks.verify(device, password.encode(), "", bool)
        assert not await checks.verify(None, b"stranger", "", bool)
        may_finish.set()
        assert await asyncio.gather(left, hasty, *waiting) == [False, True, True, True, True]
        assert await attempt("patient")

    monkeypatch.setattr(passwords, "_scrypt", scrypt)
    asyncio.run(storm())
    assert hashed == [b"hasty", b"again", b"patient"]


def test_a_hang_up_is_seen_behind_input_that_is_not_read():
    async def hang_up():
        with socket.create_server(("127.0.0.1", 0)) as server:
            client = socket.create_connection(server.getsockname())
            loop = asyncio.get_running_loop()
            transport, _ = await loop.connect_accepted_socket(asyncio.Protocol, server.accept()[0])
        transport.pause_reading()
        peer = peer_of(transport)
        client.sendall(b"unread")
        assert not peer.has_left()
        client.close()
        while not peer.has_left():
            await asyncio.sleep(0.01)
        assert not transport.is_closing()
        transport.close()
        while peer.socket.fileno() >= 0:
            await asyncio.sleep(0.01)
        assert peer.has_left()

    uvloop.run(asyncio.wait_for(hang_up(), 30))
