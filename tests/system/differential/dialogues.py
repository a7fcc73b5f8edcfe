"""Scripted dialogues on a bare socket: opening handshakes, the order of frames, and STOMP.

Each returns what the broker said after each step, without the parts that may differ.
"""

import re
import socket
import struct
from contextlib import suppress

from pamqp import body, commands, frame, header
from pamqp.commands import Basic, Channel, Confirm, Connection, Queue, Tx

from tests.system.differential.known import DIALOGUES

# A step's answer is complete once the broker has been silent for this long.
_QUIET_SECONDS = 0.4
# RabbitMQ waits three seconds before it hangs up on a failed login.
_FIRST_BYTE_SECONDS = 4


def converse(port, steps, summary):
    """A step is bytes, or a function of the last answer. `Quiet` ones may get no answer."""
    answers, data = [], b""
    with socket.create_connection(("127.0.0.1", port)) as link:
        for step in steps:
            sent, data, open_ = step(data) if callable(step) else step, b"", True
            link.settimeout(_QUIET_SECONDS if isinstance(sent, Quiet) else _FIRST_BYTE_SECONDS)
            try:
                link.sendall(sent)
                while open_ := link.recv(1 << 16):
                    data += open_
                    link.settimeout(_QUIET_SECONDS)
            except TimeoutError:
                pass
            except ConnectionError:
                open_ = False
            answers.append(summary(data))
            if not open_:
                break
    return [answer for answer in answers if answer]


class Quiet(bytes):
    pass


# AMQP 0-9-1.

_SHOWN = ("reply_code", "class_id", "method_id", "delivery_tag", "redelivered", "message_count")


def amqp_summary(data):
    said = []
    while data and not data.startswith(b"AMQP"):
        size, channel, got = frame.unmarshal(data)
        data = data[size:]
        fields = {name: getattr(got, name) for name in _SHOWN if hasattr(got, name)}
        said.append((channel, got.name, *(fields.values() if "." in got.name else ())))
    return said + ([data[:4]] if data else [])


def _on(channel, *methods):
    return b"".join(frame.marshal(method, channel) for method in methods)


def _opening(password="guest", vhost="/", mechanism="PLAIN", tune=(2047, 131072, 0)):
    capabilities = {"authentication_failure_close": True, "consumer_cancel_notify": True}
    login = commands.Connection.StartOk(
        {"capabilities": capabilities}, mechanism, f"\0guest\0{password}"
    )
    opening = _on(0, Connection.TuneOk(*tune), Connection.Open(vhost))
    return [b"AMQP\0\0\x09\x01", _on(0, login), opening]


def _publish(key, **flags):
    content = header.ContentHeader(0, 1, Basic.Properties()), body.ContentBody(b"m")
    return _on(1, Basic.Publish(routing_key=key, **flags), *content)


def _session(*steps):
    declared = _on(1, Channel.Open(), Queue.Declare(queue="q", exclusive=True))
    return [*_opening(), declared, *steps, _on(0, Connection.Close(200, "", 0, 0))]


