"""Events in bounded memory, where whoever takes the most room is the first to lose some."""

from collections import deque
from collections.abc import Iterator
from operator import attrgetter

from keepwhile.actors.model.reports import Event, Ledger

# Where an event is filed. The first part is its vhost, and each further one narrows its source.
Place = tuple[str | int, ...]

_PAGE_EVENTS_MAX = 32
_PAGE_BYTES_MAX = 64 * 1024


class Page:
    """Consecutive events of one place. It is the unit that is stored, and forgotten."""

    def __init__(self, place: Place) -> None:
        self.place = place
        self.events: list[Event] = []
        self.weight = 0

    @property
    def number(self) -> int:
        return self.events[0].serial


class _Shelf:
    """It has either pages or shelves, and exists only while it has any."""

    def __init__(self) -> None:
        self.shelves: dict[str | int, _Shelf] = {}
        self.pages: deque[Page] = deque()
        self.weight = 0

    def all_pages(self) -> Iterator[Page]:
        yield from self.pages
        for shelf in self.shelves.values():
            yield from shelf.all_pages()


class Book:
    """`ledgers` count, by vhost and trace, all that was added and all that was forgotten."""

    def __init__(self) -> None:
        self._top = _Shelf()
        self.ledgers: dict[tuple[str, str], Ledger] = {}

    def add(self, place: Place, event: Event) -> Page:
        ledger = self.ledgers.get((event.vhost, event.trace))
        if ledger is None:
            ledger = Ledger(event.vhost, event.trace, event.time_ms)
            self.ledgers[event.vhost, event.trace] = ledger
        ledger.recorded, ledger.recorded_until_ms = ledger.recorded + 1, event.time_ms
        if event.count:
            ledger.totals[event.fate] = ledger.totals.get(event.fate, 0) + event.count
            ledger.unnamed += event.unnamed
        return self.file(place, event)

    def file(self, place: Place, event: Event, on_new_page: bool | None = None) -> Page:
        """Adds an event without counting it. By default it starts a page if the last is full."""
        shelf, weight = self._top, event.weight
        shelf.weight += weight
        for part in place:
            if part not in shelf.shelves:
                shelf.shelves[part] = _Shelf()
            shelf = shelf.shelves[part]
            shelf.weight += weight
        pages = shelf.pages
        if not pages or (_is_full(pages[-1]) if on_new_page is None else on_new_page):
            pages.append(Page(place))
        pages[-1].events.append(event)
        pages[-1].weight += weight
        return pages[-1]

    def count_missing(self) -> None:
        """After a load. The events that a crash or damage has cost count as forgotten."""
        for (vhost, _), ledger in self.ledgers.items():
            missing = ledger.recorded - sum(len(page.events) for page in self.pages((vhost,)))
            if missing > ledger.forgotten:
                ledger.forgotten, ledger.forgotten_until_ms = missing, ledger.recorded_until_ms

    def _shelf(self, place: Place) -> _Shelf:
        shelf = self._top
        for part in place:
            if part not in shelf.shelves:
                return _Shelf()
            shelf = shelf.shelves[part]
        return shelf

    def weight(self, place: Place) -> int:
        return self._shelf(place).weight

    def pages(self, within: Place = ()) -> Iterator[Page]:
        """Those of one place come oldest first."""
        return self._shelf(within).all_pages()

    def shrink(self, bytes_max: int, within: Place = ()) -> list[Page]:
        """Forgets the oldest pages of the heaviest sources, and returns them."""
        top, forgotten = self._shelf(within), []
        while top.weight > bytes_max:
            shelf = top
            while shelf.shelves:
                shelf = max(shelf.shelves.values(), key=attrgetter("weight"))
            forgotten.append(shelf.pages[0])
            self.forget(shelf.pages[0])
        return forgotten

    def forget(self, page: Page) -> None:
        self._shelf(page.place).pages.remove(page)
        shelf = self._top
        shelf.weight -= page.weight
        for part in page.place:
            above, shelf = shelf, shelf.shelves[part]
            shelf.weight -= page.weight
            if not shelf.weight:
                del above.shelves[part]
        newest = page.events[-1]
        if ledger := self.ledgers.get((newest.vhost, newest.trace)):
            ledger.forgotten += len(page.events)
            ledger.forgotten_until_ms = max(ledger.forgotten_until_ms, newest.time_ms)


def _is_full(page: Page) -> bool:
    return len(page.events) >= _PAGE_EVENTS_MAX or page.weight >= _PAGE_BYTES_MAX
