"""Who gets in, what they may do, and what one client can cost the others: for every protocol."""

import base64
import json
import select
import shutil
import socket
import ssl
import stat
import subprocess
import sys
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import trustme
import websocket

from keepwhile.actors.host.runtime import runtime_dir
from keepwhile.gateway.core.access import Peer
from keepwhile.testing import Broker
from tests.harness.cli import Cli
from tests.harness.protocols import (
    PROTOCOLS,
    Amqp091,
    Amqp10,
    Denied,
    Http,
    Letter,
    Login,
    Mqtt,
    MqttOverWebSocket,
    Stomp,
    Tls,
)
from tests.harness.stomp import Bare, connect_frame, frame
from tests.harness.support import MIB, eventually, quick_hash, unique

pytestmark = pytest.mark.filterwarnings("ignore:BlockingConnection is deprecated")

PUBLISHERS = [*PROTOCOLS, Http]
OVER_TLS = [Amqp091, Amqp10, Mqtt, MqttOverWebSocket, Stomp, Http]
HELLO = Letter(b"hello")
PASSWORD = "correct-horse-battery"


def put(broker, path, body=None):
    answer = broker.http("PUT", f"/api/{path}", body)
    assert answer.status in (201, 204), answer


def permit(broker, login, configure=".*", write=".*", read=".*"):
    rights = {"configure": configure, "write": write, "read": read}
    put(broker, f"permissions/{login.vhost.replace('/', '%2F')}/{login.user}", rights)


def add_user(broker, name, vhost="/", **secret):
    put(broker, f"users/{name}", (secret or {"password": PASSWORD}) | {"tags": "management"})
    login = Login(name, PASSWORD, vhost)
    permit(broker, login)
    return login


@pytest.fixture
def alice(broker, vhost):
    # Unescaped in a pattern, the dot would match any character.
    login = add_user(broker, unique("a.ice"), vhost, password_hash=quick_hash(PASSWORD))
    yield login
    broker.http("DELETE", f"/api/users/{login.user}")


@pytest.fixture
def watcher(broker, vhost):
    """Sees all that is published in the vhost."""
    with Stomp(broker, Login(vhost=vhost)) as client:
        client.subscribe("#")
        yield client


def seen_by(watcher):
    watcher.publish(Letter(b"", "the.end"))
    return list(iter(lambda: watcher.receive().key, "the.end"))


def attempt(broker, protocol, login, method, argument):
    """Whether it was allowed. A refusal may end a connection, so each attempt has its own."""
    with protocol(broker, login) as client:
        try:
            getattr(client, method)(argument)
        except Denied:
            return False
    return True


# Logins and permissions.


@pytest.mark.parametrize("protocol", PUBLISHERS)
def test_a_login_needs_the_password_and_the_vhost(broker, alice, protocol):
    assert attempt(broker, protocol, alice, "publish", HELLO)
    for wrong in ({"password": "x"}, {"user": "nobody"}, {"vhost": "/"}):
        with pytest.raises(Denied), protocol(broker, replace(alice, **wrong)) as client:
            client.publish(HELLO)


@pytest.mark.parametrize("protocol", PUBLISHERS)
def test_publishing_needs_write_and_its_loss_reaches_a_live_connection(
    broker, alice, watcher, protocol
):
    with protocol(broker, alice) as client:
        client.publish(Letter(b"", "same.key"))
        permit(broker, alice, write="^other$")
        with pytest.raises(Denied):
            client.publish(Letter(b"", "same.key"))
    assert seen_by(watcher) == ["same.key"]


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("right", ["configure", "read"])
def test_subscribing_needs_configure_and_read(broker, alice, protocol, right):
    permit(broker, alice, **{right: ""})
    with pytest.raises(Denied), protocol(broker, alice) as client:
        client.subscribe("a.b")


