"""Deliveries at QoS 1 and 2 that a client has yet to finish acknowledging."""

# Compiled by mypyc.

from functools import partial
from typing import Final, final

from mypy_extensions import i64

from keepwhile.actors.model.records import CellWrite
from keepwhile.gateway.core.consumer import Consumer
from keepwhile.gateway.core.output import Output
from keepwhile.gateway.mqtt import cells
from keepwhile.gateway.mqtt.errors import ReasonCode, protocol_error
from keepwhile.gateway.mqtt.outgoing import NEVER, NO_POSITION, OutgoingPublish
from keepwhile.gateway.mqtt.queues import SessionQueue
from keepwhile.gateway.mqtt.replies import Replies
from keepwhile.gateway.mqtt.wire import DUP, PUBACK, PUBCOMP, PUBREC, PUBREL, QOS_2

IN_FLIGHT_MAX: Final = 4096

_QUEUE_IDS: Final = 32_768
_LAST_ID: Final = 65_535
# All saved copies are read at once when the session resumes.
_COPIED_BYTES_MAX: Final = 16 * 1024 * 1024


@final
class _Entry:
    def __init__(self, awaits: i64, consumer: Consumer | None, position: i64) -> None:
        self.awaits = awaits  # It is PUBACK, PUBREC or PUBCOMP.
        self.consumer = consumer  # It holds the message, if any does.
        self.position = position
        self.saved = False
        self.copied_bytes: i64 = 0
        self.unsent = False  # It was restored, and has yet to be sent on this connection.


