"""Whatever a client calls things, the log stays one record a line and free of secrets."""

import json
import subprocess
import sys

import pytest

from keepwhile.actors.host.logs import mask_secrets

HOSTILE = "q\n2030-01-01T00:00:00.000Z ERROR   store-0 forged\r\x1b[2J\u2028\u202e"
PROGRAM = """
import logging, sys
from keepwhile.actors.host.logs import configure_logging
from keepwhile.actors.host.settings import Settings

configure_logging(Settings(log_format=sys.argv[1]), "gateway-0")
logging.debug("too detailed")
logging.info("declared %s at postgresql://app:s3cret@db/broker", sys.argv[2])
try:
    raise ValueError(sys.argv[2])
except ValueError:
    logging.exception("failed")
"""


def logged(log_format):
    command = [sys.executable, "-c", PROGRAM, log_format, HOSTILE]
    text = subprocess.run(command, capture_output=True, check=True).stderr.decode()
    assert "s3cret" not in text
    assert text.replace("\n", "").isprintable()
    return text.splitlines()


def test_plain_records_cannot_be_forged():
    records = [line.split()[1:4] for line in logged("plain") if not line.startswith("    | ")]
    assert records == [["INFO", "gateway-0", "declared"], ["ERROR", "gateway-0", "failed"]]


def test_json_records_keep_the_text_exactly():
    declared, failed = map(json.loads, logged("json"))
    assert declared["message"] == f"declared {HOSTILE} at postgresql://app:***@db/broker"
    assert (declared["level"], declared["process"]) == ("info", "gateway-0")
    assert HOSTILE in failed["traceback"]


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("amqp://u:p@ss@host:5672/v", "amqp://u:***@host:5672/v"),
        ("amqp://u:p/w@host/v", "amqp://u:***@host/v"),
        ("postgresql://db/x?password=p&sslmode=a", "postgresql://db/x?password=***&sslmode=a"),
        ("host=db password='a b' user=u", "host=db password=*** user=u"),
        ("http://host:15672/api", "http://host:15672/api"),
    ],
)
def test_passwords_are_masked(text, masked):
    assert mask_secrets(text) == masked


FLOOD = """
import logging
from keepwhile.actors.host.logs import configure_logging
from keepwhile.actors.host.settings import Settings

configure_logging(Settings(log_format="json"), "gateway-0")
for number in range(5000):
    logging.info("%d %s", number, "." * 400)
print("done", flush=True)
input()
"""


def test_a_log_that_nobody_reads_blocks_nothing_and_counts_what_it_drops():
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", FLOOD], **pipes) as process:
        assert process.stdout.readline() == b"done\n"
        kept = 0
        while (record := json.loads(process.stderr.readline()))["level"] == "info":
            assert record["message"].startswith(f"{kept} ")
            kept += 1
        assert record["message"].startswith(f"dropped {5000 - kept} lines")
        process.communicate(b"\n")
