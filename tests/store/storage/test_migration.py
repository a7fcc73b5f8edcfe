"""Data in format 1 becomes format 2, whenever the migration is cut short and whoever else runs."""

import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import apsw
import pytest

from keepwhile.actors.model.checksums import seal
from keepwhile.store.disk import cell_place
from keepwhile.store.storage import FORMAT_VERSION, Writes, sqlite_schema
from keepwhile.store.storage.sqlite import FILE_NAME, SqliteStorage
from keepwhile.store.tools import cells_of, entries_of
from keepwhile.store.tools.backup import back_up
from keepwhile.store.tools.check_cells import is_format_1_answers
from keepwhile.store.tools.sqlite import InspectedSqlite
from tests.harness.steps import check, findings
from tests.harness.steps import database as sqlite_file
from tests.system.format import postgres_copy, sqlite_copy

VHOST = 1


def contents(storage):
    owners = storage.owners()
    cells = {(owner, key): value for owner in owners for key, value in cells_of(storage, owner)}
    return (
        list(storage.nodes()),
        {place: value for place, value in cells.items() if not is_format_1_answers(*place)},
        [row for owner in owners for row in entries_of(storage, owner)],
    )


def inspected(folder):
    with closing(InspectedSqlite(folder / FILE_NAME)) as storage:
        return contents(storage)


@pytest.fixture
def folder(tmp_path):
    """The fixture of format 1, with cells of many sizes added."""
    folder, draw = sqlite_copy(1, tmp_path / "data"), random.Random(1)
    with sqlite_file(folder) as db:
        db.pragma("journal_mode", "WAL")
        for number in range(30):
            key, value = b"u%02d" % number, draw.randbytes(draw.choice([9, 1896, 1897, 90_000]))
            row = VHOST, key, seal(value, cell_place(VHOST, key))
            db.execute("INSERT INTO cells VALUES (?, ?, ?)", row)
    return folder


def assert_migrated(folder, expected):
    with closing(SqliteStorage.in_folder(folder)) as storage:
        assert contents(storage) == expected
    with sqlite_file(folder) as db:
        assert db.pragma("user_version") == FORMAT_VERSION
        assert not db.table_exists("main", "migration")
        longest = db.execute("SELECT max(length(value)) FROM cells").get
        assert longest == sqlite_schema.CELL_BYTES_MAX


def test_a_crash_at_any_statement_of_the_migration_loses_nothing(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite_schema, "_STEP_ROWS", 40)
    monkeypatch.setattr(sqlite_schema, "_STEP_BYTES", 200_000)
    expected, crashes = inspected(folder), []

    def crash(*_):
        crashes.append(shutil.copytree(folder, tmp_path / f"crash-{len(crashes)}"))
        return True

    with sqlite_file(folder) as db:
        db.pragma("cache_size", 1)  # So that an open transaction leaves pages in the log.
        db.exec_trace = crash
        transactions = len(list(sqlite_schema.migrate(db)))
        db.exec_trace = None
    assert len(crashes) > transactions > 5
    versions = set()
    for crashed in crashes:
        assert inspected(crashed) == expected
        with sqlite_file(crashed) as db:
            versions.add((db.pragma("user_version"), db.table_exists("main", "journal")))
        assert_migrated(crashed, expected)
    # An older release opens the file only for as long as nothing in it has changed.
    assert versions == {(1, False), (2, True)}


def test_the_answers_to_a_gateway_are_migrated(folder):
    with sqlite_file(folder) as db:
        ((key, value),) = db.execute("SELECT key, value FROM cells WHERE owner = 0 AND key < x'62'")
    with closing(SqliteStorage.in_folder(folder)) as storage:
        assert storage.answers(key[1:].decode()) == value
    assert findings(folder) == []


def test_a_damaged_page_of_cells_does_not_stop_the_start_and_a_repair_finishes(folder):
    path = folder / FILE_NAME
    content = path.read_bytes()
    pages = [content[at : at + 8192] for at in range(0, len(content), 8192)]
    leaf = next(page for page in pages if page[0] == 0x0A and b"u15" in page)
    path.write_bytes(content.replace(leaf, bytes(8192)))
    with closing(SqliteStorage.in_folder(folder)) as storage:
        assert len(list(storage.nodes())) > 50
    assert check(folder, "--repair")[0] == 4
    assert findings(folder) == []
    with sqlite_file(folder) as db:
        assert not db.table_exists("main", "migration")


