"""Request and reply: one private queue for a client's answers, told apart by correlation id."""

import asyncio
import secrets
from collections.abc import Iterator
from contextlib import contextmanager

from keepwhile.client.engine import ConnectionLost
from keepwhile.client.link import resolve
from keepwhile.client.messages import Inbox, Message


class Replies:
    """Hands each message of a reply queue to the request that waits for it, or drops it."""

    def __init__(self, queue: str, inbox: Inbox) -> None:
        self.queue = queue
        self._inbox = inbox
        self._waiting: dict[str, asyncio.Future[Message]] = {}
        inbox.on_change = self._hand_out

    @property
    def ended(self) -> bool:
        return self._inbox.ended

    @contextmanager
    def expect(self) -> "Iterator[tuple[str, asyncio.Future[Message]]]":
        """Gives a new correlation id, and the future of the reply that carries it."""
        correlation_id = secrets.token_hex(16)
        reply = self._waiting[correlation_id] = asyncio.get_running_loop().create_future()
        try:
            yield correlation_id, reply
        finally:
            del self._waiting[correlation_id]
            if not reply.cancel() and not reply.cancelled():
                reply.exception()  # The request may have failed first, for the same reason.

    def _hand_out(self) -> None:
        while message := self._inbox.take_message():
            message.ack()
            given = message.properties.correlation_id
            # MQTT's correlation data comes back as bytes.
            given = given.decode(errors="replace") if isinstance(given, bytes) else given
            if reply := self._waiting.get(given):
                resolve(reply, message)
        if self._inbox.ended:
            for reply in self._waiting.values():
                resolve(reply, self._inbox.error or ConnectionLost("the client is closed"))
