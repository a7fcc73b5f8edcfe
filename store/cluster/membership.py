"""One store's part in the cluster: its lease, and taking and giving up bundles."""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Iterator

from keepwhile.actors.cluster.directory import ABSENT_LEASE_SECONDS, Directory, Unreachable
from keepwhile.actors.cluster.map import ClusterMap, Member, Share, bundle_of
from keepwhile.actors.model.vocabulary import Code, Refused
from keepwhile.store.storage import OutcomeUnknown

log = logging.getLogger(__name__)

POLL_SECONDS = 0.1
_RENEW_SECONDS = ABSENT_LEASE_SECONDS / 3
# A store that lost the database for this long gives the others as long to find it again too.
_OUTAGE_SECONDS = 1.5


class Membership:
    def __init__(self, directory: Directory, name: str, member: Member) -> None:
        self._directory = directory
        self._name = name
        self._member = member
        self._cluster = ClusterMap()
        self.share = Share()
        self._renewed_at = self._poll_at = self._judge_at = 0.0
        self._read_at = math.inf

    def start_term(self) -> Share:
        """Joins, or ends the present term, and serves whatever is due to this store now."""
        self._renewed_at = time.monotonic()
        with self._directory.changing() as (cluster, expired):
            new = self._name not in cluster.members
            cluster.members[self._name] = self._member
            if self._remove(cluster, self._dead(expired)) or new:
                cluster.rebalance()
            share = cluster.start_term(self._name)
        self._cluster, self.share = cluster, share
        return share

    def leave(self) -> None:
        with self._directory.changing() as (cluster, _):
            member = cluster.members.get(self._name)
            if member is not None and member.term == self.share.term:
                del cluster.members[self._name]
                cluster.rebalance()

    def _dead(self, expired: list[str]) -> list[str]:
        """Call it after each read of the leases."""
        now = time.monotonic()
        if now - self._read_at > _OUTAGE_SECONDS:
            self._judge_at = now + _OUTAGE_SECONDS
        self._read_at = now
        return [name for name in expired if name != self._name] if now >= self._judge_at else []

    @staticmethod
    def _remove(cluster: ClusterMap, dead: list[str]) -> bool:
        for name in dead:
            log.warning("the lease of %s has run out, so others take over", name)
            del cluster.members[name]
        return bool(dead)

    def _renew(self) -> None:
        started = time.monotonic()
        if not self._directory.renew(self.share.term):
            raise OutcomeUnknown("another store has taken over")
        self._renewed_at = started

    def check_lease(self) -> None:
        """Before anything leaves: a store that stood still may have been replaced meanwhile."""
        if time.monotonic() - self._renewed_at > ABSENT_LEASE_SECONDS - _RENEW_SECONDS / 2:
            self._renew()

    def keep_alive(self) -> None:
        """During a statement that makes progress, since a commit may outlast the lease."""
        if time.monotonic() - self._renewed_at >= _RENEW_SECONDS:
            with contextlib.suppress(Unreachable, OutcomeUnknown):  # `watch` finds out too.
                self._renew()

    @contextlib.contextmanager
    def recovering(self) -> Iterator[None]:
        """Keeps the lease meanwhile, or stores with a large tree would oust each other for ever."""
        done = threading.Event()

        def renew() -> None:
            with contextlib.suppress(Unreachable, OutcomeUnknown):  # `watch` finds out too.
                while not done.wait(_RENEW_SECONDS):
                    self._renew()

        thread = threading.Thread(target=renew, name="lease", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    @property
    def alone(self) -> bool:
        return len(self._cluster.members) == 1

    @property
    def has_its_share(self) -> bool:
        """Whether no bundle is on its way to this store."""
        assigned = enumerate(self._cluster.assigned)
        return all(bundle in self.share.bundles for bundle, name in assigned if name == self._name)

    def flags_of_stores(self) -> dict[str, list[str]]:
        return {name: member.flags for name, member in self._cluster.members.items()}

    def watch(self, now: float) -> bool:
        """Between turns, it renews the lease. Returns whether it has read the map too."""
        if now - self._renewed_at >= _RENEW_SECONDS:
            self._renew()
        if now < self._poll_at:
            return False
        self._poll_at = now + POLL_SECONDS
        self._cluster, expired = self._directory.read()
        if self._dead(expired):
            with self._directory.changing() as (self._cluster, expired):
                if self._remove(self._cluster, self._dead(expired)):
                    self._cluster.rebalance()
        self._check_term(self._cluster)
        return True

    def bundles_due(self) -> frozenset[int]:
        """What the map, as last read, wants this store to serve."""
        return frozenset(self._cluster.due_to(self._name))

    def _check_term(self, cluster: ClusterMap) -> None:
        member = cluster.members.get(self._name)
        if member is None or member.term != self.share.term:
            raise OutcomeUnknown("another store has taken over")

    def transfer(self, topic_id: int, to: str) -> str:
        """Without a name, the bundle goes to the store that has the fewest."""
        try:
            return self._transfer(topic_id, to)
        except Unreachable as error:
            raise OutcomeUnknown(str(error)) from error

    def _transfer(self, topic_id: int, to: str) -> str:
        with self._directory.changing() as (cluster, _):
            self._check_term(cluster)
            others = [name for name in cluster.members if name != self._name]
            # The part of a name before its `@` will do, if only one store has it.
            choices = [name for name in cluster.members if to in (name, name.partition("@")[0])]
            choices = choices if to else sorted(others, key=cluster.assigned.count)[:1]
            if len(choices) == 1:
                cluster.assigned[bundle_of(topic_id)] = choices[0]
        if len(choices) != 1:
            problem = f"'{to}' does not name one store" if to else "there is no other store"
            text = f"{problem}; the stores are {', '.join(cluster.members)}"
            raise Refused(Code.INVALID if to else Code.PRECONDITION_FAILED, text)
        self._cluster = cluster
        return choices[0]
