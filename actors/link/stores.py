"""A process's way to the store. Whatever differs with several stores is in `ClusterStores`."""

# Compiled by mypyc.

import asyncio
from collections.abc import Callable
from typing import Any, Final, TypeVar

from keepwhile.actors.link.commands import Command, Settle
from keepwhile.actors.link.link import Callback, Dial, Identity, Link, LinkUser, Promise
from keepwhile.actors.model.vocabulary import Refused, TopicState

R = TypeVar("R")

# How long a request waits for a topic that is CLOSING, and how often it asks again.
CLOSING_PATIENCE_SECONDS: Final = 2.0
RETRY_SECONDS: Final = 0.05


class PartialAnswer:
    """The answer for some targets of a `Publish`, whose others went to another store.

    It cannot wait for that store: later publishes to a topic that bounced it would overtake it.
    """

    def __init__(self, result: Any, answered: list[tuple[int, int]]) -> None:
        self.result = result
        self.answered = answered  # Each run's index, and for how many of its targets this speaks.


class Stores:
    """The link to the one store, which serves the tree and every topic."""

    def __init__(self, user: LinkUser, identity: Identity, dial: Dial) -> None:
        self._user = user
        self._dial = dial
        self._loop = asyncio.get_running_loop()
        self.identity = identity
        self.tree = Link(dial, user, identity)
        self.links = [self.tree]

    @property
    def leased(self) -> bool:
        return self.tree.leased

    @property
    def silent_seconds(self) -> float:
        """For how long the store that has been silent longest has not been heard."""
        return max([link.silent_seconds for link in self.links])

    def owner_of(self, node_id: int) -> Link:
        return self.tree

    def send(self, command: Command[Any], callback: Callback | None = None) -> None:
        """Sends a command to whoever owns what it is about."""
        self.tree.send(command, callback)

    def settle(self, command: Settle) -> None:
        self.tree.send_until_durable(command)

    def ask(
        self, command: Command[R], on_result: Callable[[R], None] | None = None
    ) -> "asyncio.Future[R]":
        """See `Link.ask`."""
        promise = Promise(self._loop, on_result)
        self.send(command, promise.resolve)
        return promise.future

    async def ask_all(self, command: Command[R]) -> list[R]:
        return list(await asyncio.gather(*[link.ask(command) for link in self.links]))

    async def ask_patiently(
        self, command: Command[R], on_result: Callable[[R], None] | None = None
    ) -> R:
        """Waits a CLOSING topic out."""
        deadline = self._loop.time() + CLOSING_PATIENCE_SECONDS
        while True:
            try:
                return await self.ask(command, on_result)
            except Refused as error:
                if error.state is not TopicState.CLOSING or self._loop.time() > deadline:
                    raise
            await asyncio.sleep(RETRY_SECONDS)

    def restart(self, identity: Identity, error: Refused) -> None:
        """Starts afresh under a new identity. `error` answers all that the old one had asked."""
        self._user.before_send(self.tree)
        ended = self.links
        self.identity = identity
        self.tree = Link(self._dial, self._user, identity)
        self.links = [self.tree]
        for link in ended:
            link.close(error)

    def close(self) -> None:
        for link in self.links:
            link.close()
