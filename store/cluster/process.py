"""A store in a cluster: one term after another, each recovered from the database."""

import contextlib
import logging
import time
from collections.abc import Sequence

from keepwhile.actors.cluster.directory import Directory, Unreachable
from keepwhile.actors.cluster.map import Member, cluster_keys, process_name
from keepwhile.actors.host import runtime
from keepwhile.actors.host.clock import Clock
from keepwhile.actors.host.logs import configure_logging
from keepwhile.actors.host.settings import Settings, StartupError
from keepwhile.actors.link.frames import Buffer
from keepwhile.actors.model.flags import FEATURE_FLAGS
from keepwhile.store.cluster.curve_router import CurveRouter, tcp_endpoint
from keepwhile.store.cluster.membership import POLL_SECONDS, Membership
from keepwhile.store.forwarding.forwarder import ReadHeaders
from keepwhile.store.history import Events
from keepwhile.store.keeper import Keeper
from keepwhile.store.peers import Address
from keepwhile.store.routers import Incoming, PipeRouter, Router
from keepwhile.store.server import Server
from keepwhile.store.storage import Damaged, OutcomeUnknown, WriteFailed
from keepwhile.store.storage.postgres import PostgresStorage
from keepwhile.store.storage.postgres_schema import prepare
from keepwhile.store.store import Inheritance, Store

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.25


class _LeasedRouter:
    """Lets nothing out past the lease. The database fences writes, but a turn may make none."""

    def __init__(self, router: Router, membership: Membership) -> None:
        self._router = router
        self._membership = membership

    def wait(self, timeout_ms: int, also: int | None) -> None:
        self._router.wait(timeout_ms, also)

    def receive(self) -> Incoming:
        return self._router.receive()

    def send(self, address: Address, parts: Sequence[Buffer]) -> bool:
        self._membership.check_lease()
        return self._router.send(address, parts)


def run_in_cluster(settings: Settings, read_headers: ReadHeaders) -> None:
    slot = runtime.claim_slot(settings, "store")
    name = process_name(settings, slot)
    configure_logging(settings, slot.name)
    router, member = _listen(settings, slot)
    membership = Membership(Directory(settings.storage), name, member)
    server, clock, events = Server(settings), Clock(), Events()
    guarantee = problem = ""
    ready = False

    def must_end(store: Store, now: float) -> bool:
        nonlocal ready
        if not ready and membership.has_its_share:
            ready = True
            slot.mark_ready()
        return membership.watch(store, now)

    def serve_one_term() -> None:
        share = membership.start_term()
        with contextlib.closing(PostgresStorage(settings.storage, share.term)) as storage:

            def build(heir: Inheritance | None) -> Store:
                heir = heir or Inheritance(0, events, {})
                store = Store(name, settings, storage, clock, read_headers, heir, share)
                store.membership = membership
                return store

            try:
                with membership.recovering():
                    keeper = Keeper(storage, build)
            except (StartupError, Damaged):
                membership.leave()
                raise
            tree = ", and the tree" if share.has_tree else ""
            log.info(
                "term %d: serving %d topics%s", share.term, len(keeper.store.topics.by_id), tree
            )
            server.serve(_LeasedRouter(router, membership), keeper, must_end, POLL_SECONDS)
            keeper.store.stop(hand_over=not (server.stopping and membership.alone))

    while not server.stopping:
        try:
            if not guarantee:
                guarantee = prepare(settings.storage)
                log.info("%s", guarantee)
            serve_one_term()
            problem = ""
        except (Unreachable, OutcomeUnknown, WriteFailed) as error:
            # Nothing of the last turn has left. Gateways read from the database what is stored.
            if problem != str(error):
                problem = str(error)
                log.error("not serving, and trying to join: %s", problem)
            time.sleep(_RETRY_SECONDS)
    if membership.share.term:
        with contextlib.suppress(Unreachable):
            membership.leave()


def _listen(settings: Settings, slot: runtime.Slot) -> tuple[Router, Member]:
    """Without CURVE, only this machine can reach the store."""
    keys, flags = cluster_keys(settings), list(FEATURE_FLAGS)
    if keys is None:
        endpoint = runtime.store_endpoint(settings, slot.name)
        return PipeRouter(endpoint), Member(endpoint, "", flags)
    advertised = settings.advertised_host or settings.host
    if advertised in ("0.0.0.0", "::", ""):
        raise StartupError("other hosts need an address for this store: set advertised_host")
    port = settings.store_port and settings.store_port + slot.index
    router = CurveRouter(settings.host, port, keys)
    return router, Member(tcp_endpoint(advertised, router.port), keys.public, flags)
