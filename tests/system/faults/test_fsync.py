"""A kill cannot tell a synced write from one in the page cache. A trace of system calls can."""

import os
import random
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import pika
import pytest

from keepwhile.store.disk import Disk
from keepwhile.store.storage.sqlite import FILE_NAME, SqliteStorage
from tests.harness.amqp091 import connect_pika
from tests.harness.steps import PATIENCE_SECONDS, connect
from tests.harness.support import eventually, unique

pytestmark = pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")

SYNCS = "fsync,fdatasync"
CONNECTIONS, ROUNDS = 12, 3
MESSAGES = [(channel, tag) for channel in range(1, CONNECTIONS + 1) for tag in range(1, ROUNDS + 1)]
BASIC_ACK = re.compile(rb"\x01\0(.)\0\0\0\x0d\0\x3c\0\x50\0{7}(.)", re.DOTALL)  # Channel, tag.
MARK = re.compile(rb"<(?:start|end) \d+ \d+>")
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
    command = [
        "strace",
        "-f",
        "-y",
        "-xx",
        "-s",
        "200000",
        "-o",
        trace,
        calls,
        f"--inject={injection}",
    ]
    with subprocess.Popen([*command, *pids], stderr=subprocess.PIPE, text=True) as strace:
        try:
            for _ in pids:
                if "attached" not in (line := strace.stderr.readline()):
                    pytest.skip(f"strace may not attach here: {line}")
            yield
        finally:
            strace.terminate()


def marks_of(message):
    return [b"<%b %d %d>" % (place, *message) for place in (b"start", b"end")]


def publish_in_turn(channel, queue):
    """Each mark stands twice, since the end of a page may cut one of them."""
    number = channel.channel_number
    draw = random.Random(number)
    for tag in range(1, ROUNDS + 1):
        start, end = marks_of((number, tag))
        filling = draw.randbytes(draw.randrange(draw.choice([300, 3000, 100_000])))
        headers = {
            f"header-{index}": "x" * draw.randrange(40) for index in range(draw.randrange(6))
        }
        properties = pika.BasicProperties(delivery_mode=2, headers=headers)
        channel.basic_publish("", queue, start * 2 + filling + end * 2, properties)


def trace_publishes(broker, trace):
    """Each connection uses another channel, so the trace shows whose message a confirm is for."""
    queues = [unique() for _ in range(4)] * CONNECTIONS
    with ExitStack() as stack:
        numbers = range(1, CONNECTIONS + 1)
        channels = [stack.enter_context(connect_pika(broker)).channel(each) for each in numbers]
        for channel, queue in zip(channels, queues, strict=False):
            channel.confirm_delivery()
            channel.queue_declare(queue, durable=True)
        # A slow sync gives a confirm that does not wait for it time to overtake it.
        with traced(broker, trace, f"{SYNCS}:delay_enter=50ms"):
            with ThreadPoolExecutor(CONNECTIONS) as pool:
                list(pool.map(publish_in_turn, channels, queues))
            channels[0].queue_declare(queues[0], passive=True)


def states_at_confirm(trace):
    """Whether each message was "unwritten", "written" to the log or "synced" at its confirm."""
    written, synced, syncing, states = set(), set(), {}, {}
    for line in trace.read_text().splitlines():
        thread, text = line.split(None, 1)
        call = text.encode().decode("unicode_escape").encode("latin-1")
        if re.match(rb"f(data)?sync\(\d+<[^>]*-wal>", call):
            syncing[thread] = written.copy()  # A sync covers only what was written before it.
        if thread in syncing and "unfinished" not in text:
            covered = syncing.pop(thread)
            synced |= covered if re.search(r"\) += 0", text) else set()
        elif re.match(rb"pwrite64\(\d+<[^>]*-wal>", call):
            written.update(MARK.findall(call))
        else:
            for channel, tag in BASIC_ACK.findall(call):
                message = ord(channel), ord(tag)
                marks = set(marks_of(message))
                reached = "written" if marks <= written else "unwritten"
                states[message] = "synced" if marks <= synced else reached
    return states


def test_the_log_is_synced_between_a_message_s_write_and_its_confirm(own_broker, tmp_path):
    trace_publishes(own_broker, tmp_path / "trace")
    assert states_at_confirm(tmp_path / "trace") == dict.fromkeys(MESSAGES, "synced")


def test_the_trace_shows_up_a_broker_that_does_not_sync(make_broker, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WITHOUT_FSYNC)
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    trace_publishes(make_broker(environ={"PYTHONPATH": path}), tmp_path / "trace")
    assert states_at_confirm(tmp_path / "trace") == dict.fromkeys(MESSAGES, "written")


WRITE = '1 pwrite64(5</data-wal>, "<start 1 1> <end 1 1>", 21, 0) = 21'
SYNC = "2 fdatasync(5</data-wal> <unfinished ...>"
SYNCED = "2 <... fdatasync resumed>) = 0"
CONFIRM = r'3 write(9<socket:[7]>, "\1\0\1\0\0\0\r\0<\0P\0\0\0\0\0\0\0\1\0\316", 21) = 21'


@pytest.mark.parametrize(
    ("lines", "state"),
    [
        ([WRITE, SYNC, SYNCED, CONFIRM], "synced"),
        ([WRITE, SYNC, CONFIRM, SYNCED], "written"),
        ([SYNC, WRITE, SYNCED, CONFIRM], "written"),
        ([WRITE, SYNC, SYNCED.replace("= 0", "= -1 EIO"), CONFIRM], "written"),
        ([CONFIRM, WRITE, SYNC, SYNCED], "unwritten"),
    ],
)
def test_only_a_sync_between_the_write_and_the_confirm_counts(tmp_path, lines, state):
    (tmp_path / "trace").write_text("\n".join(lines))
    assert states_at_confirm(tmp_path / "trace") == {(1, 1): state}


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
