"""From the bytes that a person saved to typed entries, each with its place in the text."""

import functools
import itertools
import json
import re
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec
from msgspec import inspect

from keepwhile.actors.host.typed_text import NotUtf8, decode_typed_text
from keepwhile.actors.model.spelling import did_you_mean

_TRUTH = {"true": True, "false": False}
_SEPARATORS = re.compile(r"[\s,:]*")
_STRING_OR_WORD = re.compile(r'"(?:[^"\\]|\\.)*+"|\b(?:true|false|null)\b', re.IGNORECASE)
_TOKEN = re.compile(
    r'(?P<string>"(?:[^"\\]|\\.)*+")(?P<colon>\s*:)?|[{}]|(?P<constant>NaN|Infinity)'
)
# A key this close to a known one is taken for a slip, which would lose its value unnoticed.
MISSPELLED = 0.75
_IGNORED_MAX = 100
_objects_read = itertools.count(1)
_SURROGATE = re.compile("[\ud800-\udfff]")


class Mistake(Exception):
    """The text says what is wrong and, where that is clear, what to do."""


class Place(NamedTuple):
    section: str
    number: int | None = None
    name: str = ""

    def __str__(self) -> str:
        number = "" if self.number is None else f"[{self.number}]"
        return self.section + number + (f" '{self.name}'" if self.name else "")


def plain(key: str) -> str:
    """Returns a key without its letter case and separators."""
    return key.lower().replace("_", "").replace("-", "").replace(" ", "")


class _Ambiguous(Exception):
    """Python's parser would take it, but it is not JSON, or its meaning is unclear."""


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    # This runs in a thread, which would otherwise hold up each of the loop's turns by 5 ms.
    if not next(_objects_read) % 200:
        time.sleep(0)
    table = dict(pairs)
    if len(table) < len(pairs):
        raise _Ambiguous
    return table


def _no_constant(_name: str) -> None:
    raise _Ambiguous


def _ambiguity(text: str) -> str:
    """The parser's hooks are not told where they are, so this looks again."""
    objects: list[set[str]] = []
    for token in _TOKEN.finditer(text):
        problem = ""
        if token[0] == "{":
            objects.append(set())
        elif token[0] == "}":
            objects.pop()
        elif token["constant"]:
            problem = f"{token[0]} is not a JSON number"
        elif token["colon"]:
            key = json.loads(token["string"])
            if key in objects[-1]:
                problem = f"the key {key!r} appears twice in one object; keep one of them"
            objects[-1].add(key)
        if problem:
            return f"line {text.count(chr(10), 0, token.start()) + 1}: {problem}"
    return "this is not JSON"


class Document:
    def __init__(self, data: bytes) -> None:
        try:
            self._text = decode_typed_text(data)
            self.top = self._load()
        except NotUtf8 as error:
            raise Mistake(f"line {error.line}: this is not UTF-8; save the file as UTF-8") from None
        except json.JSONDecodeError as error:
            advice = _advice(self._text, error.pos)
            where = f"line {error.lineno}, column {error.colno}"
            raise Mistake(f"{where}: not JSON: {error.msg.lower()}{advice}") from None
        except _Ambiguous:
            raise Mistake(_ambiguity(self._text)) from None
        except (RecursionError, ValueError):
            raise Mistake("a value is too deeply nested or too long") from None
        if not isinstance(self.top, dict):
            raise Mistake('expected an object such as {"queues": [...]}')
        if "\\ud" in self._text.lower() and _SURROGATE.search(
            json.dumps(self.top, ensure_ascii=False)
        ):
            raise Mistake("a \\u escape stands for half a character")

    def _load(self) -> Any:
        decoder = json.JSONDecoder(object_pairs_hook=_without_repeats, parse_constant=_no_constant)
        try:
            return decoder.decode(self._text)
        except json.JSONDecodeError as error:
            if not self._text[error.pos :].lower().startswith(("true", "false", "null")):
                raise
        self._text = _STRING_OR_WORD.sub(
            lambda found: found[0] if found[0][0] == '"' else found[0].lower(), self._text
        )
        return decoder.decode(self._text)

    def locate(self, place: Place) -> str:
        """Names the place, with its line unless the whole text is one line."""
        offset = self._offsets.get((plain(place.section), place.number))
        if offset is None or "\n" not in self._text.strip():
            return str(place)
        return f"line {self._text.count(chr(10), 0, offset) + 1}, {place}"

    @functools.cached_property
    def _offsets(self) -> dict[tuple[str, int | None], int]:
        """Finds where each section and entry starts, which only a mistake makes necessary."""
        text, read = self._text, json.JSONDecoder().raw_decode

        def skip(at: int) -> int:
            separators = _SEPARATORS.match(text, at)
            return separators.end() if separators else at

        offsets: dict[tuple[str, int | None], int] = {}
        at = skip(text.index("{") + 1)
        while text[at] != "}":
            key, end = read(text, at)
            offsets[plain(key), None] = at
            at = skip(end)
            if text[at] != "[":
                at = skip(read(text, at)[1])
                continue
            at, number = skip(at + 1), 0
            while text[at] != "]":
                offsets[plain(key), number] = at
                at, number = skip(read(text, at)[1]), number + 1
            at = skip(at + 1)
        return offsets


