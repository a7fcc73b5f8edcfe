"""Alarms, writes that fail, and giving memory and disk space back."""

import os

import psutil
import pytest

from keepwhile.actors.host.memory import memory_bytes
from keepwhile.client import Reason, Rejection
from tests.harness.amqp091 import connect_pika
from tests.harness.steps import (
    PATIENCE_SECONDS,
    PERSISTENT,
    LeanBroker,
    connect,
    findings,
    take,
    topic,
)
from tests.harness.support import MIB, eventually, unique
from tests.system.chaos.disks import SmallDisk

pytestmark = pytest.mark.long


@pytest.fixture
def disk():
    with SmallDisk(64 * MIB) as small:
        if not small.works:
            pytest.skip("needs a tmpfs or prlimit")
        yield small


@pytest.fixture(scope="module")
def _on_a_tmpfs():
    with SmallDisk(64 * MIB) as small:
        if not small.mounted:
            pytest.skip("needs the right to mount a tmpfs")
        with LeanBroker(data_dir=small.data_dir, disk_free_min_bytes="16MiB") as broker:
            yield small, broker


@pytest.fixture
def cramped(_on_a_tmpfs):
    """A small disk, which the test fills, and a broker on it with a backlog of 12 MB."""
    small, broker = _on_a_tmpfs
    with connect(broker) as client:
        client.declare_queue("backlog")
        client.publish_batch("backlog", [bytes(100_000)] * 120).check()
    yield small, broker
    small.free(broker)


def store_bytes(broker):
    return psutil.Process(broker.pid("store")).memory_info().rss


def disk_bytes(broker):
    return sum(path.stat().st_size for path in broker.data_dir.glob("keepwhile.sqlite*"))


def test_a_disk_alarm_blocks_publishers_until_consumers_have_made_room(cramped):
    disk, broker = cramped
    notices = []
    with connect(broker) as consumer, connect_pika(broker) as connection:
        connection.add_on_connection_blocked_callback(lambda _, frame: notices.append(frame.method))
        connection.add_on_connection_unblocked_callback(lambda *_: notices.append("unblocked"))
        channel = connection.channel()
        consumer.declare_queue("late")
        eventually(lambda: disk_bytes(broker) < 14 * MIB)  # The log has been emptied.

        disk.fill(broker, leave_bytes=12 * MIB)
        eventually(lambda: broker.http("GET", "/api/overview").json["alarms"])
        channel.basic_publish("", "late", b"held back", PERSISTENT)
        eventually(lambda: connection.process_data_events(0.05) or notices)
        assert "low on disk space" in notices[0].reason
        assert topic(broker, "late")["messages"] == 0

        take(consumer, "backlog", 120)
        eventually(lambda: connection.process_data_events(0.05) or "unblocked" in notices)
        assert take(consumer, "late", 1) == [b"held back"]


def test_a_memory_alarm_blocks_publishers_but_not_consumers_and_clears_itself(
    own_broker, make_broker
):
    broker = make_broker(cache_bytes="1GiB", memory_alarm_bytes=store_bytes(own_broker) + 30 * MIB)
    notices, sent = [], 0
    with connect(broker, on_blocked=notices.append) as publisher:
        publisher.declare_queue("bulk")
        publisher.declare_queue("work")
        publisher.publish("work", b"early").check()
        while not notices:
            assert sent < 500, "no alarm came"
            publisher.publish("bulk", bytes(MIB), persistent=False).check()
            sent += 1
        eventually(lambda: notices[-1] is None)
        assert "low on memory" in notices[0]
        assert publisher.inspect_queue("bulk").messages == sent

    broker.restart(memory_alarm_bytes="1MiB")
    with connect(broker) as consumer, connect(broker) as publisher:
        answer = publisher.submit("work", [b"held back"])
        assert "low on memory" in eventually(lambda: publisher.blocked)
        assert take(consumer, "work", 1) == [b"early"]
        assert not answer.done()
        assert topic(broker, "work")["messages"] == 0
        broker.kill()


def test_the_default_memory_limit_follows_a_container_s(tmp_path):
    assert memory_bytes(tmp_path) == psutil.virtual_memory().total
    group = tmp_path / "sys/fs/cgroup/pod/broker"
    group.mkdir(parents=True)
    (group / "memory.max").write_text("max\n")
    (group.parent / "memory.max").write_text(f"{200 * MIB}\n")
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text("0::/pod/broker\n")
    assert memory_bytes(tmp_path) == 200 * MIB


def test_a_failed_write_fences_only_the_topic_written_and_heals(disk, make_broker):
    broker = make_broker(data_dir=disk.data_dir, disk_free_min_bytes=0)
    with connect(broker) as client:
        for name in ("written", "bystander"):
            client.declare_queue(name)
            client.publish(name, b"before").check()
        client.publish("bystander", b"transient", persistent=False).check()
        disk.fill(broker)

        def refused_and_seen_fenced():
            # It is larger than the reserve that the store gives up when the disk is full.
            result = client.publish("written", bytes(10 * MIB))
            assert result.rejections == (Rejection("written", Reason.UNAVAILABLE),)
            listed = broker.http("GET", "/api/topics/%2F?state=FENCED").json["items"]
            return {each["name"]: each["cause"] for each in listed}

        fenced = eventually(refused_and_seen_fenced)
        assert list(fenced) == ["written"]
        assert "a write failed" in fenced["written"]
        assert [message.body for message in client.peek("bystander")] == [b"before", b"transient"]

        disk.free(broker)
        eventually(lambda: client.publish("written", b"after").accepted)
        assert [message.body for message in client.get_many("written", 9)] == [b"before", b"after"]
    assert findings(broker.data_dir) == []


def test_a_crashed_store_starts_on_a_full_disk_and_can_be_drained(cramped):
    disk, broker = cramped
    broker.kill("store")
    disk.fill(broker)
    broker.start()
    with connect(broker) as client:
        take(client, "backlog", 120)
        eventually(lambda: disk_bytes(broker) < 4 * MIB)


def test_disk_space_is_given_back_after_consumption_and_after_a_delete(own_broker):
    with connect(own_broker) as client:
        for each in own_broker.http("GET", "/api/topics/%2F").json["items"]:
            client.delete_queue(each["name"])
        consumed, deleted = (client.declare_queue(unique()).name for _ in range(2))
        for queue in (consumed, deleted):
            client.publish_batch(queue, [os.urandom(10_000)] * 1600).check()
        assert disk_bytes(own_broker) > 30 * MIB
        take(client, consumed, 1600)
        client.delete_queue(deleted)
        eventually(lambda: disk_bytes(own_broker) < 10 * MIB, PATIENCE_SECONDS, 0.1)


def test_a_backlog_of_transient_messages_keeps_the_store_s_memory_bounded(own_broker):
    before, peak, count = store_bytes(own_broker), 0, 0
    with connect(own_broker) as client:
        queue = client.declare_queue(unique()).name
        for first in range(0, 130_000, 1000):
            bodies = [b"%1000d" % number for number in range(first, first + 1000)]
            client.publish_batch(queue, bodies, persistent=False).check()
            peak = max(peak, store_bytes(own_broker))
        with client.consume(queue, prefetch=2000) as consumer:
            while count < 130_000:
                batch = consumer.receive_batch(PATIENCE_SECONDS)
                assert batch.bodies == [b"%1000d" % (count + at) for at in range(len(batch.bodies))]
                count += len(batch.bodies)
                batch.ack()
                peak = max(peak, store_bytes(own_broker))
    assert peak - before < 70 * MIB  # Of 124 MiB.
