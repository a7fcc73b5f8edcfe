"""What became of each message of one flow, and the checks on that record."""

import hashlib
import threading
from array import array
from collections import Counter
from enum import IntEnum

_LARGE_EVERY = 997


class Fate(IntEnum):
    UNKNOWN = 0
    CONFIRMED = 1
    REFUSED = 2


class Ledger:
    """Each message is published once, and routed to a queue and to a stream.

    The queue is consumed during the faults, so it may deliver a message again. The stream is
    read afterwards, and shows exactly what was stored, how often and in which order. A `shared`
    queue has several consumers, so nothing can be told from the order in which they report.
    """

    def __init__(self, name, seed=0, with_headers=False, shared=False):
        self.name = name
        self._prefix = f"{name} {seed} ".encode()
        self._with_headers, self._shared = with_headers, shared
        self._issuing = threading.Lock()
        self.fates = bytearray()
        self._publisher_of = array("H")
        self._connection_of = array("I")
        self.delivered = set()
        self._first_deliveries = {}  # In order, those that were not marked as redelivered.
        self._repeated_unmarked = []
        self._stored = []
        self._invented = []
        self._changed = []
        self.redeliveries = 0

    def body(self, number):
        """Mostly up to 300 bytes, and now and then tens of kilobytes."""
        start = b"%b%d " % (self._prefix, number)
        size = number * 7919 % (70_000 if number % _LARGE_EVERY == 0 else 257)
        return start + hashlib.shake_128(start).digest(size)

    def headers(self, number):
        """Up to four, of varying lengths."""
        if not self._with_headers:
            return {}
        text = hashlib.blake2b(b"%d" % number).hexdigest()
        return {f"h{text[at]}{at}": text[: 1 + number * (at + 3) % 61] for at in range(number % 5)}

    def issue(self, count, connection, publisher=0):
        """The numbers of the next messages. They are UNKNOWN until an answer comes."""
        with self._issuing:
            first = len(self.fates)
            self._publisher_of.extend([publisher] * count)
            self._connection_of.extend([connection] * count)
            self.fates.extend(bytes(count))
        return range(first, first + count)

    def note_answer(self, numbers, index, fate):
        self.fates[numbers[index]] = fate

    def _number_of(self, body):
        digits = body.removeprefix(self._prefix).partition(b" ")[0]
        if digits.isdigit() and int(digits) < len(self.fates) and body == self.body(int(digits)):
            return int(digits)
        self._invented.append(body)
        return None

    def note_delivery(self, body, redelivered, headers=None):
        if (number := self._number_of(body)) is None:
            return
        if not self.headers(number).items() <= (headers or {}).items():
            self._changed.append(number)
        if redelivered:
            self.redeliveries += 1
        elif number in (self._first_deliveries if self._shared else self.delivered):
            self._repeated_unmarked.append(number)
        else:
            self._first_deliveries[number] = None
        self.delivered.add(number)

    def note_stored(self, body):
        if (number := self._number_of(body)) is not None:
            self._stored.append(number)

    def count(self, fate):
        return self.fates.count(fate)

    def _numbers(self, fate):
        return [number for number, each in enumerate(self.fates) if each == fate]

    def undelivered(self):
        return [n for n in self._numbers(Fate.CONFIRMED) if n not in self.delivered]

    def _overtaken(self, numbers):
        """An unanswered message may arrive after those of its publisher's next connection."""
        late, highest, highest_confirmed = [], {}, {}
        for number in numbers:
            publisher = self._publisher_of[number]
            connection = publisher, self._connection_of[number]
            confirmed = self.fates[number] == Fate.CONFIRMED
            newest = highest_confirmed.get(publisher, -1)
            if number < highest.get(connection, -1) or (confirmed and number < newest):
                late.append(number)
            highest[connection] = max(number, highest.get(connection, -1))
            highest_confirmed[publisher] = max(newest, number if confirmed else -1)
        return late

    def violations(self):
        """The messages that break each promise. All lists are empty if the broker kept them."""
        copies = Counter(self._stored)
        unstored = [n for n in self._numbers(Fate.CONFIRMED) if n not in copies]
        in_order = [] if self._shared else self._first_deliveries
        return {
            "lost": sorted({*unstored, *self.undelivered()}),
            "stored twice": [number for number, count in copies.items() if count > 1],
            "repeated without the redelivered mark": self._repeated_unmarked,
            "reordered": self._overtaken(copies) + self._overtaken(in_order),
            "invented": self._invented,
            "delivered with changed headers": self._changed,
            # A refusal says that at least one of its two targets does not have it.
            "refused but kept": [
                n for n in self._numbers(Fate.REFUSED) if n in copies and n in self.delivered
            ],
        }
