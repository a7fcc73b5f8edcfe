"""Access rules in MQTT's own terms, written as the lines of Mosquitto's access file.

A vhost has a list of lines for each holder: `user:NAME`, `anonymous` or `all`. A list is stored
as a parameter. Only a client that has a list of its own is under rules, and `all` adds to that.
"""

import re
from typing import Any, NamedTuple

from keepwhile.actors.model.mqtt_names import filter_problem
from keepwhile.actors.model.nodes import Nodes
from keepwhile.actors.model.records import Parameter
from keepwhile.actors.model.spelling import did_you_mean
from keepwhile.actors.model.vocabulary import Code, Refused

COMPONENT = "mqtt-rules"
ALL, ANONYMOUS, USER_PREFIX = "all", "anonymous", "user:"
NO_USER = ""  # An anonymous client under rules has this for its user's name.
RULES_MAX = 10_000

_KINDS = ("topic", "pattern")
_ACCESSES = ("read", "write", "readwrite", "deny")
_LINE_BYTES_MAX = 1024
_BLANKS = re.compile(r"[ \t]+")


class Rule(NamedTuple):
    kind: str  # In a `pattern`, %u stands for the user's name and %c for the client identifier.
    access: str
    filter: str

    def __str__(self) -> str:
        return " ".join(self)


def parse_rule(line: str) -> Rule:
    if len(line.encode(errors="replace")) > _LINE_BYTES_MAX:
        raise _invalid(f"a rule may have {_LINE_BYTES_MAX} bytes at most")
    kind, *rest = _BLANKS.split(line.strip(" \t"), maxsplit=2)
    if kind not in _KINDS:
        hint = did_you_mean(kind.lower(), _KINDS)
        raise _invalid(f"a rule starts with 'topic' or 'pattern', not {kind!r:.60}{hint}")
    if not rest:
        raise _invalid(f"'{kind}' needs a topic filter")
    access, topic_filter = rest if len(rest) == 2 else ("readwrite", rest[0])
    if access not in _ACCESSES:
        hint = did_you_mean(access.lower(), _ACCESSES)
        raise _invalid(f"access is read, write, readwrite or deny, not {access!r:.60}{hint}")
    if odd := next((char for char in topic_filter if not char.isprintable()), None):
        raise _invalid(f"remove the invisible character U+{ord(odd):04X} from the topic filter")
    if problem := filter_problem(topic_filter):
        raise _invalid(f"topic filter '{topic_filter[:200]}' {problem}")
    return Rule(kind, access, topic_filter)


def holder_of(user: str) -> str:
    return ANONYMOUS if user == NO_USER else USER_PREFIX + user


def user_of(holder: str) -> str | None:
    return holder.removeprefix(USER_PREFIX) if holder.startswith(USER_PREFIX) else None


def record_of(vhost: str, holder: str, lines: Any) -> Parameter:
    """Refuses a bad list, and spells a good one out."""
    if holder not in (ALL, ANONYMOUS) and not user_of(holder):
        raise _invalid(f"rules are for 'all', 'anonymous' or 'user:NAME', not {holder!r:.60}")
    if not isinstance(lines, list) or not all(isinstance(line, str) for line in lines):
        raise _invalid("rules are a list of lines, such as 'topic read home/#'")
    if len(lines) > RULES_MAX:
        raise _invalid(f"a list may have {RULES_MAX} rules at most")
    spelt_out = []
    for number, line in enumerate(lines, 1):
        try:
            spelt_out.append(str(parse_rule(line)))
        except Refused as error:
            raise _invalid(f"rule {number}: {error.text}") from None
    return Parameter(vhost, COMPONENT, holder, spelt_out)


def lines_of(nodes: Nodes, vhost: str, holder: str) -> list[str] | None:
    record = nodes.at(Parameter, "parameter", vhost, COMPONENT, holder)
    return None if record is None else record.value


def all_records(nodes: Nodes) -> list[Parameter]:
    found = (each for _, each in nodes.all(Parameter) if each.component == COMPONENT)
    return sorted(found, key=lambda each: (each.vhost, each.name))


def users_affected(nodes: Nodes, record: Parameter) -> list[str]:
    """Those whose rights depend on this list."""
    holders = [record.name]
    if record.name == ALL:
        holders = [each.name for each in all_records(nodes) if each.vhost == record.vhost]
    return [user_of(holder) or NO_USER for holder in holders]


def _invalid(text: str) -> Refused:
    return Refused(Code.INVALID, text)