@pytest.mark.parametrize("protocol", PUBLISHERS)
def test_topic_permissions_limit_keys_and_take_names_literally(broker, alice, watcher, protocol):
    own = {"exchange": "amq.topic", "write": r"^{username}\.", "read": r"^{username}\."}
    put(broker, f"topic-permissions/{alice.vhost}/{alice.user}", own)
    mine, lookalike = f"{alice.user}.x", f"{alice.user.replace('.', 'l')}.x"
    for key, allowed in ((mine, True), (lookalike, False)):
        assert attempt(broker, protocol, alice, "publish", Letter(b"", key)) is allowed
    assert seen_by(watcher) == [mine]
    if protocol is not Http:
        assert attempt(broker, protocol, alice, "subscribe", f"{alice.user}.#")
        assert not attempt(broker, protocol, alice, "subscribe", "#")


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("revoked", ["read", "vhost", "user"])
def test_revocation_reaches_a_live_consumer(broker, alice, watcher, protocol, revoked):
    with protocol(broker, alice) as client:
        client.subscribe("a.b")
        watcher.publish(HELLO)
        assert client.receive().body == b"hello"
        if revoked == "read":
            permit(broker, alice, read="")
        elif revoked == "vhost":
            broker.http("DELETE", f"/api/permissions/{alice.vhost}/{alice.user}")
        else:
            broker.http("DELETE", f"/api/users/{alice.user}")
        watcher.publish(Letter(b"secret"))
        with pytest.raises(Denied):
            client.receive()


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_narrowed_topic_permission_reaches_a_live_subscription(broker, alice, watcher, protocol):
    with protocol(broker, alice) as client:
        client.subscribe("a.b")
        narrow = {"exchange": "amq.topic", "write": ".*", "read": "^other$"}
        put(broker, f"topic-permissions/{alice.vhost}/{alice.user}", narrow)
        watcher.publish(Letter(b"secret"))
        with pytest.raises(Denied):
            client.receive()


def test_a_durable_subscription_ends_and_cannot_resume_without_the_right(broker, alice):
    durable = {"id": "0", "durable": "true", "auto-delete": "false", "x-queue-name": "mine"}
    with Stomp(broker, alice) as client:
        client.ask("subscribe", "/topic/a.b", receipt="r", **durable)
        narrow = {"exchange": "amq.topic", "write": ".*", "read": "^other$"}
        put(broker, f"topic-permissions/{alice.vhost}/{alice.user}", narrow)
        with pytest.raises(Denied):
            client.receive()
    with Stomp(broker, alice) as client, pytest.raises(Denied, match=r"topic 'a\.b'"):
        client.ask("subscribe", "/topic/other", receipt="r", **durable)


def test_an_old_password_stops_working_on_every_gateway(broker, alice):
    for _ in range(6):
        Stomp(broker, alice).close()
    put(broker, f"users/{alice.user}", {"password": "new"})
    for _ in range(6):
        with pytest.raises(Denied):
            Stomp(broker, alice)


@pytest.mark.parametrize(
    ("host", "loopback"),
    [("127.0.0.9", True), ("::1", True), ("::ffff:127.0.0.1", True), ("::ffff:192.0.2.1", False)],
)
def test_what_counts_as_loopback(host, loopback):
    assert Peer(host).loopback is loopback


def test_guest_and_anonymous_work_from_loopback_only():
    unshare = ["unshare", "--map-root-user", "--net"]
    if not shutil.which("unshare") or not shutil.which("ip"):
        pytest.skip("needs unshare and ip")
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("cannot make a network namespace")
    command = [*unshare, sys.executable, "-m", "tests.harness.remote_logins"]
    found = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))
    assert len(found) >= 6
    for protocol, admitted in found.items():
        local = ["guest", "alice"] if protocol == "Http" else ["guest", None, "alice"]
        assert admitted == {"remote": ["alice"], "loopback": local}, protocol


# TLS and secrets.


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("certificates"), trustme.CA()
    issued = {
        "broker": authority.issue_cert("127.0.0.1"),
        "alice": authority.issue_cert("alice.example", common_name="alice"),
        "nobody": authority.issue_cert("nobody.example", common_name="nobody"),
        "forged": trustme.CA().issue_cert("alice.example", common_name="alice"),
    }
    authority.cert_pem.write_to_path(folder / "ca")
    for name, certificate in issued.items():
        certificate.private_key_and_cert_chain_pem.write_to_path(folder / name)
    return {name: str(folder / name) for name in ["ca", *issued]}


def tls_settings(certificates, client_certificates):
    return dict.fromkeys(["amqps_port", "mqtts_port", "stomps_port", "https_port"], "free") | {
        "tls_cert_file": certificates["broker"],
        "tls_ca_file": certificates["ca"],
        "tls_client_certificates": client_certificates,
    }


@pytest.fixture(scope="module")
def secured(certificates):
    """No anonymous user, so that only a password or a certificate can have let a client in."""
    settings = tls_settings(certificates, "optional")
    with Broker(anonymous_user="", log_level="debug", **settings) as broker:
        add_user(broker, "alice")
        yield broker


