"""Queue arguments that look misspelled. A broker ignores them, as RabbitMQ does."""

from collections.abc import Iterable

from keepwhile.actors.model.policy import TOPIC_KEYS
from keepwhile.actors.model.spelling import did_you_mean

_KNOWN = frozenset({"x-queue-type", *(f"x-{key}" for key in TOPIC_KEYS)})
_LIKENESS_MIN = 0.85  # Applications have arguments of their own, which deserve no warning.


def spelling_warnings(names: Iterable[object]) -> list[str]:
    return [
        f"the queue argument '{name}' has no effect{hint}"
        for name in names
        if name not in _KNOWN and (hint := did_you_mean(str(name), _KNOWN, _LIKENESS_MIN))
    ]
