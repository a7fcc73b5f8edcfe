"""STOMP and MQTT over WebSocket."""

import asyncio
import http.client
import queue
from contextlib import closing
from unittest.mock import Mock

import paho.mqtt.client as mqtt
import pytest
import stomp
import websocket
from hypothesis import given
from hypothesis import strategies as st
from websocket import ABNF

from keepwhile.gateway.http.websocket import WebSocket
from tests.harness.stomp import PATIENCE_SECONDS, Client, connect_frame, frame
from tests.harness.support import unique


def dial(broker, path="/ws", **options):
    url = f"ws://{broker.host}:{broker.http_port}{path}"
    return closing(websocket.create_connection(url, PATIENCE_SECONDS, **options))


def masked(opcode, payload, last=True):
    return ABNF(int(last), opcode=opcode, data=payload).format()


@pytest.mark.parametrize("path", ["/ws", "/stomp"])
def test_stomp_py(broker, vhost, connect, path):
    address = [(broker.host, broker.http_port)]
    with Client(stomp.WSConnection(address, ws_path=path), vhost) as client:
        client.subscribe("/queue/in")
        client.send("/queue/out", "grüße")
        other = connect()
        other.subscribe("/queue/out")
        other.send("/queue/in", "x" * 70_000)
        assert other.get().body == "grüße".encode()
        assert client.get().body == "x" * 70_000


@pytest.mark.parametrize(("path", "version"), [("/ws", mqtt.MQTTv311), ("/mqtt", mqtt.MQTTv5)])
def test_paho(broker, path, version):
    topic, payload, inbox = unique("topic"), bytes(range(256)) * 1200, queue.Queue()
    client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2, protocol=version, transport="websockets")
    client.ws_set_options(path)
    client.on_connect = lambda *_: client.subscribe(topic, 1)
    client.on_subscribe = lambda *_: client.publish(topic, payload, 1)
    client.on_message = lambda _client, _data, message: inbox.put(message.payload)
    client.connect(broker.host, broker.http_port)
    client.loop_start()
    try:
        assert inbox.get(timeout=PATIENCE_SECONDS) == payload
    finally:
        client.disconnect()
        client.loop_stop()


def test_each_frame_is_a_message_and_text_where_it_can_be(broker, vhost):
    offer = {"header": ["Sec-WebSocket-Extensions: permessage-deflate"]}
    with dial(broker, subprotocols=["v10.stomp", "v12.stomp"], **offer) as client:
        assert client.getsubprotocol() == "v12.stomp"
        assert "sec-websocket-extensions" not in client.getheaders()
        bodies = ["ü".encode(), b"\xff", b"plain"]
        sends = [frame("SEND", {"destination": "q"}, body) for body in bodies]
        subscribe = frame("SUBSCRIBE", {"id": 0, "destination": "q"})
        client.send_binary(b"".join([connect_frame(vhost), *sends, subscribe]))
        assert client.recv().startswith("CONNECTED")
        for body, kind in zip(bodies, [ABNF.OPCODE_TEXT, ABNF.OPCODE_BINARY, 1], strict=True):
            opcode, data = client.recv_data()
            assert (opcode, data.partition(b"\n\n")[2]) == (kind, body + b"\0")
        client.ping(b"there?")
        assert client.recv_data(control_frame=True) == (ABNF.OPCODE_PONG, b"there?")
        client.send(frame("NONSENSE"))
        assert client.recv().startswith("ERROR")
        assert client.recv_data()[0] == ABNF.OPCODE_CLOSE


def test_a_huge_frame_before_login_is_refused_without_waiting_for_it(broker):
    with dial(broker) as client:
        client.sock.sendall(b"\x82\xff" + (1 << 40).to_bytes(8) + bytes(4) + b"x" * 200_000)
        assert "headers exceed" in client.recv()


def test_only_our_own_and_listed_origins_may_connect(strict_broker):
    broker = strict_broker
    own = f"http://{broker.host}:{broker.http_port}"
    for options in ({"suppress_origin": True}, {"origin": own}, {"origin": "https://app.example"}):
        with dial(broker, **options) as client:
            assert client.connected
    for origin in ("https://app.example.org", "null", f"http://{broker.host}:1", "http://["):
        with pytest.raises(websocket.WebSocketBadStatusException, match="403"):
            dial(broker, origin=origin)


def test_a_client_behind_a_proxy_is_not_on_loopback(broker):
    with dial(broker, header=["X-Forwarded-For: 192.0.2.1"]) as client:
        client.send(connect_frame())
        assert "only connect from loopback" in client.recv()


def test_a_page_whose_name_was_pointed_here_is_not_on_loopback(broker):
    for login in (connect_frame(), frame("CONNECT", {"accept-version": "1.2"})):
        with dial(broker, host="rebound.example", origin="http://rebound.example") as client:
            client.send(login)
            assert "x-code:login_failed" in client.recv()


def test_a_wrong_subprotocol_or_a_plain_request_is_refused(broker):
    with pytest.raises(websocket.WebSocketBadStatusException, match="400"):
        dial(broker, "/stomp", subprotocols=["mqtt"])
    assert broker.http("GET", "/ws", auth=False).status == 400


