"""The recent past: why messages did not arrive, and why queues and exchanges went."""

from collections import Counter, deque

from keepwhile.actors.link.commands import History
from keepwhile.actors.model.reports import Event

_EVENTS_MAX = 20_000
_BYTES_MAX = 16 * 1024 * 1024


def _weight(event: Event) -> int:
    return event.sample.weight if event.sample else 0


class Events:
    """Every discard passes through `record`. Kept in memory only, and bounded."""

    def __init__(self) -> None:
        self._events: deque[Event] = deque()
        self._bytes = 0
        self.discards: Counter[str] = Counter()
        self.rejections: Counter[str] = Counter()

    def record(self, event: Event) -> None:
        if event.fate == "rejected":
            self.rejections[event.detail] += event.count
        elif event.count:
            self.discards[event.fate] += event.count
        self._events.append(event)
        self._bytes += _weight(event)
        while len(self._events) > _EVENTS_MAX or self._bytes > _BYTES_MAX:
            self._bytes -= _weight(self._events.popleft())

    def search(self, query: History) -> list[Event]:
        found: list[Event] = []
        for event in reversed(self._events):
            if len(found) >= query.limit:
                break
            if query.vhost not in (None, event.vhost) or query.name not in (None, event.name):
                continue
            if not query.containing or (event.sample and query.containing in event.sample.head):
                found.append(event)
        return found
