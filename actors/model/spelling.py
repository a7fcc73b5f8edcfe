"""Help with a name that a person misspelled."""

import difflib
from collections.abc import Iterable


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """The end of an error's sentence, which is empty if no known name is close."""
    close = difflib.get_close_matches(name.lower(), sorted(known), 1)
    return f"; did you mean '{close[0]}'?" if close else ""
