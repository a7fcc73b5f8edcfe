"""The gateways and schedulers of a store: their links, leases and answers."""

# Compiled by mypyc.

import logging
from collections import deque
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

from msgspec import Raw

from keepwhile.actors.link import frames
from keepwhile.actors.link.codec import Codec
from keepwhile.actors.link.frames import (
    NOTHING,
    Delta,
    Failure,
    Hello,
    Notice,
    Notices,
    Reply,
    Reset,
)
from keepwhile.actors.model import records
from keepwhile.actors.model.messages import pack
from keepwhile.actors.model.records import Removal
from keepwhile.actors.model.vocabulary import Outcome, Refused
from keepwhile.store.topics.consumer import Consumer, Pool

if TYPE_CHECKING:
    from keepwhile.store.store import Store

log = logging.getLogger(__name__)

Address = Hashable  # One connection, as the transport names it.
Outgoing = list[tuple[Address, list[frames.Buffer]]]

_PROBE_SECONDS = 2 * frames.PING_SECONDS
_LEASE_MARGIN_SECONDS = 0.1
# How long a new gateway waits to see whether an old one is still alive after a recovery.
_BOOT_DECISION_SECONDS = 1.0
# In a cluster, gateways may be finding their way to a new database as well as to a new store.
_CLUSTER_RETURN_SECONDS = 10.0


def answer_to(sequence: int, result: Any) -> Reply | Failure:
    if isinstance(result, Refused):
        return Failure(sequence, result.code, result.text, result.state)
    return Reply(sequence, NOTHING if result is None else Raw(pack(result)))


class Peer:
    def __init__(self, role: str, name: str, incarnation: str, node: int, now: float) -> None:
        self.role = role
        self.name = name
        self.incarnation = incarnation
        self.seed = incarnation.encode()
        self.node = node  # Only a gateway has one.
        self.flags: list[str] = []
        self.dialled_at = 0.0
        self.address: Address | None = None
        self.sent = self.received = 0
        self.heard_at = self.lost_at = self.ponged_at = now
        self.pong = 0.0
        self.pong_due = False
        self.revision = 0
        self.outbox: list[Notice] = []
        self.synced = True  # Whether it has reported its consumers to this store.
        self.resyncing = False
        self.refused_in_frame = False  # Whether a publish of the frame being applied was.
        self.sequence = 0  # Of the command being run.
        self.applied = self.saved = self.durable = 0
        # The answers to changes that it may send again, unless they were a plain success.
        self.answers: dict[int, Reply | Failure] = {}
        self.waiting: set[int] = set()  # Topics that take nothing from it until a `Resume`.
        self.consumers: dict[int, Consumer] = {}
        self.by_connection: dict[int, dict[int, Consumer]] = {}
        self.pools: dict[int, Pool] = {}

    def notify(self, notice: Notice) -> None:
        if self.address is not None:
            self.outbox.append(notice)

    def answer_later(self) -> Callable[[Any], None]:
        sequence = self.sequence
        return lambda result: self.notify(answer_to(sequence, result))

    def add(self, consumer: Consumer) -> None:
        reader = consumer.reader
        self.consumers[reader.number] = consumer
        self.by_connection.setdefault(reader.connection, {})[reader.number] = consumer
        consumer.topic.consumers[consumer] = None

    def forget(self, consumer: Consumer) -> None:
        reader, pool = consumer.reader, consumer.pool
        del self.consumers[reader.number], consumer.topic.consumers[consumer]
        siblings = self.by_connection[reader.connection]
        del siblings[reader.number]
        if not siblings:
            del self.by_connection[reader.connection]
        consumer.leave_pool()
        for member in pool.members if pool is not None else ():
            member.wake_later()

    def release(self, consumers: list[Consumer], outcome: Outcome = Outcome.REQUEUE) -> None:
        """Ends consumers. All stop first, so that none is sent what another gives back."""
        for consumer in consumers:
            consumer.stop()
        for consumer in consumers:
            consumer.topic.store.topics.guarded(consumer.topic, consumer.give_back, outcome)
            self.forget(consumer)


