"""A gateway's or scheduler's end of its link to a store.

Frames are numbered, and a gap ends the link. Commands are numbered too, across links, and are
kept until answered, so that a new link can send them again.
"""

# Compiled by mypyc.

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

import msgspec
from msgspec import Raw

from keepwhile.actors.link import frames
from keepwhile.actors.link.codec import Codec, result_decoder
from keepwhile.actors.link.commands import Command
from keepwhile.actors.link.frames import Buffer, Failure, Notice, Reply
from keepwhile.actors.model.flags import FEATURE_FLAGS
from keepwhile.actors.model.vocabulary import Code, Refused

log = logging.getLogger(__name__)

R = TypeVar("R")
# Gets the command's result, or a `Refused`.
Callback = Callable[[Any], None]

_REDIAL_SECONDS = 5.0
_COMMANDS_WORTH_A_FRAME = 32
_BYTES_WORTH_A_FRAME = 512 * 1024


class Wire(Protocol):
    def send(self, parts: Sequence[Buffer]) -> None: ...

    def close(self) -> None: ...


# Gives None while there is nowhere to connect to.
Dial = Callable[[Callable[[list[Buffer]], None]], Wire | None]


class Identity(NamedTuple):
    role: str
    name: str
    incarnation: str


def as_future(on_result: Callable[[R], None] | None) -> tuple["asyncio.Future[R]", Callback]:
    future: asyncio.Future[R] = asyncio.get_running_loop().create_future()

    def resolve(result: Any) -> None:
        if on_result is not None and not isinstance(result, Refused):
            on_result(result)
        if future.done():
            return
        if isinstance(result, Refused):
            future.set_exception(result)
        else:
            future.set_result(result)

    return future, resolve


class LinkUser(Protocol):
    @property
    def revision(self) -> int:
        """Of the tree, as far as this process has seen it."""

    def on_notice(self, link: "Link", notice: Notice) -> None: ...

    def on_attached(self, link: "Link") -> list[Command[Any]]:
        """What to send on a new link before the commands that are sent again."""

    def on_leased(self, link: "Link") -> None:
        """The link is usable again."""

    def on_evicted(self, link: "Link", reason: str) -> None: ...

    def before_send(self, link: "Link") -> None:
        """The last chance to add to this loop turn's frame."""


