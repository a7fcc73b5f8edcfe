"""Publishes that arrive in pieces: large, cut by a read, or interleaved with other channels."""

from struct import Struct

from keepwhile.actors.model.vocabulary import Code, Refused
from keepwhile.gateway.amqp091.replies import Reply, Violation

_content_header = Struct(">HxxQ").unpack_from
_BASIC_CLASS = 60
_PROPERTIES_AT = 12
# A smaller piece is copied, since a view would keep the whole read alive.
_VIEWED_BYTES_MIN = 32 * 1024
_BYTES_PER_PIECE = 64


class Partial:
    __slots__ = ("mandatory", "missing", "pieces", "properties", "route", "weight")

    def __init__(self, route: bytes, mandatory: bool) -> None:
        self.route = route
        self.mandatory = mandatory
        self.properties: bytes | None = None
        self.missing = 0  # Body bytes that no frame has announced yet.
        self.pieces: list[bytes | memoryview] = []
        self.weight = 0


class Assembler:
    """At most one publish per channel is under way."""

    __slots__ = ("_weight", "_weight_max", "partials")

    def __init__(self, message_bytes_max: int) -> None:
        self.partials: dict[int, Partial] = {}
        self._weight = 0
        self._weight_max = max(2 * message_bytes_max, 64 * 1024 * 1024)

    def forget(self, channel: int) -> None:
        if partial := self.partials.pop(channel, None):
            self._weight -= partial.weight

    def add_header(self, channel: int, payload: bytes) -> Partial:
        partial = self.partials.get(channel)
        if partial is None or partial.properties is not None:
            raise self.unexpected(channel, "a content header")
        if len(payload) < _PROPERTIES_AT + 2:
            raise Violation(Reply.FRAME_ERROR, f"a content header of only {len(payload)} bytes")
        class_id, partial.missing = _content_header(payload)
        if class_id != _BASIC_CLASS:
            raise self.unexpected(channel, f"a content header for class {class_id}")
        partial.properties = payload[_PROPERTIES_AT:]
        self._charge(partial, len(payload))
        return partial

    def start_body_frame(self, channel: int, size: int) -> None:
        partial = self.partials.get(channel)
        if partial is None or partial.properties is None:
            raise self.unexpected(channel, "a body frame")
        if size > partial.missing:
            text = f"a body is {size - partial.missing} bytes longer than its header says"
            raise Violation(Reply.FRAME_ERROR, text)
        partial.missing -= size
        self._charge(partial, size + _BYTES_PER_PIECE)

    def add_piece(self, channel: int, data: bytes, at: int, end: int) -> None:
        if at < end and (partial := self.partials.get(channel)):
            viewed = end - at >= _VIEWED_BYTES_MIN
            partial.pieces.append(memoryview(data)[at:end] if viewed else data[at:end])

    def unexpected(self, channel: int, got: str) -> Violation:
        partial = self.partials.get(channel)
        if partial is None:
            expected = "a method"
        else:
            expected = "a content header" if partial.properties is None else "a body frame"
        text = f"expected {expected} on channel {channel}, but got {got}"
        return Violation(Reply.UNEXPECTED_FRAME, text)

    def _charge(self, partial: Partial, weight: int) -> None:
        partial.weight += weight
        self._weight += weight
        if self._weight > self._weight_max:
            text = f"unfinished publishes hold more than {self._weight_max} bytes"
            raise Refused(Code.TOO_LARGE, text)
