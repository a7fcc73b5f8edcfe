"""The store as a state machine: frames and the time go in; one commit, then frames, come out.

It has no socket, thread or timer of its own, and reaches storage through one interface.
"""

# Compiled by mypyc.

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from keepwhile.actors.cluster.map import ALONE, Share
from keepwhile.actors.host.clock import Clock
from keepwhile.actors.host.settings import Settings
from keepwhile.actors.link import commands, frames
from keepwhile.actors.link.codec import Codec, result_decoder
from keepwhile.actors.link.commands import Command
from keepwhile.actors.link.frames import NOTHING, Buffer, Delta, Failure, Reply
from keepwhile.actors.model import passwords, records
from keepwhile.actors.model.records import CellWrite, Node, Removal
from keepwhile.actors.model.reports import Event
from keepwhile.actors.model.vocabulary import Code, Refused
from keepwhile.store import tables
from keepwhile.store.calls import Calls
from keepwhile.store.chores.chores import Chores
from keepwhile.store.cluster.mail import Mail
from keepwhile.store.disk import Disk
from keepwhile.store.forwarding.delays import Delays
from keepwhile.store.forwarding.forwarder import Forwarder, ReadHeaders
from keepwhile.store.forwarding.wills import Wills
from keepwhile.store.handlers import HANDLERS, LATER, broker, consuming, publishing, topics, tree
from keepwhile.store.history import Events
from keepwhile.store.metadata.metadata import Metadata
from keepwhile.store.peers import Address, Outgoing, Peer, Peers, answer_to
from keepwhile.store.storage import Damaged, OutcomeUnknown, Storage, WriteFailed
from keepwhile.store.topics import contents
from keepwhile.store.topics.topic import Topic
from keepwhile.store.topics.topics import Topics, Transients

if TYPE_CHECKING:
    from keepwhile.store.cluster.membership import Membership

log = logging.getLogger(__name__)

HANDLER_MODULES = (broker, consuming, publishing, topics, tree)  # Importing them fills HANDLERS.
_TREE_CHANGES = (commands.Put, commands.Delete, commands.Import, commands.Amend)
_POLICY_RECORDS = (records.Policy, records.Parameter)
_PONG_SECONDS = frames.PING_SECONDS / 2
_WATCH_SECONDS = 0.05


class Inheritance(NamedTuple):
    """What a store takes over from the one that a failed write ended, in the same process."""

    epoch: int
    events: Events
    transients: dict[int, Transients]


