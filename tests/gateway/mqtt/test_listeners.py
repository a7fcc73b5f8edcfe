"""Listeners for MQTT alone."""

import http.client
import socket
import ssl
from contextlib import ExitStack, closing

import pytest
import trustme
from paho.mqtt import publish

from keepwhile.actors.host.settings import StartupError
from keepwhile.actors.host.settings_file import load_settings


def test_each_listener_speaks_mqtt_and_none_the_admin_api(make_broker, clients_of, tmp_path):
    authority, pem = trustme.CA(), tmp_path / "server.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    with ExitStack() as stack:
        ports = {}
        for scheme in ("mqtt", "mqtts", "ws", "wss"):
            holder = stack.enter_context(socket.socket())
            # While it is bound, no other socket is given this port by chance.
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind(("127.0.0.1", 0))
            ports[scheme] = holder.getsockname()[1]
        urls = [
            f"{scheme}://127.0.0.1:{port}"
            + (f"?certfile={pem}" if scheme in ("mqtts", "wss") else "")
            for scheme, port in ports.items()
        ]
        broker = make_broker(mqtt_listeners=urls)
    subscriber = clients_of(broker)()
    subscriber.subscribe("t")
    for scheme, port in ports.items():
        tls = None
        if scheme in ("mqtts", "wss"):
            authority.configure_trust(tls := ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
        transport = "websockets" if scheme.startswith("ws") else "tcp"
        publish.single(
            "t", scheme, 1, hostname="127.0.0.1", port=port, tls=tls, transport=transport
        )
        assert subscriber.receive().payload == scheme.encode()
    with closing(http.client.HTTPConnection("127.0.0.1", ports["ws"], timeout=15)) as web:
        web.request("GET", "/api/overview")
        assert b"only WebSocket" in web.getresponse().read()


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("tcp://0.0.0.0:1", "write mqtt, mqtts, ws or wss"),
        ("mqtt://0.0.0.0:1?certfile=a", "only mqtts and wss"),
        ("mqtts://0.0.0.0:1?cert=a", "'cert' is none of"),
        ("mqtt://0.0.0.0:1883", "mqtt_port and mqtt_listeners"),
    ],
)
def test_a_bad_listener_is_named(url, cause):
    with pytest.raises(StartupError, match=cause):
        load_settings(None, {"mqtt_listeners": [url]}, {})
