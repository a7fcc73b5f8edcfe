"""What clients sent, were told and received, held against the broker's promises."""

import zlib
from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise

from keepwhile.actors.model.vocabulary import LANE_SHIFT, Outcome


@dataclass
class Copy:
    """One message in one queue."""

    queue: str
    body: bytes
    persistent: bool
    publisher: int
    recoveries: int  # Of the store, before it was sent.
    answer: str = "unknown"
    positions: list = field(default_factory=list)
    holder: object = field(default=None, repr=False)
    finished_by: str = ""  # The gateway through which it was acknowledged or rejected.
    acknowledged: bool = False
    source: "Copy | None" = None  # What it is the dead letter of.
    wrapping: tuple | None = None  # The encoding, route and properties that it must come with.


class Ledger:
    def __init__(self, server):
        self._server = server
        self.copies = {}
        self.violations = []
        self.tally = Counter()
        self.digest = 0
        self._bodies = {}
        self._reached = {}

    def violated(self, kind, text):
        self.violations.append(f"{kind}: {text} (at {self._server.loop.time() - 1000:.4f} s)")

    def note(self, *event):
        self.tally[event[0]] += 1
        self.digest = zlib.crc32(repr((self._server.loop.time(), event)).encode(), self.digest)

    def sent(self, queue, body, persistent, publisher):
        copy = Copy(queue, body, persistent, publisher, self._server.recoveries)
        self.copies[queue, body] = copy
        return copy

    def answered(self, copy, answer):
        self.note(answer, copy.body)
        if copy.answer != "unknown":
            self.violated("answered twice", copy)
        copy.answer = answer

    def _promised(self, copy):
        """A store's recovery voids all promises about transient messages."""
        return copy.persistent or copy.recoveries == self._server.recoveries

    def delivered(self, client, queue, position, body, redelivered):
        self.note("redelivered" if redelivered else "delivered", queue, position, body)
        copy = self.copies.get((queue, body))
        if copy is None:
            self.violated("invented", f"{body} in {queue}")
            return None
        if self._bodies.setdefault((queue, position), body) != body:
            self.violated("invented", f"position {position} of {queue} was reused for {body}")
        if not self._server.knows(client.incarnation):
            return None  # A late frame to a gateway that has been evicted.
        if self._promised(copy) and queue != "stream":
            self._check_repeat(copy, position, redelivered)
            if queue == "ordered" and not copy.positions:
                if position < self._reached.get(queue, 0):
                    self.violated("reordered", f"{copy} came after later ones")
                self._reached[queue] = position
        if position not in copy.positions:
            copy.positions.append(position)
        copy.holder = client
        return copy

    def _check_repeat(self, copy, position, redelivered):
        knows, holder = self._server.knows, copy.holder
        if position in copy.positions and not redelivered:
            self.violated("unmarked", f"{copy} came again as new")
        if holder and not holder.closed and knows(holder.incarnation):
            self.violated("doubled", f"{copy} came while a consumer held it")
        if knows(copy.finished_by):
            self.violated("doubled", f"{copy} came after it was settled")
        source = copy.source
        if source and source.acknowledged and knows(source.finished_by):
            self.violated("doubled", f"{source} was also dead-lettered")

    def settled(self, client, copy, outcome):
        if copy is not None and copy.holder is client:
            copy.holder = None
            if outcome is not Outcome.REQUEUE:
                copy.finished_by, copy.acknowledged = client.incarnation, outcome is Outcome.ACK

    def close(self):
        """Once the faults have ended and every queue has been drained."""
        by_lane = {}
        for copy in self.copies.values():
            source = copy.source
            if copy.positions and (source or copy).answer == "rejected":
                self.violated("invented", f"{copy} was rejected, yet stored")
            if not self._promised(copy):
                continue
            if len(copy.positions) > 1:
                self.violated("doubled", f"{copy} was stored twice")
            consumed = copy.positions if copy.queue == "stream" else copy.finished_by
            if source and source.answer == "accepted":
                if not copy.positions and not source.acknowledged:
                    self.violated("lost", f"{source} was neither consumed nor dead-lettered")
                if (
                    copy.positions
                    and source.acknowledged
                    and self._server.knows(source.finished_by)
                ):
                    self.violated("doubled", f"{source} was also dead-lettered")
            elif copy.answer == "accepted" and copy.queue != "retry" and not consumed:
                self.violated("lost", copy)
            if copy.positions and not source:
                lane = copy.positions[0] >> LANE_SHIFT
                by_lane.setdefault((copy.queue, copy.publisher, lane), []).append(copy)
        for copies in by_lane.values():
            for earlier, later in pairwise(copies):
                if earlier.positions[0] > later.positions[0]:
                    self.violated("reordered", f"{earlier} is behind {later}")
        self._check_transactions()

    def _check_transactions(self):
        """Each acknowledges one piece of work and publishes its result, or does neither."""
        attempts = {}
        for copy in self.copies.values():
            if copy.queue == "done":
                attempts.setdefault(copy.body.partition(b"+")[0], []).append(copy)
        for work, results in attempts.items():
            stored = [each for each in results if each.positions]
            if len(stored) > 1:
                self.violated("doubled", f"{work} has two results")
            # A failed write fences the queue of results, which may then reject one.
            if not stored and not self._server.failed_writes:
                self.violated("lost", f"{work} was acknowledged without its result")
