"""Help with a name that a person misspelled."""

import difflib
from collections.abc import Iterable


def did_you_mean(name: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """The end of an error's sentence, which is empty if no known name is close."""
    by_lower_case = {each.lower(): each for each in known}
    close = difflib.get_close_matches(name.lower(), by_lower_case, 1, cutoff)
    return f"; did you mean '{by_lower_case[close[0]]}'?" if close else ""
