"""Every method, and the payload of its frame.

    +----------+-----------+---------------------------------+
    | class: 2 | method: 2 | arguments, as the layout has it |
    +----------+-----------+---------------------------------+

In a layout, B, H, I and Q are integers of 1, 2, 4 and 8 bytes, `s` is a short string, `S` a long
one and `F` a table. `?` is a bit, and neighbouring bits share a byte. `_` is two reserved bytes.
"""

# Compiled by mypyc.

from typing import Any, Final

from librt.strings import BytesWriter, read_u32_be
from mypy_extensions import i64

from keepwhile.gateway.amqp091 import tables
from keepwhile.gateway.amqp091.errors import Malformed

_WIDTHS: Final = {"B": 1, "H": 2, "I": 4, "Q": 8}
BY_ID: Final[dict[int, "Method"]] = {}


class Method:
    def __init__(self, name: str, class_id: int, method_id: int, layout: str = "") -> None:
        self.name = name
        self.class_id = class_id
        self.id = class_id << 16 | method_id  # These are the first four bytes of its payload.
        self.layout = layout
        BY_ID[self.id] = self


CONNECTION_START: Final = Method("connection.start", 10, 10, "BBFSS")
CONNECTION_START_OK: Final = Method("connection.start-ok", 10, 11, "FsSs")
CONNECTION_SECURE: Final = Method("connection.secure", 10, 20, "S")
CONNECTION_SECURE_OK: Final = Method("connection.secure-ok", 10, 21, "S")
CONNECTION_TUNE: Final = Method("connection.tune", 10, 30, "HIH")
CONNECTION_TUNE_OK: Final = Method("connection.tune-ok", 10, 31, "HIH")
CONNECTION_OPEN: Final = Method("connection.open", 10, 40, "ss?")
CONNECTION_OPEN_OK: Final = Method("connection.open-ok", 10, 41, "s")
CONNECTION_CLOSE: Final = Method("connection.close", 10, 50, "HsI")
CONNECTION_CLOSE_OK: Final = Method("connection.close-ok", 10, 51)
CONNECTION_BLOCKED: Final = Method("connection.blocked", 10, 60, "s")
CONNECTION_UNBLOCKED: Final = Method("connection.unblocked", 10, 61)
CONNECTION_UPDATE_SECRET: Final = Method("connection.update-secret", 10, 70, "Ss")
CONNECTION_UPDATE_SECRET_OK: Final = Method("connection.update-secret-ok", 10, 71)
CHANNEL_OPEN: Final = Method("channel.open", 20, 10, "s")
CHANNEL_OPEN_OK: Final = Method("channel.open-ok", 20, 11, "S")
CHANNEL_FLOW: Final = Method("channel.flow", 20, 20, "?")
CHANNEL_FLOW_OK: Final = Method("channel.flow-ok", 20, 21, "?")
CHANNEL_CLOSE: Final = Method("channel.close", 20, 40, "HsI")
CHANNEL_CLOSE_OK: Final = Method("channel.close-ok", 20, 41)
ACCESS_REQUEST: Final = Method("access.request", 30, 10, "s?????")
ACCESS_REQUEST_OK: Final = Method("access.request-ok", 30, 11, "H")
EXCHANGE_DECLARE: Final = Method("exchange.declare", 40, 10, "_ss?????F")
EXCHANGE_DECLARE_OK: Final = Method("exchange.declare-ok", 40, 11)
EXCHANGE_DELETE: Final = Method("exchange.delete", 40, 20, "_s??")
EXCHANGE_DELETE_OK: Final = Method("exchange.delete-ok", 40, 21)
EXCHANGE_BIND: Final = Method("exchange.bind", 40, 30, "_sss?F")
EXCHANGE_BIND_OK: Final = Method("exchange.bind-ok", 40, 31)
EXCHANGE_UNBIND: Final = Method("exchange.unbind", 40, 40, "_sss?F")
EXCHANGE_UNBIND_OK: Final = Method("exchange.unbind-ok", 40, 51)
QUEUE_DECLARE: Final = Method("queue.declare", 50, 10, "_s?????F")
QUEUE_DECLARE_OK: Final = Method("queue.declare-ok", 50, 11, "sII")
QUEUE_BIND: Final = Method("queue.bind", 50, 20, "_sss?F")
QUEUE_BIND_OK: Final = Method("queue.bind-ok", 50, 21)
QUEUE_PURGE: Final = Method("queue.purge", 50, 30, "_s?")
QUEUE_PURGE_OK: Final = Method("queue.purge-ok", 50, 31, "I")
QUEUE_DELETE: Final = Method("queue.delete", 50, 40, "_s???")
QUEUE_DELETE_OK: Final = Method("queue.delete-ok", 50, 41, "I")
QUEUE_UNBIND: Final = Method("queue.unbind", 50, 50, "_sssF")
QUEUE_UNBIND_OK: Final = Method("queue.unbind-ok", 50, 51)
BASIC_QOS: Final = Method("basic.qos", 60, 10, "IH?")
BASIC_QOS_OK: Final = Method("basic.qos-ok", 60, 11)
BASIC_CONSUME: Final = Method("basic.consume", 60, 20, "_ss????F")
BASIC_CONSUME_OK: Final = Method("basic.consume-ok", 60, 21, "s")
BASIC_CANCEL: Final = Method("basic.cancel", 60, 30, "s?")
BASIC_CANCEL_OK: Final = Method("basic.cancel-ok", 60, 31, "s")
BASIC_PUBLISH: Final = Method("basic.publish", 60, 40, "_ss??")
BASIC_RETURN: Final = Method("basic.return", 60, 50, "Hsss")
BASIC_DELIVER: Final = Method("basic.deliver", 60, 60, "sQ?ss")
BASIC_GET: Final = Method("basic.get", 60, 70, "_s?")
BASIC_GET_OK: Final = Method("basic.get-ok", 60, 71, "Q?ssI")
BASIC_GET_EMPTY: Final = Method("basic.get-empty", 60, 72, "s")
BASIC_ACK: Final = Method("basic.ack", 60, 80, "Q?")
BASIC_REJECT: Final = Method("basic.reject", 60, 90, "Q?")
BASIC_RECOVER_ASYNC: Final = Method("basic.recover-async", 60, 100, "?")
BASIC_RECOVER: Final = Method("basic.recover", 60, 110, "?")
BASIC_RECOVER_OK: Final = Method("basic.recover-ok", 60, 111)
BASIC_NACK: Final = Method("basic.nack", 60, 120, "Q??")
CONFIRM_SELECT: Final = Method("confirm.select", 85, 10, "?")
CONFIRM_SELECT_OK: Final = Method("confirm.select-ok", 85, 11)
TX_SELECT: Final = Method("tx.select", 90, 10)
TX_SELECT_OK: Final = Method("tx.select-ok", 90, 11)
TX_COMMIT: Final = Method("tx.commit", 90, 20)
TX_COMMIT_OK: Final = Method("tx.commit-ok", 90, 21)
TX_ROLLBACK: Final = Method("tx.rollback", 90, 30)
TX_ROLLBACK_OK: Final = Method("tx.rollback-ok", 90, 31)


