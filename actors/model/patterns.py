"""Users' regular expressions: PCRE, as in RabbitMQ, with a bound on each search."""

import logging
import re
import unicodedata
from typing import Any

import pcre2

from keepwhile.actors.model.cache import BoundedCache
from keepwhile.actors.model.vocabulary import Code, Refused

log = logging.getLogger(__name__)

# PCRE counts afresh from each place where a match may start, so the places share these steps.
_STEPS_MAX = 2_560_000
_USUAL_PLACES = 256
# A pattern could lift the bound with these.
_OWN_LIMITS = ("(*LIMIT_", "(*NO_JIT)")

# The patterns below only split a user's pattern into pieces, in linear time.
_ESCAPE = r"""\\Q.*?(?:\\E|\Z) | \\x\{[0-9a-fA-F]{1,6}\} | \\x[0-9a-fA-F]{1,2}
    | \\U[0-9a-fA-F]{8} | \\N\{[A-Za-z][A-Za-z0-9\ -]{0,99}\} | \\c. | \\."""
_OUTSIDE_SET = re.compile(
    _ESCAPE + r"| \[\^?[]:.=]? | \(\?\#[^)]*\)? | \(\?[imsxu]{1,5}[-:)] | \{,\} | .", re.X | re.S
)
_INSIDE_SET = re.compile(r"\\[dDsSwW]- | \[:\^?[a-z<>]{1,9}:\] |" + _ESCAPE + "| .", re.X | re.S)


class TooCostly(Exception):
    """A search reached the bound, so nobody knows whether the pattern matches."""


class Pattern:
    """Raises `Refused` if its text is no pattern. `what` names it in the refusal."""

    def __init__(self, text: str, what: str = "pattern", ignore_case: bool = False) -> None:
        self.text = text
        self._flags = pcre2.IGNORECASE if ignore_case else pcre2.NOFLAG
        self._has_warned = False
        try:
            if any(verb in text for verb in _OWN_LIMITS):
                raise ValueError("it may not set its own limits")
            self._source = _for_library(text)
            self._by_places = {_USUAL_PLACES: self._compile(_USUAL_PLACES)}
        except (pcre2.LibraryError, ValueError) as error:
            # The library's position counts what was added to the text.
            problem = str(error).rpartition("; ")[2]
            raise Refused(Code.INVALID, f"invalid {what} '{text}': {problem}") from None

    def _compile(self, places: int) -> Any:
        limits = f"(*LIMIT_MATCH={_STEPS_MAX // places})(*LIMIT_HEAP=8192)"
        compiled = pcre2.compile(limits + self._source, self._flags, jit=False)
        try:
            # Machine code has a small stack, which a long name could exhaust.
            if places == _USUAL_PLACES:
                compiled.jit_compile()
        except pcre2.LibraryError:
            pass  # Some systems forbid it. The search is then slower, and still bounded.
        return compiled

    def search(self, name: str) -> bool:
        """Whether it is found anywhere in `name`. Raises `TooCostly`."""
        places = max(_USUAL_PLACES, 1 << len(name).bit_length())
        if places not in self._by_places:
            self._by_places[places] = self._compile(places)
        try:
            return self._by_places[places].search(name) is not None
        except pcre2.LibraryError:
            raise TooCostly from None

    def matches(self, name: str) -> bool:
        """Like `search`, but in doubt it grants nothing."""
        try:
            return self.search(name)
        except TooCostly:
            if not self._has_warned:
                self._has_warned = True
                problem = "pattern %.300r backtracks too much on %.300r, which counts as no match"
                log.warning(problem, self.text, name)
            return False


_stored: BoundedCache[str, Pattern] = BoundedCache(10_000)


def stored(text: str) -> Pattern:
    """A pattern that was accepted earlier. If PCRE cannot hold it, it matches nothing."""
    pattern = _stored.get(text)
    if pattern is None:
        try:
            pattern = Pattern(text)
        except Refused as error:
            log.warning("a pattern matches nothing: %.500r", error.text)
            pattern = Pattern("(?!)")
        _stored.put(text, pattern)
    return pattern


def _for_library(text: str) -> str:
    """Respells what Python's `re`, or RabbitMQ's older PCRE, reads and this library does not."""
    pieces: list[str] = []
    position, in_set = 0, False
    while found := (_INSIDE_SET if in_set else _OUTSIDE_SET).match(text, position):
        piece, position = found[0], found.end()
        if piece[0] == "\\":
            piece = _escape(piece)
        elif in_set:
            in_set = piece != "]"
        elif piece[0] == "[":
            in_set = True
            # Otherwise `[.a.]` would be taken for a POSIX collating element.
            piece = f"{piece[:-1]}\\{piece[-1]}" if piece[-1] in ":.=" else piece
        elif piece == "{,}":
            piece = "*"
        elif not piece.startswith("(?#") and len(piece) > 1:
            piece = piece.replace("u", "")  # Python's flag for Unicode, which is always on.
        pieces.append(piece)
    return "".join(pieces)


def _escape(piece: str) -> str:
    kind, rest = piece[1:2], piece[2:]
    if kind == "Z":
        return r"\z"  # Python's, which lets no final newline through.
    if kind in "dDsSwW" and rest:
        return f"\\{kind}\\-"
    if kind in "xU" and rest:
        # The library is built to read `\x{e9}` as JavaScript does.
        return f"\\N{{U+{rest.strip('{}')}}}"
    if kind == "N" and rest:
        try:
            return f"\\N{{U+{ord(unicodedata.lookup(rest[1:-1])):x}}}"
        except (KeyError, TypeError):
            raise ValueError(f"no character is named {rest}") from None
    return piece
