"""The NATIVE encoding: properties are a msgpack map, or no bytes at all."""

# Compiled by mypyc.

from datetime import UTC, datetime
from typing import Any

import msgspec
from msgspec import msgpack

from keepwhile.actors.model.messages import Facts
from keepwhile.actors.model.native import PROPERTIES_BYTES_MAX, Properties
from keepwhile.actors.model.vocabulary import Code, Refused
from keepwhile.gateway.core.message import (
    AMQP_BODY_TYPE,
    FACT_HEADERS,
    NESTING_MAX,
    Message,
    facts_of,
)
from keepwhile.gateway.zeromq.errors import UNDECODABLE

_SCALARS = frozenset({type(None), bool, int, float, str, bytes, datetime})
_IDS = frozenset({type(None), str, bytes})
_FACT_HEADERS = frozenset(FACT_HEADERS)
_FIELDS = Properties.__struct_fields__
_TIMESTAMP_MS_MAX = 253_402_300_799_999
_NONE = Properties()
_decode = msgpack.Decoder(Properties).decode
_encode = msgpack.Encoder().encode


def decode(properties: bytes, body: bytes) -> Message:
    if not properties:
        return Message(body)
    return Message(body, **msgspec.structs.asdict(_decode(properties)))


def encode(message: Message) -> tuple[bytes, bytes]:
    values = {
        name: _plain(value) for name in _FIELDS if (value := getattr(message, name)) is not None
    }
    if message.body_kind == "amqp":
        values.setdefault("type", AMQP_BODY_TYPE)
    if not 0 <= values.get("timestamp_ms", 0) <= _TIMESTAMP_MS_MAX:
        del values["timestamp_ms"]
    if "priority" in values:
        values["priority"] = min(max(values["priority"], 0), 255)
    return _pack(Properties(**values)), message.body


def _pack(properties: Properties) -> bytes:
    return b"" if properties == _NONE else _encode(properties)


def _plain(value: Any) -> Any:
    """Another protocol's value in the types that msgpack has."""
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return value.encode(errors="replace").decode()
    if isinstance(value, int):
        return int(value) if -(1 << 63) <= value < 1 << 64 else str(value)
    if isinstance(value, float):
        return float(value)
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if isinstance(value, dict):
        return {_plain(str(key)): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, datetime):
        return value if value.tzinfo else value.replace(tzinfo=UTC)
    return str(value)


def check_value(value: Any, what: str, depth: int = 0) -> None:
    """Refuses what the neutral form cannot hold."""
    if type(value) in _SCALARS:
        return
    if depth >= NESTING_MAX:
        raise Refused(Code.INVALID, f"{what} are nested more than {NESTING_MAX} deep")
    if isinstance(value, dict):
        if not all(type(key) is str for key in value):
            raise Refused(Code.INVALID, f"{what} hold a map with a key that is not text")
        value = value.values()
    elif not isinstance(value, list):
        raise Refused(Code.INVALID, f"{what} hold a msgpack extension other than a timestamp")
    for item in value:
        check_value(item, what, depth + 1)


def admit(column: list[bytes]) -> tuple[list[Facts | None] | None, set[str]]:
    """Validates a publish's properties, and returns their facts and the user ids they claim.

    Takes the BCC header, which no consumer may see, out of `column`.
    """
    facts: list[Facts | None] | None = None
    users = set()
    index = 0
    if max(map(len, column)) > PROPERTIES_BYTES_MAX:
        text = f"a message's properties are larger than {PROPERTIES_BYTES_MAX} bytes"
        raise Refused(Code.TOO_LARGE, text)
    try:
        # This runs for each message, so the usual one takes no call of our own.
        for index, packed in enumerate(column):
            if not packed:
                continue
            found = _decode(packed)
            if type(found.message_id) not in _IDS or type(found.correlation_id) not in _IDS:
                raise Refused(Code.INVALID, "message_id and correlation_id are text or bytes")
            if found.user_id is not None:
                users.add(found.user_id)
            headers = found.headers
            if headers and not _SCALARS.issuperset(map(type, headers.values())):
                check_value(headers, "headers")
            if found.priority or found.ttl_ms is not None or not _FACT_HEADERS.isdisjoint(headers):
                facts = facts or [None] * len(column)
                facts[index] = facts_of(headers, found.priority, found.ttl_ms)
                if headers.pop("BCC", None) is not None:
                    column[index] = _pack(found)
    except (Refused, *UNDECODABLE) as error:
        raise Refused(Code.INVALID, f"invalid properties of message {index}: {error}") from None
    return facts, users
