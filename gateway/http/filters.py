"""Picking messages out by id, correlation id, routing key or a header's value."""

import base64
import re
import uuid
from contextlib import suppress
from typing import Any

from msgspec import Struct

from keepwhile.actors.model.messages import Messages, mqtt_name, split_route
from keepwhile.gateway.core import encodings
from keepwhile.gateway.core.message import storable
from keepwhile.gateway.http.table import bad_request
from keepwhile.gateway.stomp import wire as stomp_wire

# A header may hold these as numbers or flags, whose bytes differ from protocol to protocol.
_NOT_ONLY_TEXT = re.compile(r"[-+.0-9e]*|true|false")


class Filter(Struct, kw_only=True):
    """The fields that every route which searches messages takes."""

    message_id: str | None = None
    correlation_id: str | None = None
    routing_key: str | None = None
    header: str | None = None


class _Value:
    """A value as the API shows it, and the bytes that it can have in a message's properties."""

    def __init__(self, text: str) -> None:
        self._shown: list[str | bytes] = [text]
        spellings = [text.encode(), stomp_wire.escape(text)]
        with suppress(ValueError):
            identifier = uuid.UUID(text)
            self._shown += [identifier.urn, str(identifier), identifier.bytes]
            spellings += [identifier.bytes, str(identifier).encode()]
        if re.fullmatch("[0-9]{1,20}", text) and (number := int(text)) < 1 << 64:
            # AMQP 1.0's ulong, smallulong and ulong0.
            spellings.append(b"\x80" + number.to_bytes(8))
            spellings += [b"\x53%c" % number] if number < 256 else []
            spellings += [b"\x44"] if number == 0 else []
        with suppress(ValueError):
            if isinstance(binary := storable(base64.b64decode(text, validate=True)), bytes):
                self._shown.append(binary)
                spellings.append(binary)
        self.spellings = list(dict.fromkeys(spellings))

    def equals(self, value: Any) -> bool:
        if isinstance(value, list | dict):
            return False
        plain = storable(value)
        return (str(plain).lower() if isinstance(plain, int | float) else plain) in self._shown


class Sought:
    """The messages that meet every condition of a filter. Without any, it is false, and all do."""

    def __init__(self, given: Filter) -> None:
        self._key = None if given.routing_key is None else given.routing_key.encode()
        self._id = None if given.message_id is None else _Value(given.message_id)
        self._correlation = None if given.correlation_id is None else _Value(given.correlation_id)
        self._header_name, self._header = "", None
        telling = self._id or self._correlation
        if given.header is not None:
            self._header_name, equals, text = given.header.partition("=")
            if not self._header_name or not equals:
                raise bad_request(f"'header' should look like NAME=VALUE, not '{given.header}'")
            self._header = _Value(text)
            if not _NOT_ONLY_TEXT.fullmatch(text):
                telling = telling or self._header
        # If there are any, every match has one of these in its properties.
        self._spellings = telling.spellings if telling else []

    def __bool__(self) -> bool:
        return self._key is not None or bool(self._id or self._correlation or self._header)

    @property
    def needles(self) -> list[bytes]:
        """What a store, which knows no protocol, can look for in routes and properties."""
        return self._spellings or ([self._key, self._key.replace(b"/", b".")] if self._key else [])

    def among(self, messages: Messages) -> list[int]:
        return [index for index in range(len(messages)) if self._matches(messages, index)]

    def _matches(self, messages: Messages, index: int) -> bool:
        route, properties = messages.routes[index], messages.properties[index]
        if self._key is not None and self._key not in (split_route(route)[1], mqtt_name(route)):
            return False
        if not (self._id or self._correlation or self._header):
            return True
        # What the broker has added to a message is not among its bytes.
        is_plain = not (messages.facts and messages.facts[index])
        if is_plain and self._spellings and not any(s in properties for s in self._spellings):
            return False
        message = encodings.neutral(messages, index)
        conditions = (
            (self._id, message.message_id),
            (self._correlation, message.correlation_id),
            (self._header, message.headers.get(self._header_name)),
        )
        return all(wanted is None or wanted.equals(value) for wanted, value in conditions)
