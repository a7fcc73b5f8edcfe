"""Whether this is the compiled build."""

from pathlib import Path

import keepwhile
from keepwhile.actors.model import ranges

# The hot modules are compiled all together or not at all.
BUILD = "interpreted" if ranges.__file__.endswith(".py") else "compiled"


def why_interpreted() -> str | None:
    if BUILD == "compiled":
        return None
    try:
        # A build that could not compile leaves its reason here.
        return Path(keepwhile.__file__).with_name("interpreted.txt").read_text("utf-8").strip()
    except FileNotFoundError:
        return "this is the source folder; `make run` and `pip install .` compile it"
