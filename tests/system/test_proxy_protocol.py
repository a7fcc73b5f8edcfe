"""A trusted load balancer names its clients in PROXY headers, and nobody else can."""

import base64
import socket
import ssl
import struct
import subprocess
import sys
from contextlib import closing, suppress

import pytest
import trustme

from keepwhile.actors.host.settings import StartupError
from keepwhile.actors.host.settings_file import load_settings
from keepwhile.testing import Broker
from tests.harness.stomp import connect_frame
from tests.harness.support import eventually

BALANCER = "127.0.0.2"
V1 = b"PROXY TCP4 192.0.2.7 192.0.2.1 4321 61613\r\n"
V2_SIGNATURE = b"\r\n\r\n\0\r\nQUIT\n"
V2_ADDRESSES = socket.inet_pton(socket.AF_INET6, "2001:db8::7") * 2 + struct.pack("!HH", 4321, 1)
V2 = V2_SIGNATURE + b"\x21\x21" + struct.pack("!H", len(V2_ADDRESSES)) + V2_ADDRESSES
LOGIN = b"CONNECT\naccept-version:1.2\nhost:/\nlogin:far\npasscode:secret\n\n\0"
AUTHORITY = trustme.CA()


@pytest.fixture(scope="module")
def behind(tmp_path_factory):
    certificate = tmp_path_factory.mktemp("tls") / "broker.pem"
    AUTHORITY.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(certificate)
    listeners = ["stomp", "stomps", "http"]
    tls = {"stomps_port": "free", "tls_cert_file": str(certificate)}
    with Broker(proxy_addresses=["127.0.0.2/31"], proxy_listeners=listeners, **tls) as broker:
        broker.http("PUT", "/api/users/far", {"password": "secret"})
        rights = dict.fromkeys(("configure", "write", "read"), ".*")
        broker.http("PUT", "/api/permissions/%2F/far", rights)
        yield broker


def dial(port, source=BALANCER):
    return socket.create_connection(("127.0.0.1", port), 20, (source, 0))


def answer_to(port, data, source=BALANCER):
    with dial(port, source) as connection, suppress(ConnectionResetError):
        connection.sendall(data)
        return connection.recv(4096)
    return b""


def peers(broker):
    rows = broker.http("GET", "/api/connections").json
    return [(row["peer_host"], row["peer_port"]) for row in rows]


@pytest.mark.parametrize(("header", "host"), [(V1, "192.0.2.7"), (V2, "2001:db8::7")])
@pytest.mark.parametrize("tls", [False, True])
def test_the_client_is_known_by_its_own_address(behind, header, host, tls):
    connection = dial(behind.settings.stomps_port if tls else behind.stomp_port)
    connection.sendall(header[:11])
    connection.sendall(header[11:] + (b"" if tls else LOGIN))
    if tls:
        AUTHORITY.configure_trust(context := ssl.create_default_context())
        connection = context.wrap_socket(connection, server_hostname="127.0.0.1")
        connection.sendall(LOGIN)
    with closing(connection):
        assert connection.recv(4096).startswith(b"CONNECTED")
        assert (host, 4321) in peers(behind)


@pytest.mark.parametrize("header", [V1, b"PROXY UNKNOWN\r\n", V2_SIGNATURE + b"\x20\0\0\0"])
def test_a_client_behind_a_local_balancer_is_not_on_loopback(behind, header):
    assert b"CONNECTED" not in answer_to(behind.stomp_port, header + connect_frame())
    guest = base64.b64encode(b"guest:guest")
    request = b"GET /api/whoami HTTP/1.1\r\nHost: localhost\r\nAuthorization: Basic %s\r\n\r\n"
    assert answer_to(behind.http_port, header + request % guest).startswith(b"HTTP/1.1 401")
    assert answer_to(behind.stomp_port, header + LOGIN).startswith(b"CONNECTED")


def test_others_connect_as_usual_and_cannot_send_a_header(behind):
    assert answer_to(behind.stomp_port, LOGIN, "127.0.0.1").startswith(b"CONNECTED")
    assert b"CONNECTED" not in answer_to(behind.stomp_port, V1 + LOGIN, "127.0.0.1")
    assert b"Keepwhile" in answer_to(behind.amqp_port, b"AMQP\0\0\x09\x01")


@pytest.mark.parametrize(
    "data",
    [LOGIN, b"PROXY " + b"x" * 200, V1.replace(b"192.0.2.7", b"\xff"), V2[:14] + b"\0\1x"],
    ids=["none", "endless", "no address", "short"],
)
def test_a_balancer_without_a_valid_header_is_dropped_with_the_cause(behind, data):
    before = behind.logs().count(cause := f"the proxy at {BALANCER} sent no valid PROXY header")
    assert answer_to(behind.stomp_port, data) == b""
    eventually(lambda: behind.logs().count(cause) > before)


def test_the_owners_command_line_needs_no_header(make_broker):
    broker = make_broker(proxy_addresses=[BALANCER])
    command = [sys.executable, "-m", "keepwhile", "vhosts", "create", "v", "--data-dir"]
    assert subprocess.call([*command, broker.data_dir]) == 0
    assert "audit: user '(owner)'" in broker.logs()


@pytest.mark.parametrize(
    ("setting", "value"), [("proxy_addresses", "lb.example"), ("proxy_listeners", "amqp,ftp")]
)
def test_a_wrong_setting_is_named(setting, value):
    with pytest.raises(StartupError, match=f"{setting}.*'{value.rpartition(',')[2]}'"):
        load_settings(None, {setting: value}, {})
