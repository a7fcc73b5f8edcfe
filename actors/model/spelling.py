"""Help with a name that a person misspelled."""

import difflib
from collections.abc import Iterable


def closest(name: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    by_lower_case = {each.lower(): each for each in known}
    close = difflib.get_close_matches(name.lower(), by_lower_case, 1, cutoff)
    return by_lower_case[close[0]] if close else None


def did_you_mean(name: str, known: Iterable[str], cutoff: float = 0.6, quote: str = "'") -> str:
    """The end of an error's sentence, which is empty if no known name is close."""
    close = closest(name, known, cutoff)
    return "" if close is None else f"; did you mean {quote}{close}{quote}?"
