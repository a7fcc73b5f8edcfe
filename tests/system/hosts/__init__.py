"""Runs on several hosts, which are network namespaces of this machine."""

import os
import shutil
import signal

from tests.harness.postgres import programs


def prepare_run(parser):
    if not (shutil.which("ip") and shutil.which("nft") and programs()) or os.geteuid():
        parser.error("this needs root on Linux, iproute2, nftables and PostgreSQL")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    # So that it cleans up, as after Ctrl-C.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
