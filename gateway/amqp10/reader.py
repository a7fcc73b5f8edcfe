"""The one place where a client's bytes are checked. It builds no values, and gives positions."""

# Compiled by mypyc.

from typing import Final, final

from mypy_extensions import i64, mypyc_attr

from keepwhile.actors.model.vocabulary import Refused
from keepwhile.gateway.amqp10.codec import (
    BINARY,
    BOOLEANS,
    INTEGERS,
    MAP,
    MAPS,
    NULL,
    STRING,
    UINT_MAX,
    UNKNOWN,
    WIDTHS,
    integer_at,
    malformed,
    read_size,
    value_at,
)
from keepwhile.gateway.core.message import NESTING_MAX

ELEMENTS_MAX: Final = 250_000
# An array's items can take no bytes at all, so the count is also tied to the size.
_ELEMENTS_BEYOND_BYTES_MAX: Final = 1024
_DEPTH_MAX: Final[i64] = NESTING_MAX

ABSENT: Final = -1  # A number that was null, or left out.


def _is_one_of(code: i64, constructors: bytes) -> bool:
    """The usual constructors are listed first, which mostly saves the search."""
    return code == constructors[0] or code == constructors[1] or int(code) in constructors


def is_ascii(data: bytes, at: i64, end: i64) -> bool:
    if end - at > 64:
        return data[at:end].isascii()
    while at < end and data[at] < 0x80:
        at += 1
    return at == end


def _check_text(raw: bytes, encoding: str, what: str) -> None:
    try:
        raw.decode(encoding)
    except UnicodeDecodeError as error:
        raise malformed(f"invalid {what}: it is not {encoding} from byte {error.start}") from None


