"""Words the broker's answers, within what one client's version and limits allow."""

# Compiled by mypyc.

from typing import Final, final

from keepwhile.actors.model.vocabulary import Code, Refused
from keepwhile.gateway.core.outcomes import Failed, Problem, Rejected
from keepwhile.gateway.mqtt import errors, wire
from keepwhile.gateway.mqtt.errors import ReasonCode, reason_code
from keepwhile.gateway.mqtt.properties import (
    REASON_STRING,
    SERVER_REFERENCE,
    USER,
    Properties,
    encode_properties,
)
from keepwhile.gateway.mqtt.wire import V5, V31, packet

_REJECTIONS_NAMED_MAX: Final = 100


@final
class FilterResults:
    """A reason code for each filter of a packet, and the text of the first refusal."""

    def __init__(self) -> None:
        self.codes: list[int] = []
        self.details: list[Properties] = []

    def add_refusal(self, error: Refused) -> None:
        self.codes.append(reason_code(error, errors.IN_ACK))
        self.details = self.details or [{REASON_STRING: error.text}]


@final
class Replies:
    def __init__(self) -> None:
        self.version = 0  # It is unknown until CONNECT says.
        self.packet_bytes_max = wire.PACKET_BYTES_MAX
        self.wants_problems = True

    def accept(self, session_present: bool, announced: list[Properties]) -> bytes:
        head = bytes([session_present and self.version != V31, 0])
        if self.version != V5:
            return packet(wire.CONNACK, head)
        return self._fitted(wire.CONNACK, head, announced)

    def refuse(self, error: Refused) -> bytes:
        """The CONNACK, if any, for a client that is not let in."""
        if self.version == V5:
            head = bytes([0, reason_code(error, errors.IN_CONNACK)])
            return self._fitted(wire.CONNACK, head, _explanation(error))
        code = errors.return_code(error)
        if code is None or not (self.version or isinstance(error, errors.Violation)):
            return b""
        return packet(wire.CONNACK, bytes([0, code]))

    def disconnect(self, error: Refused) -> bytes:
        if self.version != V5:
            return b""
        head = bytes([reason_code(error, errors.IN_DISCONNECT)])
        return self._fitted(wire.DISCONNECT, head, _explanation(error))

    def ack(self, first: int, packet_id: int, reason: int = 0) -> bytes:
        told = bytes([reason]) if reason and self.version == V5 else b""
        return packet(first, packet_id.to_bytes(2) + told)

    def publish_ack(self, first: int, packet_id: int, problem: Problem) -> bytes:
        """A PUBACK or PUBREC. Only MQTT 5 can be told of a `failure`."""
        error = failure(problem)
        if error is None:
            return self.ack(first, packet_id, ReasonCode.NO_MATCHING_SUBSCRIBERS)
        reason = reason_code(error, errors.IN_ACK)
        details: list[Properties] = []
        if isinstance(problem, Rejected):
            reason = errors.OF_REJECTION[problem.rejections[0].reason]
            for each in problem.rejections[:_REJECTIONS_NAMED_MAX]:
                details.append({USER: [("queue", each.queue), ("reason", each.reason.value)]})
        details.insert(1, {REASON_STRING: error.text})
        return self._fitted(first, packet_id.to_bytes(2) + bytes([reason]), self._wanted(details))

    def filter_ack(self, first: int, packet_id: int, results: FilterResults) -> bytes:
        """A SUBACK or UNSUBACK."""
        head, codes = packet_id.to_bytes(2), results.codes
        if self.version == V5:
            return self._fitted(first, head, self._wanted(results.details), bytes(codes))
        if first == wire.SUBACK:
            head += bytes([min(code, 0x80) for code in codes])  # MQTT 3 has one code for failure.
        return packet(first, head)

    def _wanted(self, details: list[Properties]) -> list[Properties]:
        return details if self.wants_problems else []  # [MQTT-3.1.2-29]

    def _fitted(
        self, first: int, head: bytes, optional: list[Properties], tail: bytes = b""
    ) -> bytes:
        """A packet with those of the `optional` properties that the client has room for."""
        included = b""
        for each in optional:
            more = included + encode_properties(each)
            if len(packet(first, head, more, tail)) <= self.packet_bytes_max:
                included = more
        return packet(first, head, included, tail)


def failure(problem: Problem) -> Refused | None:
    """Why a message must not be acknowledged as accepted. One that matched nothing may be."""
    if isinstance(problem, Rejected):
        named = problem.rejections[:_REJECTIONS_NAMED_MAX]
        return Refused(Code.PRECONDITION_FAILED, "; ".join([each.description for each in named]))
    return problem.error if isinstance(problem, Failed) else None


def _explanation(error: Refused) -> list[Properties]:
    if address := (error.location or {}).get("mqtt"):
        return [{SERVER_REFERENCE: address}, {REASON_STRING: error.text}]
    return [{REASON_STRING: error.text}]
