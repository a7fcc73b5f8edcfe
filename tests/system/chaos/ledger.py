"""What became of each message of one publisher, and the checks on that record."""

import hashlib
from array import array
from collections import Counter
from enum import IntEnum

BODY_BYTES = 100


class Fate(IntEnum):
    UNKNOWN = 0
    CONFIRMED = 1
    REFUSED = 2


class Ledger:
    """Each message is published once, and routed to a queue and to a stream.

    The queue is consumed during the faults, so it may deliver a message again. The stream is
    read afterwards, and shows exactly what was stored, how often and in which order.
    """

    def __init__(self, name, seed=0):
        self.name = name
        self._prefix = f"{name} {seed} ".encode()
        self.fates = bytearray()
        self._connection_of = array("I")
        self.delivered = set()
        self._first_deliveries = []  # Those that were not marked as redelivered.
        self._repeated_unmarked = []
        self._stored = []
        self._invented = []
        self.redeliveries = 0

    def body(self, number):
        start = b"%b%d " % (self._prefix, number)
        return (start + hashlib.blake2b(start).hexdigest().encode())[:BODY_BYTES]

    def issue(self, count, connection):
        """The numbers of the next messages. They are UNKNOWN until an answer comes."""
        first = len(self.fates)
        self._connection_of.extend([connection] * count)
        self.fates.extend(bytes(count))
        return range(first, first + count)

    def _number_of(self, body):
        digits = body.removeprefix(self._prefix).partition(b" ")[0]
        if digits.isdigit() and int(digits) < len(self.fates) and body == self.body(int(digits)):
            return int(digits)
        self._invented.append(body)
        return None

    def note_delivery(self, body, redelivered):
        if (number := self._number_of(body)) is None:
            return
        if redelivered:
            self.redeliveries += 1
        elif number in self.delivered:
            self._repeated_unmarked.append(number)
        else:
            self._first_deliveries.append(number)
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
        late, highest, highest_confirmed = [], {}, -1
        for number in numbers:
            connection = self._connection_of[number]
            confirmed = self.fates[number] == Fate.CONFIRMED
            if number < highest.get(connection, -1) or (confirmed and number < highest_confirmed):
                late.append(number)
            highest[connection] = max(number, highest.get(connection, -1))
            highest_confirmed = max(highest_confirmed, number if confirmed else -1)
        return late

    def violations(self):
        """The messages that break each promise. All lists are empty if the broker kept them."""
        copies = Counter(self._stored)
        unstored = [n for n in self._numbers(Fate.CONFIRMED) if n not in copies]
        return {
            "lost": sorted({*unstored, *self.undelivered()}),
            "stored twice": [number for number, count in copies.items() if count > 1],
            "repeated without the redelivered mark": self._repeated_unmarked,
            "reordered": self._overtaken(copies) + self._overtaken(self._first_deliveries),
            "invented": self._invented,
            # A refusal says that at least one of its two targets does not have it.
            "refused but kept": [
                n for n in self._numbers(Fate.REFUSED) if n in copies and n in self.delivered
            ],
        }
