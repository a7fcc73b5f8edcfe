"""The broker's Receive Maximum: how many publishes of a client may be unfinished (section 4.9)."""

from keepwhile.gateway.mqtt.errors import ReasonCode, Violation


class Quota:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._packet_ids: set[int] = set()

    def take(self, packet_id: int) -> None:
        self._packet_ids.add(packet_id)
        if len(self._packet_ids) > self._limit:
            text = f"more than {self._limit} publishes are unacknowledged"
            raise Violation(ReasonCode.RECEIVE_MAXIMUM_EXCEEDED, text)

    def give_back(self, packet_ids: list[int]) -> None:
        self._packet_ids.difference_update(packet_ids)