def handshake(broker, *lines):
    """The status and headers of the answer, on a connection that has served a request before."""
    with closing(http.client.HTTPConnection(broker.host, broker.http_port, PATIENCE_SECONDS)) as c:
        c.request("GET", "/health/live")
        c.getresponse().read()
        c.putrequest("GET", "/ws")
        for line in ("Connection: keep-alive", "Connection: Upgrade", "Upgrade: WebSocket", *lines):
            c.putheader(*line.split(": "))
        c.endheaders()
        response = c.getresponse()
        return response.status, response.headers


KEY, VERSION = "Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==", "Sec-WebSocket-Version: 13"


def test_subprotocols_may_come_on_two_header_lines(broker):
    offers = ("Sec-WebSocket-Protocol: chat, other", "Sec-WebSocket-Protocol: v11.stomp")
    status, headers = handshake(broker, KEY, VERSION, *offers)
    assert (status, headers["Sec-WebSocket-Protocol"]) == (101, "v11.stomp")
    assert headers["Sec-WebSocket-Accept"] == "s3pPLMBiTxaQ9kYGzzhZRbK+xOo="  # From RFC 6455.


@pytest.mark.parametrize("version", ["8", "14", "x"])
def test_a_wrong_version_is_told_the_right_one(broker, version):
    status, headers = handshake(broker, KEY, f"Sec-WebSocket-Version: {version}")
    assert (status, headers["Sec-WebSocket-Version"]) == (426, "13")


@pytest.mark.parametrize(
    "lines",
    [[KEY], [VERSION], [VERSION, KEY, KEY], [VERSION, KEY[:-4]], [VERSION, KEY, "Connection: ü"]],
    ids=["no version", "no key", "two keys", "short key", "not ASCII"],
)
def test_an_incomplete_handshake_is_refused(broker, lines):
    assert handshake(broker, *lines)[0] == 400


@pytest.mark.parametrize(
    ("wire", "status"),
    [
        (masked(1, b"SEND\n\xff"), 1007),
        (masked(1, "ü".encode()[:1]), 1007),
        (masked(8, b"\x03"), 1002),
        (masked(8, (999).to_bytes(2)), 1002),
        (masked(8, (1005).to_bytes(2)), 1002),
        (masked(8, (1000).to_bytes(2) + b"\xff"), 1007),
        (masked(8, (4000).to_bytes(2) + b"done"), 1000),
    ],
    ids=["bad text", "cut text", "half a code", "no code", "local code", "bad reason", "good"],
)
def test_text_and_close_frames_are_checked(broker, wire, status):
    with dial(broker) as client:
        client.sock.sendall(wire)
        answer = client.recv_frame()
        assert (answer.opcode, int.from_bytes(answer.data[:2])) == (ABNF.OPCODE_CLOSE, status)
        assert client.sock.recv(1) == b""


def test_a_character_may_be_split_between_fragments(broker, vhost):
    data = connect_frame(vhost, receipt="ü")
    cut = data.index("ü".encode()) + 1
    with dial(broker) as client:
        client.sock.sendall(masked(1, data[:cut], last=False) + masked(0, data[cut:]))
        assert client.recv().startswith("CONNECTED")
        assert "receipt-id:ü" in client.recv()


def adapter():
    socket, connection = Mock(asyncio.Transport), Mock(asyncio.Protocol)
    socket.is_closing.return_value = False
    return WebSocket(socket, connection, None, ("127.0.0.1", 1)), socket, connection


@given(st.lists(st.sampled_from([0, 1, 5, 125, 126, 300, 66_000]), max_size=4), st.data())
def test_fragments_and_pings_may_be_split_at_any_byte(sizes, data):
    payloads = [bytes(range(251)) * (size // 251) + b"x" * (size % 251) for size in sizes]
    wire = b"".join(
        masked(0 if at else 2, payload, at == len(sizes) - 1) + masked(9, b"p")
        for at, payload in enumerate(payloads)
    )
    cuts = sorted(data.draw(st.lists(st.integers(0, len(wire)) | st.integers(0, 20))))
    transport, socket, connection = adapter()
    for first, end in zip([0, *cuts], [*cuts, len(wire)], strict=True):
        transport.data_received(wire[first:end])
    passed_on = [call.args[0] for call in connection.data_received.call_args_list]
    assert b"".join(passed_on) == b"".join(payloads)
    assert not socket.close.called


@pytest.mark.parametrize(
    ("wire", "status"),
    [
        (b"\x82\x01x", 1002),
        (b"\xc2\x80\0\0\0\0", 1002),
        (masked(0, b"x"), 1002),
        (masked(2, b"x", last=False) + masked(2, b"x"), 1002),
        (masked(9, b"x" * 126), 1002),
        (masked(1, b"text"), 1003),
        (masked(8, b""), 1000),
    ],
    ids=["unmasked", "compressed", "stray", "interleaved", "long ping", "text", "close"],
)
def test_a_bad_frame_closes_with_its_status(wire, status):
    transport, socket, _ = adapter()
    transport.data_received(wire)
    written = socket.write.call_args.args[0]
    assert (written[0], int.from_bytes(written[2:4])) == (0x88, status)
    assert socket.close.called


def test_a_client_that_does_not_read_cannot_pile_up_pongs():
    transport, socket, connection = adapter()
    transport.pause_writing()
    for payload in (b"1", b"2"):
        transport.data_received(masked(9, payload))
    assert connection.pause_writing.called
    transport.resume_writing()
    assert [call.args[0] for call in socket.write.call_args_list] == [b"\x8a\x012"]
