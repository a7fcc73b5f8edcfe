"""Which sequence numbers each producer has stored: a snapshot, and a journal since then.

The numbers are a set, not a high-water mark, so that one which was refused can be sent again
even though later ones were accepted.
"""

from collections.abc import Iterable

from keepwhile.actors.model.messages import Facts
from keepwhile.actors.model.ranges import RangeSet
from keepwhile.store.disk import Disk, Key

# Beyond this, a producer's oldest gap counts as stored.
_RANGES_MAX = 256
PRODUCERS_MAX = 100_000

_Stored = dict[str, list[int]]


class Producers:
    __slots__ = ("_disk", "_sequences", "_topic", "heard_ms", "journal_rows")

    def __init__(self, topic: int, disk: Disk, now_ms: int) -> None:
        self._topic = topic
        self._disk = disk
        self._sequences: dict[str, RangeSet] = {}
        self.heard_ms: dict[str, int] = {}  # Least recent first. Silence restarts at load.
        self.journal_rows = 0
        self._merge(disk.get(topic, Key.PRODUCER_SNAPSHOT, _Stored) or {}, now_ms)
        for _, row in disk.scan(topic, Key.PRODUCER_JOURNAL, _Stored):
            self._merge(row, now_ms)
            self.journal_rows += 1

    def _merge(self, row: _Stored, now_ms: int) -> None:
        for producer, bounds in row.items():
            sequences = self._sequences.setdefault(producer, RangeSet())
            for first, end in RangeSet(bounds).ranges():
                sequences.add(first, end)
            while sequences.range_count() > _RANGES_MAX:
                sequences.add(*sequences.next_gap(sequences.ranges(1)[0][0]))
            self.heard_ms.pop(producer, None)
            self.heard_ms[producer] = now_ms
        while len(self.heard_ms) > PRODUCERS_MAX:
            self._forget(next(iter(self.heard_ms)))

    def has(self, facts: Facts | None) -> bool:
        return facts is not None and facts.sequence in self._sequences.get(facts.producer, ())

    def duplicates(self, facts: list[Facts | None], heard_since_ms: int) -> list[int]:
        """The indexes of messages that are stored, or that come earlier in the same run."""
        for producer in {each.producer for each in facts if each}:
            # No answer is wrong for the job that forgets silent producers being late.
            if producer in self.heard_ms and self.heard_ms[producer] <= heard_since_ms:
                self._forget(producer)
        found = []
        in_batch = set()
        for index, each in enumerate(facts):
            if each and each.producer:
                name = (each.producer, each.sequence)
                if name in in_batch or each.sequence in self._sequences.get(each.producer, ()):
                    found.append(index)
                in_batch.add(name)
        return found

    def record(self, facts: Iterable[Facts | None], now_ms: int) -> bool:
        """Commits together with the messages. Returns whether any of them names a producer."""
        added: dict[str, RangeSet] = {}
        for each in facts:
            if each and each.producer:
                added.setdefault(each.producer, RangeSet()).add(each.sequence, each.sequence + 1)
        if added:
            row = {producer: sequences.bounds for producer, sequences in added.items()}
            self._merge(row, now_ms)
            self._disk.put(self._topic, self._journal_key(self.journal_rows), row)
            self.journal_rows += 1
        return bool(added)

    @staticmethod
    def _journal_key(number: int) -> bytes:
        return Key.PRODUCER_JOURNAL + number.to_bytes(8, "big")

    def snapshot(self) -> int:
        """Returns how many journal rows it replaced."""
        stored = {producer: sequences.bounds for producer, sequences in self._sequences.items()}
        self._disk.put(self._topic, Key.PRODUCER_SNAPSHOT, stored)
        rows, self.journal_rows = self.journal_rows, 0
        for number in range(rows):
            self._disk.delete(self._topic, self._journal_key(number))
        return rows

    def forget_silent(self, since_ms: int) -> int:
        silent = [producer for producer, heard_ms in self.heard_ms.items() if heard_ms <= since_ms]
        for producer in silent:
            self._forget(producer)
        if silent:
            self.snapshot()
        return len(silent)

    def _forget(self, producer: str) -> None:
        del self._sequences[producer], self.heard_ms[producer]
