"""A kill cannot tell a synced write from one in the page cache. A trace of system calls can."""

import re
import shutil
import subprocess
from contextlib import closing, contextmanager

import pytest

from keepwhile.store.disk import Disk
from keepwhile.store.storage.sqlite import FILE_NAME, SqliteStorage
from tests.harness.support import eventually, unique
from tests.system.faults.support import PATIENCE_SECONDS, PERSISTENT, connect, connect_pika

pytestmark = pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")

SYNCS = "fsync,fdatasync"
BASIC_ACK = r"\1\0\1\0\0\0\r\0<\0P"  # A frame on channel 1, as strace prints it.
WITHOUT_FSYNC = """
import apsw

class Careless(apsw.Connection):
    def pragma(self, name, *value):
        if name != "synchronous":
            return super().pragma(name, *value)
        super().pragma(name, 0)
        return 2

apsw.Connection = Careless
"""


@contextmanager
def traced(broker, trace, injection):
    pids = [f"--attach={broker.pid(name)}" for name in ("store", "gateway")]
    calls = f"--trace={SYNCS},pwrite64,write,writev,sendto,sendmsg"
    command = ["strace", "-f", "-y", "-s", "9000", "-o", trace, calls, f"--inject={injection}"]
    with subprocess.Popen([*command, *pids], stderr=subprocess.PIPE, text=True) as strace:
        try:
            for _ in pids:
                if "attached" not in (line := strace.stderr.readline()):
                    pytest.skip(f"strace may not attach here: {line}")
            yield
        finally:
            strace.terminate()


def steps_of_three_publishes(broker, trace):
    """In order: the first write of each message to the log, syncs of the log, and confirms."""
    with connect_pika(broker) as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        queue = channel.queue_declare(unique(), durable=True).method.queue
        # A slow sync gives a confirm that does not wait for it time to overtake it.
        with traced(broker, trace, f"{SYNCS}:delay_enter=50ms"):
            for number in range(3):
                channel.basic_publish("", queue, b"traced-%d" % number, PERSISTENT)
            channel.queue_declare(queue, passive=True)
    steps, syncing = [], set()
    for line in trace.read_text().splitlines():
        thread, call = line.split(None, 1)
        if re.match(r"f(data)?sync\(\d+<.*-wal>", call):
            syncing.add(thread)
        if thread in syncing and "unfinished" not in call:
            syncing.remove(thread)
            if re.search(r"\) += 0", call) and steps and steps[-1].startswith("write"):
                steps.append("sync")
        elif re.match(r"pwrite64\(\d+<.*-wal>", call):
            written = (f"write {number}" for number in re.findall(r"traced-(\d)", call))
            steps += [step for step in written if step not in steps]
        elif BASIC_ACK in call:
            steps.append("confirm")
    return steps


def test_the_log_is_synced_between_a_message_s_write_and_its_confirm(own_broker, tmp_path):
    expected = [step for number in range(3) for step in (f"write {number}", "sync", "confirm")]
    assert steps_of_three_publishes(own_broker, tmp_path / "trace") == expected


def test_the_trace_shows_up_a_broker_that_does_not_sync(make_broker, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WITHOUT_FSYNC)
    careless = make_broker(environ={"PYTHONPATH": str(tmp_path)})
    expected = [step for number in range(3) for step in (f"write {number}", "confirm")]
    assert steps_of_three_publishes(careless, tmp_path / "trace") == expected


def test_after_a_failed_fsync_the_store_answers_nothing_and_exits(own_broker, tmp_path):
    with connect(own_broker) as client:
        queue = client.declare_queue(unique()).name
        with traced(own_broker, tmp_path / "trace", f"{SYNCS}:error=EIO"):
            answer = client.submit(queue, [b"in doubt"])
            eventually(lambda: "store-0" not in own_broker.processes())
        assert not answer.done()
        assert "fsync failed" in own_broker.logs()
        own_broker.start()
        answer.result(PATIENCE_SECONDS).check()
        assert [message.body for message in client.get_many(queue, 10)] == [b"in doubt"]


def test_what_a_recovery_finds_in_the_log_is_written_again(tmp_path):
    """Linux keeps the pages of a failed fsync readable, but never tries to write them again."""
    (tmp_path / "data").mkdir()
    with closing(SqliteStorage.in_folder(tmp_path / "data")) as storage:
        disk = Disk(storage)
        disk.put(1, b"u", b"in doubt")
        disk.commit()
        crashed = shutil.copytree(tmp_path / "data", tmp_path / "crashed")
    assert b"in doubt" not in (crashed / FILE_NAME).read_bytes()
    with closing(SqliteStorage.in_folder(crashed)):
        assert b"in doubt" in (crashed / FILE_NAME).read_bytes()
