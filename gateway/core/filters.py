"""Filters by which a stream's consumer leaves out the messages that it does not want."""

from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any

from keepwhile.actors.model.messages import Messages
from keepwhile.actors.model.vocabulary import Code, Refused
from keepwhile.gateway.core import encodings
from keepwhile.gateway.core.delivery import Delivery

# Whether the message at an index is wanted.
Filter = Callable[[Messages, int], bool]

FILTER = "x-stream-filter"
MATCH_UNFILTERED = "x-stream-match-unfiltered"
_VALUE_HEADER = "x-stream-filter-value"


def by_value(arguments: dict[str, Any]) -> list[Filter]:
    """The filter, if any, that a consumer's arguments ask for."""
    given, unfiltered = arguments.get(FILTER), arguments.get(MATCH_UNFILTERED, False)
    if given is None:
        return []
    listed = given if isinstance(given, list) else [given]
    if not all(isinstance(each, str) for each in listed):
        raise Refused(Code.INVALID, f"invalid arg '{FILTER}': expected text, or a list of texts")
    if not isinstance(unfiltered, bool):
        raise Refused(Code.INVALID, f"invalid arg '{MATCH_UNFILTERED}': expected true or false")
    wanted = frozenset(listed)

    def matches(messages: Messages, index: int) -> bool:
        value = encodings.neutral(messages, index).headers.get(_VALUE_HEADER)
        return value in wanted if isinstance(value, str) else unfiltered

    return [matches] if wanted else []


def sift(delivery: Delivery, filters: list[Filter]) -> Iterator[tuple[int, int, Delivery | None]]:
    """Cuts a delivery into ranges of positions, each with its part if that is wanted."""
    messages, first = delivery.messages, 0
    verdicts = (all(each(messages, index) for each in filters) for index in range(delivery.count))
    for wanted, alike in groupby(verdicts):
        end = first + len(list(alike))
        part = _part(delivery, first, end) if wanted else None
        yield delivery.position + first, delivery.position + end, part
        first = end


def _part(whole: Delivery, first: int, end: int) -> Delivery:
    past = whole.time_ms, whole.redelivered, whole.returns
    messages = whole.messages.slice(first, end)
    part = Delivery(whole.position + first, messages, *past, whole.show_offsets)
    part.show_returns = whole.show_returns
    part.weight = whole.weight * part.count // whole.count
    return part
