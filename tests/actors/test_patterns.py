import re
import warnings

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keepwhile.actors.model import patterns
from keepwhile.actors.model.patterns import Pattern, TooCostly
from keepwhile.actors.model.vocabulary import Refused


@pytest.mark.parametrize(
    ("text", "matched", "unmatched"),
    [
        (r"^(?![[:upper:]]+[.]).*", "hr.salaries", "HR.salaries"),
        (r"^a\z", "a", "a\n"),
        (r"^\Qa.\Z[\E$", r"a.\Z[", r"ab\Z["),
        (r"^\p{L}+$", "café", "r2"),
        (r"^(?i)shop", "SHOP", "a shop"),
        (r"^\x{41}[\x{e9}]\x9$", "Aé\t", "x" * 41),
        (r"^[\w-.]+$", "a-b.c", "a,b"),
        (r"(*UTF8)^.$", "é", "ab"),
        (r"^(a(?1)?b)$", "aabb", "aab"),
    ],
)
def test_rabbitmqs_dialect(text, matched, unmatched):
    assert Pattern(text).search(matched)
    assert not Pattern(text).search(unmatched)


PYTHON = r"""
    a é . \. \w \d \b \Z \A $ ^ \\ \\Z \u00e9 \U000000e9 \x61 \141 \N{BULLET} (?#[)
    [.a.] [:a:] [=a=] []a] [^]a] [\w-] [a\]] [\N{BULLET}] (?u:\w) (?a:\w) (?i:A) (a|Z)
    * + ? {,} {,2} {2} | u (?P<n>a) (?P=n) (?<!a)
"""


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    st.sampled_from(["", "(?u)", "(?iu)", "(?s)"]),
    st.lists(st.sampled_from(PYTHON.split()), max_size=4),
    st.lists(st.text("aAéZu.:=]•\\\n1-", max_size=3), min_size=8, max_size=8),
)
def test_a_pattern_written_for_python_means_the_same(flags, pieces, names):
    text = flags + "".join(pieces)
    try:
        with warnings.catch_warnings(action="ignore"):
            python = re.compile(text)
    except re.error:
        return
    for name in [*names, "a", "a\n", "é", "•"]:
        assert Pattern(text).search(name) == bool(python.search(name)), (text, name)


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (r"^([a-z0-9]+[._-]?)+\.dlq$", "orders.payment_confirmation.europe_west.dlq.retry"),
        (r"^(?!(a+)+[bc])", "a" * 255),
        # Cheap from any one start, and costly from all of them together.
        ("a?" * 10 + "[bc]", "a" * 60_000),
    ],
    ids=["nested", "negated", "long"],
)
def test_a_costly_search_is_stopped_and_grants_nothing(text, name, caplog):
    pattern = Pattern(text)
    with pytest.raises(TooCostly):
        pattern.search(name)
    assert not pattern.matches(name) and not pattern.matches(name)
    assert caplog.text.count("backtracks too much") == 1


def test_ordinary_patterns_are_far_from_the_bound():
    assert Pattern(r"^([a-z]|[.])*$").search("a." * 127)
    assert Pattern(r"^device[.].*").search("device." + "a" * 60_000)
    assert Pattern("^(" + "|".join(f"q{n}" for n in range(2000)) + ")$").search("q1999")


@pytest.mark.parametrize(
    "text", ["(", "a\\", "[[:uper:]]", r"\N{NO SUCH}", "(*LIMIT_MATCH=99999999)a", "\ud800"]
)
def test_a_bad_pattern_is_refused_and_if_stored_matches_nothing(text):
    with pytest.raises(Refused, match="invalid policy pattern"):
        Pattern(text, "policy pattern")
    assert not patterns.stored(text).matches("a")
