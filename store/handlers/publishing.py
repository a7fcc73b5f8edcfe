"""Commands of publishers."""

# Compiled by mypyc.

from logging import getLogger
from typing import Final

from keepwhile.actors.jobs.checks import over_quota_ms
from keepwhile.actors.link import commands
from keepwhile.actors.link.commands import Refusal, Verdict
from keepwhile.actors.model.nodes import Nodes
from keepwhile.actors.model.records import Exchange, Parameter
from keepwhile.actors.model.vocabulary import TopicState
from keepwhile.store.cascade import Cascade
from keepwhile.store.forwarding.delays import Delays
from keepwhile.store.forwarding.forwarder import Forwarder
from keepwhile.store.handlers import Handlers
from keepwhile.store.jobs.view import view_of
from keepwhile.store.peers import Peer
from keepwhile.store.storage import Damaged, OutcomeUnknown, WriteFailed
from keepwhile.store.topic import intake, migration
from keepwhile.store.topic.entries import Run
from keepwhile.store.topic.lifecycle import Use
from keepwhile.store.topic.topic import Topic
from keepwhile.store.topics import Topics
from keepwhile.store.turn import Turn

log = getLogger(__name__)

PAUSING_VERDICTS: Final = (Verdict.CLOSING, Verdict.THROTTLED)
# A smaller run costs less to send back than to refer to.
_ECHO_WEIGHT_MIN: Final = 2048


class Publishing:
    def __init__(
        self,
        turn: Turn,
        nodes: Nodes,
        topics: Topics,
        cascade: Cascade,
        delays: Delays,
        forwarder: Forwarder,
    ) -> None:
        self._turn = turn
        self._nodes = nodes
        self._topics = topics
        self._cascade = cascade
        self._delays = delays
        self._forwarder = forwarder

    def handlers(self) -> Handlers:
        return {
            commands.Publish: self.publish,
            commands.Resume: self.resume,
            commands.Note: self.note,
        }

    def publish(self, peer: Peer, command: commands.Publish) -> list[Refusal] | None:
        """The runs come from many clients, so a fault in one must not touch the others."""
        refusals: list[Refusal] = []
        all_targets: list[tuple[int, ...]] = command.targets
        for index, messages in enumerate(command.runs):
            run = Run(messages)
            if run.weight >= _ECHO_WEIGHT_MIN:
                peer.outbox.echoes[run] = (peer.sequence, index)
            for target in all_targets[index]:
                try:
                    self._publish_to(target, peer, run, index, refusals)
                except (WriteFailed, OutcomeUnknown):
                    raise
                except Exception:
                    log.exception("a fault in a publish")
                    refusals.append(Refusal(index, target, Verdict.FAILED))
            if self._turn.forwards:
                self._forwarder.drain()
        return refusals or None

    def _publish_to(
        self, target: int, peer: Peer, run: Run, index: int, refusals: list[Refusal]
    ) -> None:
        topic = self._topics.get(target)
        if peer.paused_topics and target in peer.paused_topics:
            refusals.append(Refusal(index, target, Verdict.CLOSING))
        elif topic is None and self._nodes.get(Exchange, target):
            if sealed := self._sealed_after_delay(target, run):
                refusals.append(Refusal(index, sealed, Verdict.SEALED))
            else:
                self._delays.add(target, run.messages)
        elif topic is None or (not topic.consumers and self._cascade.delete_if_expired(topic)):
            refusals.append(Refusal(index, target, Verdict.GONE))
        elif (verdict := self._objection(topic)) is not None:
            refusals.append(Refusal(index, target, verdict))
            if verdict in PAUSING_VERDICTS:
                peer.paused_topics.add(target)
            elif verdict is not Verdict.SEALED:
                intake.reject(topic.info, run.messages, verdict)
        elif refused := intake.accept(topic.open(), run):
            for verdict, indexes in refused:
                refusals.append(Refusal(index, target, verdict, indexes))
                if verdict is Verdict.MAXLEN:
                    intake.reject(topic.info, run.messages.select(indexes), verdict)

    def _objection(self, topic: Topic) -> Verdict | None:
        """Why the topic takes no message at all just now."""
        info = topic.info
        if not info.admits(Use.PUBLISH):
            return Verdict.CLOSING if info.state is TopicState.CLOSING else Verdict.UNAVAILABLE
        try:
            data = topic.open()
            if info.has_destination and migration.is_sealed(data):
                return migration.verdict_when_sealed(data)
            if info.throttle and over_quota_ms(view_of(topic)) <= self._turn.now_ms:
                return Verdict.THROTTLED if info.throttle == "hold" else Verdict.MAXLEN
        except Damaged as damage:
            info.fence_damaged(damage)
            return Verdict.UNAVAILABLE
        info.throttle = ""  # Lifting it does not wait for the scheduler.
        return None

    def _sealed_after_delay(self, exchange_id: int, run: Run) -> int:
        """A publisher is sent away now if its messages would later land in a sealed topic."""
        if any(each.component == "cluster" for _, each in self._nodes.all(Parameter)):
            for target in self._forwarder.after_delay(exchange_id, run.messages):
                topic = self._topics.get(target)
                if topic is not None and topic.info.has_destination:
                    objects = self._objection(topic) in (Verdict.SEALED, Verdict.THROTTLED)
                    if objects and topic.data is not None and migration.is_sealed(topic.data):
                        return target
        return 0

    def resume(self, peer: Peer, command: commands.Resume) -> Verdict | None:
        topic = self._topics.get(command.topic)
        verdict = None if topic is None else self._objection(topic)
        if verdict in PAUSING_VERDICTS:
            return verdict
        peer.paused_topics.discard(command.topic)
        return None

    def note(self, peer: Peer, command: commands.Note) -> None:
        event, turn = command.event, self._turn
        if event.trace:
            # The gateway's time puts it ahead of steps in other stores, and ours ahead of our own.
            event.time_ms = min(event.time_ms or turn.now_ms, turn.now_ms)
            turn.events.record_step(event)
        elif topic := self._topics.get(command.topic):
            topic.info.record_event(event)
        else:
            turn.record(event)
