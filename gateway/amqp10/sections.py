"""Reads and checks the sections of a message.

A stored message is its bytes as they came, cut in two. Where the body is one binary or one string,
the cut is just before its content. Otherwise it is before the first body section.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

from keepwhile.actors.model.vocabulary import Code, Refused
from keepwhile.gateway.amqp10.codec import Decoder, entries_at, malformed, span
from keepwhile.gateway.amqp10.composites import Header, Properties, from_fields
from keepwhile.gateway.amqp10.values import Symbol, ULong

HEAD_BYTES_MAX = 1024 * 1024

(
    HEADER,
    DELIVERY_ANNOTATIONS,
    MESSAGE_ANNOTATIONS,
    PROPERTIES,
    APPLICATION_PROPERTIES,
    DATA,
    SEQUENCE,
    VALUE,
    FOOTER,
) = range(0x70, 0x79)

_NAMES = (
    "header:list",
    "delivery-annotations:map",
    "message-annotations:map",
    "properties:list",
    "application-properties:map",
    "data:binary",
    "amqp-sequence:list",
    "amqp-value:*",
    "footer:map",
)
_CODES: dict[Any, int] = {
    descriptor: code
    for code, name in enumerate(_NAMES, HEADER)
    for descriptor in (code, f"amqp:{name}")
}
_BODY_TYPES = {DATA: bytes, SEQUENCE: list, FOOTER: dict}

# "binary" and "text" are an amqp-value of that type; "sections" is any other body, or none.
BodyKind = Literal["data", "binary", "text", "sections"]
_PLAIN_BODIES: dict[tuple[int, int], BodyKind] = {
    (DATA, 0xA0): "data",
    (DATA, 0xB0): "data",
    (VALUE, 0xA0): "binary",
    (VALUE, 0xB0): "binary",
    (VALUE, 0xA1): "text",
    (VALUE, 0xB1): "text",
}
_NO_HEADER, _NO_PROPERTIES = Header(), Properties()


@dataclass(slots=True)
class Head:
    """All that comes before the body."""

    header: Header = _NO_HEADER
    annotations: dict[Any, Any] = field(default_factory=dict)
    properties: Properties = _NO_PROPERTIES
    application: dict[Any, Any] = field(default_factory=dict)
    places: dict[int, int] = field(default_factory=dict)  # Where each section's value starts.
    end: int = 0  # Where the first body section starts.
    kind: BodyKind = "sections"
    cut: int = 0


def section_at(data: bytes, at: int) -> tuple[int, int]:
    """A section's code, and where its value starts."""
    if data[at : at + 2] == b"\0\x53" and at + 2 < len(data):
        descriptor, value_at = data[at + 2], at + 3
    elif data[at]:
        raise malformed("a message holds something that is no section")
    else:
        decoder = Decoder(data, at + 1)
        descriptor, value_at = decoder.read(), decoder.at
    if not isinstance(descriptor, int | str) or descriptor not in _CODES:
        raise malformed(f"unknown message section {descriptor!r:.60}")
    return _CODES[descriptor], value_at


def _keyed(value: Any, what: str, *key_types: type) -> dict[Any, Any]:
    if value is None:
        return {}
    if not isinstance(value, dict) or not all(type(key) in key_types for key in value):
        raise malformed(f"{what} must be a map with text keys")
    return value


def read_head(data: bytes, size: int) -> Head:
    """`size` is that of the whole message, of which `data` may be just the part before the cut."""
    head = Head()
    decoder = Decoder(data)
    previous = at = 0
    while at < len(data):
        code, decoder.at = section_at(data, at)
        if code >= DATA:
            break
        if code <= previous:
            raise malformed("a message's sections are repeated or out of order")
        head.places[code], previous = decoder.at, code
        value = decoder.read()
        if code == HEADER:
            head.header = from_fields(Header, value)
        elif code == PROPERTIES:
            head.properties = from_fields(Properties, value)
        elif code == APPLICATION_PROPERTIES:
            head.application = _keyed(value, "application-properties", str, Symbol)
        elif code == MESSAGE_ANNOTATIONS:
            head.annotations = _keyed(value, "message-annotations", Symbol, str, ULong)
        at = decoder.at
    head.end = head.cut = at
    if at < len(data) and decoder.at < len(data):
        kind = _PLAIN_BODIES.get((code, data[decoder.at]))
        if kind is not None and (content := span(data, decoder.at))[1] == size:
            head.kind, head.cut = kind, content[0]
    return head


def read_body(data: bytes, at: int = 0) -> list[tuple[int, Any]]:
    """The codes and values of the body sections, and of the footer."""
    decoder = Decoder(data, at)
    sections: list[tuple[int, Any]] = []
    while decoder.at < len(data):
        code, decoder.at = section_at(data, decoder.at)
        previous = sections[-1][0] if sections else None
        repeats = code == previous and code in (DATA, SEQUENCE)
        if code < DATA or not (previous is None or repeats or previous < code == FOOTER):
            raise malformed("a message's sections are repeated or out of order")
        decoder.spend(1)
        value = decoder.read()
        if code != VALUE and type(value) is not _BODY_TYPES[code]:
            raise malformed(f"section {_NAMES[code - HEADER]} has the wrong type")
        sections.append((code, value))
    return sections


def is_utf8(text: bytes) -> bool:
    try:
        return text.isascii() or bool(text.decode())
    except UnicodeDecodeError:
        return False


def split(message: bytes) -> tuple[Head, bytes, bytes]:
    """Checks a whole message, so that no consumer can choke on it, and cuts it in two."""
    head = read_head(message, len(message))
    if head.end > HEAD_BYTES_MAX:
        text = f"the sections before the body take more than {HEAD_BYTES_MAX} bytes"
        raise Refused(Code.TOO_LARGE, text)
    properties, body = message[: head.cut], message[head.cut :]
    if head.kind == "sections":
        read_body(body)
    elif head.kind == "text" and not is_utf8(body):
        raise malformed("the body is a string, but not UTF-8")
    if any(type(key) is str for key in head.annotations):
        properties = _with_symbol_keys(properties, head.places[MESSAGE_ANNOTATIONS])
    return head, properties, body


def _with_symbol_keys(properties: bytes, annotations_at: int) -> bytes:
    """Some clients send strings as annotation keys, which others refuse to read."""
    mended = bytearray(properties)
    for key, key_at, _, _ in entries_at(properties, annotations_at):
        if mended[key_at] in (0xA1, 0xB1):
            if not key.isascii():
                raise malformed("the keys of message-annotations must be ASCII")
            mended[key_at] += 2
    return bytes(mended)