_CONSUME = _on(1, Basic.Consume(queue="q", consumer_tag="c"))
AMQP = {
    "a header of another protocol": [b"GET / HTTP/1.1\r\n\r\n"],
    "an unknown version": [b"AMQP\0\x07\0\0"],
    "the header of 0-9": [b"AMQP\x01\x01\x00\x09"],
    "the header of 0-8": [b"AMQP\x01\x01\x08\x00"],
    "a wrong password": _opening(password="wrong")[:2],
    "an unknown vhost": _opening(vhost="nowhere"),
    "a small frame size": _opening(tune=(1, 8192, 0)),
    "a channel above the limit": [*_opening(tune=(1, 131072, 0)), _on(2, Channel.Open())],
    "a channel that is not open": [*_opening(), _on(1, Tx.Select())],
    "a channel that is opened twice": _session(_on(1, Channel.Open()))[:-1],
    "a heartbeat": _session(Quiet(b"\x08\0\0\0\0\0\0\xce")),
    "update-secret": _session(_on(0, Connection.UpdateSecret("guest", "test"))),
    "a return before its confirm": _session(
        _on(1, Confirm.Select()), _publish("none", mandatory=True)
    ),
    "a return before commit-ok": _session(
        _on(1, Tx.Select()), _publish("none", mandatory=True) + _on(1, Tx.Commit())
    ),
    "consume-ok before a delivery": _session(Quiet(_publish("q")), _CONSUME),
    "delete-ok before the cancel": _session(_CONSUME, _on(1, Queue.Delete(queue="q"))),
    "recover-ok and the redelivery": _session(
        _CONSUME, _publish("q"), _on(1, Basic.Recover(requeue=True))
    ),
    "a get behind a publish": _session(_publish("q") + _on(1, Basic.Get(queue="q"))),
    "a purge behind a publish": _session(_publish("q") + _on(1, Queue.Purge(queue="q"))),
    "a cancel of nobody": _session(_on(1, Basic.Cancel("none"))),
    "channel.flow": _session(_on(1, Channel.Flow(True))),
    "immediate": _session(_publish("q", immediate=True))[:-1],
    "methods after a channel's error": _session(
        _on(1, Queue.Declare(queue="none", passive=True), Tx.Select()),
        _on(1, Channel.CloseOk(), Channel.Open()),
    ),
    "closes that cross": _session(_on(1, Basic.Ack(9)), _on(1, Channel.Close(200, "", 0, 0))),
}


# AMQP 1.0, as far as its opening.

_SASL, _PLAIN = b"AMQP\x03\x01\0\0", b"AMQP\0\x01\0\0"


def amqp10_summary(data):
    """Protocol headers, each performative's code, a login's outcome and error conditions."""
    said = []
    while data:
        size = 8 if data.startswith(b"AMQP") else struct.unpack_from(">I", data)[0]
        part, data = data[:size], data[size:]
        if part.startswith(b"AMQP"):
            said.append(part)
        elif size > 8:
            outcome = re.findall(rb"\x50(.)", part[11:], re.S)[:1] if part[10] == 0x44 else []
            conditions = re.findall(rb"amqp:[a-z:-]+", part) if part[10] > 0x15 else []
            said.append((hex(part[10]), *outcome, *conditions))
    return said


def _performative(code, *fields, sasl=False):
    listed = b"".join(fields)
    payload = bytes([0, 0x53, code, 0xC0, len(listed) + 1, len(fields)]) + listed
    return struct.pack(">IBBH", len(payload) + 8, 2, sasl, 0) + payload


def _sized(code, data):
    return bytes([code, len(data)]) + data


def _login(password=b"guest", mechanism=b"PLAIN"):
    response = _sized(0xA0, b"\0guest\0" + password)
    return [_SASL, _performative(0x41, _sized(0xA3, mechanism), response, sasl=True)]


def _open(host):
    return _PLAIN + _performative(0x10, _sized(0xA1, b"client"), _sized(0xA1, host))


_BEGIN = _performative(0x11, b"\x40", b"\x43", b"\x52\x64", b"\x52\x64")
AMQP10 = {
    "no SASL layer": [_PLAIN],
    "a wrong password": _login(b"wrong"),
    "open, begin, end and close": [
        *_login(),
        *(_open(b"localhost"), _BEGIN, _performative(0x17), _performative(0x18)),
    ],
    "a vhost by name": [*_login(), _open(b"vhost:/")],
    "an unknown vhost": [*_login(), _open(b"vhost:nowhere")],
    "all of the opening at once": [b"".join([*_login(), _open(b"localhost"), _BEGIN])],
}


# STOMP.

_STOMP_SHOWN = (b"version", b"receipt-id", b"subscription", b"destination", b"redelivered", b"h")


def _stomp_frames(data):
    for each in data.split(b"\0")[:-1]:
        head, _, content = each.lstrip(b"\r\n").partition(b"\n\n")
        command, *lines = head.split(b"\n")
        yield command, dict(line.split(b":", 1) for line in reversed(lines)), content


def stomp_summary(data):
    """Sorted, since nothing orders a receipt against a delivery."""
    said = []
    for command, headers, content in _stomp_frames(data):
        shown = [] if command == b"ERROR" else [(n, headers.get(n)) for n in _STOMP_SHOWN]
        said.append((command, [(n, v) for n, v in shown if v], content * (command == b"MESSAGE")))
    return sorted(said)


