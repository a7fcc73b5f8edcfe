"""Damaged data in a broker's file: what the broker does, and what `keepwhile check` does."""

import shutil
from contextlib import closing
from pathlib import Path

import pytest

from keepwhile.client import Reason, Refused, Rejection
from keepwhile.testing import BrokerError
from tests.harness.steps import (
    PATIENCE_SECONDS,
    LeanBroker,
    check,
    connect,
    database,
    findings,
    flip,
    keepwhile,
    take,
    topic,
)
from tests.harness.support import eventually

pytestmark = pytest.mark.long

PAGE_BYTES = 16384
NUMBERS = [b"number-%04d-" % number + bytes(300) for number in range(200)]


def end_the_entry(broker, queue):
    """Moves what the journal has for a queue into an entry, which later messages do not join."""
    assert broker.http("POST", f"/api/topics/%2F/{queue}/unload").status < 300


@pytest.fixture(scope="module")
def sound_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sound") / "data"
    with LeanBroker(data_dir=folder) as broker, connect(broker) as client:
        for name in ("orders", "other", "numbers", "invoices"):
            client.declare_queue(name)
        client.bind("amq.direct", "invoices", "bill")
        for bodies in (["first"], ["rotten-1", "rotten-2"], ["third"], ["rotten-tail"]):
            client.publish_batch("orders", bodies).check()
            end_the_entry(broker, "orders")
        client.publish("other", "untouched").check()
        client.publish_batch("invoices", ["paid", "open"]).check()
        client.get("invoices").ack()
        for body in NUMBERS:
            client.publish("numbers", body).check()
            end_the_entry(broker, "numbers")
    return folder


@pytest.fixture
def folder(sound_folder, tmp_path):
    return Path(shutil.copytree(sound_folder, tmp_path / "data"))


def test_a_damaged_entry_fences_its_topic_until_it_is_repaired(folder, make_broker):
    flip(folder, b"rotten-2")
    flip(folder, b"rotten-tail")
    broker = make_broker(data_dir=folder)
    broker.start("scheduler")
    with connect(broker) as client:
        consumer = client.consume("orders")
        first = consumer.receive(PATIENCE_SECONDS)
        assert first.text == "first"
        first.ack()
        eventually(lambda: topic(broker, "orders")["state"] == "FENCED")
        assert "the entry at position 1 fails its checksum" in topic(broker, "orders")["cause"]
        assert client.publish("orders", "x").rejections == (
            Rejection("orders", Reason.UNAVAILABLE),
        )
        assert take(client, "other", 1) == [b"untouched"]
        broker.unfence("orders")
        eventually(lambda: topic(broker, "orders")["state"] == "FENCED")
        assert consumer.receive(0) is None

    found = keepwhile("check", "--data-dir", folder)
    assert found.returncode == 3
    assert "queue 'orders' in vhost '/': the entry at positions 1 to 2 fails" in found.stdout
    assert "messages that a repair would lose: 3\n" in found.stdout
    refused = keepwhile("check", "--repair", "--data-dir", folder)
    assert (refused.returncode, "stop the broker" in refused.stderr) == (1, True)

    broker.stop()
    status, report = check(folder, "--repair")
    assert status == 4
    lost = [(each["messages_lost"], each["positions"]) for each in report["findings"]]
    assert lost == [(2, [1, 3]), (1, [4, 5])]
    assert b"rotten-1" in Path(report["copies"], report["findings"][0]["copy"]).read_bytes()
    assert findings(folder) == []

    broker.start()
    with connect(broker) as client:
        client.publish("orders", "new").check()
        third, new = client.get_many("orders", 10)
        assert (third.text, third.position, new.text) == ("third", 3, "new")
        assert new.position > 4


@pytest.mark.parametrize(
    ("damage", "harmless"),
    [
        ("entries SET head = CAST(head AS TEXT)", True),
        ("cells SET value = CAST(value AS TEXT)", True),
        ("entries SET bodies = 7, size = 1.5", False),
        ("entries SET head = 'abc', time_ms = 'x'", False),
        ("cells SET value = 'abc'", False),
    ],
)
def test_a_value_of_another_type_costs_at_most_its_queue(folder, damage, harmless):
    column = "topic" if damage.startswith("entries") else "owner"
    with database(folder) as db:
        db.execute(f"UPDATE {damage} WHERE {column} = (SELECT min(topic) FROM entries)")
    with LeanBroker(data_dir=folder) as broker, connect(broker) as client:
        if harmless:
            assert client.get("orders").text == "first"
        else:
            with pytest.raises(Refused, match="damaged data"):
                client.get("orders")
            assert topic(broker, "orders")["state"] == "FENCED"
        assert take(client, "other", 1) == [b"untouched"]
        assert "Traceback" not in broker.logs()
    assert check(folder, "--repair")[0] in ((0,) if harmless else (0, 4))
    assert findings(folder) == []


