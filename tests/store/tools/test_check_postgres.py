import pytest

from tests.harness.steps import check, connect, findings, keepwhile, take, topic
from tests.harness.support import eventually

pytestmark = pytest.mark.long


def test_check_and_repair_work_on_postgresql(postgres, database, make_broker):
    broker = make_broker(storage=database)
    with connect(broker) as client:
        client.declare_queue("orders")
        for body in (b"rotten" * 200, b"sound"):
            client.publish("orders", body).check()
        assert findings(broker.data_dir, storage=database) == []
        name = database.rpartition("/")[2]
        postgres.sql("UPDATE keepwhile_payloads SET bodies = set_byte(bodies, 9, 0)", name)
        client.consume("orders")
        eventually(lambda: topic(broker, "orders")["state"] == "FENCED")
    assert [each.kind for each in findings(broker.data_dir, storage=database)] == ["entry"]
    elsewhere = broker.data_dir / "another-host"
    refused = keepwhile("check", "--repair", "--data-dir", elsewhere, "--storage", database)
    assert (refused.returncode, "stop all stores" in refused.stderr) == (1, True)

    broker.stop()
    status, report = check(broker.data_dir, "--storage", database, "--repair")
    assert (status, [each["positions"] for each in report["findings"]]) == (4, [[0, 1]])
    assert postgres.sql("SELECT count(*) FROM keepwhile_payloads", name) == "0"
    broker.start()
    with connect(broker) as client:
        assert take(client, "orders", 1) == [b"sound"]
