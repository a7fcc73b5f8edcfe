"""Words the broker's answers, within what one client's version and limits allow."""

from collections.abc import Sequence

from keepwhile.actors.model.vocabulary import Code, Reason, Refused
from keepwhile.gateway.core.publisher import Problem
from keepwhile.gateway.mqtt import wire
from keepwhile.gateway.mqtt.properties import P, encode_property, user_properties
from keepwhile.gateway.mqtt.wire import V5, V31, ReasonCode, Violation, packet, varint

R = ReasonCode

# Any other code is an implementation specific error.
_REASON_CODES = {
    Code.ACCESS_REFUSED: R.NOT_AUTHORIZED,
    Code.NO_VHOST: R.NOT_AUTHORIZED,
    Code.LOGIN_FAILED: R.BAD_CREDENTIALS,
    Code.TOO_LARGE: R.PACKET_TOO_LARGE,
    Code.LIMIT: R.QUOTA_EXCEEDED,
    Code.MALFORMED: R.MALFORMED_PACKET,
    Code.MOVED: R.SERVER_MOVED,
    Code.INTERNAL: R.UNSPECIFIED,
}
_IN_CONNACK = _REASON_CODES | dict.fromkeys(
    (Code.UNAVAILABLE, Code.SHUTDOWN, Code.TAKEN_OVER, Code.FORCED), R.SERVER_UNAVAILABLE
)
_IN_DISCONNECT = _REASON_CODES | {
    Code.UNAVAILABLE: R.SERVER_BUSY,
    Code.SHUTDOWN: R.SERVER_SHUTTING_DOWN,
    Code.TAKEN_OVER: R.SESSION_TAKEN_OVER,
    Code.TIMEOUT: R.KEEP_ALIVE_TIMEOUT,
    Code.FORCED: R.ADMINISTRATIVE_ACTION,
    Code.NOT_FOUND: R.ADMINISTRATIVE_ACTION,
}
_REJECTIONS = {Reason.MAXLEN: R.QUOTA_EXCEEDED, Reason.UNAVAILABLE: R.IMPLEMENTATION_SPECIFIC}
# MQTT 3 has these return codes, and answers a client's other mistakes with silence.
_RETURN_CODES = {
    R.UNSUPPORTED_VERSION: 1,
    R.CLIENT_ID_NOT_VALID: 2,
    R.BAD_CREDENTIALS: 4,
    R.NOT_AUTHORIZED: 5,
}
_UNAVAILABLE_RETURN_CODE = 3
_REJECTIONS_NAMED_MAX = 100


def _reason_code(error: Refused, table: dict[Code, ReasonCode]) -> ReasonCode:
    if isinstance(error, Violation):
        return error.reason
    return table.get(error.code, R.IMPLEMENTATION_SPECIFIC)


def _explanation(error: Refused) -> list[bytes]:
    reason = encode_property(P.REASON_STRING, error.text)
    if address := (error.location or {}).get("mqtt"):
        return [encode_property(P.SERVER_REFERENCE, address), reason]
    return [reason]


class Replies:
    __slots__ = ("packet_bytes_max", "version", "wants_problems")

    def __init__(self) -> None:
        self.version = 0  # Until CONNECT says.
        self.packet_bytes_max = wire.PACKET_BYTES_MAX
        self.wants_problems = True

    def _fitted(
        self, first: int, head: bytes, optional: Sequence[bytes], tail: bytes = b""
    ) -> bytes:
        """A packet with those of the `optional` properties that the client has room for."""
        included = b""
        whole = packet(first, head + b"\0" + tail)
        for each in optional:
            more = included + each
            larger = packet(first, head + varint(len(more)) + more + tail)
            if len(larger) <= self.packet_bytes_max:
                included, whole = more, larger
        return whole

    def accept(self, session_present: bool, announced: Sequence[bytes]) -> bytes:
        head = b"%c\0" % (session_present and self.version != V31)
        if self.version != V5:
            return packet(wire.CONNACK, head)
        return self._fitted(wire.CONNACK, head, announced)

    def refuse(self, error: Refused) -> bytes:
        """The CONNACK, if any, for a client that is not let in."""
        reason = _reason_code(error, _IN_CONNACK)
        if self.version == V5:
            return self._fitted(wire.CONNACK, b"\0%c" % reason, _explanation(error))
        code = _RETURN_CODES.get(reason)
        if code is None and self.version and not isinstance(error, Violation):
            code = _UNAVAILABLE_RETURN_CODE
        return b"" if code is None else packet(wire.CONNACK, b"\0%c" % code)

    def disconnect(self, error: Refused) -> bytes:
        if self.version != V5:
            return b""
        reason = _reason_code(error, _IN_DISCONNECT)
        return self._fitted(wire.DISCONNECT, b"%c" % reason, _explanation(error))

    def ack(self, first: int, packet_id: int, reason: int = R.SUCCESS) -> bytes:
        if reason and self.version == V5:
            return b"%c\x03%b%c" % (first, packet_id.to_bytes(2), reason)
        return b"%c\x02%b" % (first, packet_id.to_bytes(2))

    def publish_ack(self, first: int, packet_id: bytes, problem: Problem | None) -> bytes:
        """PUBACK or PUBREC. Only MQTT 5 can be told of a `failure`."""
        error = failure(problem)
        if problem is None or error is None:
            unroutable = problem is not None and problem.unroutable
            reason = R.NO_MATCHING_SUBSCRIBERS if unroutable else R.SUCCESS
            return self.ack(first, int.from_bytes(packet_id), reason)
        if problem.rejections:
            reason = _REJECTIONS[problem.rejections[0].reason]
        else:
            reason = _reason_code(error, _REASON_CODES)
        details = [
            user_properties([("queue", each.queue), ("reason", each.reason.value)])
            for each in problem.rejections[:_REJECTIONS_NAMED_MAX]
        ]
        details.insert(1, encode_property(P.REASON_STRING, error.text))
        return self._fitted(first, packet_id + b"%c" % reason, self._problems(details))

    def filter_ack(self, first: int, packet_id: int, results: Sequence[int | Refused]) -> bytes:
        """SUBACK or UNSUBACK, from a reason code or an error for each filter."""
        head = packet_id.to_bytes(2)
        if self.version != V5:
            codes = bytes(R.UNSPECIFIED if isinstance(r, Refused) else r for r in results)
            return packet(first, head + codes if first == wire.SUBACK else head)
        codes = bytes(
            _reason_code(r, _REASON_CODES) if isinstance(r, Refused) else r for r in results
        )
        error = next((r for r in results if isinstance(r, Refused)), None)
        details = [] if error is None else [encode_property(P.REASON_STRING, error.text)]
        return self._fitted(first, head, self._problems(details), codes)

    def _problems(self, details: list[bytes]) -> list[bytes]:
        return details if self.wants_problems else []  # [MQTT-3.1.2-29]


def failure(problem: Problem | None) -> Refused | None:
    """Why a message must not be acknowledged as accepted, if so."""
    if problem is None:
        return None
    if problem.rejections:
        named = problem.rejections[:_REJECTIONS_NAMED_MAX]
        return Refused(Code.PRECONDITION_FAILED, "; ".join(each.description for each in named))
    return problem.error
