"""Watches memory and disk space."""

import psutil

from keepwhile.actors.host.memory import alarm_bytes
from keepwhile.actors.host.settings import MIB, Settings
from keepwhile.actors.host.tuning import return_free_memory
from keepwhile.store.store import Store

_CHECK_SECONDS = 0.1
_IDLE_CHECK_SECONDS = 1.0


class Alarms:
    def __init__(self, settings: Settings) -> None:
        self._process = psutil.Process()
        self._settings = settings
        self._checked_at = 0.0

    def check(self, store: Store, now: float, idle: bool) -> None:
        if now - self._checked_at < (_IDLE_CHECK_SECONDS if idle else _CHECK_SECONDS):
            return
        self._checked_at = now
        reasons = []
        memory_max, disk_min = alarm_bytes(self._settings), self._settings.disk_free_min_bytes
        if self._over_memory_limit(store, memory_max):
            reasons.append(f"low on memory: the store uses over {memory_max // MIB} MiB")
        free_bytes = store.disk.storage.free_bytes()
        if free_bytes is not None and free_bytes < disk_min:
            reasons.append(f"low on disk space: under {disk_min // MIB} MiB free")
        store.set_alarms(reasons)

    def _over_memory_limit(self, store: Store, memory_max: int) -> bool:
        if self._process.memory_info().rss <= memory_max:
            return False
        store.upkeep.free_all_memory()
        return_free_memory()
        return True
