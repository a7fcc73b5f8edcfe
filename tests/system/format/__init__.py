"""A data folder in storage format 1, which every later version must open."""

import time
from pathlib import Path

FIXTURE = Path(__file__).parent / "format-1"

# The broker's clock read 1 January 2100 when it was made, so nothing in it is due by itself.
MADE_SECONDS = 4_102_444_800
DAY_SECONDS = 86_400

LARGE_BODY = bytes(range(256)) * 8
LONG_NAME = "long/" + "n" * 1100

_STEP_SECONDS_MAX = 3650 * DAY_SECONDS


def set_clock(broker, seconds):
    """Of a broker that has just started."""
    left = seconds - time.time()
    while left > 0:
        broker.advance_clock(min(left, _STEP_SECONDS_MAX))
        left -= _STEP_SECONDS_MAX