def test_check_repair_and_backup_leave_sound_data_in_format_1(folder, tmp_path):
    before = (folder / FILE_NAME).read_bytes()
    assert check(folder, "--repair")[0] == 0
    back_up(folder, tmp_path / "backup", lambda *_: None)
    assert (folder / FILE_NAME).read_bytes() == before
    assert inspected(tmp_path / "backup") == inspected(folder)
    with sqlite_file(tmp_path / "backup") as db:
        assert db.pragma("user_version") == 1


def test_a_large_cell_or_node_is_not_read_for_the_sake_of_its_neighbours(tmp_path):
    def write(cells, nodes):
        writes = Writes()
        writes.cells, writes.nodes = cells, nodes
        storage.stage(writes)
        storage.commit()

    def pages_fetched():
        counters = apsw.SQLITE_DBSTATUS_CACHE_HIT, apsw.SQLITE_DBSTATUS_CACHE_MISS
        return sum(storage._db.status(each, True)[0] for each in counters)

    with closing(SqliteStorage.in_folder(tmp_path)) as storage:
        write({(5, b"ub"): bytes(30 << 20)}, {2: bytes(10 << 20)})
        pages_fetched()
        write(
            {(4, b"s"): b"cursor", (5, b"ua"): b"small", (5, b"uc"): bytes(5000)},
            {1: b"n", 3: bytes(9000)},
        )
        assert storage.cells_at(5, [b"ua", b"ubb"]) == {b"ua": b"small"}
        assert storage.count_cells(5, b"u", b"v") == 3
        write({(5, b"ua"): None, (5, b"uc"): None}, {1: None, 3: None})
        assert pages_fetched() < 100  # The large values have 2,600.


# PostgreSQL.

FORMAT_1_JOIN = "INSERT INTO keepwhile_leases SELECT term, now() FROM unnest('{9}'::bigint[]) term"


@pytest.fixture
def old(database):
    """A connection to a database in format 1."""
    import psycopg

    with psycopg.connect(postgres_copy(1, database), autocommit=True) as connection:
        yield connection


def stored(url):
    from keepwhile.store.tools.postgres import InspectedPostgres

    with closing(InspectedPostgres(url)) as storage:
        return storage._run("SELECT format FROM keepwhile_cluster")[0][0], contents(storage)


@pytest.mark.usefixtures("old")
def test_stores_that_start_together_migrate_the_database_once(database, tmp_path):
    from keepwhile.store.storage.postgres_schema import prepare

    assert findings(tmp_path, storage=database) == []
    version, before = stored(database)
    with ThreadPoolExecutor() as threads:
        assert len(set(threads.map(prepare, [database] * 4))) == 1
    assert (version, stored(database)) == (1, (2, before))


def test_the_migration_waits_for_older_stores_and_then_shuts_them_out(database, old):
    import psycopg

    from keepwhile.actors.cluster.database import Unreachable
    from keepwhile.store.storage.postgres_schema import prepare

    old.execute("UPDATE keepwhile_leases SET expires = now() + interval '1 hour'")
    with pytest.raises(Unreachable, match="older release have stopped: store-0@"):
        prepare(database)
    before = stored(database)
    assert before[0] == 1

    # That store freezes in the middle of a commit, until its lease has run out.
    old.execute("UPDATE keepwhile_leases SET expires = now()")
    with closing(psycopg.connect(database, application_name="keepwhile term 1")) as frozen:
        frozen.execute("SELECT FROM keepwhile_leases FOR KEY SHARE; DELETE FROM keepwhile_cells")
        prepare(database)
        with pytest.raises(psycopg.OperationalError):
            frozen.commit()
    assert stored(database) == (2, before[1])
    assert old.execute("SELECT term FROM keepwhile_leases").fetchall() == []
    with pytest.raises(psycopg.errors.CheckViolation, match="needs_a_newer_keepwhile"):
        old.execute(FORMAT_1_JOIN)


@pytest.mark.usefixtures("old")
def test_a_crash_at_any_statement_leaves_the_database_in_format_1(database, monkeypatch):
    from keepwhile.actors.cluster.database import Connection, Unreachable
    from keepwhile.store.storage.postgres_schema import prepare

    before, execute, crashes = stored(database), Connection.execute, 0

    def crashing(connection, *arguments):
        if next(statements, None) is None:
            connection.close()
        return execute(connection, *arguments)

    while stored(database) == before:
        crashes += 1
        statements = iter(range(crashes))
        with monkeypatch.context() as patch, suppress(Unreachable):
            patch.setattr(Connection, "execute", crashing)
            prepare(database)
    assert crashes > 8
    assert stored(database) == (2, before[1])
