"""One function for each command of the catalogue. It returns the answer, or raises `Refused`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from keepwhile.actors.link.commands import Command

if TYPE_CHECKING:
    from keepwhile.store.peers import Peer
    from keepwhile.store.store import Store

C = TypeVar("C", bound=Command[Any])
Handler = Callable[["Store", "Peer", C], Any]

HANDLERS: dict[type, Handler[Any]] = {}
# What a handler returns when it took `peer.answer_later()`.
LATER = object()


def handles(command: type[C]) -> Callable[[Handler[C]], Handler[C]]:
    def register(handler: Handler[C]) -> Handler[C]:
        HANDLERS[command] = handler
        return handler

    return register
