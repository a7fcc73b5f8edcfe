"""Small tools that all tests share."""

import base64
import hashlib
import itertools
import os
import time
from pathlib import Path

MIB = 1024 * 1024
ROOT = Path(__file__).parents[2]
# The top-level folders that make up the package.
FOLDERS = sorted(path.name for path in (ROOT / "keepwhile").iterdir() if path.is_symlink())

_serials = itertools.count(1)


def eventually(check, timeout=15.0, interval=0.02):
    """Poll `check` until it returns something true, and return that.

    An AssertionError counts as "not yet", and the last one is raised at the deadline.
    """
    deadline = time.monotonic() + timeout
    while True:
        last_try = time.monotonic() > deadline
        try:
            result = check()
        except AssertionError:
            if last_try:
                raise
        else:
            if result:
                return result
            if last_try:
                raise AssertionError(f"still {result!r} after {timeout} s")
        time.sleep(interval)


def unique(prefix="name"):
    """A name that no other test of this run has."""
    return f"{prefix}-{os.getpid()}-{next(_serials)}"


def quick_hash(password):
    """A `password_hash` in RabbitMQ's SHA-256, for many users: ours is slow on purpose."""
    return base64.b64encode(b"salt" + hashlib.sha256(b"salt" + password.encode()).digest()).decode()