@final
@mypyc_attr(acyclic=True)
class Reader:
    """Walks `data[at:end]`, within one budget of elements. All before `at` is well formed.

    Between `enter` and `leave` it gives the items of a list or map, one after another.
    """

    def __init__(self, data: bytes, at: i64, end: i64) -> None:
        self.data = data
        self.at = at
        self.end = end
        self.items_left: i64 = 0
        self._items_end = end
        self._name = ""
        self._budget: i64 = 0
        self.renew_budget()

    def renew_budget(self) -> None:
        self._budget = min(self.end - self.at + _ELEMENTS_BEYOND_BYTES_MAX, ELEMENTS_MAX)

    def spend(self, elements: i64, depth: i64) -> None:
        self._budget -= elements
        if self._budget < 0:
            raise malformed(f"too many elements: more than {ELEMENTS_MAX}, or than the size allows")
        if depth > _DEPTH_MAX:
            raise malformed(f"values are nested more than {NESTING_MAX} deep")

    def skip(self) -> i64:
        """Checks the next value, and returns its position."""
        at = self.at
        self.at = self._check(at, self.end, 0)
        return at

    def descriptor(self, codes_by_name: dict[str, int]) -> i64:
        """Reads up to a described value. Returns the descriptor's code, or ABSENT if unknown."""
        data, at = self.data, self.at
        if at >= self.end or data[at]:
            return ABSENT
        if at + 3 <= self.end and data[at + 1] == 0x53:
            self.at = at + 3
            return data[at + 2]
        self.at = at + 1
        name = value_at(data, self.skip())
        if isinstance(name, str):
            return codes_by_name.get(name, ABSENT)
        return name if isinstance(name, int) and 0 <= name < 256 else ABSENT

    def enter(self, name: str, constructors: bytes) -> None:
        data, at = self.data, self.at
        if at >= self.end or not _is_one_of(data[at], constructors):
            raise malformed(f"{name} is not a {'map' if constructors == MAPS else 'list'}")
        code: i64 = data[at]
        self._name = name
        self._items_end = self._content_end(code, at + 1, self.end)
        width: i64 = WIDTHS[code]
        self.items_left = self._count(code, at + 1 + width, self._items_end, 1) if width else 0
        self.at = at + 1 + 2 * width

    def item(self) -> i64:
        """Checks the next item. Returns its position, or 0 if it is null or there is none."""
        if not self.items_left:
            return 0
        at = self.at
        self.items_left -= 1
        self.at = self._check(at, self._items_end, 1)
        return 0 if self.data[at] == NULL else at

    def field(self, name: str, constructors: bytes) -> i64:
        at = self.item()
        if at and not _is_one_of(self.data[at], constructors):
            raise self.wrong_type(name)
        return at

    def flag(self, name: str) -> bool:
        at = self.field(name, BOOLEANS)
        return at != 0 and integer_at(self.data, at) == 1

    def number(self, name: str, most: i64 = UINT_MAX) -> i64:
        at = self.field(name, INTEGERS)
        if not at:
            return ABSENT
        number = integer_at(self.data, at)
        if number < 0 or number > int(most):
            raise self.wrong_type(name)
        return number

    def mandatory_number(self, name: str) -> i64:
        number = self.number(name)
        if number == ABSENT:
            raise malformed(f"{self._name} lacks its field {name}")
        return number

    def wrong_type(self, name: str) -> Refused:
        return malformed(f"field {name} of {self._name} has the wrong type")

    def leave(self) -> None:
        while self.items_left:
            self.item()
        if self.at != self._items_end:
            raise malformed(f"the size of {self._name} does not match its items")

    # Each check returns where its value ends, which is never past `end`.

    def _check(self, at: i64, end: i64, depth: i64) -> i64:
        if at >= end:
            raise malformed("a value is cut short")
        code: i64 = self.data[at]
        if code:
            return self._check_content(code, at + 1, end, depth)
        self.spend(1, depth)
        return self._check(self._check(at + 1, end, depth + 1), end, depth + 1)

    def _content_end(self, code: i64, at: i64, end: i64) -> i64:
        width: i64 = WIDTHS[code]
        if width == UNKNOWN:
            raise malformed(f"unknown type constructor {hex(code)}")
        stop = at + width
        if code >= BINARY and stop <= end:
            stop += read_size(self.data, at, width)
        if stop > end:
            raise malformed("a value is cut short")
        return stop

    def _check_content(self, code: i64, at: i64, end: i64, depth: i64) -> i64:
        end = self._content_end(code, at, end)
        if code >= 0xC0:
            self._check_items(code, at + WIDTHS[code], end, depth + 1)
        elif code > BINARY and code != 0xB0:
            at += WIDTHS[code]
            if not is_ascii(self.data, at, end):
                is_string = code in (STRING, 0xB1)
                encoding, what = ("UTF-8", "string") if is_string else ("ASCII", "symbol")
                _check_text(self.data[at:end], encoding, what)
        elif code == 0x56 and self.data[at] > 1:
            raise malformed("invalid boolean: it is neither 0 nor 1")
        elif code == 0x73:
            _check_text(self.data[at:end], "UTF-32-BE", "char")
        return end

    def _count(self, code: i64, at: i64, end: i64, depth: i64) -> i64:
        width: i64 = WIDTHS[code]
        if at + width > end:
            raise malformed("a value is cut short")
        count = read_size(self.data, at, width)
        self.spend(count, depth)
        if count & 1 and code in (0xC1, MAP):
            raise malformed("a map has a key without a value")
        return count

    def _check_items(self, code: i64, at: i64, end: i64, depth: i64) -> None:
        count = self._count(code, at, end, depth)
        at += WIDTHS[code]
        if code < 0xE0:
            for _ in range(count):
                at = self._check(at, end, depth)
        elif count or at < end:  # Some clients give an empty array no constructor.
            descriptors: i64 = 0
            while at < end and not self.data[at]:
                self.spend(1, depth + descriptors)
                descriptors += 1
                at = self._check(at + 1, end, depth)
            if at >= end:
                raise malformed("a value is cut short")
            item_code: i64 = self.data[at]
            if WIDTHS[item_code] == UNKNOWN:
                raise malformed(f"unknown type constructor {hex(item_code)}")
            at += 1
            for _ in range(count):
                at = self._check_content(item_code, at, end, depth)
        if at != end:
            raise malformed("the size of a list, map or array does not match its items")
