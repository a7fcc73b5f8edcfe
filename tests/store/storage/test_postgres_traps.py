"""The ways in which PostgreSQL can seem to have confirmed a write that is not safe."""

import os
import select
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from keepwhile.actors.host.settings import StartupError
from keepwhile.actors.model.ranges import ENDLESS
from keepwhile.store.storage import EntryRow, JournalRow, OutcomeUnknown, Payload, Writes
from keepwhile.testing import Broker, BrokerError
from tests.harness.cluster import begin_term
from tests.harness.support import eventually
from tests.store.storage.relay import Relay

psycopg = pytest.importorskip("psycopg", reason="PostgreSQL tests need the extra 'postgres'")

from keepwhile.actors.cluster.directory import Directory, Unreachable  # noqa: E402
from keepwhile.store.storage.postgres import PostgresStorage  # noqa: E402
from keepwhile.store.storage.postgres_schema import prepare  # noqa: E402

pytestmark = pytest.mark.long

WAITING_FOR_STANDBY = "FROM pg_stat_activity WHERE wait_event = 'SyncRep'"


@pytest.fixture
def closed_later():
    with ExitStack() as stack:
        yield lambda thing: stack.enter_context(closing(thing))


@pytest.fixture
def directory(database, closed_later):
    prepare(database)
    return closed_later(Directory(database))


@pytest.fixture
def take_over(database, directory, closed_later):
    return lambda: closed_later(PostgresStorage(database, begin_term(directory)))


@pytest.fixture
def threads():
    with ThreadPoolExecutor() as pool:
        yield pool


@pytest.fixture
def lose_standby(postgres, threads):
    def lose():
        postgres.configure("synchronous_standby_names", "absent")
        # Commits wait only once the checkpointer has seen the setting.
        postgres.sql("CHECKPOINT")

    yield lose
    postgres.configure("synchronous_standby_names", "")


def stage(storage, node=b"node"):
    writes = Writes()
    writes.nodes[1] = writes.answers["gateway"] = node
    storage.stage(writes)


def append(storage, record=b"node"):
    """The usual commit, which is one statement and needs no COMMIT."""
    writes = Writes()
    writes.journal.append(JournalRow(0, 1, record))
    writes.answers["gateway"] = record[:4]
    storage.stage(writes)


def alter_database(postgres, url, setting):
    postgres.sql(f"ALTER DATABASE {url.rpartition('/')[2]} SET {setting}")


def end_the_wait(postgres, function):
    eventually(lambda: postgres.sql(f"SELECT {function}(pid) {WAITING_FOR_STANDBY}") == "t")


def test_a_store_that_was_taken_over_can_change_nothing(take_over, directory):
    old = take_over()
    stage(old, b"before")
    old.commit()
    new = take_over()
    for change in (lambda: stage(old, b"after"), lambda: old.delete_cells(1, 10)):
        with pytest.raises(OutcomeUnknown, match="taken over"):
            change()
        old.rollback()
    append(old, b"late")
    with pytest.raises(OutcomeUnknown, match="taken over"):
        old.commit()
    assert (new.nodes(), list(new.journal([0]))) == ([(1, b"before")], [])
    assert directory.read_for_good("gateway", [1])[1] == {1: b"before"}
    assert (directory.renew(1), directory.renew(2)) == (False, True)


def test_a_takeover_ends_the_open_transaction_of_a_frozen_store(take_over, directory):
    frozen = take_over()
    stage(frozen)
    assert directory.renew(1)
    new = take_over()
    with pytest.raises(OutcomeUnknown):
        frozen.commit()
    assert new.nodes() == []


def test_a_takeover_waits_for_a_commit_that_it_cannot_end(take_over, postgres, threads):
    old = take_over()
    old.database.connection.execute("SET application_name = 'as if of another user'")
    stage(old)
    taking_over = threads.submit(take_over)
    eventually(lambda: postgres.sql("SELECT count(*) FROM pg_locks WHERE NOT granted") == "1")
    old.commit()
    assert taking_over.result().nodes() == [(1, b"node")]


@pytest.mark.parametrize("ending", ["pg_cancel_backend", "pg_terminate_backend"])
@pytest.mark.parametrize("write", [stage, append])
def test_a_commit_that_no_standby_has_is_not_confirmed(
    take_over, database, directory, postgres, threads, lose_standby, ending, write
):
    alter_database(postgres, database, "client_min_messages = error")
    storage = take_over()
    lose_standby()
    write(storage)
    committing = threads.submit(storage.commit)
    end_the_wait(postgres, ending)
    with pytest.raises(OutcomeUnknown):
        committing.result()

    # It is visible all the same, so a gateway must not believe a plain read.
    reading = threads.submit(directory.read_for_good, "gateway", [1])
    end_the_wait(postgres, ending)
    with pytest.raises(Unreachable):
        reading.result()
    postgres.configure("synchronous_standby_names", "")
    assert directory.read_for_good("gateway", [1])[1] == {1: b"node"}


def test_a_failed_transaction_is_not_confirmed(take_over):
    storage = take_over()
    storage.delete_cells(1, 10)
    with pytest.raises(psycopg.DataError):
        storage.database.connection.execute("SELECT 1 / 0")
    with pytest.raises(OutcomeUnknown, match="ROLLBACK"):
        storage.commit()


def test_a_gateway_forgets_the_answers_of_terms_that_it_has_left(take_over, directory):
    for answer in (b"first", b"second"):
        storage = take_over()
        stage(storage, answer)
        storage.commit()
    assert directory.read_for_good("another", [])[1] == {}
    assert directory.read_for_good("gateway", [2])[1] == {2: b"second"}
    assert directory.read_for_good("gateway", [1, 2])[1] == {2: b"second"}


