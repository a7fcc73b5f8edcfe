"""The load script among the examples, which is a client that shares no code with the broker."""

import subprocess
import sys

import pytest

from tests.harness.support import ROOT

# It runs where importing Keepwhile fails.
WITHOUT_KEEPWHILE = """
import runpy, sys
sys.modules["keepwhile"] = None
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def load(broker, *arguments):
    script = ROOT / "examples/zeromq/load.py"
    command = [sys.executable, "-c", WITHOUT_KEEPWHILE, script, "--address", broker.zmq_url]
    return subprocess.run([*command, *arguments], capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize(("messages", "size"), [(5001, 100), (7, 2_000_000)])
def test_every_message_comes_back_and_no_queue_stays(broker, messages, size):
    done = load(broker, f"--messages={messages}", f"--size={size}")
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.startswith(f"{messages} messages, ")
    assert not [q for q in broker.http("GET", "/api/queues").json if q["name"].startswith("load-")]


def test_a_refusal_ends_it_with_the_brokers_words(broker):
    done = load(broker, "--password=wrong")
    assert (done.returncode, done.stdout) == (1, "")
    assert "login" in done.stderr.lower()
