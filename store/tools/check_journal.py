"""Checks the journal, and sorts its changes by topic."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from keepwhile.actors.cluster.map import BUNDLES
from keepwhile.actors.model.checksums import Damaged, unseal
from keepwhile.actors.model.messages import Messages, decoder
from keepwhile.store.storage import JournalRow, Storage
from keepwhile.store.storage.structures import CursorChange, JournalRecord, journal_place
from keepwhile.store.tools.findings import Finding, Plan

_LOSS = "the messages that one commit confirmed are lost, and those that it acknowledged come again"


class Change(NamedTuple):
    """A `TopicChange` together with its messages."""

    serial: int
    entries: list[tuple[int, int, Messages]]  # Each with its first position and its time.
    cursors: list[CursorChange]


def read_record(row: JournalRow) -> JournalRecord:
    place = journal_place(row.shard, row.number)
    value = unseal(row.record, f"record {row.number} of the journal", place)
    record: JournalRecord = decoder(JournalRecord).decode(value)
    return record


def changes_in(record: JournalRecord) -> Iterator[tuple[int, Change]]:
    runs = record.runs
    for change in record.topics:
        flat = change.entries
        entries = [(flat[at], flat[at + 1], runs[flat[at + 2]]) for at in range(0, len(flat), 3)]
        yield change.topic, Change(change.serial, entries, change.cursors)


def check_journal(storage: Storage, plan: Plan) -> dict[int, list[Change]]:
    """Returns the sound changes by topic. A shard that has lost a record is to be emptied."""
    changes = defaultdict(list)
    next_numbers: dict[int, int] = {}
    for row in storage.journal(list(range(BUNDLES))):
        plan.report.journal_records += 1
        expected = next_numbers.pop(row.shard, row.number)
        try:
            record = read_record(row)
        except Damaged as damage:
            plan.emptied_shards.add(row.shard)
            finding = Finding("journal", "the store", str(damage), f"it is removed: {_LOSS}", None)
            plan.add(finding, f"journal-{row.shard}-{row.number}", partial(bytes, row.record))
            continue
        if row.number != expected:
            plan.emptied_shards.add(row.shard)
            problem = f"the journal has no record {expected}, and goes on with {row.number}"
            plan.add(Finding("journal", "the store", problem, f"for each record, {_LOSS}", None))
        next_numbers[row.shard] = row.number + 1
        for topic, change in changes_in(record):
            changes[topic].append(change)
    try:
        storage.answers("")  # SQLite keeps all of them in the journal, under one checksum.
    except Damaged as damage:
        plan.add(Finding("journal", "the store", str(damage), "it is removed; nothing is lost"))
    return changes
