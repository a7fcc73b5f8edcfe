"""What a client is sent: in order, and within its Receive Maximum and Maximum Packet Size."""

import asyncio
from functools import partial
from typing import TYPE_CHECKING

from keepwhile.actors.link.commands import Note
from keepwhile.actors.model.messages import split_route
from keepwhile.actors.model.records import CellWrite
from keepwhile.actors.model.reports import Event
from keepwhile.actors.model.vocabulary import Code, Outcome, Refused
from keepwhile.gateway.core.consumer import Consumer, Delivery
from keepwhile.gateway.mqtt import content, wire
from keepwhile.gateway.mqtt.cells import Letter, Unfinished
from keepwhile.gateway.mqtt.deliveries import (
    Run,
    letter_of,
    packet_bytes,
    properties_field,
    publish_packet,
)
from keepwhile.gateway.mqtt.flights import Flights
from keepwhile.gateway.mqtt.grants import Grant
from keepwhile.gateway.mqtt.names import NAME_FIELDS
from keepwhile.gateway.mqtt.wire import V5

if TYPE_CHECKING:
    from keepwhile.gateway.mqtt.state import SessionState

# Why a message was discarded, as the history has it: a fate and a detail.
_Why = tuple[str, str]
_EXPIRED = ("expired", "its expiry interval passed while the subscriber was not ready for it")
_TOO_LARGE = ("dropped", "it exceeds the subscriber's maximum packet size")
_FORBIDDEN = ("dropped", "the subscriber's permissions do not let it read this")
_MAYBE_SENT = ("dropped", "it may have been sent before, and QoS 0 is at most once")
# So that an expiry interval of 0 means "only if it can be sent at once".
_IN_TRANSIT_MS = 500


class _Turn:
    """What one `pump` has for the client, the keyed table and the history."""

    __slots__ = ("discards", "now_ms", "packets", "writes")

    def __init__(self, now_ms: int) -> None:
        self.now_ms = now_ms
        self.packets: list[bytes] = []
        self.writes: list[CellWrite] = []
        self.discards: dict[_Why, int] = {}

    def discard(self, why: _Why) -> None:
        self.discards[why] = self.discards.get(why, 0) + 1


