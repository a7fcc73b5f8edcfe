"""A topic's states, the ways between them, and the gate that every topic command passes."""

from enum import Enum

from keepwhile.actors.model.vocabulary import TopicState

ACTIVE, FENCED, CLOSING, DELETING = TopicState


class Transition(Enum):
    FENCE = "fence"  # A failed write, damage, or an operator.
    CLOSE = "close"  # An unload, or a transfer.
    OPEN = "open"  # Under a new epoch.
    DELETE = "delete"


NEXT: dict[tuple[TopicState, Transition], TopicState] = {
    (ACTIVE, Transition.FENCE): FENCED,
    (ACTIVE, Transition.CLOSE): CLOSING,
    (ACTIVE, Transition.DELETE): DELETING,
    (FENCED, Transition.FENCE): FENCED,
    (FENCED, Transition.OPEN): ACTIVE,
    (FENCED, Transition.DELETE): DELETING,
    (CLOSING, Transition.FENCE): FENCED,
    (CLOSING, Transition.CLOSE): CLOSING,
    (CLOSING, Transition.OPEN): ACTIVE,
    (CLOSING, Transition.DELETE): DELETING,
}


class Use(Enum):
    """What a command wants of a topic."""

    PUBLISH = "publish"
    DELIVER = "deliver"
    SETTLE = "settle"
    SUBSCRIBE = "subscribe"
    DECLARE = "declare"
    READ = "read"  # Its log or its cursors.
    CHANGE = "change"  # Purge, seek, skip, compact.
    JOB = "job"
    CLOSE = "close"
    DELETE = "delete"


GATE: dict[TopicState, frozenset[Use]] = {
    ACTIVE: frozenset(Use),
    FENCED: frozenset({Use.SETTLE, Use.DECLARE, Use.DELETE}),
    CLOSING: frozenset({Use.SETTLE, Use.DECLARE, Use.SUBSCRIBE, Use.CLOSE, Use.DELETE}),
    DELETING: frozenset(),
}
