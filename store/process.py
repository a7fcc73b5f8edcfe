"""The store process."""

import logging
import os

from keepwhile.actors.cluster.map import is_clustered
from keepwhile.actors.host import runtime
from keepwhile.actors.host.clock import Clock
from keepwhile.actors.host.logs import configure_logging
from keepwhile.actors.host.settings import Settings, StartupError
from keepwhile.actors.host.tuning import freeze_heap, tune_interpreter
from keepwhile.store.forwarding.forwarder import ReadHeaders
from keepwhile.store.keeper import Keeper
from keepwhile.store.routers import PipeRouter
from keepwhile.store.server import Server
from keepwhile.store.storage import Damaged, OutcomeUnknown, WriteFailed
from keepwhile.store.store import Store

log = logging.getLogger(__name__)


def run(settings: Settings, read_headers: ReadHeaders) -> None:
    tune_interpreter()
    try:
        if is_clustered(settings):
            from keepwhile.store.cluster.process import run_in_cluster

            run_in_cluster(settings, read_headers)
        else:
            _run_alone(settings, read_headers)
    except Damaged as damage:
        raise StartupError(f"the stored data is damaged: {damage}; see `keepwhile check`") from None


def _run_alone(settings: Settings, read_headers: ReadHeaders) -> None:
    from keepwhile.store.storage.sqlite import SqliteStorage

    runtime.lock_data_dir(settings)
    slot = runtime.claim_slot(settings, "store")
    configure_logging(settings, slot.name)
    server = Server(settings)
    storage, clock = SqliteStorage.in_folder(runtime.data_path(settings)), Clock()
    try:
        keeper = Keeper(
            storage, lambda heir: Store(slot.name, settings, storage, clock, read_headers, heir)
        )
        freeze_heap()
        router = PipeRouter(runtime.store_endpoint(settings))
        slot.mark_ready()
        log.info("recovered %d topics", len(keeper.store.topics.by_id))
        server.serve(router, keeper)
        keeper.store.stop()
    except (OutcomeUnknown, WriteFailed) as failure:
        # No close, and so no checkpoint: only a recovery from the files can tell what is stored.
        log.critical("the store exits, to recover from disk: %s", failure)
        os._exit(1)
    finally:
        storage.close()