def test_a_queue_whose_node_is_damaged_keeps_its_messages_and_bindings(folder, make_broker):
    flip(folder, b"\xa8invoices")
    flip(folder, b"Default virtual host")
    flip(folder, b"amq.fanout")
    with (
        closing(LeanBroker(data_dir=folder)) as broker,
        pytest.raises(BrokerError, match=r"damaged.*keepwhile check"),
    ):
        broker.start("store")
    status, report = check(folder, "--repair")
    assert (status, [each["kind"] for each in report["findings"]]) == (4, ["node"] * 3)
    name = "recovered-" + report["findings"][2]["where"].removeprefix("node ")
    assert name in report["findings"][2]["repair"]
    with connect(make_broker(data_dir=folder)) as client:
        client.publish("bill", "bound", exchange="amq.direct").check()
        assert take(client, name, 2) == [b"open", b"bound"]
        assert client.publish("", "x", exchange="amq.fanout").unroutable


def test_a_repair_of_every_cursor_state_and_counter_loses_no_message(folder, make_broker):
    with database(folder) as db:
        db.execute("UPDATE cells SET value = zeroblob(9); UPDATE nodes SET node = 7 WHERE id = 0")
        db.execute("INSERT INTO payloads VALUES (999, x'', CAST('stray' AS BLOB))")
        db.execute("INSERT INTO entries VALUES (9999, 1, 0, 1, 0, 0, NULL, 0, x'', x'00')")
    before = (folder / "keepwhile.sqlite").read_bytes()
    status, report = check(folder)
    assert (status, {each["kind"] for each in report["findings"]}) == (
        3,
        {"node", "cell", "orphan"},
    )
    assert (folder / "keepwhile.sqlite").read_bytes() == before
    assert check(folder, "--repair")[1]["findings"] == report["findings"]
    assert findings(folder) == []
    with connect(make_broker(data_dir=folder)) as client:
        client.declare_queue("fresh")
        assert client.inspect_queue("fresh").messages == 0
        client.publish("invoices", "new").check()
        found = [(each.text, each.redelivered) for each in client.get_many("invoices", 10)]
        assert found[:2] == [("paid", True), ("open", True)]
        assert [text for text, _ in found[2:]] == ["new"]
        assert take(client, "numbers", len(NUMBERS)) == NUMBERS


def test_a_lost_page_costs_only_the_messages_on_it(folder, make_broker):
    path = folder / "keepwhile.sqlite"
    broker = make_broker(data_dir=folder)
    with connect(broker) as client:
        held = client.get("numbers")
        broker.stop("store")
        content = path.read_bytes()
        pages = [content[at : at + PAGE_BYTES] for at in range(0, len(content), PAGE_BYTES)]
        leaf = next(page for page in pages if page[0] == 0x0A and NUMBERS[100] in page)
        path.write_bytes(content.replace(leaf, bytes(PAGE_BYTES)))

        # The next store gets both in one turn, whose commit would fail if it read that page.
        answer = client.submit("other", [b"beside it"])
        held.nack()
        broker.start()
        answer.result(PATIENCE_SECONDS).check()
        assert take(client, "other", 2) == [b"untouched", b"beside it"]
    eventually(lambda: "SQLite cannot read it" in topic(broker, "numbers")["cause"])
    broker.stop()
    damaged = path.read_bytes()
    assert {each.kind for each in findings(folder)} == {"file"}
    status, report = check(folder, "--repair")
    assert status == 4
    assert Path(report["copies"], path.name).read_bytes() == damaged
    assert findings(folder) == []

    broker.start()
    with connect(broker) as client:
        kept = [message.body for message in client.get_many("numbers", len(NUMBERS))]
    lost = [number for number, body in enumerate(NUMBERS) if body not in kept]
    assert kept == NUMBERS[: lost[0]] + NUMBERS[lost[-1] + 1 :]
    assert 100 in lost
    assert len(lost) <= PAGE_BYTES // 300 + 2  # And the two beside it, in the page above.
    assert f"between position {lost[0]} of" in report["findings"][1]["problem"]


def test_a_check_that_cannot_be_made_says_why(folder, tmp_path):
    ran = keepwhile("check", "--repair", "--data-dir", tmp_path / "absent")
    assert (ran.returncode, "no broker's data" in ran.stderr) == (1, True)
    assert not (tmp_path / "absent").exists()
    with database(folder) as db:
        db.pragma("user_version", 99)
    ran = keepwhile("check", "--data-dir", folder)
    assert (ran.returncode, "storage format 99" in ran.stderr) == (1, True)
    flip(folder, b"SQLite format 3")
    ran = keepwhile("check", "--repair", "--data-dir", folder)
    assert (ran.returncode, "restore a backup" in ran.stderr) == (3, True)
