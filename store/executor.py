"""Applies a peer's frame: each command has its effect at most once, and gets exactly one answer."""

# Compiled by mypyc.

from collections.abc import Sequence
from logging import getLogger
from typing import Any, Final

from keepwhile.actors.link import commands, frames
from keepwhile.actors.link.codec import Codec, result_decoder
from keepwhile.actors.link.commands import Command
from keepwhile.actors.link.frames import NOTHING, Buffer, Failure, Reply
from keepwhile.actors.model.vocabulary import Code, Refused
from keepwhile.store.cascade import Cascade
from keepwhile.store.forwarding.forwarder import Forwarder
from keepwhile.store.handlers import LATER, Handlers
from keepwhile.store.handlers.publishing import PAUSING_VERDICTS
from keepwhile.store.peers import Peer, Peers, answer_to
from keepwhile.store.storage import Damaged, OutcomeUnknown, WriteFailed
from keepwhile.store.topics import Topics

log = getLogger(__name__)

_TREE_CHANGES: Final = (commands.Put, commands.Delete, commands.Import, commands.Amend)


class Executor:
    def __init__(
        self,
        handlers: Handlers,
        topics: Topics,
        peers: Peers,
        cascade: Cascade,
        forwarder: Forwarder,
    ) -> None:
        self._handlers = handlers
        self._topics = topics
        self._peers = peers
        self._cascade = cascade
        self._forwarder = forwarder

    def apply(self, peer: Peer, codec: Codec, frame: frames.Turn, parts: Sequence[Buffer]) -> None:
        answers = peer.answers
        while answers and (oldest := next(iter(answers))) <= frame.answered:
            del answers[oldest]
        peer.publish_refused = False
        for sequence, command in codec.commands_of(frame, parts):
            if isinstance(command, Refused):
                peer.notify(answer_to(sequence, command))
            else:
                self.run(peer, sequence, command)
        if peer.reporting:
            peer.reporting = False
            self._peers.update_resyncing()

    def run(self, peer: Peer, sequence: int, command: Command[Any]) -> None:
        """A command without a sequence number gets no answer."""
        once: bool = command.once
        if once and sequence <= peer.applied:
            answer = _first_answer(peer, sequence, command)
        else:
            peer.sequence = sequence
            result = self._execute(peer, command)
            self._cascade.follow()
            self._forwarder.drain()
            if once:
                peer.applied = sequence
            if not sequence or result is LATER or type(command) is commands.Settle:
                return
            answer = answer_to(sequence, result)
            if once and result is not None:
                peer.answers[sequence] = answer
        if type(command) is commands.Publish and sequence in peer.answers:
            peer.publish_refused = True
        if type(command) in _TREE_CHANGES:
            self._peers.answer_once_replicated(peer, answer)
        else:
            peer.notify(answer)

    def _execute(self, peer: Peer, command: Command[Any]) -> Any:
        try:
            return self._handlers[type(command)](peer, command)
        except Refused as refused:
            return refused
        except Damaged as damage:
            topic = self._topics.get(commands.topic_of(command))
            if topic is not None:
                topic.info.fence_damaged(damage)
            state = None if topic is None else topic.info.state
            return Refused(Code.UNAVAILABLE, f"damaged data: {damage}", state)
        except (WriteFailed, OutcomeUnknown):
            raise
        except Exception:
            # Exiting would not help, since the command would be sent again, for ever.
            log.exception("a fault in %s", type(command).__name__)
            return Refused(Code.INTERNAL, "internal error; the store's log has the details")


def _first_answer(peer: Peer, sequence: int, command: Command[Any]) -> Reply | Failure:
    answer = peer.answers.get(sequence) or Reply(sequence, NOTHING)
    if isinstance(command, commands.Publish) and isinstance(answer, Reply):
        for refusal in result_decoder(commands.Publish)(answer.result) or ():
            if refusal.verdict in PAUSING_VERDICTS:
                peer.paused_topics.add(refusal.topic)
    return answer
