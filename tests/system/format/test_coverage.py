"""Whatever the code can store, a fixture holds. If not, add it to the program that makes them."""

import json
from contextlib import closing
from pathlib import Path
from typing import get_args

import pytest

from keepwhile.actors.link.commands import Cover, History
from keepwhile.actors.link.frames import Delta, read_answers
from keepwhile.actors.model import messages as batch
from keepwhile.actors.model import records
from keepwhile.actors.model.ranges import ENDLESS
from keepwhile.actors.model.reports import Event, Ledger, Party
from keepwhile.actors.model.vocabulary import Encoding, QueueType
from keepwhile.gateway.mqtt import cells
from keepwhile.store.disk import STORE_OWNER, Disk, Key, read_entry
from keepwhile.store.storage import Damaged, Writes
from keepwhile.store.storage.sqlite import SqliteStorage
from keepwhile.store.storage.structures import (
    VIEW,
    CursorChange,
    CursorState,
    JournalRecord,
    LogState,
    Page,
    TopicChange,
)
from keepwhile.store.tools import cells_of, entries_of
from keepwhile.store.tools.check_journal import read_record
from tests.harness.steps import check, database, flip
from tests.store.rig import FaultyStorage, Rig
from tests.system.format import sqlite_copy

KEYS = {name: value for name, value in vars(Key).items() if name.isupper()}
HISTORY_CELLS = {
    bytes.fromhex(key): bytes.fromhex(value)
    for key, value in json.loads(Path(__file__).with_name("history-2.json").read_text()).items()
}
STRUCTURES = (
    *(records.Node, LogState, CursorState, Page, Event, Ledger),
    *(JournalRecord, batch.Messages, TopicChange, CursorChange),
    *(batch.Batch, batch.Head, batch.Facts, batch.Death),
    *(cells.Retained, cells.Expiry, cells.Unreleased, cells.Unfinished),
)


@pytest.fixture
def folder(tmp_path):
    return sqlite_copy(1, tmp_path / "data")


@pytest.fixture
def disk(folder):
    with closing(SqliteStorage.in_folder(folder)) as storage:
        yield Disk(storage)


def test_it_has_every_kind_of_record(disk):
    stored = [node.record for node in disk.read_tree().nodes]
    assert set(map(type, stored)) == set(get_args(records.Record))
    topics = [record for record in stored if isinstance(record, records.Topic)]
    assert {topic.type for topic in topics} == set(get_args(QueueType))


@pytest.fixture
def newest(tmp_path):
    with closing(SqliteStorage.in_folder(sqlite_copy(2, tmp_path / "newest"))) as storage:
        yield storage


def test_they_have_every_kind_of_cell(disk, newest):
    tables = [
        Key.PROTOCOL + each
        for each in (cells.RETAINED, cells.EXPIRY, cells.INCOMING, cells.OUTGOING)
    ]
    keys = [
        key
        for storage in (disk.storage, newest)
        for owner in storage.owners()
        for key, _ in cells_of(storage, owner)
    ]
    keys += HISTORY_CELLS
    for prefix in (*KEYS.values(), *tables):
        assert any(key.startswith(prefix) for key in keys), f"no cell {prefix}"


def test_a_stored_history_is_read():
    storage, writes = FaultyStorage(), Writes()
    writes.cells = {(STORE_OWNER, key): value for key, value in HISTORY_CELLS.items()}
    storage.stage(writes)
    storage.commit()
    gateway = Rig(storage).gateway
    (event,) = gateway.ask(History())
    assert (event.name, event.fate, event.count, event.unnamed) == ("x", "unroutable", 3, 2)
    assert event.client == Party("u", "", "#1", 1)
    counts = Ledger("/", "", event.time_ms, {"unroutable": 3}, 2, 1, event.time_ms)
    assert gateway.ask(Cover()).ledgers == [counts]


def test_format_2_has_a_journal_joined_entries_and_a_large_cell(newest):
    records = list(map(read_record, newest.journal([0])))
    assert {run.encoding for record in records for run in record.runs} == set(Encoding)
    assert any(len(record.topics) > len(record.runs) > 0 for record in records)
    cursors = [each for record in records for change in record.topics for each in change.cursors]
    for field in ("acknowledged", "delivered", "returns"):
        assert any(getattr(each, field) for each in cursors), field
    rows = [row for owner in newest.owners() for row in entries_of(newest, owner)]
    assert any(read_entry(row).read_head().times for row in rows)
    assert newest._value("SELECT count(*) FROM large_cells")


def test_it_has_every_kind_of_entry(disk, folder):
    rows = [
        row for owner in disk.owners for row in disk.storage.entries(owner, 0, ENDLESS, 99, 10**6)
    ]
    batches = list(map(read_entry, rows))
    assert {each.encoding for each in batches} == set(Encoding)
    assert {each.persistent for each in batches} == {True, False}
    assert any(row.first >= VIEW for row in rows)
    with database(folder) as db:
        places = db.execute("SELECT DISTINCT payload IS NOT NULL, shared FROM entries").fetchall()
    assert sorted(places) == [(0, 0), (1, 0), (1, 1)]


def test_what_no_client_can_see_is_read_as_it_was_written(disk):
    ((_, delta),) = disk.scan(STORE_OWNER, Key.CHANGE, Delta)
    assert delta == Delta(1, [(9003, "gone")], [records.Node(9004, records.Vhost("v"))])
    assert list(disk.scan(STORE_OWNER, Key.CONDEMNED, str)) == [
        (b"g" + (9002).to_bytes(8), "it was idle")
    ]
    (gateway,) = (n.record for n in disk.read_tree().nodes if isinstance(n.record, records.Gateway))
    assert read_answers(disk.storage.answers(gateway.incarnation))[0] > 0


@pytest.mark.parametrize("version", [1, 2])
def test_the_check_finds_it_sound(tmp_path, version):
    status, report = check(sqlite_copy(version, tmp_path / "data"))
    assert (status, report["findings"]) == (0, [])
    assert report["messages"] > 20


def test_a_sound_cell_under_a_damaged_key_is_not_believed(folder):
    flip(folder, b"retained:kept/short")
    with closing(SqliteStorage.in_folder(folder)) as storage, pytest.raises(Damaged, match="kept"):
        disk = Disk(storage)
        for owner in disk.owners:
            list(disk.scan(owner, Key.PROTOCOL, object))
    assert [each["kind"] for each in check(folder)[1]["findings"]] == ["cell"]


def test_the_manual_names_every_record_and_cell():
    page = (Path(__file__).parents[3] / "docs/storage.md").read_text()
    for kind in get_args(records.Record):
        fields = ", ".join(kind.__struct_fields__) or "none"
        assert f"| `{kind.__struct_config__.tag}` | {fields} |" in page
    for kind in STRUCTURES:
        assert f"| `{kind.__name__}` | {', '.join(kind.__struct_fields__)} |" in page
    for key in KEYS.values():
        assert f"| `{key.decode()}`" in page