class Store:
    def __init__(
        self,
        name: str,
        settings: Settings,
        storage: Storage,
        clock: Clock,
        read_headers: ReadHeaders,
        inheritance: Inheritance | None = None,
        share: Share = ALONE,
    ) -> None:
        self.name = name
        self.share = share
        self.membership: Membership | None = None
        self.settings = settings
        self.clock = clock
        self.now_ms = self.started_ms = clock.now_ms()
        self.must_commit = False
        self.alarms: list[str] = []
        self.commits = 0
        self.commit_seconds = 0.0
        self.next_wake = 0.0  # When `finish_turn` has work even without a frame.
        self._watch_at = 0.0
        self._codec = Codec()
        self.events = inheritance.events if inheritance else Events()
        self.disk = Disk(storage)
        self.metadata = Metadata(self.disk, settings, share, self._tree_changed)
        self.mail = Mail(self)
        self.metadata.flags.check_stored(f"the data in {settings.data_dir}")
        self.chores = Chores(self)
        self.topics = Topics(self, inheritance.transients if inheritance else {})
        self.topics.recover(inheritance.epoch if inheritance else 0)
        self.peers = Peers(self)
        self.calls = Calls(self)
        self.forwarder = Forwarder(self, read_headers)
        self.delays = Delays(self)
        self._wills = Wills(self)
        if share.has_tree:
            self.metadata.flags.begin_initial(self.metadata.fresh, settings.feature_flags)
            if self.metadata.fresh:
                self._create_defaults()
        if inheritance is None:
            # After a failed write it must be able to say so without writing.
            self.topics.save_epoch()
        self.peers.recovered()

    def _create_defaults(self) -> None:
        user = self.settings.default_user
        self.metadata.put(records.Vhost("/", "Default virtual host"))
        if user:
            hashed = passwords.hash_password(self.settings.default_password)
            self.metadata.put(records.User(user, hashed, passwords.SCRYPT, ("administrator",)))
            self.metadata.put(records.Permission(user, "/", ".*", ".*", ".*"))

    def start_boot(self) -> None:
        if earlier := self.metadata.tree.id_at("boot"):
            self.metadata.delete(earlier, "the broker restarted")
        self.metadata.write(records.Boot())

    # A turn.

    def receive(self, address: Address, parts: Sequence[Buffer]) -> None:
        """A message without parts tells that its connection has ended."""
        if not parts:
            self.peers.link_lost(address)
            return
        self.now_ms = self.clock.now_ms()
        try:
            frame = self._codec.decode_up(parts[0])
        except msgspec.DecodeError as error:
            self.peers.reset(address, f"its frame is unreadable: {error}", final=True)
            return
        if isinstance(frame, frames.Hello):
            self.peers.hello(address, frame)
            return
        peer = self.peers.by_address.get(address)
        if peer is None or frame.number != peer.received + 1:
            self.peers.reset(address, "frames were lost" if peer else "the store has no such link")
        elif peer.incarnation in self.peers.by_incarnation:
            self._apply(peer, frame, parts)

    def _apply(self, peer: Peer, frame: frames.Turn, parts: Sequence[Buffer]) -> None:
        peer.received, peer.pong = frame.number, frame.ping
        peer.revision = max(peer.revision, frame.revision)
        peer.heard_at = now = self.clock.monotonic()
        if frame.number == 1 or now - peer.ponged_at > _PONG_SECONDS:
            peer.pong_due = True
        if frame.revision > self.metadata.revision:
            self.metadata.catch_up()
        answers = peer.answers
        while answers and (oldest := next(iter(answers))) <= frame.answered:
            del answers[oldest]
        peer.refused_in_frame = False
        for sequence, command in self._codec.commands_of(frame, parts):
            if isinstance(command, Refused):
                peer.notify(Failure(sequence, command.code, command.text))
            else:
                self._run(peer, sequence, command)
        if peer.resyncing:
            peer.resyncing = False
            self.peers.update_resyncing()

    def _run(self, peer: Peer, sequence: int, command: Command[Any]) -> None:
        once = command.once
        if once and sequence <= peer.applied:
            answer = self._first_answer(peer, sequence, command)
        else:
            peer.sequence = sequence
            result = self._execute(peer, command)
            if self.forwarder.waiting:
                self.forwarder.drain()
            if once:
                peer.applied = sequence
            if not sequence or result is LATER or type(command) is commands.Settle:
                return
            answer = answer_to(sequence, result)
            if once and result is not None:
                peer.answers[sequence] = answer
        if type(command) is commands.Publish:
            peer.refused_in_frame |= sequence in peer.answers
        if isinstance(command, _TREE_CHANGES):
            self.peers.answer_once_replicated(peer, answer)
        else:
            peer.notify(answer)

    def _first_answer(self, peer: Peer, sequence: int, command: Command[Any]) -> Reply | Failure:
        answer = peer.answers.get(sequence) or Reply(sequence, NOTHING)
        if isinstance(command, commands.Publish) and isinstance(answer, Reply):
            for refusal in result_decoder(commands.Publish)(answer.result) or ():
                if refusal.verdict in publishing.WAITING_VERDICTS:
                    peer.waiting.add(refusal.topic)
        return answer

    def _execute(self, peer: Peer, command: Command[Any]) -> Any:
        try:
            return HANDLERS[type(command)](self, peer, command)
        except Refused as refused:
            return refused
        except Damaged as damage:
            topic = self.topics.by_id.get(commands.topic_of(command))
            if topic is not None:
                self.topics.fence_damaged(topic, damage)
            return Refused(
                Code.UNAVAILABLE, f"damaged data: {damage}", topic.state if topic else None
            )
        except (WriteFailed, OutcomeUnknown):
            raise
        except Exception:
            # Exiting would not help: the command would be sent again, for ever.
            log.exception("a fault in %s", type(command).__name__)
            return Refused(Code.INTERNAL, "internal error; the store's log has the details")

    def finish_turn(self) -> Outgoing:
        """Does a bounded amount of its own work, commits, and only then lets any frame out."""
        now = self.clock.monotonic()
        self.now_ms = self.clock.now_ms()
        if now >= self._watch_at:
            self._watch_at = now + _WATCH_SECONDS
            self.peers.work(now)
        self.calls.work(now)
        self.peers.pass_barrier(now)
        due_ms = min(self.delays.work(), self._wills.work())
        if self.metadata.flags.changing and self.share.has_tree:
            self.metadata.flags.step()
            due_ms = self.now_ms
        self.forwarder.drain()
        due = self.topics.work(now)
        if self.forwarder.waiting:
            self.forwarder.drain()
            due = now
        self.next_wake = min(due, now + (due_ms - self.now_ms) / 1000, now + frames.PING_SECONDS)
        if self.must_commit or self.disk.dirty:
            self._commit()
        self.topics.memory.unanswered.clear()
        return self.peers.frames(self._codec, now, all_durable=not self.topics.changed)

    def _commit(self) -> None:
        started = self.clock.monotonic()
        self.must_commit = False
        self.topics.save()
        if self.disk.dirty:
            self.peers.save()
            self.disk.commit()
            self.commits += 1
            self.commit_seconds += self.clock.monotonic() - started

    def stop(self, hand_over: bool = False) -> None:
        """With `hand_over` the broker goes on, so transient messages are written too."""
        if hand_over:
            self.topics.free_memory(-1)
        self.topics.save_exactly()
        self.peers.save()
        self._commit()

    # What follows from a change to the tree.

    def _tree_changed(self, puts: list[Node], removals: list[Removal], delta: Delta | None) -> None:
        if delta is not None:
            self.peers.announce(delta, removals)
        # There may be very many bindings, and nothing here follows from them.
        notable = [each for each in removals if type(each.node.record) is not records.Binding]
        # Topics first: what a connection gives back to a queue that goes with it is wasted work.
        may_read = contents.may_read(self.topics.by_id, notable)
        for removal in notable:
            if removal.node.id in self.topics.by_id:
                self.topics.delete(removal.node.id, removal.why, may_read)
        for removal in notable:
            self._removed(removal, cascaded=removal is not removals[0])
        for node in puts:
            if isinstance(node.record, records.Topic):
                self.topics.put(node.id, node.record)
            elif isinstance(node.record, records.Gateway):
                self.peers.add_gateway(node.id, node.record)
        for node in puts + [removal.node for removal in notable]:
            if isinstance(node.record, _POLICY_RECORDS):
                for topic in self.topics.by_id.values():
                    self.topics.refresh_policy(topic)
                self.chores.look_at_all(self.topics.migrating)  # Their cluster may have gone.
                break

    def _removed(self, removal: Removal, cascaded: bool) -> None:
        node = removal.node
        match record := node.record:
            case records.Topic() if self.share.has_tree:
                self.record(Event(0, record.vhost, "queue", record.name, "deleted", removal.why))
            case records.Exchange():
                self.delays.drop_all(node.id, record, removal.why)
                if self.share.has_tree:
                    self.record(
                        Event(0, record.vhost, "exchange", record.name, "deleted", removal.why)
                    )
            case records.Topic():
                self.topics.condemned.discard(node.id)
            case records.Connection():
                if peer := self.peers.by_incarnation.get(record.gateway):
                    self.peers.end_connection(peer, record.number, removal.taken_over)
            case records.Gateway():
                self.peers.remove(record.incarnation)
            case records.Will() if cascaded:
                self._wills.orphaned(record)
        # Any store may have written a vhost's cells, for a will.
        has_cells = node.id in self.disk.owners or isinstance(record, records.Vhost)
        if has_cells and self.share.owns(node.id):
            self.topics.graves[node.id] = None

    # For its parts.

    def delete_topic(self, topic: Topic, why: str) -> None:
        if self.share.has_tree:
            self.metadata.delete(topic.id, why)
        else:
            self.mail.condemn(topic.id, why)
            self.topics.condemned.add(topic.id)
            self.topics.delete(topic.id, why)
            self.topics.graves[topic.id] = None

    def record(self, event: Event) -> None:
        event.time_ms = self.now_ms
        self.events.record(event)

    def write_cell(self, write: CellWrite) -> None:
        if write.owner in self.metadata.tree.by_id:
            tables.write(self.disk, write)

    def alarms_notice(self) -> frames.Alarms:
        return frames.Alarms(self.alarms, self.clock.offset_ms)

    def _tell_all(self, notice: frames.Notice) -> None:
        for peer in self.peers.by_address.values():
            peer.notify(notice)

    def set_alarms(self, reasons: list[str]) -> None:
        """While there is one, gateways hold publishers back. All else goes on."""
        if reasons != self.alarms:
            log.warning("alarms: %s", "; ".join(reasons) or "cleared")
            self.alarms = reasons
            self._tell_all(self.alarms_notice())

    def advance_clock(self, by_ms: int) -> None:
        self.clock.offset_ms += by_ms
        self.now_ms = self.clock.now_ms()
        self._tell_all(self.alarms_notice())
        while min(self.delays.work(), self._wills.work()) <= self.now_ms:
            self.forwarder.drain()
