"""An AMQP session: its windows, its links and its unsettled deliveries.

It is called a channel here, because the core's `Session` is a whole connection.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Sequence
from typing import TYPE_CHECKING, Any

from keepwhile.actors.model.vocabulary import Code, Outcome, Refused
from keepwhile.gateway.amqp10.attaching import attach_link
from keepwhile.gateway.amqp10.composites import (
    RECEIVER,
    SENDER,
    SERIAL_MASK,
    Accepted,
    Attach,
    Begin,
    Detach,
    Disposition,
    End,
    Error,
    Flow,
    Modified,
    Received,
    Rejected,
    Terminal,
    Transfer,
    frame,
)
from keepwhile.gateway.amqp10.errors import Violation, error_of, shortened
from keepwhile.gateway.amqp10.incoming import IncomingLink, PublisherLink
from keepwhile.gateway.amqp10.link import Link, serial_difference
from keepwhile.gateway.amqp10.outgoing import ConsumerLink
from keepwhile.gateway.amqp10.values import plain
from keepwhile.gateway.core.channels import describe_channel
from keepwhile.gateway.core.consumer import Consumer
from keepwhile.gateway.core.session import Session
from keepwhile.gateway.core.unsettled import Unsettled

if TYPE_CHECKING:
    from keepwhile.gateway.amqp10.connection import Amqp10Connection

HANDLE_MAX = 4095
LINKS_PER_CONNECTION_MAX = 10_000
# In transfer frames. Memory is bounded by the core's byte credit, so this only has to be ample.
WINDOW = 1 << 20
_OUTGOING_WINDOW = (1 << 31) - 1


class Channel:
    def __init__(
        self, connection: "Amqp10Connection", session: Session, number: int, begin: Begin
    ) -> None:
        self.connection = connection
        self.session = session
        self.number = number
        self.open = True
        self.links: dict[int, Link] = {}
        self.unsettled = Unsettled(first_tag=0)
        self.room = int(begin.incoming_window)  # For transfer frames to the client.
        # The rest of a message that the window cut short. With any, there is no room.
        self.sending: deque[bytes] | None = None
        self._awaiting_room: dict[Link, None] = {}
        self._next_outgoing_id = 0
        self._next_incoming_id = self._window_start = int(begin.next_outgoing_id)
        self.send(Begin(number, 0, WINDOW, _OUTGOING_WINDOW, HANDLE_MAX))

    # Output.

    def write(self, frames: bytes) -> None:
        if frames and self.open:
            self.connection.write(frames)

    def send(self, performative: Any) -> None:
        self.write(self.frame(performative))

    def frame(self, performative: Any) -> bytes:
        while len(framed := frame(self.number, performative)) > self.connection.frame_max:
            holder = getattr(performative, "state", performative)
            error = getattr(holder, "error", None)
            if error is None or (error := shortened(error)) is None:
                text = f"an answer takes {len(framed)} bytes, more than the client's max-frame-size"
                raise Violation("amqp:frame-size-too-small", text)
            if holder is performative:
                performative = performative._replace(error=error)
            else:
                performative = performative._replace(state=Rejected(error))
        return framed

    def flow_frame(self, *link_state: Any, **more: Any) -> bytes:
        self._window_start = self._next_incoming_id
        incoming, outgoing = self._next_incoming_id, self._next_outgoing_id
        state = (incoming & SERIAL_MASK, WINDOW, outgoing & SERIAL_MASK, _OUTGOING_WINDOW)
        return frame(self.number, Flow(*state, *link_state, **more))

    def count_transfers(self, count: int) -> None:
        """Frames that join a run are counted when it is published, and others as they come."""
        self._next_incoming_id += count
        if self._next_incoming_id - self._window_start > WINDOW // 2:
            self.write(self.flow_frame())

    def send_single_frames(self, frames: bytes, count: int) -> None:
        self.room -= count
        self._next_outgoing_id += count
        self.write(frames)

    def send_transfers(self, frames: list[bytes]) -> None:
        """The frames of one message, as far as the window allows."""
        self.sending = deque(frames)
        self._send_rest()

    def _send_rest(self) -> None:
        while self.sending and self.room > 0:
            self.send_single_frames(self.sending.popleft(), 1)
        if not self.sending:
            self.sending = None

    def abort_transfers(self, start: bytes) -> None:
        """Drops the unsent frames of the link whose transfers have this start."""
        if self.sending and self.sending[0].startswith(start, 4):
            self.sending = None

    def await_room(self, link: Link) -> None:
        self._awaiting_room[link] = None

    # Input.

    def handle(self, performative: Any, whole: bytes, payload_at: int) -> None:
        if not self.open:
            return
        if isinstance(performative, Transfer):
            self._on_transfer(performative, whole, payload_at)
        elif isinstance(performative, Flow):
            self.connection.intake.learn_control(whole, self, performative)
            self.on_flow(performative)
        elif isinstance(performative, Disposition):
            self._on_disposition(performative, whole)
        elif isinstance(performative, Attach):
            self._on_attach(performative)
        else:
            self._on_detach(performative)

    def _link(self, handle: int) -> Link | None:
        link = self.links.get(handle)
        if link is None:
            self.fail(Error("amqp:session:unattached-handle", f"no link has handle {handle}"))
        return link

    def _on_attach(self, attach: Attach) -> None:
        if attach.handle > HANDLE_MAX:
            text = f"handle {attach.handle} is above the handle-max of {HANDLE_MAX}"
            raise Violation("amqp:connection:framing-error", text)
        if attach.handle in self.links:
            self.fail(Error("amqp:session:handle-in-use", f"handle {attach.handle} is in use"))
            return
        if self.connection.link_count >= LINKS_PER_CONNECTION_MAX:
            text = f"a connection may have {LINKS_PER_CONNECTION_MAX} links at most"
            raise Refused(Code.LIMIT, text)
        self.connection.link_count += 1
        self.connection.run(attach_link(self, attach))

    def _on_detach(self, detach: Detach) -> None:
        link = self._link(detach.handle)
        if link is None:
            return
        del self.links[detach.handle]
        self.connection.link_count -= 1
        if link.open:
            self._answer_after(link.close(), Detach(detach.handle, detach.closed))

    def on_end(self) -> None:
        if self.open:
            self._answer_after(self.close(), End())

    def _answer_after(self, waits: list[Awaitable[Any]], answer: Detach | End) -> None:
        """So that a client which has its answer finds the queues that it kept alive gone."""

        async def answer_later() -> None:
            await asyncio.gather(*map(asyncio.shield, waits), return_exceptions=True)
            self.connection.write(frame(self.number, answer))

        if waits:
            self.connection.run(answer_later())
        else:
            self.connection.write(frame(self.number, answer))

    def close(self) -> list[Awaitable[Any]]:
        self.open = False
        self.connection.intake.forget()
        links, self.links = self.links, {}
        self.connection.link_count -= len(links)
        return [wait for link in links.values() for wait in link.close()]

    def fail(self, error: Error) -> None:
        for link in list(self.links.values()):
            if isinstance(link, PublisherLink):
                link.flush()
        self.send(End(error))
        self.close()

    def _on_transfer(self, transfer: Transfer, whole: bytes, payload_at: int) -> None:
        link = self._link(transfer.handle)
        if link is None:
            return
        head = None
        if not isinstance(link, IncomingLink):
            link.fail(
                Error("amqp:not-allowed", "a transfer came on a link that the broker sends on")
            )
        elif link.open:
            is_whole = link.partial is None
            try:
                head = link.on_transfer(transfer, whole[payload_at:])
            except Refused as refused:
                link.flush()
                link.fail(error_of(refused))
            if head is not None and is_whole and isinstance(link, PublisherLink):
                self.connection.intake.learn_transfer(whole, link, transfer.settled, head)
        if head is None:
            self.count_transfers(1)

    def on_flow(self, flow: Flow) -> None:
        in_flight = serial_difference(self._next_outgoing_id, flow.next_incoming_id or 0)
        self.room = flow.incoming_window - in_flight
        if self.sending:
            self._send_rest()
        if self._awaiting_room and self.room > 0:
            waiting, self._awaiting_room = list(self._awaiting_room), {}
            # They take turns at being first, so that one link cannot starve the others.
            for each in waiting[1:] + waiting[:1]:
                self.connection.defer(each)
        if flow.handle is None:
            if flow.echo:
                self.connection.flush()
                self.write(self.flow_frame())
        elif (link := self._link(flow.handle)) is not None and link.open:
            link.on_flow(flow)

    def _tag(self, delivery_id: int) -> int:
        """Tags are delivery ids that never wrap around."""
        next_tag = self.unsettled.next_tag
        return next_tag - serial_difference(next_tag, delivery_id)

    def accept(self, firsts: Sequence[int], lasts: Sequence[int]) -> None:
        """Settles ranges of deliveries as accepted. Mostly each follows on from the last."""
        low = following = firsts[0]
        if firsts == lasts and firsts == tuple(range(low, low + len(firsts))):
            following += len(firsts)
        else:
            for first, last in zip(firsts, lasts, strict=True):
                if first != following:
                    self.unsettled.settle(self._tag(low), self._tag(low) + following - low)
                    low = first
                following = first + (last - first & SERIAL_MASK) + 1
        tag = self._tag(low)
        self.unsettled.settle(tag, tag + following - low)

    def _on_disposition(self, disposition: Disposition, whole: bytes) -> None:
        role, first, last, settled, state = disposition
        outcome = None if isinstance(state, Received) else state
        if role != RECEIVER or (outcome is None and not settled):
            return
        if settled and isinstance(outcome, Accepted):
            self.connection.intake.learn_control(whole, self, disposition)
        tag = self._tag(first)
        count = 1 if last is None else (last - first & SERIAL_MASK) + 1
        for consumer, low, high in self.unsettled.take(tag, tag + count):
            consumer.settle(low, high, *_meaning(outcome, consumer))
        if not settled:
            self.send(Disposition(SENDER, first, last, True, outcome))

    def describe(self) -> dict[str, Any]:
        links = [link for link in self.links.values() if link.open]
        publishers = [link for link in links if isinstance(link, PublisherLink)]
        return describe_channel(
            self.number,
            (link.consumer for link in links if isinstance(link, ConsumerLink)),
            unacknowledged=self.unsettled.tags.count(),
            unconfirmed=sum(link.unanswered for link in publishers),
            confirming=bool(publishers),
        )


def _meaning(outcome: Terminal | None, consumer: Consumer) -> tuple[Outcome, dict[str, Any] | None]:
    if outcome is None and isinstance(consumer.sink, ConsumerLink):
        outcome = consumer.sink.default_outcome
    if isinstance(outcome, Accepted):
        return Outcome.ACK, None
    if isinstance(outcome, Rejected):
        return Outcome.REJECT, None
    if not isinstance(outcome, Modified):
        return Outcome.REQUEUE, None
    annotations = {
        str(key): plain(value)
        for key, value in (outcome.message_annotations or {}).items()
        if isinstance(key, str) and key.startswith("x-")
    }
    return Outcome.REJECT if outcome.undeliverable_here else Outcome.REQUEUE, annotations or None