class Peers:
    def __init__(self, store: "Store") -> None:
        self._store = store
        self._recovered_at = store.clock.monotonic()
        self.by_incarnation: dict[str, Peer] = {}
        self.by_address: dict[Address, Peer] = {}
        self._taken_over: deque[tuple[int, Peer, int]] = deque()
        self._leaving: list[Peer] = []
        self._resets: list[tuple[Address, Reset]] = []
        self._hellos_waiting: dict[Address, Hello] = {}
        self._barrier: deque[tuple[int, Peer, Reply | Failure]] = deque()
        self._routing_revision = store.metadata.revision
        for node, gateway in store.metadata.tree.all(records.Gateway):
            peer = self.add_gateway(node, gateway)
            peer.applied, peer.answers = frames.read_answers(
                store.disk.storage.answers(peer.incarnation)
            )
            peer.saved = peer.durable = peer.applied
            peer.synced = False
        # Whether the whole broker restarted is known once one of these is back, or none is left.
        self._boot_in_doubt = store.share.has_tree
        self._return_seconds = _CLUSTER_RETURN_SECONDS if store.share.term else 0.0
        self.resyncing = bool(self.by_incarnation)

    def add_gateway(self, node: int, gateway: records.Gateway) -> Peer:
        now = self._store.clock.monotonic()
        peer = self.by_incarnation[gateway.incarnation] = Peer(
            "gateway", gateway.name, gateway.incarnation, node, now
        )
        return peer

    def recovered(self) -> None:
        self._recovered_at = now = self._store.clock.monotonic()
        for peer in self.by_incarnation.values():
            peer.heard_at = peer.lost_at = now
        self._decide_boot(now)

    def gateways(self) -> list[Peer]:
        return [peer for peer in self.by_incarnation.values() if peer.node]

    # Links.

    def reset(self, address: Address, reason: str, final: bool = False) -> None:
        self.link_lost(address)
        self._resets.append((address, Reset(reason, final)))

    def link_lost(self, address: Address) -> None:
        self._hellos_waiting.pop(address, None)
        if peer := self.by_address.pop(address, None):
            peer.address, peer.outbox = None, []
            # Until it has reported what it holds, a delivery would be missing from that report.
            for consumer in peer.consumers.values():
                consumer.byte_credit = 0
            peer.lost_at = self._store.clock.monotonic()

    def hello(self, address: Address, hello: Hello) -> None:
        store = self._store
        # In a cluster, a peer whose map is out of date says hello until it has read the new one.
        if address in self.by_address or hello.term != store.share.term:
            return
        # After a stall, hellos of connections that it has given up must not oust its present one.
        known = self.by_incarnation.get(hello.incarnation)
        if known is not None and hello.dialled_at < known.dialled_at:
            return
        if store.settings.test_clock and hello.clock_offset_ms > store.clock.offset_ms:
            store.advance_clock(hello.clock_offset_ms - store.clock.offset_ms)
        store.metadata.catch_up()
        if hello.role == "gateway" and not store.share.has_tree:
            # Only the tree's owner admits and evicts gateways.
            if peer := self.by_incarnation.get(hello.incarnation):
                self._welcome(address, hello, peer)
            return
        if problem := self._objection(hello):
            self.reset(address, problem, final=True)
            return
        peer = self.by_incarnation.get(hello.incarnation)
        if peer is None:
            for older in list(self.by_incarnation.values()):
                if older.name == hello.name:
                    self._evict(older, "a replacement started")
        if hello.role == "gateway" and self._boot_in_doubt:
            if peer is None:
                self._hellos_waiting[address] = hello
                return
            self._boot_in_doubt = False
        self._welcome(address, hello, peer or self._new_peer(hello))

    def _objection(self, hello: Hello) -> str | None:
        if hello.version != frames.LINK_VERSION:
            return f"it speaks link version {hello.version}, and the store {frames.LINK_VERSION}"
        for flag in self._store.metadata.flags.begun():
            if flag not in hello.flags:
                return f"it lacks the enabled feature flag '{flag}'"
        if (
            hello.role == "gateway"
            and hello.returning
            and hello.incarnation not in self.by_incarnation
        ):
            return "it was away for too long"
        return None

    def _new_peer(self, hello: Hello) -> Peer:
        if hello.role == "gateway":
            self._store.metadata.write(records.Gateway(hello.incarnation, hello.name))
        else:
            now = self._store.clock.monotonic()
            self.by_incarnation[hello.incarnation] = Peer(
                hello.role, hello.name, hello.incarnation, 0, now
            )
        return self.by_incarnation[hello.incarnation]

    def _welcome(self, address: Address, hello: Hello, peer: Peer) -> None:
        metadata = self._store.metadata
        if peer.address is not None:
            self.link_lost(peer.address)
        self.by_address[address] = peer
        peer.address, peer.flags, peer.dialled_at = address, hello.flags, hello.dialled_at
        peer.sent = peer.received = 0
        peer.heard_at, peer.pong = self._store.clock.monotonic(), 0.0
        # It gets no lease before it has applied this frame.
        peer.revision = metadata.revision
        current = hello.returning and hello.revision == metadata.revision
        if peer.node and self._store.share.has_tree and not current:
            nodes = [node for node in metadata.tree.by_id.values() if node.record.replicated]
            peer.notify(Delta(metadata.revision, [], nodes, whole=True))
        peer.notify(self._store.alarms_notice())

    def _evict(self, peer: Peer, why: str) -> None:
        if peer.node and not self._store.share.has_tree:
            if peer.address is not None:
                self.reset(peer.address, why)
            peer.release(list(peer.consumers.values()))
        elif peer.node:
            log.warning("evicting %s: %s", peer.name, why)
            self._store.metadata.delete(peer.node, why)
        else:
            self.remove(peer.incarnation)

    def remove(self, incarnation: str) -> None:
        """Its link ends after this turn's frame."""
        peer = self.by_incarnation.pop(incarnation)
        peer.release(list(peer.consumers.values()))
        if peer.node:
            self._store.disk.put_answers(incarnation, None)
        if peer.address is not None:
            self._leaving.append(peer)
        self.update_resyncing()

    def update_resyncing(self) -> None:
        self.resyncing = any(peer.resyncing or not peer.synced for peer in self.gateways())
        if not self.resyncing:
            self._store.topics.release_held_back()

    def _decide_boot(self, now: float) -> None:
        if self._boot_in_doubt:
            patience = max(_BOOT_DECISION_SECONDS, self._return_seconds / 2)
            waited = self._hellos_waiting and now >= self._recovered_at + patience
            for peer in self.gateways() if waited else ():
                self._evict(peer, "the broker restarted")
            if not self.gateways():
                self._boot_in_doubt = False
                self._store.start_boot()
        if self._hellos_waiting and not self._boot_in_doubt:
            waiting, self._hellos_waiting = self._hellos_waiting, {}
            for address, hello in waiting.items():
                self.hello(address, hello)

    def work(self, now: float) -> None:
        settings = self._store.settings
        for peer in list(self.by_incarnation.values()):
            # Evicted with a lease, it would route on while no bind waited for it any more.
            lapsed = now - peer.heard_at > frames.LEASE_SECONDS + _LEASE_MARGIN_SECONDS
            if peer.address is None:
                if lapsed and now - peer.lost_at > settings.gateway_grace_seconds:
                    self._give_up_on(peer, now)
            elif lapsed and now - peer.heard_at > settings.gateway_silence_seconds:
                self._evict(peer, f"it was silent for {settings.gateway_silence_seconds:g} s")
            elif now - peer.ponged_at > _PROBE_SECONDS:
                # Sending is how the transport tells that a connection has closed.
                peer.pong_due = True
        self._decide_boot(now)

    def _give_up_on(self, peer: Peer, now: float) -> None:
        if now > self._recovered_at + self._return_seconds:
            self._evict(peer, "its link to the store was lost")
        if not peer.synced:
            peer.synced = True
            self.update_resyncing()

    # The tree's replicas.

    def announce(self, delta: Delta, removals: list[Removal]) -> None:
        awaited = any(node.record.routing for node in delta.put) or any(
            each.taken_over or (each.node.record.replicated and each.node.record.routing)
            for each in removals
        )
        if awaited:
            self._routing_revision = delta.revision
        gateways = self.gateways()
        delta.awaited = awaited and len(gateways) > 1
        for peer in gateways:
            peer.notify(delta)

    def end_connection(self, peer: Peer, number: int, taken_over: bool) -> None:
        consumers = list(peer.by_connection.get(number, {}).values())
        if not taken_over:
            peer.release(consumers)
            return
        # Its gateway does not know yet, and may have its last acknowledgements on the way.
        for consumer in consumers:
            consumer.stop()
        self._taken_over.append((self._routing_revision, peer, number))

    def answer_once_replicated(self, peer: Peer, answer: Reply | Failure) -> None:
        """Once a bind is answered, a publish through any gateway must see it."""
        self._barrier.append((self._routing_revision, peer, answer))

    def pass_barrier(self, now: float) -> None:
        if not self._barrier and not self._taken_over:
            return
        leased_since = now - frames.LEASE_SECONDS - _LEASE_MARGIN_SECONDS
        leased = [peer for peer in self.gateways() if peer.heard_at > leased_since]
        while self._taken_over:
            revision, holder, number = self._taken_over[0]
            if holder.revision < revision and holder in leased:
                break
            self._taken_over.popleft()
            holder.release(list(holder.by_connection.get(number, {}).values()))
        while self._barrier:
            revision, asker, answer = self._barrier[0]
            # The asker itself gets the change before the answer.
            if any(peer.revision < revision for peer in leased if peer is not asker):
                return
            self._barrier.popleft()
            asker.notify(answer)

    # The end of a turn.

    def save(self) -> None:
        """Outcomes commit with their effects, so that a repeated command gets its first answer."""
        for peer in self.by_incarnation.values():
            if peer.node and peer.saved != peer.applied:
                peer.saved = peer.applied
                answers = frames.write_answers(peer.applied, peer.answers)
                self._store.disk.put_answers(peer.incarnation, answers)

    def frames(self, codec: Codec, now: float, all_durable: bool) -> Outgoing:
        outgoing: Outgoing = []
        for address, peer in self.by_address.items():
            if all_durable:
                peer.durable = peer.applied
            if peer.outbox or peer.pong_due:
                peer.sent += 1
                notices = Notices(peer.sent, peer.pong, peer.durable, peer.outbox)
                outgoing.append((address, codec.encode(notices)))
                peer.outbox, peer.pong_due, peer.ponged_at = [], False, now
        while self._leaving:
            leaver = self._leaving.pop()
            if leaver.address is not None:
                self.reset(
                    leaver.address,
                    "it was evicted",
                    final=bool(leaver.node) and self._store.share.has_tree,
                )
        if self._resets:
            outgoing += [(address, codec.encode(reset)) for address, reset in self._resets]
            self._resets = []
        return outgoing
