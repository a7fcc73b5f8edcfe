import stat

import pytest

from tests.harness.steps import connect, findings, keepwhile
from tests.harness.support import eventually
from tests.system.chaos.ledger import Fate
from tests.system.chaos.workload import FLOWS, Workload
from tests.system.format import sqlite_copy

pytestmark = pytest.mark.long


def test_a_backup_taken_under_load_restores_with_all_that_was_confirmed(make_broker, tmp_path):
    broker = make_broker()
    folder, flow = tmp_path / "nightly" / "copy", FLOWS[0]
    with connect(broker) as client:  # Enough to be copied in several steps.
        client.declare_queue("bulk")
        client.publish_batch("bulk", [bytes(100_000)] * 200).check()
    with Workload(broker, rate=3000, flows=[flow]) as workload:
        confirmed_before = eventually(lambda: workload.count(Fate.CONFIRMED))
        ran = keepwhile("backup", folder, "--data-dir", broker.data_dir)
        assert ran.returncode == 0, ran.stderr
        workload.await_progress()
        workload.finish()
    assert workload.violations() == []
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())}
    assert modes == {"copy": 0o700, "keepwhile.sqlite": 0o600}
    assert findings(folder) == []

    with connect(make_broker(data_dir=folder)) as client:
        assert client.inspect_queue("bulk").messages == 200
        client.publish(flow.stream, b"end").check()
        bodies = []
        for batch in client.consume(flow.stream, start="first", prefetch=5000).batches():
            bodies += batch.bodies
            batch.ack()
            if bodies[-1] == b"end":
                break
    assert len(bodies) > confirmed_before
    assert bodies[:-1] == list(map(workload.ledgers[flow].body, range(len(bodies) - 1)))


def test_a_backup_that_cannot_be_made_says_why_and_leaves_nothing(tmp_path, tmp_path_factory):
    data = sqlite_copy(1, tmp_path_factory.mktemp("broker") / "data")
    (tmp_path / "precious").write_text("kept")
    for arguments, cause in (
        ((tmp_path, "--data-dir", data), "is not empty"),
        ((tmp_path / "new", "--data-dir", tmp_path / "absent"), "no broker's data in"),
        ((tmp_path / "new", "--storage", "postgresql:///keepwhile"), "pg_dump"),
    ):
        ran = keepwhile("backup", *arguments)
        assert (ran.returncode, ran.stderr.count("\n")) == (1, 1)
        assert cause in ran.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["precious"]
