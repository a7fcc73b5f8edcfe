"""`keepwhile reload`, SIGHUP and `keepwhile restart`, while clients stay connected."""

import json
import os
import pty
import re
import shutil
import signal
import socket
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import pika
import pytest
import trustme

import keepwhile
from keepwhile.actors.host.runtime import running_processes
from keepwhile.actors.link.frames import LINK_VERSION, links_work
from keepwhile.client import Client
from tests.harness.launching import Shell, assert_round_trips, gone, receive, send
from tests.harness.support import eventually
from tests.system.cluster.traffic import Traffic

long = pytest.mark.long


@pytest.fixture
def shell(tmp_path):
    with closing(Shell(tmp_path)) as shell:
        yield shell


def succeeds(answer):
    assert (answer.returncode, answer.stderr) == (0, "")
    return answer.stdout.strip()


def fails(answer):
    assert (answer.returncode, answer.stdout) == (1, "")
    (line,) = answer.stderr.splitlines()
    return line


def issue_certificate(file):
    """Returns a client's context that trusts this certificate alone."""
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(file)
    authority.configure_trust(context)
    return context


def shake_hands(context, port):
    with socket.create_connection(("127.0.0.1", port), 30) as plain:
        context.wrap_socket(plain, server_hostname="127.0.0.1").close()


def takes(place, size):
    with Client(place.zmq_url) as client:
        queue = client.declare_queue("sized").name
        body = {"routing_key": queue, "payload": "x" * size, "payload_encoding": "string"}
    answer = place.http("POST", "/api/exchanges/%2F/amq.default/publish", body | {"properties": {}})
    assert answer.status in (200, 413), answer
    return answer.status == 200


def test_reload_takes_up_certificates_and_settings_or_nothing(shell):
    port, shell.environ["KEEPWHILE_MQTT_PORT"] = shell.place.mqtt_port, "0"
    pem, config = shell.folder / "broker.pem", shell.folder / "keepwhile.toml"
    first = issue_certificate(pem)
    config.write_text(base := f'amqps_port = {port}\ntls_cert_file = "broker.pem"\n')
    up = shell.up("--config", config)
    pids = shell.ready()
    with shell.connect() as connection:
        shake_hands(first, port)
        pem.write_text("half a certificate")
        config.write_text(base + 'message_bytes_max = 100\nlog_format = "json"\n')
        assert "tls_cert_file" in fails(shell.run("reload"))
        shake_hands(first, port)
        assert takes(shell.place, 101)

        second = issue_certificate(pem)
        config.write_text(base + "message_bytes_max = 100\ncluster_name = 'other'\n")
        assert succeeds(shell.run("reload")) == (
            "reloaded; changed message_bytes_max; a restart is needed for cluster_name"
        )
        shake_hands(second, port)
        assert not takes(shell.place, 101)

        config.write_text(base + "message_byte_max = 200\n")
        up.send_signal(signal.SIGHUP)
        eventually(lambda: re.search("not reloaded: .*toml:3: unknown setting", shell.log()), 60)
        assert not takes(shell.place, 101)
        assert receive(connection, queue := send(connection)) == queue
    assert shell.ready() == pids

    # A replacement has what was reloaded, and neither what waits nor what was refused.
    os.kill(pids["gateway-0"], signal.SIGKILL)
    eventually(lambda: shell.ready().get("gateway-0") not in (None, pids["gateway-0"]), 60)
    assert not takes(shell.place, 101)
    assert shell.place.http("GET", "/api/cluster-name").json["name"] == "keepwhile"
    assert '"level"' not in shell.log()


@long
def test_processes_without_up_read_their_own_file_again(shell):
    config = shell.folder / "keepwhile.toml"
    config.write_text("")
    shell.environ["KEEPWHILE_CONFIG"] = str(config)
    store, _ = (shell.start("keepwhile", role) for role in ("store", "gateway"))
    eventually(lambda: len(shell.ready()) == 2, 60)
    assert "keepwhile up" in fails(shell.run("restart"))

    config.write_text('disk_free_min_bytes = "1000TiB"\nlog_format = "json"')
    store.send_signal(signal.SIGHUP)
    eventually(lambda: "low on disk space" in shell.log(), 60)
    alarm = next(line for line in shell.log().splitlines() if "low on disk space" in line)
    assert json.loads(alarm)["process"] == "store-0"

    config.write_text("connections_max = 1")
    assert "connections_max" in succeeds(shell.run("reload"))
    eventually(lambda: "alarms: cleared" in shell.log(), 60)
    with shell.connect(), pytest.raises(pika.exceptions.AMQPConnectionError):
        shell.connect()


@long
@pytest.mark.skipif(not shutil.which("setsid"), reason="needs setsid")
def test_up_tells_systemd_and_stops_only_for_the_hangup_of_its_terminal(shell):
    ours, theirs = pty.openpty()
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        shell.environ["NOTIFY_SOCKET"] = str(shell.place.data_dir.with_name("notify"))
        systemd.bind(shell.environ["NOTIFY_SOCKET"])
        systemd.settimeout(60)
        # Under nohup the broker would inherit that a hangup is to be ignored.
        on_terminal = ("env", "--default-signal=HUP", "setsid", "--ctty")
        up = shell.start(*on_terminal, "keepwhile", "up", stdin=theirs)
        os.close(theirs)
        assert systemd.recv(100) == b"READY=1"
        up.send_signal(signal.SIGHUP)
        assert re.fullmatch(rb"RELOADING=1\nMONOTONIC_USEC=\d+", systemd.recv(100))
        assert systemd.recv(100) == b"READY=1"
    assert_round_trips(shell.connect)
    os.close(ours)
    assert up.wait(60) == 0
    assert not shell.ready()


