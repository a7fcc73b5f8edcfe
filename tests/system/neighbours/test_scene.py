"""The soak must notice a stall, too much memory and steep growth, and excuse only an outage."""

import time

import pytest

from tests.harness.support import MIB
from tests.system.neighbours.scene import Result, Shape, longest_wait, run

CALM = Result(0.02, 0.1, 100 * MIB, "store-0", 512 * MIB, 1.0)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"cpu_seconds": 12}, []),
        ({"wait_seconds": 0.15}, ["the bystander waited 150 ms, and 100 are allowed"]),
        ({"peak_bytes": 600 * MIB}, ["store-0 used 600 MiB, and its budget is 512"]),
        ({"cpu_seconds": 100}, ["10 times the size took 100 times the CPU time"]),
    ],
)
def test_each_broken_bound_is_named(change, expected):
    assert list(CALM._replace(**change).problems(at_a_tenth=CALM)) == expected


def test_a_wait_counts_from_the_end_of_an_outage_that_it_met():
    assert longest_wait([(0, 1), (9, 22)], outages=[(10, 20)]) == 2
    assert longest_wait([(0, 5), (9, 22)], outages=[(10, 20)]) == 5
    assert longest_wait([(9, 20), (30, 33)], outages=[(10, 20)]) == 3


@pytest.mark.long
def test_the_bystander_shows_up_a_gateway_that_stalls():
    def stall(scene, seconds):
        gateway = scene.process("gateway-0")
        gateway.suspend()
        time.sleep(seconds)
        gateway.resume()

    (problem,) = run(Shape(stall, 1, "seconds"), 1).problems()
    assert "the bystander waited" in problem