def _advice(text: str, at: int) -> str:
    before, here = text[:at].rstrip()[-1:], text[at : at + 1]
    if not text.strip():
        return "; the file is empty"
    if not text[at:].strip():
        return "; the text ends too soon"
    if (here in "]}" and before == ",") or (
        here == "," and text[at + 1 :].lstrip()[:1] in ("]", "}")
    ):
        return "; remove the last comma"
    if here == "`":
        return "; remove the Markdown fence"
    if here in "/#":
        return "; JSON has no comments"
    if here in "'‘’“”":
        return '; use plain double quotes (")'
    if here == "\\":
        return "; write a backslash twice"
    return ""


def known_keys(table: dict[str, Any], names: Iterable[str]) -> Iterator[tuple[str, str | None]]:
    """Yields each key as it was typed, with the name that it stands for, if any."""
    by_plain = {plain(name): name for name in names}
    seen: dict[str, str] = {}
    for key in table:
        name = by_plain.get(plain(key))
        if name is not None and seen.setdefault(name, key) != key:
            raise Mistake(f"'{seen[name]}' and '{key}' are the same key; keep one of them")
        yield key, name


@functools.cache
def _type_of(shape: type) -> inspect.Type:
    return inspect.type_info(shape)


def convert(entry: Any, shape: type, ignored: list[str]) -> Any:
    """Adds the keys that it leaves out to `ignored`."""
    try:
        return msgspec.convert(_tidied(entry, _type_of(shape), ignored), shape, strict=False)
    except msgspec.ValidationError as error:
        problem, _, field = str(error).replace("`", "'").partition(" - at '$.")
        problem = problem[0].lower() + problem[1:]
        raise Mistake(f"'{field}: {problem}" if field else problem) from None


def _tidied(value: Any, kind: inspect.Type, ignored: list[str]) -> Any:
    """Returns the value with its keys and its choices spelled as `kind` spells them."""
    if isinstance(kind, inspect.UnionType):
        choices = (each for each in kind.types if isinstance(each, inspect.LiteralType))
        kind = next(choices, kind)
    if isinstance(kind, inspect.LiteralType) and isinstance(value, str):
        words = [str(word) for word in kind.values]
        for word in words:
            if plain(word) == plain(value):
                return word
        hint = did_you_mean(value, words) or f"; the choices are {', '.join(words)}"
        raise Mistake(f"unknown value '{value}'{hint}")
    if isinstance(kind, inspect.BoolType) and isinstance(value, str):
        return _TRUTH.get(value.strip().lower(), value)
    if value == [] and isinstance(kind, inspect.DictType | inspect.StructType):
        value = {}  # Erlang has one word for an empty list and an empty table.
    if not isinstance(kind, inspect.StructType) or not isinstance(value, dict):
        return value
    fields = {field.encode_name: field.type for field in kind.fields}
    if not value.keys() <= fields.keys():
        names = dict(known_keys(value, fields))
        for key, name in names.items():
            if name is not None:
                continue
            hint = "" if key in ignored else did_you_mean(key, fields, MISSPELLED)
            if hint or kind.forbid_unknown_fields:
                hint = hint or f"; the keys are {', '.join(fields)}"
                raise Mistake(f"unknown key '{key}'{hint}")
            if key not in ignored and len(ignored) < _IGNORED_MAX:
                ignored.append(key)
        value = {name: value[key] for key, name in names.items() if name is not None}
    given = ((name, item) for name, item in value.items() if item is not None)
    return {name: _tidied(item, fields[name], ignored) for name, item in given}
