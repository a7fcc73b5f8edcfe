"""How the core's errors and outcomes are worded. The protocol's codes are the core's own."""

from itertools import groupby
from operator import itemgetter

import msgspec

from keepwhile.actors.model import native
from keepwhile.actors.model.vocabulary import Code, Refused
from keepwhile.gateway.core.outcomes import Failed, Problem, Rejected, Unroutable
from keepwhile.gateway.core.publisher import Receipt

# msgspec raises any of these for bad input.
UNDECODABLE = (msgspec.DecodeError, ValueError, TypeError, OverflowError, RecursionError)

_SHOWN_CHARACTERS_MAX = 300


def malformed(text: str) -> Refused:
    return Refused(Code.MALFORMED, text)


def complaint(error: Exception) -> str:
    """Shortens a decoder's error, which can quote any amount of the input."""
    return str(error)[:_SHOWN_CHARACTERS_MAX]


def problems(receipt: Receipt) -> list[native.Problem]:
    """The result of a publish. Messages that fared alike share one item."""
    alike: dict[str, native.Problem] = {}
    for problem, pairs in groupby(receipt.problems.items(), key=itemgetter(1)):
        worded = _worded(problem)
        alike.setdefault(repr(worded), worded).indexes.extend(index for index, _ in pairs)
    if duplicates := [index for index in receipt.duplicates if index not in receipt.problems]:
        return [native.Problem(duplicates, duplicate=True), *alike.values()]
    return list(alike.values())


def _worded(problem: Problem) -> native.Problem:
    match problem:
        case Rejected():
            refusals = [native.Refusal(*rejection) for rejection in problem.rejections]
            return native.Problem([], rejections=refusals)
        case Failed():
            return native.Problem([], error=native.Fault.of(problem.error))
    return native.Problem([], unroutable=isinstance(problem, Unroutable))
