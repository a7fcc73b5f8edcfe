"""What both the store and the gateways know of MQTT's topic names and filters."""

import re

# A Mosquitto bridge reports its own state here, also through its will.
_BRIDGE_STATE = re.compile(rb"\$SYS/broker/connection/[^/]*/state")


def is_reserved(name: bytes) -> bool:
    """Whether only the broker may publish under this name."""
    return name.startswith(b"$SYS/") and not _BRIDGE_STATE.fullmatch(name)


def filter_problem(topic_filter: str) -> str | None:
    if not topic_filter:
        return "is empty"
    if "#" in topic_filter[:-1]:
        return "has a # before its end"
    if any(len(level) > 1 and {"+", "#"} & set(level) for level in topic_filter.split("/")):
        return "has a wildcard that is not a whole level"
    return None
