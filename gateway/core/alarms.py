"""The alarms that stop publishers: those of each store, and this gateway's own."""

# Compiled by mypyc.

from keepwhile.actors.link.link import Link
from keepwhile.actors.link.stores import Stores
from keepwhile.gateway.core.account import Pressure
from keepwhile.gateway.core.appends import Appends


class Alarms:
    """Keeps `pressure.alarms` the union of them all."""

    def __init__(self, pressure: Pressure, appends: Appends, stores: Stores) -> None:
        self._pressure = pressure
        self._appends = appends
        self._stores = stores
        self._by_store: dict[Link, list[str]] = {}
        self._own: list[str] = []

    def set_for_store(self, link: Link, reasons: list[str]) -> None:
        self._by_store = {each: self._by_store.get(each, []) for each in self._stores.links}
        self._by_store[link] = reasons
        self._update()

    def set_own(self, reasons: list[str]) -> None:
        if reasons != self._own:
            self._own = reasons
            self._update()

    def _update(self) -> None:
        reasons = {reason for each in [self._own, *self._by_store.values()] for reason in each}
        self._pressure.alarms = sorted(reasons)
        if not reasons:
            self._appends.alarms_cleared()
        self._pressure.changed()
