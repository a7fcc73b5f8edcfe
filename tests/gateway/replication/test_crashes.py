"""kill -9 on either side, in the middle of a stream of messages."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.gateway.replication.clusters import numbers
from tests.harness.support import eventually

pytestmark = pytest.mark.long


@contextmanager
def publishing(cluster):
    """Yields the list of what has been confirmed, which grows until the block ends."""
    client, confirmed, stop = cluster.connect(), [], threading.Event()

    def publish():
        while not stop.wait(0.005):
            bodies = numbers(len(confirmed), len(confirmed) + 10)
            client.publish_batch("q", bodies, producer="p", sequence=len(confirmed)).check()
            confirmed.extend(bodies)

    with ThreadPoolExecutor() as pool:
        running = pool.submit(publish)
        try:
            yield confirmed
        finally:
            stop.set()
        running.result()


def copy_some_more(green):
    before = eventually(green.stats)["stored"]
    eventually(lambda: green.stats()["stored"] > before + 50)


def test_nothing_is_lost_doubled_or_reordered_whatever_is_killed(blue, green):
    blue.declare(type="quorum", replicate_to=["green"], delivery_limit=0)
    with publishing(blue) as confirmed:
        for side, names in [(green, ["store"]), (blue, ["store"]), (green, []), (blue, [])]:
            copy_some_more(green)
            side.broker.kill(*names)
            if side is green and not names:
                assert blue.replicator(state="retrying")["last_error"]
            side.broker.start()
        copy_some_more(green)
    blue.caught_up()
    assert [message.body for message in green.take_all()] == confirmed


def test_another_gateway_takes_over_and_what_is_sent_twice_is_stored_once(blue, green):
    blue.declare(replicate_to=["green"])
    gateway = blue.caught_up()["gateway"]
    watcher = green.connect()
    # The copies leave, and their confirm finds nobody to acknowledge them.
    os.kill(store := green.broker.pid("store"), signal.SIGSTOP)
    try:
        blue.client.publish_batch("q", numbers(0, 100)).check()
        eventually(lambda: blue.stats()["subscriptions"][-1]["unacknowledged"] == 100)
        blue.replicator(gateway=gateway)  # It answers, so it has handled that delivery.
        blue.broker.kill(gateway)
    finally:
        os.kill(store, signal.SIGCONT)
    blue.client.publish_batch("q", numbers(100, 200)).check()
    assert blue.caught_up()["gateway"] != gateway
    assert [message.body for message in watcher.peek("q", 1000)] == numbers(0, 200)
    assert green.stats()["discards"] == {"duplicate": 100}
