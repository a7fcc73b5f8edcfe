"""The neutral form, through which a message passes to a consumer of another protocol."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any, Literal

from keepwhile.actors.model.messages import KEY_BYTES_MAX, NO_FACTS, Death, Facts
from keepwhile.actors.model.policy import TTL_MS_MAX
from keepwhile.actors.model.routing import broker_headers
from keepwhile.actors.model.vocabulary import Code, Refused

# The headers that `facts_of` reads. A hot path that finds none of them can skip it.
TEXT_FACT_HEADERS = ("x-key", "x-producer", "x-sequence", "x-delay")  # The others take lists.
FACT_HEADERS = (*TEXT_FACT_HEADERS, "CC", "BCC", "x-cc")

# Where MQTT's topic names, and the other protocols' /topic/ addresses, meet.
TOPIC_EXCHANGE = "amq.topic"
# What marks a body of encoded AMQP 1.0 sections: its type or, where there is none, content type.
AMQP_BODY_TYPE = "amqp-1.0"
AMQP_BODY_CONTENT_TYPE = "message/vnd.rabbitmq.amqp"

NESTING_MAX = 32
_EXTRA_KEYS_MAX = 1000
_KEY_BYTES_MAX = 1024
_INT64_MAX = (1 << 63) - 1


@dataclass(slots=True)
class Message:
    """Header values are None, bool, int, float, Decimal, str, bytes, datetime, list or dict."""

    body: bytes = b""
    # "text" is known to be UTF-8; "amqp" is encoded AMQP 1.0 body sections.
    body_kind: Literal["data", "text", "amqp"] = "data"
    headers: dict[str, Any] = field(default_factory=dict)
    persistent: bool = False
    priority: int | None = None
    ttl_ms: int | None = None
    message_id: str | bytes | None = None
    correlation_id: str | bytes | None = None
    reply_to: str | None = None  # A queue's name.
    reply_topic: str | None = None  # An MQTT topic name.
    content_type: str | None = None
    content_encoding: str | None = None
    timestamp_ms: int | None = None
    type: str | None = None
    app_id: str | None = None
    user_id: str | None = None


def _text(value: Any, header: str, bytes_max: int) -> str:
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    elif isinstance(value, int) and not isinstance(value, bool):
        value = str(value)
    if not isinstance(value, str) or len(value.encode()) > bytes_max:
        raise Refused(Code.INVALID, f"header '{header}' takes text of up to {bytes_max} bytes")
    return value


def _integer(value: Any, header: str) -> int:
    try:
        number = int(value)  # Some protocols have only text for headers.
    except (TypeError, ValueError, OverflowError):
        raise Refused(Code.INVALID, f"header '{header}' must be a whole number") from None
    if abs(number) > _INT64_MAX:
        raise Refused(Code.INVALID, f"header '{header}' is out of range")
    return number


def _keys(headers: dict[str, Any], header: str) -> tuple[str, ...]:
    keys = headers.get(header)
    if keys is None:
        return ()
    if not isinstance(keys, list) or len(keys) > _EXTRA_KEYS_MAX:
        limit = f"a list of up to {_EXTRA_KEYS_MAX} routing keys"
        raise Refused(Code.INVALID, f"header '{header}' must be {limit}")
    return tuple(_text(key, header, KEY_BYTES_MAX) for key in keys if isinstance(key, str | bytes))


def facts_of(
    headers: dict[str, Any], priority: int | None = None, ttl_ms: int | None = None
) -> Facts | None:
    """What the store must know of a message. Raises `Refused` for a header that it cannot use."""
    if ttl_ms is not None and not 0 <= ttl_ms <= TTL_MS_MAX:
        raise Refused(Code.INVALID, f"invalid expiration {ttl_ms}: not within 0 to {TTL_MS_MAX} ms")
    key, producer, delay = headers.get("x-key"), headers.get("x-producer"), headers.get("x-delay")
    sequence = 0
    if producer is not None:
        sequence = _integer(headers.get("x-sequence"), "x-sequence")
        if sequence < 0:
            raise Refused(Code.INVALID, "header 'x-sequence' must not be negative")
    facts = Facts(
        priority=min(max(priority or 0, 0), 255),
        ttl_ms=ttl_ms,
        key=None if key is None else _text(key, "x-key", _KEY_BYTES_MAX),
        producer="" if producer is None else _text(producer, "x-producer", KEY_BYTES_MAX),
        sequence=sequence,
        delay_ms=0 if delay is None else min(max(_integer(delay, "x-delay"), 0), TTL_MS_MAX),
        cc=_keys(headers, "CC") + _keys(headers, "x-cc"),
        bcc=_keys(headers, "BCC"),
    )
    return None if facts == NO_FACTS else facts


def added_headers(facts: Facts) -> dict[str, Any]:
    """The headers that the broker adds to a message: `x-death` and its kin, and annotations."""
    headers = broker_headers(facts)
    if facts.deaths:
        headers["x-death"] = [_death_table(death) for death in facts.deaths]
    return headers


def _death_table(death: Death) -> dict[str, Any]:
    table = {
        "count": death.count,
        "reason": death.reason,
        "queue": death.queue,
        "time": datetime.fromtimestamp(death.first_ms // 1000, UTC),
        "exchange": death.exchange,
        "routing-keys": list(death.keys),
    }
    if death.ttl_ms is not None:
        table["original-expiration"] = str(death.ttl_ms)
    return table


def storable(value: Any, depth: int = 0) -> Any:
    """A client's arguments as plain values that the tree can hold and compare."""
    if depth > NESTING_MAX:
        raise Refused(Code.INVALID, f"arguments are nested more than {NESTING_MAX} deep")
    if isinstance(value, dict):
        return {str(storable(key)): storable(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [storable(item, depth + 1) for item in value]
    if isinstance(value, bytes | bytearray):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return bytes(value)
    if value is None or isinstance(value, bool):
        return value
    for plain in (int, str, float):
        if isinstance(value, plain):
            return plain(value)
    if isinstance(value, Decimal):
        return float(value)
    if isinstance(value, datetime):
        return int(value.timestamp())
    return str(value)
