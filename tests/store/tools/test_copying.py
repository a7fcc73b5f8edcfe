import subprocess
import sys
from contextlib import closing
from types import SimpleNamespace

import apsw
import pytest

from keepwhile.client import Client
from keepwhile.store.storage.sqlite import FILE_NAME
from tests.harness.cluster import topic_path
from tests.harness.steps import check
from tests.system.format import sqlite_copy

pytestmark = pytest.mark.long

LARGE = bytes(range(256)) * 400


def copy(broker, *arguments):
    command = [sys.executable, "-m", "keepwhile", "copy-storage", "--data-dir", broker.data_dir]
    return subprocess.run([*command, *arguments], capture_output=True, text=True)


def fails(done, cause):
    return done.returncode and cause in done.stderr and "Traceback" not in done.stderr


def flip_checksums(broker):
    with closing(apsw.Connection(str(broker.data_dir / FILE_NAME))) as file:
        file.execute("UPDATE entries SET checksum = ~checksum WHERE payload")


def test_a_broker_goes_on_from_its_copy(make_broker, postgres, database):
    def ask(query):
        return postgres.sql(query, database.rpartition("/")[2])

    broker = make_broker()
    with Client(broker.zmq_url) as client:
        client.declare_exchange(
            "later", "x-delayed-message", arguments={"x-delayed-type": "fanout"}
        )
        for queue in ("one", "two"):
            client.declare_queue(queue)
            client.bind("amq.fanout", queue)
        client.bind("later", "two")
        client.publish_batch("one", [b"acknowledged", b"small"]).check()
        client.get("one").ack()
        client.publish("", LARGE, exchange="amq.fanout").check()
    broker.restart()  # Those are entries now, and what follows stays in the journal.
    with Client(broker.zmq_url) as client:
        client.publish("", b"journaled", exchange="amq.fanout").check()
        client.publish("", b"delayed", exchange="later", headers={"x-delay": 3_600_000}).check()
    epoch = broker.http("GET", topic_path("one")).json["epoch"]
    assert fails(copy(broker, database), "stop the broker first")
    broker.stop("gateway")
    broker.kill()

    flip_checksums(broker)
    assert fails(copy(broker, database), "fails its checksum")
    assert ask("SELECT count(*) FROM pg_stat_user_tables") == "0"
    flip_checksums(broker)
    done = copy(broker, "--storage", database)
    assert "Copied and verified 6 messages" in done.stdout, done.stderr
    assert ask("SELECT users FROM keepwhile_payloads") == "2"
    assert fails(copy(broker, database), "use an empty one")

    broker.restart(storage=database)
    assert broker.http("GET", topic_path("one")).json["epoch"] > epoch
    broker.advance_clock(3600)
    with Client(broker.zmq_url) as client:
        client.publish("", b"new" + LARGE, exchange="amq.fanout").check()
        one, two = ([each.body for each in client.get_many(name, 9)] for name in ("one", "two"))
    assert one == [b"small", LARGE, b"journaled", b"new" + LARGE]
    assert two == [LARGE, b"journaled", b"delayed", b"new" + LARGE]


@pytest.mark.parametrize("version", [1, 2])
def test_a_copy_has_all_that_its_file_has_and_leaves_that_unchanged(tmp_path, database, version):
    folder = sqlite_copy(version, tmp_path / "data")
    before, (_, original) = (folder / FILE_NAME).read_bytes(), check(folder)
    done = copy(SimpleNamespace(data_dir=folder), database)
    assert f"verified {original['messages']} messages" in done.stdout, done.stderr
    assert (folder / FILE_NAME).read_bytes() == before
    status, copied = check(folder, "--storage", database)
    assert (status, copied["messages"]) == (0, original["messages"])
    assert copied["body_bytes"] == original["body_bytes"]