def read_method(data: bytes, at: i64, end: i64) -> tuple[Method, list[Any]]:
    """Reads the payload between `at` and `end`."""
    if end - at < 4:
        raise Malformed(f"a method frame of only {end - at} bytes")
    method_id = int(read_u32_be(data, at))
    method = BY_ID.get(method_id)
    if method is None:
        raise Malformed(f"unknown method {method_id & 0xFFFF} of class {method_id >> 16}")
    try:
        return method, _read_arguments(method.layout, data, at + 4, end)
    except Malformed as error:
        raise Malformed(f"cannot decode {method.name}: {error.text}") from None


def _read_arguments(layout: str, data: bytes, start: i64, limit: i64) -> list[Any]:
    values: list[Any] = []
    at = start
    bit = 0
    for kind in layout:
        if kind == "?":
            if not bit:
                at += 1
            values.append(at <= limit and bool(data[at - 1] >> bit & 1))
            bit += 1
            continue
        if kind == "s":
            end = tables.text_end(data, at, limit)
            values.append(data[at + 1 : end].decode())
        elif kind == "S":
            end = tables.long_end(data, at, limit)
            values.append(data[at + 4 : end])
        elif kind == "F":
            end = tables.long_end(data, at, limit)
            values.append(tables.read_table(data, at + 4, end))
        elif kind == "_":
            end = at + 2
        else:
            end = at + _WIDTHS[kind]
            values.append(int.from_bytes(data[at:end]))
        at, bit = end, 0
    if at != limit:
        raise Malformed(f"its arguments take {at - start} bytes, but it has {limit - start}")
    return values


def encode_method(method: Method, arguments: tuple[Any, ...]) -> bytes:
    """Returns a payload. Text is cut, and counts are capped, to what their fields hold."""
    out = BytesWriter()
    out.write(method.id.to_bytes(4, "big"))
    if method.layout.startswith("_"):
        out.write(b"\0\0")
    bit = 0
    for kind, value in zip(method.layout.lstrip("_"), arguments, strict=True):
        if kind == "?":
            if not bit:
                out.append(0)
            if value:
                out[-1] |= 1 << bit
            bit += 1
            continue
        bit = 0
        if kind == "s":
            tables.write_short(out, _shortened(value))
        elif kind == "S":
            tables.write_long(out, value)
        elif kind == "F":
            tables.write_long(out, tables.encode_table(value))
        else:
            width = _WIDTHS[kind]
            out.write(min(int(value), (1 << 8 * width) - 1).to_bytes(width, "big"))
    return out.getvalue()


def _shortened(value: str | bytes) -> bytes:
    raw = value.encode(errors="replace") if isinstance(value, str) else value
    if len(raw) <= tables.SHORT_STRING_BYTES_MAX:
        return raw
    return raw[: tables.SHORT_STRING_BYTES_MAX - 3].decode(errors="ignore").encode() + b"..."
