"""Reads the fields of every packet that a client sends, except PUBLISH."""

# Compiled by mypyc.

from typing import Final, NamedTuple

from keepwhile.gateway.mqtt import properties as p
from keepwhile.gateway.mqtt.errors import ReasonCode, Violation, malformed, protocol_error
from keepwhile.gateway.mqtt.names import check_filter, check_name, is_shared
from keepwhile.gateway.mqtt.wire import V5, V31, V311, Cursor

NEVER_EXPIRES: Final = 0xFFFFFFFF

# These are the options of a subscription (section 3.8.3.1).
QOS: Final = 0x03
NO_LOCAL: Final = 0x04
RETAIN_AS_PUBLISHED: Final = 0x08
RETAINED_IF_NEW: Final = 0x10
RETAINED_NEVER: Final = 0x20

_PROTOCOL_NAMES: Final = {V31: b"MQIsdp", V311: b"MQTT", V5: b"MQTT"}
# Mosquitto's bridges set this in the protocol level of 3.x, to ask not to get their own messages.
_BRIDGE: Final = 0x80
_CLEAN, _WILL, _WILL_OPTIONS, _PASSWORD, _USER = 0x02, 0x04, 0x38, 0x40, 0x80


class Will(NamedTuple):
    name: str
    payload: bytes
    flags: int  # QoS and RETAIN, as in PUBLISH.
    properties: p.Properties


class Connect:
    def __init__(self, version: int, bridge: bool) -> None:
        self.version = version
        self.bridge = bridge
        self.clean_start = True
        self.keep_alive_seconds = 0
        self.properties: p.Properties = {}
        self.client_id = ""
        self.will: Will | None = None
        self.user = ""
        self.password = b""

    @property
    def expiry_seconds(self) -> int:
        if self.version == V5:
            return int(self.properties.get(p.SESSION_EXPIRY, 0))
        return 0 if self.clean_start else NEVER_EXPIRES


class Subscription(NamedTuple):
    filter: str
    options: int
    identifier: int = 0


def read_protocol(cursor: Cursor) -> Connect:
    """The start of CONNECT, which decides how any later fault in it is answered."""
    name, level = cursor.binary(), cursor.integer(1)
    if name not in _PROTOCOL_NAMES.values():
        raise malformed("the protocol name is not MQTT")
    version = level & ~_BRIDGE
    if _PROTOCOL_NAMES.get(version) != name:
        text = f"protocol level {level} is not supported; use MQTT 3.1, 3.1.1 or 5.0"
        raise Violation(ReasonCode.UNSUPPORTED_VERSION, text)
    return Connect(version, level != version and version != V5)


def read_connect(cursor: Cursor, connect: Connect) -> None:
    """Fills in what follows the protocol level."""
    version, flags = connect.version, cursor.integer(1)
    if flags & 1 and version != V31:
        raise malformed("CONNECT has its reserved flag set")
    if flags & _WILL_OPTIONS and not flags & _WILL and version != V31:
        raise malformed("CONNECT has a will's QoS or retain flag, but no will")
    if flags & _PASSWORD and not flags & _USER and version != V5:
        raise malformed("CONNECT has a password, but no user name")
    connect.clean_start = bool(flags & _CLEAN)
    connect.keep_alive_seconds = cursor.integer(2)
    if version == V5:
        connect.properties = p.read_properties(cursor, p.OF_CONNECT)
    connect.client_id = cursor.text("the client identifier")
    if flags & _WILL:
        connect.will = _read_will(cursor, version, flags)
    # In 3.1 the packet's length takes precedence over these two flags.
    if flags & _USER and (cursor.remaining() or version != V31):
        connect.user = cursor.text("the user name")
    if flags & _PASSWORD and (cursor.remaining() or version != V31):
        connect.password = cursor.binary()
    cursor.finish()
    _check_connect(connect)


def _read_will(cursor: Cursor, version: int, flags: int) -> Will:
    qos, retain = flags >> 3 & 3, flags >> 5 & 1
    if qos == 3:
        raise malformed("the will has QoS 3")
    given = p.read_properties(cursor, p.OF_WILL) if version == V5 else {}
    name = cursor.text("the will's topic name")
    check_name(name, "the will's topic name")
    return Will(name, cursor.binary(), qos << 1 | retain, given)


def _check_connect(connect: Connect) -> None:
    if p.AUTHENTICATION_METHOD in connect.properties:
        text = "enhanced authentication is not supported; send a user name and a password"
        raise Violation(ReasonCode.BAD_AUTHENTICATION_METHOD, text)
    if p.AUTHENTICATION_DATA in connect.properties:
        raise protocol_error("authentication data without a method")
    may_be_assigned = connect.version == V5 or (connect.version == V311 and connect.clean_start)
    if not connect.client_id and not may_be_assigned:
        text = "an empty client identifier needs MQTT 5, or 3.1.1 with a clean session"
        raise Violation(ReasonCode.CLIENT_ID_NOT_VALID, text)


def read_filters_head(cursor: Cursor, version: int, allowed: set[int]) -> tuple[int, int]:
    """The packet identifier, and the subscription identifier or 0, of SUBSCRIBE or UNSUBSCRIBE."""
    packet_id = cursor.packet_id()
    given = p.read_properties(cursor, allowed) if version == V5 else {}
    if not cursor.remaining():
        raise protocol_error("the packet has no topic filter")
    return packet_id, given.get(p.SUBSCRIPTION_ID, 0)


def read_filter(cursor: Cursor, version: int) -> str:
    topic_filter = cursor.text("a topic filter")
    if version != V5:
        check_filter(topic_filter)  # Only MQTT 5 has a reason code for one bad filter.
    return topic_filter


def read_subscription(cursor: Cursor, version: int, identifier: int, bridge: bool) -> Subscription:
    topic_filter, options = read_filter(cursor, version), cursor.integer(1)
    if options & (0xC0 if version == V5 else 0xFC):
        raise malformed("reserved subscription options are set")
    if options & QOS == 3 or options >> 4 == 3:
        raise protocol_error("a subscription asks for QoS 3 or retain handling 3")
    if options & NO_LOCAL and is_shared(topic_filter):
        raise protocol_error("a shared subscription cannot have No Local")
    if bridge and not is_shared(topic_filter):
        options |= NO_LOCAL | RETAIN_AS_PUBLISHED
    return Subscription(topic_filter, options, identifier)


def read_ack_reason(cursor: Cursor, version: int) -> int:
    """Reads what follows the packet identifier in PUBACK, PUBREC, PUBREL or PUBCOMP."""
    return _read_reason(cursor, version, p.OF_ACK)[0] if cursor.remaining() else 0


def read_disconnect(cursor: Cursor, version: int) -> tuple[int, int | None]:
    """The reason code, and any new session expiry interval."""
    reason, given = _read_reason(cursor, version, p.OF_DISCONNECT)
    return reason, given.get(p.SESSION_EXPIRY)


def _read_reason(cursor: Cursor, version: int, allowed: set[int]) -> tuple[int, p.Properties]:
    reason = cursor.integer(1) if version == V5 and cursor.remaining() else 0
    given = p.read_properties(cursor, allowed) if version == V5 and cursor.remaining() else {}
    cursor.finish()
    return reason, given
