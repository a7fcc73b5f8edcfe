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


def test_a_changed_or_missing_header_is_noticed():
    ledger = Ledger("flow", with_headers=True)
    ledger.issue(4, connection=1)
    ledger.note_delivery(ledger.body(1), False, ledger.headers(1) | {"added": "by the broker"})
    ledger.note_delivery(ledger.body(2), False, dict.fromkeys(ledger.headers(2), "other"))
    ledger.note_delivery(ledger.body(3), False, None)
    assert ledger.violations()["delivered with changed headers"] == [2, 3]


def test_each_publisher_of_a_shared_queue_keeps_its_own_order():
    ledger = Ledger("flow", shared=True)
    for publisher in (0, 1):
        ledger.issue(2, connection=1, publisher=publisher)
    ledger.fates[:] = [Fate.CONFIRMED] * 4
    for number in (3, 0, 1, 2):
        ledger.note_stored(ledger.body(number))
    for number, marked in ((1, True), (1, False), (0, False), (3, False), (2, False), (0, False)):
        ledger.note_delivery(ledger.body(number), marked)
    found = {promise: found for promise, found in ledger.violations().items() if found}
    assert found == {"reordered": [2], "repeated without the redelivered mark": [0]}
