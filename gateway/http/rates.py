"""Rates, from the difference between two readings of a counter. Unwatched things cost nothing."""

from collections.abc import Callable, Hashable

from keepwhile.actors.model.cache import BoundedCache
from keepwhile.gateway.http.table import Json

_WINDOW_SECONDS = 2.5
_FORGET_SECONDS = 300
_WATCHED_MAX = 40_000

_Reading = tuple[float, dict[str, int]]


class Rates:
    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        # A subject has the reading to compare with, and the one that will take its place.
        self._readings: BoundedCache[Hashable, tuple[_Reading, _Reading]]
        self._readings = BoundedCache(_WATCHED_MAX)

    def watches(self, subject: Hashable) -> bool:
        readings = self._readings.get(subject)
        return readings is not None and self._now() - readings[1][0] < _FORGET_SECONDS

    def per_second(self, subject: Hashable, counters: dict[str, int]) -> dict[str, float]:
        """Returns averages since an earlier reading of the subject. The first one gives zeros."""
        now = self._now()
        reading = (now, counters)
        known = self._readings.get(subject) if self.watches(subject) else None
        older, newer = known or (reading, reading)
        if now - newer[0] >= _WINDOW_SECONDS:
            older, newer = newer, reading
        self._readings.put(subject, (older, newer))
        then, before = older
        return {
            name: round((value - before[name]) / (now - then), 1) if now > then else 0.0
            for name, value in counters.items()
        }

    def detailed(self, subject: Hashable, counters: dict[str, int], may_fall: bool = False) -> Json:
        """Returns each counter, with its rate where RabbitMQ puts it."""
        rates = self.per_second(subject, counters)
        if not may_fall:  # Such a counter falls only when its process starts again.
            rates = {name: max(rate, 0.0) for name, rate in rates.items()}
        return counters | {f"{name}_details": {"rate": rate} for name, rate in rates.items()}
