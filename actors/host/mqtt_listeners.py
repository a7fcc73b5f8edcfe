"""The setting `mqtt_listeners`: listeners for MQTT alone, each with its own address and TLS."""

from typing import NamedTuple
from urllib.parse import parse_qsl, urlsplit

from msgspec.structs import replace

from keepwhile.actors.host.settings import Settings

_PORTS = {"mqtt": 1883, "mqtts": 8883, "ws": 80, "wss": 443}
_TLS_SETTINGS = {
    "certfile": "tls_cert_file",
    "keyfile": "tls_key_file",
    "cacertfile": "tls_ca_file",
    "client_certificates": "tls_client_certificates",
}


class MqttListener(NamedTuple):
    scheme: str
    port: int
    settings: Settings  # These are the broker's, with this listener's `host` and TLS files.

    @property
    def is_secure(self) -> bool:
        return self.scheme in ("mqtts", "wss")

    @property
    def is_websocket(self) -> bool:
        return self.scheme in ("ws", "wss")


def mqtt_listeners(settings: Settings) -> list[MqttListener]:
    """Raises ValueError with the cause."""
    listeners = []
    for url in settings.mqtt_listeners:
        try:
            listeners.append(_parse(url, settings))
        except ValueError as error:
            raise ValueError(f"mqtt_listeners has {url!r:.200}: {error}") from None
    return listeners


def _parse(url: str, settings: Settings) -> MqttListener:
    parts = urlsplit(url.strip())
    if parts.scheme not in _PORTS or not parts.hostname or parts.path.strip("/") or parts.port == 0:
        raise ValueError("write mqtt, mqtts, ws or wss, and an address, as in ws://0.0.0.0:9001")
    given = dict(parse_qsl(parts.query, keep_blank_values=True))
    if unknown := sorted(given.keys() - _TLS_SETTINGS.keys()):
        raise ValueError(f"'{unknown[0]}' is none of {', '.join(_TLS_SETTINGS)}")
    if given.get("client_certificates", "off") not in ("off", "optional", "required"):
        raise ValueError("client_certificates is off, optional or required")
    if "certfile" in given:
        given.setdefault("keyfile", "")  # The broker's key belongs to another certificate.
    own = replace(settings, host=parts.hostname, **{_TLS_SETTINGS[k]: v for k, v in given.items()})
    listener = MqttListener(parts.scheme, parts.port or _PORTS[parts.scheme], own)
    if given and not listener.is_secure:
        raise ValueError("only mqtts and wss take TLS options")
    return listener
