"""The connection class up to connection.open: the greeting, the login and the limits."""

import platform
from typing import Any

from keepwhile import __version__
from keepwhile.actors.model.vocabulary import Code, Refused
from keepwhile.gateway.amqp091 import methods, tables
from keepwhile.gateway.amqp091.errors import Malformed, Reply, Violation
from keepwhile.gateway.amqp091.methods import Method
from keepwhile.gateway.amqp091.wire import CHANNELS_MAX, FRAME_BYTES_MAX, Writer
from keepwhile.gateway.core.access import SASL_MECHANISMS, Peer
from keepwhile.gateway.core.front import Front
from keepwhile.gateway.core.identity.visitor import Who
from keepwhile.gateway.core.message import storable
from keepwhile.gateway.core.product import product_and_version

_FRAME_BYTES_MIN = 4096
_PASSWORD_MECHANISMS = ("PLAIN", "AMQPLAIN")
_CAPABILITIES = (
    "publisher_confirms",
    "exchange_exchange_bindings",
    "basic.nack",
    "consumer_cancel_notify",
    "connection.blocked",
    "consumer_priorities",
    "authentication_failure_close",
    "per_consumer_qos",
    "direct_reply_to",
)
_SERVER_PROPERTIES = {
    "capabilities": dict.fromkeys(_CAPABILITIES, True),
    "information": f"Keepwhile {__version__}",
    "platform": f"Python {platform.python_version()}",
}


class Handshake:
    """Leads a client through start, secure and tune, and keeps what was agreed."""

    def __init__(self, front: Front, writer: Writer) -> None:
        self.client_properties: dict[str, Any] = {}
        self.mechanism = ""
        self.user: Who = ""
        self.channel_max = CHANNELS_MAX
        self.frame_max = FRAME_BYTES_MAX
        self.heartbeat_seconds = 0
        self._front = front
        self._writer = writer
        self._expected = methods.CONNECTION_START_OK

    def client_can(self, capability: str) -> bool:
        capabilities = self.client_properties.get("capabilities")
        return isinstance(capabilities, dict) and capabilities.get(capability) is True

    def greet(self, peer: Peer) -> None:
        settings = self._front.settings
        identity = {"cluster_name": settings.cluster_name, **product_and_version(settings)}
        offered = dict.fromkeys([*_PASSWORD_MECHANISMS, *self._front.logins.sasl_mechanisms(peer)])
        properties, mechanisms = _SERVER_PROPERTIES | identity, " ".join(offered).encode()
        self._writer.send(methods.CONNECTION_START, 0, 9, properties, mechanisms, b"en_US")

    def check_turn(self, method: Method) -> None:
        if method is not self._expected:
            text = f"expected {self._expected.name}, but got {method.name}"
            raise Violation(Reply.COMMAND_INVALID, text)

    async def start(
        self, peer: Peer, properties: dict[str, Any], mechanism: str, response: bytes, _locale: str
    ) -> None:
        self.client_properties = storable(properties)
        self.mechanism = mechanism
        if not response and mechanism in _PASSWORD_MECHANISMS:
            self._expected = methods.CONNECTION_SECURE_OK
            self._writer.send(methods.CONNECTION_SECURE, b"")
        else:
            await self.log_in(peer, response)

    async def log_in(self, peer: Peer, response: bytes) -> None:
        logins = self._front.logins
        if self.mechanism == "AMQPLAIN":
            self.user = await logins.by_password(*_read_amqplain(response), peer)
        elif self.mechanism in SASL_MECHANISMS:
            self.user = await logins.by_sasl(self.mechanism, response, peer)
        else:
            text = f"unknown authentication mechanism '{self.mechanism}'"
            raise Violation(Reply.COMMAND_INVALID, text)
        self._expected = methods.CONNECTION_TUNE_OK
        heartbeat = self._front.settings.heartbeat_seconds
        self._writer.send(methods.CONNECTION_TUNE, CHANNELS_MAX, FRAME_BYTES_MAX, heartbeat)

    def tune(self, channel_max: int, frame_max: int, heartbeat_seconds: int) -> None:
        self.channel_max = _negotiated("channel_max", channel_max, 1, CHANNELS_MAX)
        self.frame_max = _negotiated("frame_max", frame_max, _FRAME_BYTES_MIN, FRAME_BYTES_MAX)
        self.heartbeat_seconds = heartbeat_seconds
        self._expected = methods.CONNECTION_OPEN


def _negotiated(name: str, value: int, low: int, high: int) -> int:
    if value and not low <= value <= high:
        text = f"negotiated {name} = {value} is not within {low} to {high}"
        raise Violation(Reply.NOT_ALLOWED, text)
    return value or high


def _read_amqplain(response: bytes) -> tuple[str, bytes]:
    try:
        fields = tables.read_table(response, 0, len(response))
        name, password = (_as_bytes(fields[key]) for key in ("LOGIN", "PASSWORD"))
        return name.decode(), password
    except (Malformed, ValueError, KeyError):
        # The cause is left out, since it could quote the password.
        raise Refused(Code.LOGIN_FAILED, "login refused: a malformed AMQPLAIN response") from None


def _as_bytes(value: Any) -> bytes:
    return value if isinstance(value, bytes) else str(value).encode()
