"""The figures behind `$SYS`: each gateway counts its own clients, and a reading adds them up."""

import asyncio
import math
from collections import Counter
from collections.abc import Iterable

from keepwhile import __version__
from keepwhile.actors.link.commands import Call, Status
from keepwhile.actors.model.cache import BoundedCache
from keepwhile.actors.model.records import Topic
from keepwhile.actors.model.vocabulary import MQTT_SESSION_PREFIX
from keepwhile.gateway.core.session import Session

COUNT_METHOD = "mqtt_counts"

# These only grow, and each has load averages under the name beside it.
_LOADS = {
    "publish/messages/received": "publish/received",
    "publish/messages/sent": "publish/sent",
    "bytes/received": "bytes/received",
    "bytes/sent": "bytes/sent",
    "connections": "connections",
}
_LOAD_MINUTES = (1, 5, 15)
_VHOSTS_MAX = 10_000

Values = dict[str, str]  # By the name under `$SYS/broker/`.


def traffic_of(session: Session, bytes_received: int, bytes_sent: int) -> dict[str, int]:
    counts = (session.published, session.delivered, bytes_received, bytes_sent, 1)
    return dict(zip(_LOADS, counts, strict=True))


class Tally:
    """The traffic of one vhost's connections that have ended on this gateway."""

    def __init__(self) -> None:
        self.ended: Counter[str] = Counter()
        self._reading: asyncio.Future[Values] | None = None
        self._read_ms = 0
        self._totals: tuple[int, Counter[str]] | None = None
        self._loads: dict[str, float] = {}

    def reading(self, session: Session) -> "asyncio.Future[Values]":
        """All of a gateway's subscribers share one for half an interval."""
        age_ms = session.now_ms() - self._read_ms
        if self._reading is None or age_ms >= session.settings.mqtt_sys_interval_seconds * 500:
            self._reading, self._read_ms = session.spawn(self._read(session)), session.now_ms()
        return asyncio.shield(self._reading)

    async def _read(self, session: Session) -> Values:
        status = session.ask(Status())
        totals: Counter[str] = Counter()
        for counts in (await session.ask(Call("gateway", COUNT_METHOD, session.vhost))).values():
            totals.update(counts or {})
        store = await status
        lasting, subscriptions = _count_sessions(session)
        connected, absent = totals["connected"], max(lasting - totals["lasting"], 0)
        values = {
            "version": f"keepwhile version {__version__}",
            "uptime": f"{(store.now_ms - store.started_ms) // 1000} seconds",
            "clients/total": connected + absent,
            "clients/connected": connected,
            "clients/active": connected,
            "clients/disconnected": absent,
            "clients/inactive": absent,
            "subscriptions/count": subscriptions,
            "messages/received": totals["publish/messages/received"],
            "messages/sent": totals["publish/messages/sent"],
            **{name: totals[name] for name in _LOADS if name != "connections"},
            **{name: f"{load:.2f}" for name, load in self._average(store.now_ms, totals).items()},
        }
        return {name: str(value) for name, value in values.items()}

    def _average(self, now_ms: int, totals: Counter[str]) -> dict[str, float]:
        """A load is a moving average of the count per minute."""
        then_ms, earlier = self._totals or (now_ms, totals)
        self._totals = now_ms, totals
        passed_minutes = max(now_ms - then_ms, 1) / 60_000
        for name, load_name in _LOADS.items():
            rate = max(totals[name] - earlier[name], 0) / passed_minutes
            for minutes in _LOAD_MINUTES:
                key, kept = f"load/{load_name}/{minutes}min", math.exp(-passed_minutes / minutes)
                self._loads[key] = rate + kept * (self._loads.get(key, 0) - rate)
        return self._loads


_tallies: BoundedCache[int, Tally] = BoundedCache(_VHOSTS_MAX)


def tally_of(vhost_id: int) -> Tally:
    return _tallies.get(vhost_id) or _tallies.put(vhost_id, Tally())


def add_up(vhost_id: int, connected: Iterable[dict[str, int]]) -> dict[str, int]:
    totals = tally_of(vhost_id).ended.copy()
    for counts in connected:
        totals.update(counts)
    return dict(totals)


def _count_sessions(session: Session) -> tuple[int, int]:
    """Returns how many outlast their connection, and the subscriptions of all."""
    replica, lasting, subscriptions = session.replica, 0, 0
    for queue_id, queue in replica.all(Topic):
        if queue.vhost == session.vhost and queue.name.startswith(MQTT_SESSION_PREFIX):
            lasting += queue.owner is None
            subscriptions += len(replica.router.bindings_to(queue_id))
            subscriptions += len(replica.memberships_of(queue_id))
    return lasting, subscriptions