def test_links_work_between_neighbouring_versions_from_the_second_on():
    pairs = [(one, other) for one in range(5) for other in range(5) if links_work(one, other)]
    assert pairs == [(2, 2), (2, 3), (3, 2), (3, 3), (3, 4), (4, 3), (4, 4)]


def install_copy(shell):
    """Has the shell run a copy of the package. Returns what turns that into another release."""
    package = shell.folder / "installed" / "keepwhile"
    shutil.copytree(Path(keepwhile.__file__).parent, package)
    earlier = str(Path(keepwhile.__file__).parents[1])  # A compiled build's library is there.
    shell.environ["PYTHONPATH"] = f"{package.parent}{os.pathsep}{earlier}"

    def release(version, link_version):
        (package / "__init__.py").write_text(f'__version__ = "{version}"\n')
        frames = package / "actors/link/frames.py"
        line = f"LINK_VERSION = {link_version}  # {version}"
        frames.write_text(re.sub(r"(?m)^LINK_VERSION = .*", line, frames.read_text()))

    return release


@contextmanager
def newcomers(place):
    """Clients that keep connecting, without a pause. One failure fails the test."""
    stopping = threading.Event()

    def connect():
        count = 0
        while not stopping.is_set():
            with socket.create_connection(("127.0.0.1", place.amqp_port), 60) as client:
                client.sendall(b"AMQP\0\0\x09\x01")
                assert client.recv(1) == b"\x01"
            assert place.http("GET", "/", auth=False).status == 200
            count += 1
        return count

    with ThreadPoolExecutor(2) as threads:
        running = [threads.submit(connect) for _ in range(2)]
        try:
            yield
        finally:
            stopping.set()
        assert all(each.result() for each in running)


def draining(shell):
    return [each.pid for each in running_processes(shell.place.settings) if each.draining]


@long
def test_an_upgrade_under_load_disconnects_nobody_and_keeps_transient_messages(shell):
    release, config = install_copy(shell), shell.folder / "keepwhile.toml"
    config.write_text("")
    up = shell.up("--config", config)
    before = shell.ready()
    with shell.connect() as connection, Client(shell.place.zmq_url) as client:
        channel = connection.channel()
        channel.confirm_delivery()
        own = channel.queue_declare("", exclusive=True).method.queue
        for body in (b"held", b"waiting"):
            channel.basic_publish("", own, body)
        held = channel.basic_get(own)[0]
        assert "guest" in succeeds(shell.run("users", "list"))
        queues = [client.declare_queue(f"q{n}", durable=bool(n)).name for n in range(2)]

        with Traffic(shell.place, queues, persistent=False) as traffic, newcomers(shell.place):
            release("7.0.0", LINK_VERSION + 1)
            config.write_text("cluster_name = 'upgraded'")
            assert "version 7.0.0" in succeeds(shell.run("restart"))
            traffic.await_progress()

        after = shell.ready()
        assert draining(shell) == [before["gateway-0"]]
        assert gone(before["store-0"], before["scheduler-0"])
        assert shell.status()["gateway-0"]["draining"]
        assert "guest" in succeeds(shell.run("users", "list"))
        assert shell.place.http("GET", "/api/cluster-name").json["name"] == "upgraded"
        with Client(shell.place.zmq_url) as new:
            new.publish("q0", b"from the new gateway")
        assert channel.basic_get("q0", auto_ack=True)[2] == b"from the new gateway"
        channel.basic_ack(held.delivery_tag)
        assert channel.basic_get(own, auto_ack=True)[2] == b"waiting"
        assert channel.basic_get(own)[0] is None

    eventually(lambda: gone(before["gateway-0"]), 60)
    del after["gateway-0"]
    assert succeeds(shell.run("scale", "--gateways", 1)) == "1 gateway running"
    assert shell.ready() == after

    release("10.0.0", LINK_VERSION + 3)
    assert "7.0.0 and 10.0.0 cannot work together" in fails(shell.run("restart"))
    release('"broken', LINK_VERSION)
    shell.environ["PYTHONPATH"] = str(Path(keepwhile.__file__).parents[1])  # For the command.
    assert "does not start: SyntaxError" in fails(shell.run("restart"))
    assert shell.ready() == after
    up.terminate()
    assert up.wait(60) == 0
    assert not re.search("WARNING|ERROR", shell.log())


@long
def test_a_restart_that_cannot_work_changes_nothing_and_a_deadline_ends_old_gateways(shell):
    config = shell.folder / "keepwhile.toml"
    config.write_text("")
    port, shell.environ["KEEPWHILE_MQTT_PORT"] = shell.place.mqtt_port, "0"
    shell.up("--config", config)
    before = shell.ready()
    connection = shell.connect()
    config.write_text(f"amqps_port = {port}\ntls_cert_file = 'absent.pem'")
    assert "absent.pem" in fails(shell.run("restart"))
    config.write_text("storage = 'postgresql://127.0.0.1:1/unused'")
    assert "cannot change storage" in fails(shell.run("restart"))
    assert shell.ready() == before

    trusting = issue_certificate(shell.folder / "broker.pem")
    config.write_text(f"amqps_port = {port}\ntls_cert_file = 'broker.pem'\ngateways = 2")
    succeeds(shell.run("restart", "--deadline", 0.5))
    shake_hands(trusting, port)
    with pytest.raises(pika.exceptions.ConnectionClosedByBroker, match="shutting down"):
        connection.sleep(60)
    eventually(lambda: gone(before["gateway-0"]), 60)
    assert shell.ready().keys() == {"store-0", "scheduler-0", "gateway-1", "gateway-2"}
    assert_round_trips(shell.connect, times=3)
