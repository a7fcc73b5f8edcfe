"""Deliveries at QoS 1 and 2 that a client has yet to finish acknowledging."""

from collections.abc import Sequence
from functools import partial
from itertools import repeat
from typing import TYPE_CHECKING, NamedTuple

from keepwhile.actors.model.records import CellWrite
from keepwhile.gateway.core.consumer import Consumer
from keepwhile.gateway.mqtt import cells, wire
from keepwhile.gateway.mqtt.cells import Letter, Unfinished
from keepwhile.gateway.mqtt.runs import OWN_IDS
from keepwhile.gateway.mqtt.wire import ReasonCode, protocol_error

if TYPE_CHECKING:
    from keepwhile.gateway.mqtt.state import SessionState

IN_FLIGHT_MAX = 4096

_LAST_ID = 65_535


class _Flight(NamedTuple):
    awaits: int  # PUBACK, PUBREC or PUBCOMP.
    consumer: Consumer | None = None  # That holds the message, if one does.
    position: int = -1
    saved: bool = False


class Flights:
    """A message of the session's own queue takes its packet identifier from its position, so it
    has the same one when it is sent again, by any gateway, and nothing has to be written down.
    Retained and shared messages take the identifiers above those."""

    __slots__ = ("_last_spare_id", "_limit", "_order", "_others", "_positions", "_state")

    def __init__(self, state: "SessionState", receive_maximum: int) -> None:
        self._state = state
        self._limit = min(receive_maximum, IN_FLIGHT_MAX)
        self._positions: dict[int, int] = {}  # By identifier: QoS 1 from the own queue.
        self._others: dict[int, _Flight] = {}
        self._last_spare_id = OWN_IDS
        self._order = 0

    def __len__(self) -> int:
        return len(self._positions) + len(self._others)

    @property
    def room(self) -> int:
        return self._limit - len(self._positions) - len(self._others)

    def start_run(self, position: int, count: int) -> int:
        """Starts up to `count` QoS 1 deliveries from the own queue, and returns how many."""
        first_id = position % OWN_IDS + 1
        count = min(count, self.room, OWN_IDS + 1 - first_id)
        packet_ids = range(first_id, first_id + count)
        for taken in (self._positions, self._others):
            if taken and not taken.keys().isdisjoint(packet_ids):
                packet_ids = range(first_id, next(each for each in packet_ids if each in taken))
        self._positions.update(zip(packet_ids, range(position, position + count), strict=False))
        return len(packet_ids)

    def start_own(self, consumer: Consumer, position: int, flags: int) -> int:
        """The packet identifier, or 0 if the delivery has to wait."""
        packet_id = position % OWN_IDS + 1
        if self.room <= 0 or packet_id in self._positions or packet_id in self._others:
            return 0
        if flags & 4:
            self._others[packet_id] = _Flight(wire.PUBREC, consumer, position)
        else:
            self._positions[packet_id] = position
        return packet_id

    def start_other(
        self, letter: Letter, consumer: Consumer | None, position: int, writes: list[CellWrite]
    ) -> int:
        """The same for a shared message or, without a consumer, a retained one."""
        if self.room <= 0:
            return 0
        packet_id = self._spare_id()
        awaits = wire.PUBREC if letter.flags & 4 else wire.PUBACK
        if consumer is not None and awaits == wire.PUBACK:
            self._others[packet_id] = _Flight(awaits, consumer, position)
            return packet_id
        if consumer is not None:
            # From now on it is this session's, and never another member's [MQTT-4.8.2-5].
            consumer.settle(position, position + 1)
        if self._state.durable:
            writes.append(self._record(packet_id, letter, -1))
        self._others[packet_id] = _Flight(awaits, saved=self._state.durable)
        return packet_id

    def restore(self, packet_id: int, delivery: Unfinished) -> None:
        """Takes up a delivery of an earlier connection."""
        awaits = wire.PUBCOMP
        if delivery.letter is not None:
            awaits = wire.PUBREC if delivery.letter.flags & 4 else wire.PUBACK
        self._others[packet_id] = _Flight(awaits, position=delivery.position, saved=True)
        self._order = max(self._order, delivery.order)

    def _spare_id(self) -> int:
        while True:
            last = self._last_spare_id
            self._last_spare_id = packet_id = last + 1 if last < _LAST_ID else OWN_IDS + 1
            if packet_id not in self._others:
                return packet_id

    def _record(self, packet_id: int, letter: Letter | None, position: int) -> CellWrite:
        self._order += 1
        delivery = Unfinished(self._order, letter, position)
        return cells.outgoing(self._state.queue_id, packet_id, delivery)

    def on_pubacks(self, packet_ids: Sequence[int]) -> None:
        positions = list(map(self._positions.pop, packet_ids, repeat(-1)))
        consumer, first = self._state.consumer, positions[0]
        end = first + len(positions)
        if consumer is not None and first >= 0 and positions == list(range(first, end)):
            consumer.settle(first, end)
            return
        for packet_id, position in zip(packet_ids, positions, strict=True):
            if consumer is not None and position >= 0:
                consumer.settle(position, position + 1)
            elif self._expect(packet_id, wire.PUBACK):
                self.finish(packet_id)

    def on_pubrec(self, packet_id: int, reason: int) -> None:
        state = self._state
        write, replies = state.connection.write, state.connection.replies
        flight = self._expect(packet_id, wire.PUBREC, wire.PUBCOMP)
        if reason >= ReasonCode.UNSPECIFIED:
            if flight is not None:
                self.finish(packet_id)
            return
        if flight is None:
            write(replies.ack(wire.PUBREL, packet_id, ReasonCode.PACKET_ID_NOT_FOUND))
            return
        if flight.consumer is not None:
            flight.consumer.settle(flight.position, flight.position + 1)
        self._others[packet_id] = _Flight(wire.PUBCOMP, None, flight.position, state.durable)
        release = partial(write, replies.ack(wire.PUBREL, packet_id))
        if state.durable:
            # After PUBREL the message must never be sent again [MQTT-4.3.3-6], crash or not.
            state.save([self._record(packet_id, None, flight.position)], release)
        else:
            release()

    def on_pubcomp(self, packet_id: int) -> None:
        if self._expect(packet_id, wire.PUBCOMP):
            self.finish(packet_id)

    def _expect(self, packet_id: int, *answers: int) -> _Flight | None:
        """None for an identifier that is not in use: a client may repeat itself."""
        flight = self._others.get(packet_id)
        if not packet_id or packet_id in self._positions or (flight and flight[0] not in answers):
            raise protocol_error(f"the wrong acknowledgement for packet identifier {packet_id}")
        return flight

    def finish(self, packet_id: int) -> None:
        flight = self._others.pop(packet_id)
        if flight.consumer is not None:
            flight.consumer.settle(flight.position, flight.position + 1)
        if flight.saved:
            self._state.save([cells.outgoing(self._state.queue_id, packet_id, None)])

    def is_open(self, packet_id: int) -> bool:
        """Whether a restored delivery's PUBLISH is still unanswered."""
        flight = self._others.get(packet_id)
        return flight is not None and flight.awaits != wire.PUBCOMP