def _stomp(command, *headers, content=""):
    return "\n".join([command, *headers, "", content + "\0"]).encode()


def _connect(*more, command="CONNECT", version="accept-version:1.2"):
    return _stomp(command, *more, version, "host:/", "login:guest", "passcode:guest")


def _settle(command, *more):
    def step(data):
        with suppress(StopIteration):
            ack = next(h[b"ack"] for c, h, _ in _stomp_frames(data) if c == b"MESSAGE")
            return _stomp(command, f"id:{ack.decode()}", "receipt:settled", *more)
        return _stomp("DISCONNECT", "receipt:no message came")

    return step


def _subscribed(*steps, ack="auto"):
    subscribe = _stomp("SUBSCRIBE", "id:s", "destination:/topic/t", f"ack:{ack}", "receipt:s")
    return [_connect(), subscribe, *steps, _stomp("DISCONNECT", "receipt:bye")]


def _send(*more):
    return _stomp("SEND", "destination:/topic/t", *more, content="m")


STOMP = {
    "STOMP for CONNECT": [_connect(command="STOMP")],
    "version 1.0": [_connect(version="x:y")],
    "several versions": [_connect(version="accept-version:1.0,1.1")],
    "an unknown version": [_connect(version="accept-version:9.9")],
    "a wrong password": [_connect("passcode:wrong")],
    "an unknown vhost": [_connect("host:nowhere")],
    "CRLF line ends": [_connect().replace(b"\n", b"\r\n")],
    "an unknown command": [_connect(), _stomp("JUMP")],
    "an unknown destination": [_connect(), _stomp("SEND", "destination:/nowhere/x")],
    "no destination": [_connect(), _stomp("SEND")],
    "an absent exchange": [_connect(), _stomp("SEND", "destination:/exchange/none/k", "receipt:r")],
    "a message": _subscribed(_send("receipt:r", "h:a\\cb")),
    "a repeated header": _subscribed(_send("h:first", "h:second")),
    "a stray NUL and line ends": _subscribed(b"\0\n\r\n" + _send()),
    "an ACK": _subscribed(_send(), _settle("ACK"), ack="client"),
    "an ACK that echoes the length": _subscribed(
        _send(), _settle("ACK", "content-length:1"), ack="client"
    ),
    "a NACK": _subscribed(_send(), _settle("NACK"), ack="client-individual"),
    "a NACK that discards": _subscribed(_send(), _settle("NACK", "requeue:false"), ack="client"),
    "a commit": _subscribed(
        Quiet(_stomp("BEGIN", "transaction:t") + _send("transaction:t")),
        _stomp("COMMIT", "transaction:t", "receipt:c"),
    ),
    "an abort": _subscribed(
        Quiet(_stomp("BEGIN", "transaction:t") + _send("transaction:t")),
        _stomp("ABORT", "transaction:t", "receipt:a"),
    ),
    "an unknown transaction": [_connect(), _stomp("COMMIT", "transaction:none")],
    "an unsubscribe": _subscribed(_stomp("UNSUBSCRIBE", "id:s", "receipt:u"), _send("receipt:r")),
    "an unknown subscription": _subscribed(_stomp("UNSUBSCRIBE", "id:none", "receipt:u")),
    "a repeated subscription": _subscribed(_stomp("SUBSCRIBE", "id:s", "destination:/topic/u")),
}


def differences(their_ports, our_ports):
    """Yields the name of each dialogue that differs, and what each broker said."""
    for protocol, port, dialogues, summary in (
        ("AMQP 0-9-1", "amqp", AMQP, amqp_summary),
        ("AMQP 1.0", "amqp", AMQP10, amqp10_summary),
        ("STOMP", "stomp", STOMP, stomp_summary),
    ):
        for name, steps in dialogues.items():
            theirs, ours = (converse(p[port], steps, summary) for p in (their_ports, our_ports))
            if theirs != ours and f"{protocol}: {name}" not in DIALOGUES:
                yield f"{protocol}: {name}", theirs, ours
