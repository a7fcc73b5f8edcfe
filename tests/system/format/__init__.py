"""A crashed broker's data in each storage format and engine, which later releases must open."""

import shutil
import time
from pathlib import Path

HERE = Path(__file__).parent

# The broker's clock read 1 January 2100 when it was made, so nothing in it is due by itself.
MADE_SECONDS = 4_102_444_800
DAY_SECONDS = 86_400

LARGE_BODY = bytes(range(256)) * 8
LONG_NAME = "long/" + "n" * 1100

_STEP_SECONDS_MAX = 3650 * DAY_SECONDS


def sqlite_copy(version, folder):
    """Makes `folder` a data folder in that format."""
    return Path(shutil.copytree(HERE / f"format-{version}", folder))


def postgres_copy(version, url):
    """Fills an empty database, as it would be once the crashed store's lease has run out."""
    import psycopg

    with psycopg.connect(url) as connection:
        connection.execute((HERE / f"postgresql-{version}.sql").read_bytes())
        connection.execute("UPDATE public.keepwhile_leases SET expires = now()")
    return url


def set_clock(broker, seconds):
    """Of a broker that has just started."""
    left = seconds - time.time()
    while left > 0:
        broker.advance_clock(min(left, _STEP_SECONDS_MAX))
        left -= _STEP_SECONDS_MAX
