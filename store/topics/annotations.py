"""What a consumer adds to a message as it gives it back. The log is shared, so cursors keep it."""

from typing import Any

from msgspec.structs import replace

from keepwhile.actors.model.messages import Messages, pack
from keepwhile.store.topics.cursor import Cursor, Run

# A cursor is written whole, so these bound every commit that moves it.
BYTES_MAX = 4096
MESSAGES_MAX = 1000


def remember(cursor: Cursor, first: int, end: int, added: dict[str, Any]) -> None:
    """Past a limit, the older annotations give way."""
    kept = cursor.annotations
    for position in range(first, min(end, first + MESSAGES_MAX)):
        earlier = kept.pop(position, {})
        for candidate in (earlier | added, added, earlier):
            if len(pack(candidate)) <= BYTES_MAX:
                kept[position] = candidate
                break
    while len(kept) > MESSAGES_MAX:
        del kept[next(iter(kept))]


def annotated(cursor: Cursor, run: Run) -> Messages:
    entry, first, end = run
    messages = entry.messages(first, end)
    for position, added in cursor.annotations.items():
        if first <= position < end:
            facts = messages.facts_at(position - first)
            messages.facts = messages.facts or [None] * len(messages)
            messages.facts[position - first] = replace(
                facts, annotations=(facts.annotations or {}) | added
            )
    return messages
