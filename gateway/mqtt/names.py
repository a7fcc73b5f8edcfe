"""Topic names and topic filters (section 4.7), and their way to and from routes."""

from collections.abc import Callable

from keepwhile.actors.model.messages import mqtt_name, mqtt_route
from keepwhile.gateway.mqtt.wire import ReasonCode, Violation, checked_text, safe_text, sized

EXCHANGE = "amq.topic"
LEVELS_MAX = 256

_SHARE = "$share/"
_CACHED_MAX = 50_000
_CACHED_KEY_BYTES_MAX = 300


class _Cache(dict[bytes, bytes]):
    """A function's results, of bounded size. A hit costs no Python call."""

    def __init__(self, function: Callable[[bytes], bytes]) -> None:
        self._function = function

    def __missing__(self, key: bytes) -> bytes:
        value = self._function(key)
        if len(key) <= _CACHED_KEY_BYTES_MAX:
            if len(self) >= _CACHED_MAX:
                self.clear()
            self[key] = value
        return value


def check_name(name: str, what: str = "the topic name") -> None:
    if not name:
        raise Violation(ReasonCode.PROTOCOL_ERROR, f"{what} is empty")
    if "+" in name or "#" in name:
        raise Violation(ReasonCode.TOPIC_NAME_INVALID, f"{what} '{name:.200}' has a wildcard")
    if name.count("/") >= LEVELS_MAX:
        raise Violation(ReasonCode.TOPIC_NAME_INVALID, f"{what} has over {LEVELS_MAX} levels")


def safe_name(name: str) -> bytes:
    """Another protocol's routing key may hold what no topic name may."""
    return safe_text(name.replace("+", "\ufffd").replace("#", "\ufffd") or "\ufffd")


def _route_of(name: bytes) -> bytes:
    check_name(checked_text(name, "the topic name"))
    return mqtt_route(EXCHANGE.encode(), name)


def _name_field_of(route: bytes) -> bytes:
    return sized(safe_name(mqtt_name(route).decode(errors="replace")))


# By a topic name from a client, which a look-up validates.
ROUTES: dict[bytes, bytes] = _Cache(_route_of)
# By route: the topic name behind its length, as PUBLISH has it.
NAME_FIELDS: dict[bytes, bytes] = _Cache(_name_field_of)


def is_shared(topic_filter: str) -> bool:
    return topic_filter.startswith(_SHARE)


def without_share(topic_filter: str) -> str:
    """The part of a valid filter that topic names are matched against."""
    return topic_filter.split("/", 2)[2] if is_shared(topic_filter) else topic_filter


def check_filter(topic_filter: str) -> None:
    if problem := _filter_problem(topic_filter):
        text = f"topic filter '{topic_filter:.200}' {problem}"
        raise Violation(ReasonCode.TOPIC_FILTER_INVALID, text)


def _filter_problem(topic_filter: str) -> str | None:
    if is_shared(topic_filter):
        group, _, topic_filter = topic_filter.removeprefix(_SHARE).partition("/")
        if not group or "+" in group or "#" in group or not topic_filter:
            return "is not of the form $share/GROUP/FILTER"
    if not topic_filter:
        return "is empty"
    if topic_filter.count("/") >= LEVELS_MAX:
        return f"has over {LEVELS_MAX} levels"
    if "#" in topic_filter[:-1]:
        return "has a # before its end"
    levels = topic_filter.split("/")
    if any(len(level) > 1 and ("+" in level or "#" in level) for level in levels):
        return "has a wildcard that is not a whole level"
    return None


def literal_prefix(topic_filter: str) -> str:
    """What every name that matches a valid filter starts with."""
    if "+" in topic_filter:
        return topic_filter.partition("+")[0]
    # `a/#` matches `a` too.
    return topic_filter[:-2] if topic_filter.endswith("#") else topic_filter
