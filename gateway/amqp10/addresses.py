"""RabbitMQ's address formats: v2 (`/queues/Q`, `/exchanges/X/KEY`) and the older v1."""

import re
from typing import NamedTuple
from urllib.parse import quote, unquote

from keepwhile.actors.model.messages import KEY_BYTES_MAX, make_route
from keepwhile.actors.model.vocabulary import Code, Refused
from keepwhile.gateway.core.message import TOPIC_EXCHANGE

MANAGEMENT = "/management"

_BAD_ESCAPE = re.compile("%(?![0-9A-Fa-f]{2})")


class Address(NamedTuple):
    """An exchange and a key. A queue is the default exchange, with its name as the key."""

    exchange: str
    key: str | None  # None takes it from each message's subject.
    v1: bool = False
    declares: bool = False  # Whether attaching creates the queue.

    @property
    def queue(self) -> str | None:
        return None if self.exchange else self.key

    def route(self, subject: str | None = None) -> bytes:
        key = _checked(subject or "") if self.key is None else self.key
        return make_route(self.exchange.encode(), key.encode())


def escape(name: str) -> str:
    return quote(name, safe="", errors="replace")


def queue_address(name: str) -> str:
    return f"/queues/{escape(name)}"


def _checked(name: str) -> str:
    if len(name.encode()) > KEY_BYTES_MAX:
        raise Refused(Code.INVALID, f"'{name:.40}...' is longer than {KEY_BYTES_MAX} bytes")
    return name


def unescape(segment: str) -> str:
    try:
        if not _BAD_ESCAPE.search(segment):
            return _checked(unquote(segment, errors="strict"))
    except UnicodeDecodeError:
        pass
    raise Refused(Code.INVALID, f"'{segment:.100}' is not percent-encoded UTF-8")


def _invalid(address: str) -> Refused:
    forms = "/queues/QUEUE, /exchanges/EXCHANGE or /exchanges/EXCHANGE/KEY"
    return Refused(Code.INVALID, f"bad address '{address:.100}': expected {forms}")


def parse_v2(address: str) -> Address:
    match address.split("/", 4):
        case ["", "queues", queue] if queue:
            return Address("", unescape(queue))
        case ["", "exchanges", exchange, *key] if len(key) < 2:
            if (exchange := unescape(exchange)) not in ("", "amq.default"):
                return Address(exchange, unescape(key[0]) if key else "")
    raise _invalid(address)


def parse(address: str) -> Address:
    if address.startswith(("/queues/", "/exchanges/")):
        return parse_v2(address)
    if not address.startswith("/"):
        return Address("", _checked(address), v1=True, declares=True)
    match [_checked(part.replace("%2F", "/")) for part in address.split("/", 4)[1:]]:
        case ["exchange", exchange, *key] if len(key) < 2:
            exchange = "" if exchange == "amq.default" else exchange
            return Address(exchange, key[0] if key else None, v1=True)
        case ["topic", topic]:
            return Address(TOPIC_EXCHANGE, topic, v1=True)
        case ["amq", "queue", queue] if queue:
            return Address("", queue, v1=True)
        case ["queue", queue] if queue:
            return Address("", queue, v1=True, declares=True)
        case ["queue"]:
            return Address("", None, v1=True)
    raise _invalid(address)
