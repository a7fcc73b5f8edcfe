"""CURVE: on the public port against libzmq's client, and on libzmq's own sockets."""

import socket
import stat
import subprocess
import sys

import pytest
import zmq

from keepwhile.actors.host.settings import Settings, StartupError
from keepwhile.actors.link import curve
from keepwhile.client import Client, Code, ConnectionLost, KeyPair, Refused
from keepwhile.gateway.core.output import Output
from keepwhile.gateway.zeromq import wire
from keepwhile.gateway.zeromq.curve import Curve
from keepwhile.gateway.zeromq.listener import keep_on_loopback
from keepwhile.testing import Broker
from tests.harness.support import eventually
from tests.harness.zeromq import PATIENCE_SECONDS, Dealer


def new_keys():
    return KeyPair(*(key.decode() for key in zmq.curve_keypair()))


FRIEND, STRANGER, SERVER = new_keys(), new_keys(), new_keys()
SERVER_KEYS = curve.ServerKeys(SERVER, frozenset({FRIEND.public}))


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    path = tmp_path_factory.mktemp("keys") / "broker.key"
    public = curve.create_key_file(path)
    with Broker(curve_key_file=str(path), curve_allowed_keys=[FRIEND.public]) as broker:
        yield broker, public


def test_an_allowed_key_gets_in(secured, connect):
    broker, server_key = secured
    client = connect(broker, key=FRIEND, server_key=server_key)
    queue = client.declare_queue().name
    bodies = [b"", b"short", bytes(range(256)) * 8000]
    assert client.publish_batch(queue, bodies)
    consumer = client.consume(queue)
    assert [consumer.receive(15).body for _ in bodies] == bodies


def test_a_key_that_is_not_on_the_list_is_refused(secured):
    broker, server_key = secured
    with pytest.raises(Refused, match="does not allow this CURVE key") as refusal:
        Client(broker.zmq_url, key=STRANGER, server_key=server_key)
    assert refusal.value.code is Code.LOGIN_FAILED
    eventually(lambda: f"{STRANGER.public} is not allowed" in broker.logs())


def test_an_allowed_public_key_without_its_secret_is_refused(secured):
    broker, server_key = secured
    with pytest.raises(ConnectionLost):
        Client(broker.zmq_url, key=KeyPair(FRIEND.public, STRANGER.secret), server_key=server_key)
    eventually(lambda: "did not prove that it holds its CURVE key" in broker.logs())


@pytest.mark.parametrize("options", [{}, {"key": FRIEND, "server_key": STRANGER.public}])
def test_no_key_or_the_wrong_server_key_fails_clearly(secured, options):
    with pytest.raises(ConnectionLost, match="CURVE"):
        Client(secured[0].zmq_url, **options)


@pytest.mark.parametrize(("altered", "cause"), [(False, "replayed"), (True, "altered")])
def test_a_replayed_or_altered_frame_is_refused(altered, cause):
    keys = {
        "curve_secretkey": FRIEND.secret.encode(),
        "curve_publickey": FRIEND.public.encode(),
        "curve_serverkey": SERVER.public.encode(),
    }
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        Dealer(f"tcp://127.0.0.1:{server.getsockname()[1]}", **keys) as dealer,
        server.accept()[0] as peer,
    ):
        peer.settimeout(PATIENCE_SECONDS)
        dealer.socket.send(b"secret words")
        output = Output()
        stream, data, message = wire.Stream(Curve(SERVER_KEYS), output, 1000), b"", None
        stream.greet()
        while message is None:
            peer.sendall(output.take())
            data += peer.recv(1)
            sealed = data
            message, end = stream.read(data, 0)
            data = data[end:]
        assert message == b"secret words" and b"secret" not in sealed
        if altered:
            sealed = sealed[:10] + b"\x01" + sealed[11:]  # A later nonce.
        with pytest.raises(Refused, match=cause):
            stream.read(sealed, 0)


def test_a_secured_libzmq_socket_admits_only_allowed_keys():
    with zmq.Context() as context, context.socket(zmq.ROUTER) as router:
        router.rcvtimeo = PATIENCE_SECONDS * 1000
        authenticator = curve.secure_server(router, SERVER_KEYS)
        port = router.bind_to_random_port("tcp://127.0.0.1")
        for keys, event in (
            (STRANGER, zmq.EVENT_HANDSHAKE_FAILED_AUTH),
            (FRIEND, zmq.EVENT_HANDSHAKE_SUCCEEDED),
        ):
            with context.socket(zmq.DEALER) as dealer, dealer.get_monitor_socket(event) as monitor:
                curve.secure_client(dealer, keys, SERVER.public)
                dealer.connect(f"tcp://127.0.0.1:{port}")
                dealer.send(keys.public.encode())
                assert monitor.poll(PATIENCE_SECONDS * 1000)
                if keys is FRIEND:
                    assert router.recv_multipart()[1] == FRIEND.public.encode()
                dealer.disable_monitor()
                dealer.linger = 0
        authenticator.stop()


@pytest.mark.parametrize(
    ("text", "allowed", "cause"),
    [
        (None, [FRIEND.public], "No such file"),
        ("", [FRIEND.public], "expected one line"),
        ("secret short", [FRIEND.public], "40 characters"),
        (f"secret {SERVER.secret}", [], "lets nobody in"),
        (f"secret {SERVER.secret}", [FRIEND.public, "~" * 40], "key 2 of"),
    ],
    ids=range(5),
)
def test_half_a_configuration_stops_the_start(tmp_path, text, allowed, cause):
    path = tmp_path / "key"
    if text is not None:
        path.write_text(text)
    with pytest.raises(StartupError, match=cause):
        curve.server_keys(Settings(curve_key_file=str(path), curve_allowed_keys=tuple(allowed)))


def test_an_allow_list_without_a_key_stops_the_start():
    with pytest.raises(StartupError, match="curve_key_file is not"):
        curve.server_keys(Settings(curve_allowed_keys=(FRIEND.public,)))


def test_without_curve_the_port_stays_on_loopback(tmp_path, caplog):
    wide = socket.socket()  # Bound only: it never listens.
    wide.bind(("0.0.0.0", 0))
    port = wide.getsockname()[1]
    settings = Settings(data_dir=str(tmp_path), host="0.0.0.0", zmq_port=port)
    kept = keep_on_loopback(settings, wide)
    assert kept.getsockname() == ("127.0.0.1", port)
    # This process holds the port's lock until it ends, so no other test may be given the port.
    kept.detach()
    assert wide.fileno() == -1
    assert "needs curve_key_file" in caplog.text


def test_keygen_makes_a_private_file_and_never_replaces_it(tmp_path):
    path = tmp_path / "client.key"
    command = [sys.executable, "-m", "keepwhile", "keygen", str(path)]
    first, second = (subprocess.check_output(command, text=True).strip() for _ in range(2))
    keys = curve.read_key_file(path)
    assert first == second == keys.public
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert keys.secret not in repr(keys)
