"""One method for each command of the catalogue. It returns the answer, or raises `Refused`."""

from collections.abc import Callable
from typing import Any

from keepwhile.store.peers import Peer

Handlers = dict[type, Callable[[Peer, Any], Any]]

# What a handler returns when it took `peer.answer_later()`.
LATER = object()