@pytest.mark.parametrize("protocol", OVER_TLS)
def test_a_message_crosses_tls(secured, certificates, protocol):
    login = Login("alice", PASSWORD, tls=Tls(certificates["ca"]))
    letter = Letter(b"x" * 300_000, unique("key"))
    with (Stomp if protocol is Http else protocol)(secured, login) as consumer:
        consumer.subscribe(letter.key)
        assert attempt(secured, protocol, login, "publish", letter)
        assert consumer.receive().body == letter.body


@pytest.mark.parametrize("protocol", OVER_TLS[:-1])
def test_a_verified_certificate_names_the_user(secured, certificates, protocol):
    def login(name):
        return Login(None, tls=Tls(certificates["ca"], certificates.get(name)))

    assert attempt(secured, protocol, login("alice"), "publish", HELLO)
    for name in ("nobody", "forged", None):
        with pytest.raises(Denied):
            protocol(secured, login(name))


@pytest.mark.parametrize("port", ["amqps_port", "mqtts_port", "stomps_port", "https_port"])
def test_a_failed_handshake_tells_the_client_and_the_log_why(secured, certificates, port):
    address, logged = (secured.host, getattr(secured, port)), len(secured.logs())
    context = Tls(certificates["ca"], certificates["forged"]).context()
    with (
        socket.create_connection(address, 15) as plain,
        context.wrap_socket(plain, server_hostname=secured.host) as forged,
        pytest.raises(ssl.SSLError, match="ALERT_UNKNOWN_CA"),
    ):
        forged.recv(1)
    with socket.create_connection(address, 15) as plain, suppress(ConnectionResetError):
        plain.sendall(b"GET / HTTP/1.1\r\n\r\n")
        assert plain.recv(1) == b""
    for cause in ("CERTIFICATE_VERIFY_FAILED", "HTTP_REQUEST"):
        assert f"a TLS handshake failed: [SSL: {cause}]" in secured.logs()[logged:]


@pytest.mark.parametrize("protocol", [Mqtt, Stomp])
def test_a_certificate_stands_in_only_for_its_own_users_password(secured, certificates, protocol):
    tls = Tls(certificates["ca"], certificates["alice"])
    assert attempt(secured, protocol, Login("alice", "", tls=tls), "publish", HELLO)
    with pytest.raises(Denied):
        protocol(secured, Login("guest", "", tls=tls))


def test_required_certificates_are_required_on_every_listener(make_broker, certificates):
    broker = make_broker(**tls_settings(certificates, "required"))
    for protocol in OVER_TLS:
        protocol(broker, Login(tls=Tls(certificates["ca"], certificates["nobody"]))).close()
        with pytest.raises(Denied):
            protocol(broker, Login(tls=Tls(certificates["ca"])))

    cli, both = Cli(broker), certificates["nobody"]
    cli.environ["KEEPWHILE_URL"] = f"https://{broker.host}:{broker.https_port}"
    cli.environ["KEEPWHILE_CA_FILE"] = certificates["ca"]
    assert "set --client-cert" in cli.fails(3, "users")
    assert "guest" in cli("users --client-cert", both)
    assert "guest" in cli("users --client-cert", both, "--client-key", both)
    assert "cannot use" in cli.fails(
        2, "users --client-cert", both, "--client-key", certificates["alice"]
    )


def test_passwords_reach_no_log_no_status_and_no_file(secured):
    wrong = "wrong-horse-battery"
    with ExitStack() as stack:
        for protocol in PUBLISHERS:
            stack.enter_context(protocol(secured, Login("alice", PASSWORD)))
            with pytest.raises(Denied):
                protocol(secured, Login("alice", wrong))
        for port in (secured.stomp_port, secured.http_port, secured.amqp_port, secured.mqtt_port):
            with socket.create_connection((secured.host, port), 15) as confused:
                confused.sendall(f"CONNECT\npasscode {PASSWORD}\r\n\r\n\0".encode())
                confused.recv(1)
        pages = ["overview", "nodes", "connections", "channels", "users", "permissions", "whoami"]
        answers = [secured.http("GET", f"/api/{page}") for page in pages]
        answers.append(secured.http("GET", "/metrics"))
    assert {answer.status for answer in answers} == {200}
    status = [sys.executable, "-m", "keepwhile", "status", "--json", "--data-dir", secured.data_dir]
    shown = b"".join(answer.body for answer in answers) + subprocess.check_output(status)
    shown += secured.logs().encode()
    assert b"login refused for user 'alice'" in shown
    stored = b"".join(path.read_bytes() for path in secured.data_dir.rglob("*") if path.is_file())
    assert b"alice" in stored
    for password in (PASSWORD, wrong):
        for form in (password.encode(), base64.b64encode(f"alice:{password}".encode())):
            assert form not in shown + stored
    users = secured.http("GET", "/api/definitions").json["users"]
    assert not any(user["password_hash"].encode() in shown for user in users)


