"""What happens around a PostgreSQL broker's data: the file that it left, and its backups."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from keepwhile.testing import BrokerError
from tests.harness.http import Api, payloads
from tests.harness.postgres import programs

pytestmark = pytest.mark.long


def keepwhile(broker, *words):
    command = [sys.executable, "-m", "keepwhile", *words, "--data-dir", broker.data_dir]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def test_the_file_that_a_copy_leaves_is_not_used_by_mistake(
    make_broker, postgres, database, tmp_path
):
    api = Api(broker := make_broker())
    api.declare("q")
    api.publish("q", "before")
    broker.stop()
    with_password = database.replace("@", ":hunter2@") + "?password=hunter@2"
    assert keepwhile(broker, "copy-storage", with_password).returncode == 0
    note = broker.data_dir / "moved-to-postgresql"
    assert note.read_text().strip() == database.partition("@")[2]

    def assert_refused(*words):
        done = keepwhile(broker, *words)
        assert (done.returncode, f"delete {note}" in done.stderr) == (1, True), done.stderr

    broker.restart(storage=database)
    api.publish("q", "after")
    assert_refused("backup", tmp_path / "backup")
    assert_refused("check")
    assert keepwhile(broker, "check", "--storage", database).returncode == 0
    broker.stop()
    assert_refused("check", "--repair")
    assert_refused("copy-storage", postgres.create_database())
    with pytest.raises(BrokerError, match="moved to PostgreSQL"):
        broker.restart(storage="sqlite")

    note.unlink()
    broker.restart()
    assert api.peek("q") == ["before"]


def run_from_manual(program, url, folder):
    manual = (Path(__file__).parents[3] / "docs/cluster.md").read_text()
    (line,) = re.findall(rf"^{program} (.*)", manual, re.M)
    arguments = [url if word.startswith("postgresql://") else word for word in shlex.split(line)]
    subprocess.run([programs() / program, *arguments], cwd=folder, check=True)


def test_a_dump_of_a_running_broker_restores(make_broker, postgres, database, tmp_path):
    api, large = Api(broker := make_broker(storage=database)), "x" * 200_000
    for queue in ("one", "two"):
        api.declare(queue)
        api.post(f"/api/bindings/~/e/amq.fanout/q/{queue}")
    api.publish("", "first", large, exchange="amq.fanout")
    api.take("one", 1)
    run_from_manual("pg_dump", database, tmp_path)
    api.take("two")
    api.publish("one", "after the dump")
    broker.stop()

    restored = postgres.create_database()
    run_from_manual("pg_restore", restored, tmp_path)
    assert keepwhile(broker, "check", "--storage", restored).returncode == 0
    broker.restart(storage=restored)
    api.publish("", "new", exchange="amq.fanout")
    assert payloads(api.take("one")) == [large, "new"]
    assert payloads(api.take("two")) == ["first", large, "new"]