class Link:
    def __init__(
        self, dial: Dial, user: LinkUser, identity: Identity, term: int = 0, returning: bool = False
    ) -> None:
        self._dial = dial
        self._user = user
        self._identity = identity
        self.term = term
        self._clock_offset_ms = 0
        self._loop = asyncio.get_running_loop()
        self._codec = Codec(lambda sequence: self._unanswered[sequence][0][1])
        self._wire: Wire | None = None
        self._sequence = 0
        self._unanswered: dict[int, tuple[list[Buffer], Command[Any], Callback | None]] = {}
        self._not_durable: deque[tuple[int, list[Buffer], Command[Any]]] = deque()
        self._outgoing: list[tuple[int, list[Buffer]]] = []
        self._bytes = 0  # Roughly, of what is outgoing.
        self._flush_scheduled = False
        self._sent = self._received = 0
        self.was_attached = returning
        self._lease_until = 0.0
        self._dialled_at = self._redial_at = 0.0
        self._pinged_at = 0.0
        self.attached = False
        self.heard_at = self._loop.time()
        self.redial()
        self._timer = self._loop.call_later(frames.PING_SECONDS, self._tick)

    @property
    def leased(self) -> bool:
        """Whether no change to the tree can have been answered without this process seeing it."""
        return self._loop.time() < self._lease_until

    def send(self, command: Command[Any], callback: Callback | None = None) -> None:
        parts = self._encode(command)
        self._sequence += 1
        self._unanswered[self._sequence] = (parts, command, callback)
        self._outgoing.append((self._sequence, parts))
        self._bytes += len(parts[-1])
        self.flush_soon()

    def send_until_durable(self, command: Command[None]) -> None:
        """Sends a command that gets no answer, again if need be, until its effect is on disk."""
        parts = self._encode(command)
        self._sequence += 1
        self._not_durable.append((self._sequence, parts, command))
        self._outgoing.append((self._sequence, parts))
        self.flush_soon()

    def send_on_this_link(self, command: Command[Any]) -> None:
        """Sends a command that gets no answer, and that `on_attached` makes up for if lost."""
        self._outgoing.append((0, self._encode(command)))
        self.flush_soon()

    def ask(
        self, command: Command[R], on_result: Callable[[R], None] | None = None
    ) -> "asyncio.Future[R]":
        """Sends at once. `on_result` runs before later notices; whoever awaits wakes after them."""
        future, resolve = as_future(on_result)
        self.send(command, resolve)
        return future

    def _encode(self, command: Command[Any]) -> list[Buffer]:
        try:
            return self._codec.encode(command)
        except (TypeError, ValueError, OverflowError, NotImplementedError, RecursionError) as error:
            raise Refused(Code.INVALID, f"a value cannot be stored: {error}") from None

    def flush_soon(self) -> None:
        if not self._flush_scheduled:
            self._flush_scheduled = True
            self._loop.call_soon(self.flush)

    def flush_if_long(self) -> None:
        """Lets the store start on a busy turn's first commands while the rest are still parsed."""
        if len(self._outgoing) >= _COMMANDS_WORTH_A_FRAME or self._bytes >= _BYTES_WORTH_A_FRAME:
            self.flush()

    def flush(self) -> None:
        self._user.before_send(self)
        self._flush_scheduled = False
        outgoing, self._outgoing, self._bytes = self._outgoing, [], 0
        if not self.attached or self._wire is None:
            return
        commands = [(sequence, Raw(parts[0]), len(parts) - 1) for sequence, parts in outgoing]
        self._sent += 1
        self._pinged_at = self._loop.time()
        answered = next(iter(self._unanswered), self._sequence + 1) - 1
        turn = frames.Turn(self._sent, self._user.revision, answered, self._pinged_at, commands)
        message = self._codec.encode(turn)
        for _, parts in outgoing:
            message += parts[1:]
        self._wire.send(message)

    def redial(self) -> None:
        """Starts over on a new connection, so that nothing of the old one can arrive late."""
        if self._wire is not None:
            self._wire.close()
        self.attached = False
        self._lease_until = 0.0
        self._sent = self._received = 0
        self._dialled_at = self._loop.time()
        self._redial_at = self._dialled_at + _REDIAL_SECONDS
        self._wire = self._dial(self._on_message)
        self._say_hello()

    def _say_hello(self) -> None:
        hello = frames.Hello(
            frames.LINK_VERSION,
            *self._identity,
            self.was_attached,
            list(FEATURE_FLAGS),
            self._user.revision,
            self.term,
            self._clock_offset_ms,
            self._dialled_at,
        )
        if self._wire is not None:
            self._wire.send(self._codec.encode(hello))

    def _tick(self) -> None:
        self._timer = self._loop.call_later(frames.PING_SECONDS, self._tick)
        now = self._loop.time()
        if now > self._redial_at:
            self.redial()
        elif not self.attached:
            # The first may have gone to a store that died. A store ignores repeats.
            self._say_hello()
        elif now - self._pinged_at > frames.PING_SECONDS / 2:
            self.flush()

    def _on_message(self, parts: list[Buffer]) -> None:
        try:
            frame = self._codec.decode_down(parts) if parts else frames.Reset("the link ended")
        except msgspec.DecodeError as error:
            frame = frames.Reset(f"its frame is unreadable: {error}", final=True)
        if isinstance(frame, frames.Notices) and frame.number != self._received + 1:
            frame = frames.Reset("frames were lost")
        if isinstance(frame, frames.Reset):
            if frame.final:
                self.close()
                self._user.on_evicted(self, frame.reason)
            else:
                log.info("attaching to the store again: %s", frame.reason)
                self.redial()
            return
        self._received = frame.number
        self.heard_at = now = self._loop.time()
        self._redial_at = now + _REDIAL_SECONDS
        while self._not_durable and self._not_durable[0][0] <= frame.durable:
            self._not_durable.popleft()
        for notice in frame.notices:
            try:
                if isinstance(notice, (Reply, Failure)):
                    self._answer(notice)
                    continue
                if isinstance(notice, frames.Alarms):
                    self._clock_offset_ms = notice.clock_offset_ms
                self._user.on_notice(self, notice)
            except Exception:
                log.exception("a fault while handling %s", type(notice).__name__)
        if not self.attached:
            self._attach()
        elif frame.pong:
            lapsed = now >= self._lease_until
            self._lease_until = frame.pong + frames.LEASE_SECONDS
            if lapsed and now < self._lease_until:
                self._user.on_leased(self)

    def _answer(self, reply: Reply | Failure) -> None:
        pending = self._unanswered.pop(reply.sequence, None)
        if pending is None or pending[2] is None:
            return
        if isinstance(reply, Failure):
            pending[2](Refused(reply.code, reply.text, reply.state))
        elif reply.result == frames.NOTHING:
            pending[2](None)
        else:
            pending[2](result_decoder(type(pending[1]))(reply.result))

    def _attach(self) -> None:
        self._user.before_send(self)
        reports = self._user.on_attached(self)
        again = [(sequence, pending[0]) for sequence, pending in self._unanswered.items()]
        again += [(sequence, parts) for sequence, parts, _ in self._not_durable]
        self._outgoing = [
            *((0, self._encode(command)) for command in reports),
            *sorted(again, key=lambda item: item[0]),
        ]
        self.attached = self.was_attached = True
        self.flush()

    def retire(
        self, stored: bytes | None
    ) -> tuple[
        list[tuple[Command[Any], Callable[[], None]]], list[tuple[Command[Any], Callback | None]]
    ]:
        """Ends a link whose store's term is over, and whose last commit left `stored`.

        Returns the changes that took effect, each with what gives its answer, and then all other
        open commands, in order.
        """
        self._user.before_send(self)
        self.close()
        applied, answers = frames.read_answers(stored)
        done: list[tuple[Command[Any], Callable[[], None]]] = []
        undone: dict[int, tuple[Command[Any], Callback | None]] = {
            sequence: (command, None)
            for sequence, _, command in self._not_durable
            if sequence > applied
        }
        for sequence, (_, command, callback) in self._unanswered.items():
            if command.once and sequence <= applied:
                answer = answers.get(sequence) or Reply(sequence, frames.NOTHING)
                done.append((command, partial(self._answer, answer)))
            else:
                undone[sequence] = (command, callback)
        return done, [undone[sequence] for sequence in sorted(undone)]

    def close(self, error: Refused | None = None) -> None:
        """With `error`, that is the answer to all that is unanswered."""
        self._timer.cancel()
        self.attached = False
        self._lease_until = 0.0
        if self._wire is not None:
            self._wire.close()
            self._wire = None
        while error is not None and self._unanswered:
            if callback := self._unanswered.pop(next(iter(self._unanswered)))[2]:
                callback(error)
