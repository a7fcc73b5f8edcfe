"""What crosses a link between a store and a gateway or scheduler."""

from typing import Any

from msgspec import Raw, Struct

from keepwhile.actors.model.checksums import seal, unseal
from keepwhile.actors.model.messages import Batch, Bodies, decoder, pack
from keepwhile.actors.model.records import Node
from keepwhile.actors.model.vocabulary import Code, TopicState

LINK_VERSION = 1

PING_SECONDS = 0.25
# A gateway routes only this long after sending a ping that was answered.
LEASE_SECONDS = 2.0

Buffer = bytes | memoryview
# The large bodies that a peer published in this turn, with their commands' sequence numbers.
Echoes = dict[Bodies, int]


class _Tagged(Struct, array_like=True, omit_defaults=True, tag=True, gc=False):
    pass


class Hello(_Tagged):
    version: int
    role: str
    name: str
    incarnation: str
    returning: bool
    flags: list[str]
    revision: int
    term: int = 0  # Of the store that it means, in a cluster.
    clock_offset_ms: int = 0  # How far a test has moved the clock, which a new store cannot know.
    dialled_at: float = 0.0  # By the sender's clock. It tells which of its connections is newest.


class Turn(_Tagged):
    """All that one loop turn has for the store. It is applied, and committed, as a whole."""

    number: int
    revision: int
    answered: int  # No command up to this sequence number will be sent again.
    ping: float
    # Sequence number, command, and how many extra frames are its own. Each is decoded on its
    # own, so that a bad one costs only itself.
    commands: list[tuple[int, Raw, int]]


# `Reply`, `Failure` and `Delta` are also stored: keep their names, and add fields only at the end.
class Reply(_Tagged):
    sequence: int
    result: Raw


class Failure(_Tagged):
    sequence: int
    code: Code
    text: str
    state: TopicState | None = None


NOTHING = Raw(pack(None))


def write_answers(applied: int, answers: dict[int, Reply | Failure]) -> bytes:
    """How far a gateway's changes were applied, and the answers that were not a plain success."""
    return seal(pack((applied, list(answers.values()))))


def read_answers(stored: bytes | None) -> tuple[int, dict[int, Reply | Failure]]:
    if stored is None:
        return 0, {}
    kind = tuple[int, list[Reply | Failure]]
    applied, answers = decoder(kind).decode(unseal(stored, "a gateway's record of answers"))
    return applied, {answer.sequence: answer for answer in answers}


class Deliver(_Tagged):
    consumer: int
    position: int
    time_ms: int
    batch: Batch
    redelivered: bool = False
    returns: int = 0  # How often it came back, where the topic counts that.


class Dismiss(_Tagged):
    """The store stopped a consumer."""

    consumer: int
    code: Code
    text: str


class Activity(_Tagged):
    """Whether a failover consumer is now the one that receives."""

    consumer: int
    active: bool


class Delta(_Tagged):
    """One command's changes to the tree or, if `whole`, all of it."""

    revision: int
    removed: list[tuple[int, str]]
    put: list[Node]
    whole: bool = False
    awaited: bool = False  # An answer to another gateway waits until this one has applied it.


class Alarms(_Tagged):
    reasons: list[str]
    clock_offset_ms: int = 0


class Called(_Tagged):
    call: int
    method: str
    argument: Any


Notice = Reply | Failure | Deliver | Dismiss | Activity | Delta | Alarms | Called


class Notices(_Tagged):
    """All that one turn of the store has for one peer. Number 1 answers the hello."""

    number: int
    pong: float
    durable: int  # The effects of the peer's commands up to here are on disk.
    notices: list[Notice]


class Reset(_Tagged):
    """Ends a link. After a final one the peer must not come back."""

    reason: str
    final: bool = False