class Outbound:
    """The sink of a session's consumers."""

    def __init__(self, state: "SessionState", receive_maximum: int) -> None:
        self._state = state
        self._replies = state.connection.replies
        self.flights = Flights(state, receive_maximum)
        self.shared: dict[Consumer, Grant] = {}
        self._runs: list[Run] = []
        # Retained and restored messages, last first, with the packet identifier of the restored.
        self._letters: list[tuple[int, Letter]] = []
        self._restored_unsent = 0
        self._released: frozenset[int] = frozenset()  # Positions that had their PUBREC.
        self._holds = 0
        self._saving = False
        self._stalled = False
        self._drained: asyncio.Future[None] | None = None

    def on_delivery(self, consumer: Consumer, delivery: Delivery) -> None:
        run = Run(consumer, delivery)
        if not (self._runs or self._letters or self._holds or self._saving) and self._in_bulk(run):
            if packets := self._bulk(run):
                self._state.connection.write(packets)
            if run.sent == len(run.messages.bodies):
                return
        self._runs.append(run)
        self.pump()
        if self._runs:
            self._stalled = True
            consumer.stall(True)

    def on_dismissed(self, consumer: Consumer, error: Refused) -> None:
        if error.code is Code.TIMEOUT:  # Which is not the keep-alive's.
            error = Refused(Code.PRECONDITION_FAILED, error.text)
        self._state.connection.close_with(error)

    def hold(self) -> None:
        """Keeps queued messages back, so that no retained message overtakes a newer one."""
        self._holds += 1

    def resume(self) -> None:
        self._holds -= 1
        self.pump()

    def restore(self, unfinished: dict[int, Unfinished]) -> None:
        """Repeats what an earlier connection left unanswered, in its order [MQTT-4.4.0-1]."""
        for packet_id, delivery in sorted(unfinished.items(), key=lambda item: item[1].order):
            self.flights.restore(packet_id, delivery)
            if delivery.letter is None:
                self._state.connection.write(self._replies.ack(wire.PUBREL, packet_id))
            else:
                self._letters.append((packet_id, delivery.letter))
        self._letters.reverse()
        self._restored_unsent = len(self._letters)
        self._released = frozenset(delivery.position for delivery in unfinished.values())
        self.pump()

    def send_retained(self, letters: list[Letter]) -> None:
        self._letters[:0] = [(0, letter) for letter in reversed(letters)]
        self.pump()

    @property
    def has_letters(self) -> bool:
        return bool(self._letters)

    async def letters_sent(self) -> None:
        while self._letters:
            self._drained = asyncio.get_running_loop().create_future()
            await self._drained

    def give_back(self, consumer: Consumer | None = None) -> None:
        """Returns the unsent messages of one consumer, or of all, to their queues, and cancels
        first, or they would come straight back."""
        runs, self._runs = self._runs, []
        for run in runs:
            if consumer in (None, run.consumer):
                if run.consumer.attached:
                    run.consumer.cancel()
                position = run.delivery.position
                end = position + len(run.messages)
                run.consumer.settle(position + run.sent, end, Outcome.UNSEEN)
            else:
                self._runs.append(run)

    def pump(self) -> None:
        """Sends whatever can be sent."""
        state = self._state
        if self._saving or state.connection.closed:
            return
        if self._letters or self._runs:
            turn = _Turn(state.session.core.clock.now_ms())
            self._take_letters(turn)
            if not self._letters and not self._holds:
                self._take_runs(turn)
            self._end_turn(turn)
        if self._stalled and not self._runs:
            self._stalled = False
            for consumer in list(state.session.consumers.values()):
                consumer.stall(False)
        if self._drained is not None and not self._letters:
            if not self._drained.done():
                self._drained.set_result(None)
            self._drained = None

    def _end_turn(self, turn: _Turn) -> None:
        state = self._state
        if turn.writes:
            self._saving = True
            state.save(turn.writes, partial(self._saved, turn.packets))
        elif turn.packets:
            state.connection.write(b"".join(turn.packets))
        for (fate, detail), count in turn.discards.items():
            event = Event(0, state.session.vhost, "queue", state.queue_name, fate, detail, count)
            core = state.session.core
            core.stores.owner_of(state.queue_id).send(Note(event, state.queue_id))

    def _saved(self, packets: list[bytes]) -> None:
        self._saving = False
        self._state.connection.write(b"".join(packets))
        self.pump()

    def _take_letters(self, turn: _Turn) -> None:
        letters = self._letters
        while letters and not self._state.session.congested:
            packet_id, letter = letters[-1]
            if packet_id:
                done = self._send_again(turn, packet_id, letter)
            else:
                done = self._send(turn, letter, None, -1, False)
            if not done:
                return
            letters.pop()

    def _send_again(self, turn: _Turn, packet_id: int, letter: Letter) -> bool:
        flights = self.flights
        if flights.is_open(packet_id):
            # It has its place in flight already, but the client's limit may be lower this time.
            if flights.room + self._restored_unsent <= 0:
                return False
            properties = self._properties(letter, turn)
            if packet_bytes(letter, properties) > self._replies.packet_bytes_max:
                turn.discard(_TOO_LARGE)
                flights.finish(packet_id)
            else:
                turn.packets.append(publish_packet(letter, properties, packet_id, True))
        self._restored_unsent -= 1
        return True

    def _take_runs(self, turn: _Turn) -> None:
        finished = 0
        for run in self._runs:
            count = len(run.messages)
            if self._in_bulk(run):
                while run.sent < count and (packets := self._bulk(run)):
                    turn.packets.append(packets)
            else:
                while run.sent < count and self._take_one(turn, run):
                    run.sent += 1
            if run.sent < count:
                break
            finished += 1
        del self._runs[:finished]

    def _in_bulk(self, run: Run) -> bool:
        """Whether all of a run is sent alike, at QoS 0 or from the own queue at QoS 1."""
        state = self._state
        if run.delivery.redelivered or state.readable() is not None:
            return False
        if not run.planned:
            routes = run.messages.routes
            grant = self.shared.get(run.consumer) or state.grants.uniform
            if grant is None and routes.count(routes[0]) == len(routes):
                grant = state.grants.for_route(routes[0])
            if grant is not None:
                run.plan(grant, self._replies.version == V5, self._replies.packet_bytes_max)
            run.planned = True
        return 0 <= run.flags < (4 if run.consumer is state.consumer else 2)

    def _bulk(self, run: Run) -> bytes:
        position, count = run.delivery.position + run.sent, len(run.messages.bodies) - run.sent
        if run.flags > 1:
            count = self.flights.start_run(position, count)
        else:
            run.consumer.settle(position, position + count)
        return run.packets(count) if count else b""

    def _take_one(self, turn: _Turn, run: Run) -> bool:
        """Sends or discards a run's next message, or returns False if that has to wait."""
        state, consumer, delivery, index = self._state, run.consumer, run.delivery, run.sent
        position, route = delivery.position + index, run.messages.routes[index]
        stored = content.unpack(run.messages.properties[index])
        grant: Grant | None
        if consumer is not state.consumer:
            grant = self.shared[consumer]
        elif position in self._released:
            grant = None  # A takeover came between its PUBREC and its removal from the queue.
        elif stored.origin and stored.origin == state.origin and state.grants.no_local:
            grant = state.grants.for_own_message(route)
        else:
            grant = state.grants.for_route(route)
        readable = state.readable()
        if readable and not readable.search(split_route(route)[1].decode(errors="replace")):
            turn.discard(_FORBIDDEN)
        elif grant is not None:
            body = run.messages.bodies[index]
            letter = letter_of(NAME_FIELDS[route], stored, body, grant, delivery.time_ms)
            return self._send(turn, letter, consumer, position, delivery.redelivered)
        consumer.settle(position, position + 1)
        return True

    def _send(
        self, turn: _Turn, letter: Letter, consumer: Consumer | None, position: int, again: bool
    ) -> bool:
        properties = self._properties(letter, turn)
        expires_ms = letter.expires_ms
        if packet_bytes(letter, properties) > self._replies.packet_bytes_max:
            turn.discard(_TOO_LARGE)  # [MQTT-3.1.2-25]
        elif expires_ms is not None and not again and turn.now_ms > expires_ms + _IN_TRANSIT_MS:
            turn.discard(_EXPIRED)
        elif letter.flags > 1:
            if consumer is not None and consumer is self._state.consumer:
                packet_id = self.flights.start_own(consumer, position, letter.flags)
            else:
                packet_id = self.flights.start_other(letter, consumer, position, turn.writes)
                again = False  # It has a new identifier, and may be new to this client.
            if packet_id:
                turn.packets.append(publish_packet(letter, properties, packet_id, again))
            return bool(packet_id)
        elif again:
            turn.discard(_MAYBE_SENT)
        else:
            turn.packets.append(publish_packet(letter, properties, 0, False))
        if consumer is not None:
            consumer.settle(position, position + 1)
        return True

    def _properties(self, letter: Letter, turn: _Turn) -> bytes:
        return properties_field(letter, turn.now_ms) if self._replies.version == V5 else b""
