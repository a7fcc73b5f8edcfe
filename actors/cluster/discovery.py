"""How gateways and schedulers find their stores: at a fixed address, or through the database."""

import asyncio
import contextlib
import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

from keepwhile.actors.cluster.map import ClusterMap, Member, cluster_keys, is_clustered
from keepwhile.actors.cluster.stores import ClusterStores, StoreTerm
from keepwhile.actors.host import runtime
from keepwhile.actors.host.settings import Settings
from keepwhile.actors.link.dialer import Dialer
from keepwhile.actors.link.link import Dial
from keepwhile.actors.link.stores import Stores

log = logging.getLogger(__name__)

T = TypeVar("T")

_URGENT_SECONDS = 0.05
_CALM_SECONDS = 1.0


def fixed_dial(settings: Settings) -> Dial | None:
    """Returns None in a cluster, where `Discovery` must run."""
    return None if is_clustered(settings) else partial(Dialer, runtime.store_endpoint(settings))


def _in_thread(work: Callable[[], T]) -> "asyncio.Future[T]":
    """Unlike an executor's, this thread does not hold up the exit while the database hangs."""
    future: Future[T] = Future()

    def run() -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(work())
                except Exception as error:
                    future.set_exception(error)

    threading.Thread(target=run, name="discovery", daemon=True).start()
    return asyncio.wrap_future(future)


def _is_news(cluster: ClusterMap, terms: list[int]) -> bool:
    """While bundles change hands, the old links stay, and commands wait on them."""
    serving = {member.term for member in cluster.members.values() if member.serving}
    return cluster.complete and serving != set(terms)


class Discovery:
    def __init__(self, settings: Settings) -> None:
        from keepwhile.actors.cluster.directory import Directory

        self._directory = Directory(settings.storage)
        self._keys = cluster_keys(settings)
        self._problem = ""

    async def follow(self, stores: Stores) -> None:
        """Runs until it is cancelled."""
        from keepwhile.actors.cluster.directory import Unreachable

        assert isinstance(stores, ClusterStores)
        loop = asyncio.get_running_loop()
        looked_at = 0.0
        while True:
            if loop.time() - looked_at > _CALM_SECONDS or not all(
                each.leased for each in stores.links
            ):
                looked_at = loop.time()
                try:
                    await self._look(stores)
                except Unreachable as error:
                    self._report(f"waiting for the database: {error}")
                except Exception as error:  # The map may have a newer format.
                    self._report(f"cannot follow the cluster's map: {error!r}")
            await asyncio.sleep(_URGENT_SECONDS)

    async def _look(self, stores: ClusterStores) -> None:
        identity, terms = stores.identity, [link.term for link in stores.links]
        cluster, _ = await _in_thread(self._directory.read)
        if not _is_news(cluster, terms):
            return
        read = partial(self._directory.read_for_good, identity.incarnation, terms)
        cluster, answers = await _in_thread(read)
        if _is_news(cluster, terms) and stores.identity == identity:
            self._problem = ""
            serving = {
                member.term: StoreTerm(name, self._dial(name, member), member.serving)
                for name, member in cluster.members.items()
                if member.serving
            }
            stores.rearrange(serving, answers)

    def _dial(self, name: str, member: Member) -> Dial:
        keys = self._keys
        if not member.public_key:
            if not os.path.exists(member.endpoint.removeprefix("ipc://")):
                self._report(f"{name} is on another host: set cluster_key_file on every host")
            return partial(Dialer, member.endpoint)
        if keys is None:
            self._report(f"{name} needs CURVE: set cluster_key_file")
            return lambda on_message: None
        if keys.public != member.public_key:
            self._report(f"{name} has another key: cluster_key_file must be the same on every host")
            return lambda on_message: None
        return partial(Dialer, member.endpoint, keys=keys)

    def _report(self, problem: str) -> None:
        if problem != self._problem:
            self._problem = problem
            log.warning("%s", problem)
