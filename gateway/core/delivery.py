"""Messages on their way to a consumer, and what the broker adds to them."""

# Compiled by mypyc.

from typing import Any

from keepwhile.actors.model.messages import Messages
from keepwhile.gateway.core import encodings
from keepwhile.gateway.core.message import Message, added_headers


class Delivery:
    """Consecutive messages of one queue: message `i` is at `position + i`.

    Other consumers may have the same `messages`, so nobody changes them.
    """

    def __init__(
        self,
        position: int,
        messages: Messages,
        time_ms: int,
        redelivered: bool,
        returns: int,
        show_offsets: bool,
    ) -> None:
        self.position = position
        self.messages = messages
        self.count = len(messages.routes)
        self.time_ms = time_ms  # When they reached the queue.
        self.redelivered = redelivered
        self.returns = returns  # How often a consumer failed with them.
        self.show_returns = False  # Whether each carries that as `x-delivery-count`.
        self.show_offsets = show_offsets  # Whether each carries its position as `x-stream-offset`.
        self.weight = 0  # What they took from the consumer's byte credit.

    @property
    def untouched(self) -> bool:
        """Whether the broker has nothing to add to any of these messages."""
        if self.show_returns or self.show_offsets:
            return False
        facts = self.messages.facts
        return facts is None or not any(
            each is not None and (each.deaths or each.annotations) for each in facts
        )

    def added_headers(self, index: int) -> dict[str, Any]:
        """All that the broker adds to one of these messages."""
        headers = added_headers(self.messages.facts_at(index))
        self._add_own_headers(headers, index)
        return headers

    def neutral(self, index: int) -> Message:
        message = encodings.neutral(self.messages, index)
        self._add_own_headers(message.headers, index)
        return message

    def _add_own_headers(self, headers: dict[str, Any], index: int) -> None:
        if self.show_returns:
            headers["x-delivery-count"] = self.returns
        if self.show_offsets:
            headers["x-stream-offset"] = self.position + index
