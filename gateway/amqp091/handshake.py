"""The connection class up to connection.open: the greeting, the login and the limits."""

import platform
from functools import cache
from typing import TYPE_CHECKING, Any

from keepwhile import __version__
from keepwhile.actors.model.vocabulary import Code, Refused
from keepwhile.gateway.amqp091 import tables
from keepwhile.gateway.amqp091.codec import encode
from keepwhile.gateway.amqp091.methods import Method
from keepwhile.gateway.amqp091.replies import Reply, Violation
from keepwhile.gateway.core.access import SASL_MECHANISMS
from keepwhile.gateway.core.message import storable
from keepwhile.gateway.core.product import product_and_version

if TYPE_CHECKING:
    from keepwhile.gateway.amqp091.connection import Amqp091Connection

CHANNEL_MAX = 2047
FRAME_BYTES_MAX = 131072
FRAME_BYTES_MIN = 4096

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


@cache
def _greeting(cluster_name: str, *offered: str, **identity: str) -> bytes:
    """Encoding it costs more than the rest of a login."""
    properties = {
        "capabilities": dict.fromkeys(_CAPABILITIES, True),
        "cluster_name": cluster_name,
        "information": f"Keepwhile {__version__}",
        "platform": f"Python {platform.python_version()}",
        **identity,
    }
    mechanisms = " ".join(dict.fromkeys(["PLAIN", "AMQPLAIN", *offered])).encode()
    return encode(0, Method.CONNECTION_START, 0, 9, properties, mechanisms, b"en_US")


class Handshake:
    __slots__ = (
        "_connection",
        "_expected",
        "channel_max",
        "client_properties",
        "frame_max",
        "heartbeat_seconds",
        "mechanism",
        "user",
    )

    def __init__(self, connection: "Amqp091Connection") -> None:
        self._connection = connection
        self._expected = Method.CONNECTION_START_OK
        self.client_properties: dict[str, Any] = {}
        self.mechanism = ""
        self.user = ""
        self.channel_max = CHANNEL_MAX
        self.frame_max = FRAME_BYTES_MAX
        self.heartbeat_seconds = 0

    def client_can(self, capability: str) -> bool:
        capabilities = self.client_properties.get("capabilities")
        return isinstance(capabilities, dict) and capabilities.get(capability) is True

    def greet(self) -> None:
        core = self._connection.core
        offered = core.logins.sasl_mechanisms(self._connection.peer)
        identity = product_and_version(core.settings)
        self._connection.write(_greeting(core.settings.cluster_name, *offered, **identity))

    def _send(self, method: Method, *arguments: Any) -> None:
        self._connection.write(encode(0, method, *arguments))

    def handle(self, method: Method, arguments: list[Any]) -> None:
        if method is not self._expected:
            text = f"expected {self._expected.label}, but got {method.label}"
            raise Violation(Reply.COMMAND_INVALID, text)
        if method is Method.CONNECTION_START_OK:
            properties, self.mechanism, response, _locale = arguments
            self.client_properties = storable(properties)
            if not response and self.mechanism in ("PLAIN", "AMQPLAIN"):
                self._expected = Method.CONNECTION_SECURE_OK
                self._send(Method.CONNECTION_SECURE, b"")
            else:
                self._connection.run(self._log_in(response))
        elif method is Method.CONNECTION_SECURE_OK:
            self._connection.run(self._log_in(arguments[0]))
        elif method is Method.CONNECTION_TUNE_OK:
            self._tune(*arguments)
        else:
            self._connection.open_session(self.user, arguments[0])
            self._send(Method.CONNECTION_OPEN_OK, "")

    async def _log_in(self, response: bytes) -> None:
        core, peer = self._connection.core, self._connection.peer
        if self.mechanism == "AMQPLAIN":
            self.user = await core.logins.by_password(*_read_amqplain(response), peer)
        elif self.mechanism in SASL_MECHANISMS:
            self.user = await core.logins.by_sasl(self.mechanism, response, peer)
        else:
            text = f"unknown authentication mechanism '{self.mechanism}'"
            raise Violation(Reply.COMMAND_INVALID, text)
        self._expected = Method.CONNECTION_TUNE_OK
        heartbeat = core.settings.heartbeat_seconds
        self._send(Method.CONNECTION_TUNE, CHANNEL_MAX, FRAME_BYTES_MAX, heartbeat)

    def _tune(self, channel_max: int, frame_max: int, heartbeat_seconds: int) -> None:
        self.channel_max = _negotiated("channel_max", channel_max, 1, CHANNEL_MAX)
        self.frame_max = _negotiated("frame_max", frame_max, FRAME_BYTES_MIN, FRAME_BYTES_MAX)
        self.heartbeat_seconds = heartbeat_seconds
        self._connection.set_heartbeats(heartbeat_seconds / 2, heartbeat_seconds * 2)
        self._expected = Method.CONNECTION_OPEN

    async def update_secret(self, secret: bytes) -> None:
        connection = self._connection
        try:
            await connection.core.logins.by_password(self.user, secret, connection.peer)
        except Refused:
            error = Violation(
                Reply.NOT_ALLOWED, f"the new secret of user '{self.user}' was refused"
            )
            connection.fail(error, Method.CONNECTION_UPDATE_SECRET)
        else:
            self._send(Method.CONNECTION_UPDATE_SECRET_OK)


def _negotiated(name: str, value: int, low: int, high: int) -> int:
    if value and not low <= value <= high:
        raise Violation(
            Reply.NOT_ALLOWED, f"negotiated {name} = {value} is not within {low} to {high}"
        )
    return value or high


def _read_amqplain(response: bytes) -> tuple[str, bytes]:
    try:
        fields = tables.read_table(response, 0, len(response))
        name, password = (_as_bytes(fields[key]) for key in ("LOGIN", "PASSWORD"))
        return name.decode(), password
    except (ValueError, KeyError):
        # The cause is left out: it could quote the password.
        raise Refused(Code.LOGIN_FAILED, "login refused: a malformed AMQPLAIN response") from None


def _as_bytes(value: Any) -> bytes:
    return value if isinstance(value, bytes) else str(value).encode()