@final
class InFlight:
    """Owns the packet identifiers of deliveries, and settles their messages.

    A message of the session's queue takes its identifier from its position, so it has the same one
    when any gateway sends it again. Retained and shared messages take the identifiers above those.

    A lasting session saves a copy of what its queue could not repeat: a retained message, and any
    at QoS 2, which must neither expire [MQTT-4.3.3-7] nor go to another member [MQTT-4.8.2-5].
    """

    def __init__(self, queue: SessionQueue, output: Output, replies: Replies, limit: int) -> None:
        self.limit: i64 = min(limit, IN_FLIGHT_MAX)
        self._queue = queue
        self._output = output
        self._replies = replies
        self._entries: dict[int, _Entry] = {}
        self._unsent: i64 = 0
        self._copied_bytes: i64 = 0
        self._last_spare_id: i64 = _QUEUE_IDS
        self._order = 0
        # Neighbouring positions are settled as one range, which `flush` ends.
        self._settling: Consumer | None = None
        self._first: i64 = 0
        self._end: i64 = 0

    def count(self) -> i64:
        return len(self._entries) - self._unsent

    def start(
        self, publish: OutgoingPublish, consumer: Consumer | None, writes: list[CellWrite]
    ) -> bool:
        """Gives a message its packet identifier, or returns False if it has to wait.

        It must not be sent before `writes` are on disk.
        """
        own = consumer is not None and consumer is self._queue.consumer
        awaits = PUBREC if publish.flags & QOS_2 else PUBACK
        copied = self._queue.durable and (awaits == PUBREC or consumer is None)
        if self.count() >= self.limit or (copied and self._copied_bytes > _COPIED_BYTES_MAX):
            return False
        packet_id = publish.position % _QUEUE_IDS + 1 if own else self._spare_id()
        if packet_id in self._entries:
            return False
        publish.packet_id = packet_id
        if not own:
            publish.flags &= ~DUP  # It has a new identifier, and may be new to this client.
        if consumer is not None and awaits == PUBREC and (copied or not own):
            self.settle(consumer, publish.position)
            entry = _Entry(awaits, None, publish.position if own else NO_POSITION)
        else:
            entry = _Entry(awaits, consumer, publish.position)
        self._entries[packet_id] = entry
        if copied:
            writes.append(self._record(packet_id, entry, publish))
        return True

    def restore(self, packet_id: int, saved: cells.Unfinished) -> OutgoingPublish | None:
        """Takes up a delivery of an earlier connection, and returns the PUBLISH to repeat."""
        self._order = max(self._order, saved.order)
        entry = self._entries[packet_id] = _Entry(PUBCOMP, None, saved.position)
        entry.saved = True
        if saved.publish is None:
            self._output.write(self._replies.ack(PUBREL, packet_id))
            return None
        flags, name_field, properties, expiry, payload = saved.publish
        expires_ms = NEVER if expiry is None else expiry
        publish = OutgoingPublish(flags | DUP, name_field[2:], properties, expires_ms, payload)
        publish.packet_id, publish.position = packet_id, saved.position
        entry.awaits, entry.unsent = PUBREC if flags & QOS_2 else PUBACK, True
        self._unsent += 1
        self._count_copy(entry, len(payload))
        return publish

    def is_unsent(self, packet_id: int) -> bool:
        """A client may answer a restored delivery before it has been repeated."""
        entry = self._entries.get(packet_id)
        return entry is not None and entry.unsent

    def start_again(self, packet_id: int) -> bool:
        """Returns False if a restored delivery has to wait, as the limit may be lower this time."""
        if self.count() >= self.limit:
            return False
        self._mark_sent(self._entries[packet_id])
        return True

    def on_ack(self, kind: i64, packet_id: int, reason: i64) -> None:
        """Takes a PUBACK, PUBREC or PUBCOMP. A client may repeat one."""
        entry = self._entries.get(packet_id)
        if entry is None:
            if kind == PUBREC and reason < ReasonCode.UNSPECIFIED.value:
                unknown = ReasonCode.PACKET_ID_NOT_FOUND
                self._output.write(self._replies.ack(PUBREL, packet_id, unknown))
        elif kind != entry.awaits and not (kind == PUBREC and entry.awaits == PUBCOMP):
            raise protocol_error(f"the wrong acknowledgement for packet identifier {packet_id}")
        elif kind == PUBREC and reason < ReasonCode.UNSPECIFIED.value:
            self._release(packet_id, entry)
        else:
            self.finish(packet_id)

    def _release(self, packet_id: int, entry: _Entry) -> None:
        self._let_go(entry)
        entry.awaits = PUBCOMP
        pubrel = self._replies.ack(PUBREL, packet_id)
        if entry.saved:
            # After PUBREL the message must never be sent again [MQTT-4.3.3-6], crash or not.
            write = self._record(packet_id, entry, None)
            self._queue.save([write], partial(self._output.write, pubrel))
        else:
            self._output.write(pubrel)

    def finish(self, packet_id: int) -> None:
        entry = self._entries[packet_id]
        del self._entries[packet_id]
        self._let_go(entry)
        if entry.saved:
            self._queue.save([cells.outgoing(self._queue.id, packet_id, None)])

    def _let_go(self, entry: _Entry) -> None:
        if entry.consumer is not None:
            self.settle(entry.consumer, entry.position)
            entry.consumer = None
        self._count_copy(entry, 0)
        self._mark_sent(entry)

    def settle(self, consumer: Consumer, position: i64) -> None:
        """Acknowledges a message to its queue, at the next `flush` or sooner."""
        if consumer is not self._settling or position != self._end:
            self.flush()
            self._settling, self._first = consumer, position
        self._end = position + 1

    def flush(self) -> None:
        consumer, self._settling = self._settling, None
        if consumer is not None:
            consumer.settle(self._first, self._end)

    def _mark_sent(self, entry: _Entry) -> None:
        if entry.unsent:
            entry.unsent = False
            self._unsent -= 1

    def _count_copy(self, entry: _Entry, size: i64) -> None:
        self._copied_bytes += size - entry.copied_bytes
        entry.copied_bytes = size

    def _spare_id(self) -> i64:
        while True:
            last = self._last_spare_id
            self._last_spare_id = packet_id = last + 1 if last < _LAST_ID else _QUEUE_IDS + 1
            if packet_id not in self._entries:
                return packet_id

    def _record(self, packet_id: int, entry: _Entry, publish: OutgoingPublish | None) -> CellWrite:
        self._order += 1
        entry.saved = True
        saved = cells.Unfinished(self._order, None, entry.position)
        if publish is not None:
            name_field = len(publish.name).to_bytes(2) + publish.name
            expiry = None if publish.expires_ms == NEVER else publish.expires_ms
            flags = publish.flags & ~DUP
            saved.publish = (flags, name_field, publish.properties, expiry, publish.payload)
            self._count_copy(entry, len(publish.payload))
        return cells.outgoing(self._queue.id, packet_id, saved)
