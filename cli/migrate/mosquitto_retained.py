"""Reads the retained messages of a running Mosquitto."""

import base64
import secrets
import time
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote, urlsplit

import click
from paho.mqtt import client as paho
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties, VariableByteIntegers

from keepwhile.cli.admin.api import Exit, Failure, Json

_PORTS = {"mqtt": 1883, "mqtts": 8883}
# MQTT does not mark the last retained message, so a silence of this length stands for that.
_QUIET_SECONDS = 1
_ANSWER_SECONDS = 30
# Mosquitto drops what exceeds this and its queue limit together.
_IN_FLIGHT_MAX = 65535


class _Reader:
    def __init__(self, client: paho.Client) -> None:
        self.messages: dict[str, Json] = {}
        self.failure: Failure | None = None
        self.unsubscribed = False
        self.heard_at = time.monotonic()
        client.on_connect, client.on_subscribe = self._connected, self._subscribed
        client.on_unsubscribe, client.on_message = self._unsubscribed, self._received

    def _connected(self, client: paho.Client, _data: Any, _flags: Any, code: Any, _: Any) -> None:
        if code.is_failure:
            self.failure = Failure(Exit.DENIED, f"Mosquitto refused the login of --from: {code}")
        else:
            client.subscribe("#", qos=1)

    def _subscribed(self, client: paho.Client, _data: Any, _id: int, codes: Any, _: Any) -> None:
        if codes[0].is_failure:
            self.failure = Failure(Exit.DENIED, f"Mosquitto refused to subscribe to #: {codes[0]}")
        else:
            client.unsubscribe("#")

    def _unsubscribed(self, *_: Any) -> None:
        self.unsubscribed, self.heard_at = True, time.monotonic()

    def _received(self, _client: paho.Client, _data: Any, message: paho.MQTTMessage) -> None:
        self.heard_at = time.monotonic()
        if message.retain:
            packed = message.properties.pack() if message.properties else b"\0"  # type: ignore[no-untyped-call]
            properties = packed[VariableByteIntegers.decode(packed)[1] :]  # type: ignore[no-untyped-call]
            self.messages[message.topic] = {
                "topic": message.topic,
                "qos": message.qos,
                "payload": base64.b64encode(message.payload).decode(),
                "properties": base64.b64encode(properties).decode(),
            }


def read_retained(
    url: str, password: str | None, ca_file: str | None, show: Callable[[int], None]
) -> list[Json]:
    """Returns them as the HTTP API takes them."""
    client = _connect(url, password, ca_file)
    reader = _Reader(client)
    try:
        while True:
            status = client.loop(0.2)
            silence = time.monotonic() - reader.heard_at
            if reader.failure is not None:
                raise reader.failure
            if status != paho.MQTT_ERR_SUCCESS or silence > _ANSWER_SECONDS:
                text = "Mosquitto hung up or fell silent; nothing was imported"
                raise Failure(Exit.UNREACHABLE, text)
            if reader.unsubscribed and silence > _QUIET_SECONDS:
                return list(reader.messages.values())
            show(len(reader.messages))
    finally:
        client.disconnect()


def _connect(url: str, password: str | None, ca_file: str | None) -> paho.Client:
    try:
        parts = urlsplit(url if "://" in url else f"mqtt://{url}")
        port = parts.port or _PORTS.get(parts.scheme)
        if parts.scheme not in _PORTS or not parts.hostname or not port:
            raise ValueError
    except ValueError:
        raise click.UsageError("--from should look like mqtt://user:password@host:1883") from None
    client_id = "keepwhile-" + secrets.token_hex(6)
    client = paho.Client(CallbackAPIVersion.VERSION2, client_id, protocol=paho.MQTTv5)
    if parts.username:
        client.username_pw_set(unquote(parts.username), password or unquote(parts.password or ""))
    properties = Properties(PacketTypes.CONNECT)  # type: ignore[no-untyped-call]
    properties.ReceiveMaximum = _IN_FLIGHT_MAX
    try:
        if parts.scheme == "mqtts":
            client.tls_set(ca_file)
        client.connect(parts.hostname, port, properties=properties)
    except (OSError, UnicodeError) as error:
        text = f"cannot reach Mosquitto at {parts.hostname} port {port}: {error}"
        raise Failure(Exit.UNREACHABLE, text) from None
    return client
