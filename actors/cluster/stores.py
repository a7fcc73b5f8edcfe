"""Which store to ask. Alone there is one; in a cluster, `discovery` says who serves what."""

# Compiled by mypyc.

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

from msgspec.structs import replace

from keepwhile.actors.cluster.map import BUNDLES, TREE, bundle_of
from keepwhile.actors.link import commands
from keepwhile.actors.link.commands import Command
from keepwhile.actors.link.link import Callback, Dial, Identity, Link, LinkUser, as_future
from keepwhile.actors.model.vocabulary import Code, Refused

R = TypeVar("R")

Ids = tuple[int, ...]


class Seat(NamedTuple):
    """One store, for one term."""

    name: str
    dial: Dial
    bundles: list[int]


class Partial(NamedTuple):
    """One store's answer to a publish that a move has split, while another's is still to come.

    It cannot wait for that one: later publishes to a topic that bounced it would overtake it.
    """

    result: Any


def _nowhere(on_message: Any) -> None:
    return None


class Stores:
    def __init__(self, user: LinkUser, identity: Identity, dial: Dial | None) -> None:
        """Without `dial`, commands wait for the first `rearrange`."""
        self._user = user
        self.identity = identity
        self.tree = Link(dial or _nowhere, user, identity)
        self.links = [self.tree]
        self._by_bundle = [self.tree] * BUNDLES
        self._names: dict[Link, str] = {}

    @property
    def leased(self) -> bool:
        return self.tree.leased

    def owner_of(self, node_id: int) -> Link:
        return self.tree if len(self.links) == 1 else self._by_bundle[bundle_of(node_id)]

    def by_owner(self, ids: Ids) -> list[tuple[Link, Ids]]:
        if len(self.links) == 1:
            return [(self.tree, ids)] if ids else []
        groups: dict[Link, list[int]] = {}
        for node_id in ids:
            groups.setdefault(self.owner_of(node_id), []).append(node_id)
        return [(link, tuple(owned)) for link, owned in groups.items()]

    def ask(
        self, command: Command[R], on_result: Callable[[R], None] | None = None
    ) -> "asyncio.Future[R]":
        """See `Link.ask`."""
        future, resolve = as_future(on_result)
        self.send(command, resolve)
        return future

    def send(self, command: Command[Any], callback: Callback | None) -> None:
        """Sends a command, or its parts, to whoever owns what it is about."""
        if len(self.links) > 1 and isinstance(command, commands.WriteCells) and command.if_accepted:
            # Also one that is sent again after a store has joined: the publish may go elsewhere.
            if callback is not None:
                callback(Refused(Code.PRECONDITION_FAILED, "several stores share no commit"))
            return
        parts = self._split(command) if len(self.links) > 1 else []
        if len(parts) <= 1:
            link = parts[0][0] if parts else self.tree
            link.send(command, callback)
            return
        results: list[Any] = []

        def gather(result: Any) -> None:
            if callback is None:
                return
            if isinstance(result, Partial):  # That part was split again.
                callback(result)
                return
            results.append(result)
            if isinstance(command, commands.Publish):
                callback(result if len(results) == len(parts) else Partial(result))
            elif len(results) == len(parts):
                callback(_merged(results))

        for link, part in parts:
            link.send(part, gather)

    def _split(self, command: Command[Any]) -> list[tuple[Link, Command[Any]]]:
        match command:
            case commands.Publish():
                groups = self.by_owner(command.targets)
                return [(link, replace(command, targets=ids)) for link, ids in groups]
            case commands.Describe():
                groups = self.by_owner(tuple(command.topics))
                return [(link, replace(command, topics=list(ids))) for link, ids in groups]
            case commands.WriteCells():
                groups = self.by_owner(tuple({write.owner: None for write in command.writes}))
                return [
                    (link, replace(command, writes=[w for w in command.writes if w.owner in ids]))
                    for link, ids in groups
                ]
            case commands.ReadCells():
                return [(self.owner_of(command.owner), command)]
            case commands.ListDelayed() | commands.Reschedule():
                return [(self.owner_of(command.exchange), command)]
            case commands.AdvanceClock() | commands.Sync():
                return [(link, command) for link in self.links]
            case commands.Amend():
                return []
        topic = commands.topic_of(command)
        return [(self.owner_of(topic), command)] if topic else []

    def rearrange(self, seats: dict[int, Seat], answers: dict[int, bytes]) -> None:
        """Follows a new map. `answers` has what each ended term committed of our commands.

        A store starts a new term to take or give a bundle, so all that moves goes to new links,
        and leaves with their first frame, behind the reports of consumers.
        """
        ended = [link for link in self.links if link.term not in seats]
        links = {link.term: link for link in self.links if link.term in seats}
        returning = self.tree.was_attached
        for term, seat in seats.items():
            if term not in links:
                links[term] = Link(seat.dial, self._user, self.identity, term, returning)
            for bundle in seat.bundles:
                if bundle == TREE:
                    self.tree = links[term]
                else:
                    self._by_bundle[bundle] = links[term]
        self.links = list(links.values())
        old_names, self._names = self._names, {links[term]: seats[term].name for term in seats}
        by_name = {name: link for link, name in self._names.items()}
        committed = []
        for link in ended:
            done, undone = link.retire(answers.get(link.term))
            committed += done
            for command, callback in undone:
                if isinstance(command, commands.Settle):
                    self.owner_of(command.topic).send_until_durable(command)
                elif isinstance(command, (*commands.ABOUT_ONE_STORE, commands.AdvanceClock)):
                    by_name.get(old_names.get(link, ""), self.tree).send(command, callback)
                else:
                    self.send(command, callback)
        # Last, as what these answers cause must follow all that was sent before.
        for command, answer in committed:
            if isinstance(command, commands.Publish):
                answer()
            else:  # An empty change is answered once every gateway's replica is up to date.
                self.tree.send(commands.Import([]), partial(_after, answer))

    def close(self, error: Refused | None = None) -> None:
        """With `error`, that is the answer to all that is unanswered."""
        for link in self.links:
            link.close(error)


def _after(answer: Callable[[], None], _result: Any) -> None:
    answer()


def _merged(results: list[Any]) -> Any:
    for result in results:
        if isinstance(result, Refused):
            return result
    lists = [result for result in results if isinstance(result, list)]
    return [item for each in lists for item in each] if lists else results[0]
