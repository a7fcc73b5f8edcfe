"""A message's properties, which are stored as the bytes that its content header ends with.

+----------+--------------------------------------------------+
| flags: 2 | a field for each flag that is set, highest first |
+----------+--------------------------------------------------+
"""

# Compiled by mypyc.

from collections.abc import Collection
from typing import Any, Final

from librt.strings import BytesWriter, read_u16_be, write_u16_be
from mypy_extensions import i64, u16

from keepwhile.gateway.amqp091 import tables
from keepwhile.gateway.amqp091.errors import Malformed
from keepwhile.gateway.core.message import FACT_HEADERS

CONTENT_TYPE: Final = 0x8000
CONTENT_ENCODING: Final = 0x4000
HEADERS: Final = 0x2000
DELIVERY_MODE: Final = 0x1000
PRIORITY: Final = 0x0800
CORRELATION_ID: Final = 0x0400
REPLY_TO: Final = 0x0200
EXPIRATION: Final = 0x0100
MESSAGE_ID: Final = 0x0080
TIMESTAMP: Final = 0x0040
TYPE: Final = 0x0020
USER_ID: Final = 0x0010
APP_ID: Final = 0x0008
CLUSTER_ID: Final = 0x0004

PERSISTENT: Final = 2

_FACT_HEADERS: Final = {name.encode(): name for name in FACT_HEADERS}
_FACT_INITIALS: Final = bytes({name[0] for name in _FACT_HEADERS})

# This maps the flag of each field that is present to its bytes, without their length.
Fields = dict[int, bytes]


class Properties:
    """Valid properties, and the few of them that the broker acts on. Raises `Malformed`."""

    def __init__(self, raw: bytes) -> None:
        self.raw = raw
        self.persistent = False
        self.priority = 0
        self.reply_to: bytes | None = None
        self.expiration: str | None = None
        self.user_id: str | None = None
        self.fact_headers: dict[str, Any] | None = None
        limit: i64 = len(raw)
        flags: i64 = int(read_u16_be(raw, 0))
        if flags & 3:
            raise Malformed("unknown property flags")
        at: i64 = 2
        flag: i64 = CONTENT_TYPE
        while flags:
            if flags & flag:
                flags ^= flag
                end = _field_end(flag, raw, at, limit)
                if flag == HEADERS:
                    self.fact_headers = _check_headers(raw, at + 4, end)
                elif flag == DELIVERY_MODE:
                    self.persistent = raw[at] == PERSISTENT
                elif flag == PRIORITY:
                    self.priority = raw[at]
                elif flag == REPLY_TO:
                    self.reply_to = raw[at + 1 : end]
                elif flag == EXPIRATION:
                    self.expiration = raw[at + 1 : end].decode()
                elif flag == USER_ID:
                    self.user_id = raw[at + 1 : end].decode()
                at = end
            flag >>= 1
        if at != limit:
            raise Malformed(f"the properties take {at} bytes, but there are {limit}")


def _field_end(flag: i64, raw: bytes, at: i64, limit: i64) -> i64:
    if flag == HEADERS:
        return tables.long_end(raw, at, limit)
    if flag & (CORRELATION_ID | MESSAGE_ID):
        return tables.short_end(raw, at, limit)
    if not flag & (DELIVERY_MODE | PRIORITY | TIMESTAMP):
        return tables.text_end(raw, at, limit)
    end = at + 8 if flag == TIMESTAMP else at + 1
    if end > limit:
        raise Malformed("a field is longer than what holds it")
    return end


def _check_headers(raw: bytes, at: i64, limit: i64) -> dict[str, Any] | None:
    """Checks every header, and returns those that the broker acts on, if there are any."""
    found: dict[str, Any] | None = None
    while at < limit:
        value_at = tables.text_end(raw, at, limit)
        end = tables.value_end(raw, value_at, limit, 0)
        if raw[at + 1] in _FACT_INITIALS and (name := _FACT_HEADERS.get(raw[at + 1 : value_at])):
            if found is None:
                found = {}
            found[name] = tables.read_value(raw, value_at, end, 0)
        at = end
    return found


def _length_bytes(flag: i64) -> i64:
    """Returns how many bytes of a field state its length."""
    if flag == HEADERS:
        return 4
    return 0 if flag & (DELIVERY_MODE | PRIORITY | TIMESTAMP) else 1


def split(raw: bytes) -> Fields:
    fields: Fields = {}
    flags: i64 = int(read_u16_be(raw, 0))
    at: i64 = 2
    flag: i64 = CONTENT_TYPE
    while flag >= CLUSTER_ID:
        if flags & flag:
            end = _field_end(flag, raw, at, len(raw))
            fields[flag] = raw[at + _length_bytes(flag) : end]
            at = end
        flag >>= 1
    return fields


def join(fields: Fields) -> bytes:
    flags: i64 = 0
    for present in fields:
        flags |= present
    out = BytesWriter()
    write_u16_be(out, u16(flags))
    flag: i64 = CONTENT_TYPE
    while flag >= CLUSTER_ID:
        if flags & flag:
            if flag == HEADERS:
                tables.write_long(out, fields[flag])
            elif _length_bytes(flag):
                tables.write_short(out, fields[flag])
            else:
                out.write(fields[flag])
        flag >>= 1
    return out.getvalue()


def read_headers(fields: Fields) -> dict[str, Any]:
    raw = fields.get(HEADERS, b"")
    return tables.read_table(raw, 0, len(raw))


def change_headers(fields: Fields, added: dict[str, Any], removed: Collection[str] = ()) -> None:
    """Other headers keep their bytes, and so their exact types."""
    raw = fields.get(HEADERS, b"")
    out = BytesWriter()
    at: i64 = 0
    while at < len(raw):
        value_at = tables.short_end(raw, at, len(raw))
        end = tables.value_end(raw, value_at, len(raw), 0)
        name = raw[at + 1 : value_at].decode()
        if name not in added and name not in removed:
            out.write(raw[at:end])
        at = end
    out.write(tables.encode_table(added))
    fields[HEADERS] = out.getvalue()