def test_files_and_private_sockets_are_for_their_owner_only(secured):
    folders = [secured.data_dir, Path(runtime_dir(secured.settings))]
    paths = [path for folder in folders for path in (folder, *folder.rglob("*"))]
    assert any(path.is_socket() for path in paths)
    modes = {path: stat.S_IMODE(path.stat().st_mode) for path in paths}
    assert {path: oct(mode) for path, mode in modes.items() if mode & 0o077} == {}


# One client against the others.


def test_a_storm_of_wrong_passwords_stalls_nobody_else(secured):
    broker = secured
    newcomer = add_user(broker, "newcomer")
    with ExitStack() as stack:
        regular = stack.enter_context(Stomp(broker, Login()))
        regular.subscribe("a.b")
        storm = [stack.enter_context(Bare(broker)) for _ in range(300)]
        for number, client in enumerate(storm):
            client.write(connect_frame(passcode=f"guess-{number}"))
        assert storm[0].error().headers["x-code"] == "login_failed"

        regular.publish(HELLO)
        assert regular.receive().body == b"hello"
        Stomp(broker, Login()).close()
        Stomp(broker, newcomer).close()
        answered, _, _ = select.select([client.socket for client in storm], [], [], 0)
        assert len(answered) < len(storm) / 2


def resident_bytes(broker):
    return sum(psutil.Process(pid).memory_info().rss for pid in broker.processes().values())


def assert_others_are_served(broker):
    with Amqp091(broker, Login()) as other:
        other.subscribe("other")
        other.publish(Letter(b"still here", "other"))
        assert other.receive().body == b"still here"


def test_consumers_that_never_read_leave_memory_bounded(make_broker):
    broker = make_broker(cache_bytes=8 * MIB)
    subscribe = frame("SUBSCRIBE", {"id": 0, "destination": "/topic/flood"})
    with ExitStack() as stack:
        stack.enter_context(Bare(broker, "/")).write(subscribe)
        url = f"ws://{broker.host}:{broker.http_port}/ws"
        browser = websocket.create_connection(url)
        stack.callback(browser.shutdown)
        browser.send_binary(connect_frame() + subscribe)
        # pika and paho read only when they are told to.
        amqp, mqtt = Amqp091(broker, Login()), Mqtt(broker, Login())
        amqp.subscribe("flood")
        mqtt.subscribe("flood")
        mqtt.client.loop_stop()
        eventually(lambda: len(broker.http("GET", "/api/consumers").json) == 4)
        before = resident_bytes(broker)

        publisher = stack.enter_context(Bare(broker, "/"))
        send = frame("SEND", {"destination": "/topic/flood"}, b"x" * (MIB // 4))
        for _ in range(4 * 120):
            publisher.write(send)
        publisher.write(frame("DISCONNECT", {"receipt": "done"}))
        assert publisher.read().command == "RECEIPT"
        assert_others_are_served(broker)
        assert resident_bytes(broker) - before < 100 * MIB
        broker.kill()


@pytest.mark.parametrize("transport", ["tcp", "websocket"])
def test_a_publisher_that_never_stops_is_no_longer_read(broker, vhost, transport):
    """Its queue takes no more, so all that the broker read from it would be in memory."""
    put(broker, f"queues/{vhost}/full", {"arguments": {"x-backlog-quota-bytes": 1}})
    with Bare(broker, vhost) as first:
        first.write(frame("SEND", {"destination": "full", "receipt": "r"}, b"over the quota"))
        assert first.read().command == "RECEIPT"
    assert broker.http("POST", "/api/jobs/backlog_quota/run").status == 200
    wire = frame("SEND", {"destination": "full", "persistent": "true"}, b"x" * (MIB // 4))
    with ExitStack() as stack:
        if transport == "tcp":
            link = stack.enter_context(Bare(broker, vhost)).socket
        else:
            browser = websocket.create_connection(f"ws://{broker.host}:{broker.http_port}/ws")
            browser.send_binary(connect_frame(vhost))
            link = stack.enter_context(closing(browser.sock))
            wire = websocket.ABNF.create_frame(wire, websocket.ABNF.OPCODE_BINARY).format()
        link.settimeout(0.5)
        sent = 0
        with suppress(TimeoutError):
            while sent < 256 * MIB:
                link.sendall(wire)
                sent += len(wire)
        assert sent < 64 * MIB
        assert_others_are_served(broker)
