"""The checker must notice each way of breaking a promise, and nothing else."""

import pytest

from tests.system.chaos.ledger import Fate, Ledger


def broken(stored, delivered, redelivered=()):
    """Messages 0 to 2 are confirmed, 3 is refused, 4 is unknown; 5 is from a later connection."""
    ledger = Ledger("flow")
    ledger.issue(5, connection=1)
    ledger.issue(1, connection=2)
    ledger.fates[:] = [Fate.CONFIRMED] * 3 + [Fate.REFUSED, Fate.UNKNOWN, Fate.CONFIRMED]
    for number in stored:
        ledger.note_stored(ledger.body(number))
    for numbers, marked in ((delivered, False), (redelivered, True)):
        for number in numbers:
            ledger.note_delivery(ledger.body(number), marked)
    return {promise: found for promise, found in ledger.violations().items() if found}


ALL = [0, 1, 2, 5]


def test_what_the_promises_allow_passes():
    assert not broken(ALL, ALL)
    assert not broken([0, 1, 2, 3, 5, 4], [0, 2, 4, 5], redelivered=[1, 0])


@pytest.mark.parametrize(
    ("stored", "delivered", "expected"),
    [
        ([0, 2, 5], ALL, {"lost": [1]}),
        (ALL, [0, 1, 2], {"lost": [5]}),
        ([0, 1, 1, 2, 5], ALL, {"stored twice": [1]}),
        (ALL, [0, 1, 1, 2, 5], {"repeated without the redelivered mark": [1]}),
        ([0, 2, 1, 5], ALL, {"reordered": [1]}),
        (ALL, [0, 1, 5, 2], {"reordered": [2]}),
        ([0, 1, 2, 3, 5], [0, 1, 2, 3, 5], {"refused but kept": [3]}),
        (ALL, [*ALL, 6], {"invented": [Ledger("flow").body(6)]}),
    ],
)
def test_each_broken_promise_is_noticed(stored, delivered, expected):
    assert broken(stored, delivered) == expected


def test_a_changed_body_counts_as_invented():
    ledger = Ledger("flow")
    ledger.issue(1, connection=1)
    ledger.note_delivery(ledger.body(0)[:-1] + b"!", False)
    assert ledger.violations()["invented"]