def test_stores_free_shared_payloads_in_any_order_without_deadlock(
    take_over, database, closed_later, threads
):
    one = take_over()
    two = closed_later(PostgresStorage(database, 1))
    writes = Writes()
    for at in range(2):
        payload = Payload(b"", bytes(5000))
        writes.entries += [EntryRow(topic, at, at + 1, 5000, 0, 0, payload) for topic in (1, 2)]
    one.stage(writes)
    one.commit()
    for storage, topic, at in ((one, 1, 0), (two, 2, 1), (one, 1, 1), (two, 2, 0)):
        assert storage.delete_entries(topic, at, at + 1, 10, ENDLESS)[0] == 1
    list(threads.map(PostgresStorage.commit, (one, two)))
    assert one._run("SELECT id FROM keepwhile_payloads") == []


@pytest.mark.parametrize(
    ("setting", "given", "used"),
    [
        ("synchronous_commit", "off", "on"),
        ("synchronous_commit", "local", "on"),
        ("synchronous_commit", "remote_write", "on"),
        ("synchronous_commit", "remote_apply", "remote_apply"),
        ("default_transaction_isolation", "serializable", "read committed"),
        ("statement_timeout", "1s", "0"),
        ("tcp_keepalives_idle", "7200", "1"),
        ("tcp_user_timeout", "0", "3000"),
    ],
)
def test_a_session_has_what_it_needs_whatever_the_database_says(
    database, postgres, closed_later, setting, given, used
):
    alter_database(postgres, database, f"{setting} = '{given}'")
    storage = closed_later(PostgresStorage(database, 1))
    assert storage._run(f"SHOW {setting}") == [(used,)]


def test_a_reload_of_the_server_does_not_weaken_a_session(database, postgres, closed_later):
    storage = closed_later(PostgresStorage(database, 1))
    try:
        postgres.configure("synchronous_commit", "remote_apply")
        storage._run("SELECT 1")
        postgres.configure("synchronous_commit", "off")
        assert storage._run("SHOW synchronous_commit") == [("remote_apply",)]
    finally:
        postgres.configure("synchronous_commit", "on")


def test_a_database_without_an_encoding_works(postgres, closed_later):
    """`initdb` makes such a one where LANG is not set."""
    postgres.sql("CREATE DATABASE ascii OWNER keepwhile ENCODING SQL_ASCII TEMPLATE template0")
    url = postgres.create_database().rpartition("/")[0] + "/ascii"
    assert "the primary alone" in prepare(url)
    directory = closed_later(Directory(url))
    assert begin_term(directory, "störe") == 1
    assert list(directory.read()[0].members) == ["störe"]


def test_a_host_that_stops_halfway_through_the_map_does_not_keep_it_locked(
    database, directory, closed_later, threads
):
    relay = closed_later(Relay(database, stop_after=b"UPDATE keepwhile_cluster"))
    stopped = threads.submit(begin_term, closed_later(Directory(relay.url)), "stopped")
    assert relay.stopped.wait(30)
    assert begin_term(directory, "other") == 1
    with pytest.raises(Unreachable):
        stopped.result()


def test_a_statement_that_stands_still_stops_counting_as_progress(take_over, monkeypatch):
    monkeypatch.setattr("keepwhile.actors.cluster.database._PROGRESS_SECONDS", 0.15)
    storage, reports = take_over(), []
    storage.database.connection.on_progress = lambda: reports.append(None)
    storage._run("SELECT 1 FROM pg_sleep(2)")
    assert 0 < len(reports) < 10  # It is asked twenty times.


def test_a_server_without_fsync_is_refused(database, postgres):
    assert "the primary alone" in prepare(database)
    postgres.configure("fsync", "off")
    try:
        with pytest.raises(StartupError, match="fsync off"):
            prepare(database)
    finally:
        postgres.configure("fsync", "on")


def test_stores_that_start_together_create_the_tables_once(database, threads, closed_later):
    directory = closed_later(Directory(database))
    assert not directory.read()[0].complete
    assert len(set(threads.map(prepare, [database] * 4))) == 1
    assert begin_term(directory) == 1


def test_a_newer_format_is_refused(database, directory):
    with psycopg.connect(database) as connection:
        connection.execute("UPDATE keepwhile_cluster SET format = format + 1")
    with pytest.raises(BrokerError, match="has storage format 3"), Broker(storage=database):
        pass


def test_a_lost_host_is_not_waited_for_once_the_primary_is_known(database, closed_later):
    lost = closed_later(socket.create_server(("127.0.0.1", 0)))
    url = database.replace("@", f"@127.0.0.1:{lost.getsockname()[1]},")
    hang_up = threading.Thread(target=lambda: lost.accept()[0].close())
    hang_up.start()
    prepare(url)
    hang_up.join()
    assert begin_term(closed_later(Directory(url))) == 1
    assert not select.select([lost], [], [], 0)[0]


@pytest.mark.parametrize("password", ["hunter2@x", "x@hunter2", "hunter2/x", "hunter2%zz"])
def test_a_malformed_url_does_not_show_its_password(password):
    with pytest.raises(StartupError, match="not a valid PostgreSQL URL") as raised:
        Directory(f"postgresql://user:{password}@127.0.0.1/db")
    assert "hunter2" not in str(raised.value)


def test_a_broker_waits_for_its_database_and_logs_no_password(database):
    url = database.replace("@", ":hunter2@") + "_missing"
    broker = Broker(storage=url)
    try:
        broker.start(wait=False)
        eventually(lambda: broker.logs().count("does not exist") == 3)
        os.kill(broker.pid("store"), signal.SIGTERM)
        eventually(lambda: "store-0" not in broker.processes())
        assert "hunter2" not in broker.logs()
        assert "Traceback" not in broker.logs()
    finally:
        broker.close()
