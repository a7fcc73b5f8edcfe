"""Reads Mosquitto's configuration, password and access files. A mistake is named with its line."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import click

from keepwhile.actors.host.logs import one_line
from keepwhile.actors.host.typed_text import NotUtf8, decode_typed_text
from keepwhile.actors.model import mqtt_rules, passwords
from keepwhile.actors.model.spelling import did_you_mean
from keepwhile.actors.model.vocabulary import Refused

_NAME_BYTES_MAX = 255


class Mistake(click.ClickException):
    def __init__(self, place: str, problem: str) -> None:
        super().__init__(one_line(f"{place}: {problem}; nothing was imported"))


class Option(NamedTuple):
    """One line of mosquitto.conf."""

    file: Path
    number: int
    key: str
    value: str

    @property
    def place(self) -> str:
        return f"{self.file}:{self.number}"

    def mistake(self, problem: str) -> Mistake:
        return Mistake(self.place, problem)

    def path(self) -> Path:
        return (self.file.parent / self.value).absolute()

    def choice(self, *choices: str) -> str:
        if self.value.lower() not in choices:
            raise self.mistake(f"{self.key} is {' or '.join(choices)}, not {self.value!r:.60}")
        return self.value.lower()

    def truth(self) -> bool:
        return self.choice("true", "false") == "true"

    def whole(self, most: int = 2**40) -> int:
        """Reads the first word."""
        word = self.value.split()[0]
        if not (word.isascii() and word.isdigit() and len(word) < 20 and int(word) <= most):
            raise self.mistake(f"{self.key} needs a number from 0 to {most}, not {word!r:.60}")
        return int(word)


def _lines(path: Path, named_at: str) -> Iterator[tuple[int, str]]:
    try:
        text = decode_typed_text(path.read_bytes())
    except OSError as error:
        raise Mistake(named_at, f"cannot read {path}: {error.strerror}") from None
    except NotUtf8 as error:
        raise Mistake(f"{path}:{error.line}", "this is not UTF-8; save the file as UTF-8") from None
    for number, line in enumerate(text.split("\n"), 1):
        if (line := line.strip()) and not line.startswith("#"):
            if odd := next((each for each in line if not each.isprintable() and each != "\t"), ""):
                problem = f"remove the invisible character U+{ord(odd):04X}"
                raise Mistake(f"{path}:{number}", problem)
            yield number, line


def read_conf(path: Path, included_at: str = "") -> Iterator[Option]:
    """As in Mosquitto, only the main file may include a folder."""
    for number, line in _lines(path, included_at or str(path)):
        key, *rest = line.split(maxsplit=1)
        option = Option(path, number, key.lower(), "".join(rest))
        if not key.replace("_", "").isalnum() or not rest or option.value.startswith("= "):
            raise option.mistake("write a name, a space and a value, as in 'listener 1883'")
        if option.key != "include_dir":
            yield option
        elif not included_at:
            try:
                files = [each for each in option.path().iterdir() if each.suffix == ".conf"]
            except OSError as error:
                raise option.mistake(f"cannot read {option.path()}: {error.strerror}") from None
            for file in sorted(files, key=lambda each: (each.name.lower(), each.name)):
                yield from read_conf(file, option.place)


def _checked_user(name: str, place: str) -> str:
    if not 0 < len(name.encode()) <= _NAME_BYTES_MAX:
        raise Mistake(place, f"a user's name has 1 to {_NAME_BYTES_MAX} bytes")
    return name


def read_passwords(option: Option) -> dict[str, str]:
    """Returns the hashes by user. No mistake quotes a line, which may hold a password."""
    hashes: dict[str, str] = {}
    for number, line in _lines(option.path(), option.place):
        place = f"{option.path()}:{number}"
        name, _, secret = (part.strip() for part in line.partition(":"))
        if not secret or not passwords.is_well_formed(secret, passwords.MOSQUITTO):
            advice = "`mosquitto_passwd -U` hashes plain passwords"
            raise Mistake(place, f"expected a name, a colon and a $6$ or $7$ hash ({advice})")
        if hashes.setdefault(_checked_user(name, place), secret) != secret:
            raise Mistake(place, f"user '{name}' has another password further up")
    return hashes


def read_rules(option: Option) -> dict[str, list[str]]:
    """Returns the rules by holder. A `pattern` is for all, wherever it stands."""
    rules: dict[str, list[str]] = {}
    holder = mqtt_rules.ANONYMOUS
    for number, line in _lines(option.path(), option.place):
        place, (word, *rest) = f"{option.path()}:{number}", line.split(maxsplit=1)
        if word == "user":
            holder = mqtt_rules.holder_of(_checked_user("".join(rest), place))
            rules.setdefault(holder, [])
            continue
        if word not in ("topic", "pattern"):
            hint = did_you_mean(word.lower(), ("user", "topic", "pattern"))
            raise Mistake(place, f"a line starts with user, topic or pattern{hint}")
        try:
            rule = mqtt_rules.parse_rule(line)
        except Refused as error:
            raise Mistake(place, error.text) from None
        rules.setdefault(mqtt_rules.ALL if word == "pattern" else holder, []).append(str(rule))
    return rules
