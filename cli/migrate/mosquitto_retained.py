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
# At QoS 1, Mosquitto silently drops what exceeds this and its queue limit together.
_IN_FLIGHT_MAX = 65535
_NAMES_PER_REQUEST = 5000


class _Reader:
    def __init__(self, client: paho.Client, show: Callable[[int], None]) -> None:
        self._client = client
        self._show = show
        self._messages: dict[str, Json] = {}
        self._count = 0
        self._failure: Failure | None = None
        self._unsubscribed = False
        self._heard_at = time.monotonic()
        client.on_connect, client.on_subscribe = self._connected, self._subscribed
        client.on_unsubscribe, client.on_message = self._on_unsubscribed, self._received

    def read(self, filters: list[str], qos: int) -> dict[str, Json]:
        """Returns the retained messages that a subscription to these filters is sent."""
        client = self._client
        self._messages, self._unsubscribed, self._heard_at = {}, False, time.monotonic()
        self._run_until(client.is_connected)
        client.subscribe([(each, qos) for each in filters])
        client.unsubscribe(filters)
        self._run_until(lambda: self._unsubscribed and self._silence() > _QUIET_SECONDS)
        return self._messages

    def _silence(self) -> float:
        return time.monotonic() - self._heard_at

    def _run_until(self, is_done: Callable[[], bool]) -> None:
        while True:
            status = self._client.loop(0.2)
            if self._failure is not None:
                raise self._failure
            if status != paho.MQTT_ERR_SUCCESS or self._silence() > _ANSWER_SECONDS:
                text = "Mosquitto hung up or fell silent; nothing was imported"
                raise Failure(Exit.UNREACHABLE, text)
            if is_done():
                return
            self._count = max(self._count, len(self._messages))
            self._show(self._count)

    def _connected(self, _client: paho.Client, _data: Any, _flags: Any, code: Any, _: Any) -> None:
        if code.is_failure:
            self._failure = Failure(Exit.DENIED, f"Mosquitto refused the login of --from: {code}")

    def _subscribed(self, _client: paho.Client, _data: Any, _id: int, codes: Any, _: Any) -> None:
        for code in codes:
            if code.is_failure:
                self._failure = Failure(Exit.DENIED, f"Mosquitto refused a subscription: {code}")

    def _on_unsubscribed(self, *_: Any) -> None:
        self._unsubscribed, self._heard_at = True, time.monotonic()

    def _received(self, _client: paho.Client, _data: Any, message: paho.MQTTMessage) -> None:
        self._heard_at = time.monotonic()
        if message.retain:
            packed = message.properties.pack() if message.properties else b"\0"  # type: ignore[no-untyped-call]
            properties = packed[VariableByteIntegers.decode(packed)[1] :]  # type: ignore[no-untyped-call]
            self._messages[message.topic] = {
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
    reader = _Reader(client, show)
    try:
        messages = reader.read(["#"], 1)
        # QoS 0 needs no room in a queue, so it shows what was dropped. Those are then asked for
        # by name, to learn their QoS.
        missing = {
            name: each for name, each in reader.read(["#"], 0).items() if name not in messages
        }
        while found := missing and reader.read(list(missing)[:_NAMES_PER_REQUEST], 1):
            messages |= found
            missing = {name: each for name, each in missing.items() if name not in found}
        return list((messages | missing).values())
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
