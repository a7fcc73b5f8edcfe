"""The history of failures on disk, so that it outlives the store."""

import logging
from collections.abc import Iterable

import msgspec

from keepwhile.actors.model.reports import Event, Ledger
from keepwhile.store.disk import STORE_OWNER, Disk, Key
from keepwhile.store.history.book import Book, Page, Place
from keepwhile.store.storage import Damaged

log = logging.getLogger(__name__)

# However many failures there are, they cost one write of this size in this time.
_SAVE_SECONDS = 1.0
_SAVE_BYTES_MAX = 1024 * 1024
_SECONDS_AFTER_A_FAILED_WRITE = 30.0
_CELLS_MAX = 1_000_000
_PAGE, _LEDGER = b"p", b"l"


class Archive:
    """It knows which of a book's pages and ledgers differ from their cells."""

    def __init__(self, book: Book) -> None:
        self._book = book
        self._prefix = b""
        self._stored: set[int] = set()  # The numbers of the pages that may have a cell.
        self._pages: dict[Page, None] = {}  # Those to write.
        self._gone: list[int] = []
        self._vhosts: set[str] = set()
        # What the open transaction has of those three, which a failed write makes due again.
        self._uncommitted: tuple[list[Page], list[int], set[str]] | None = None
        self._due_at = 0.0
        self._wary_until = 0.0
        self._closed = False

    def open(self, disk: Disk, store: str, now: float, kept_from_ms: int) -> int:
        """Call it at each recovery. Returns the highest serial that it has read."""
        if not self._prefix:
            self._prefix = Key.HISTORY + store.encode() + b"\0"
            return self._load(disk, kept_from_ms)
        # The history must not be what makes a sick disk fail again and again.
        self._wary_until = 0.0 if self._closed else now + _SECONDS_AFTER_A_FAILED_WRITE
        self._closed = False
        if self._uncommitted is not None:
            pages, gone, vhosts = self._uncommitted
            self._pages |= dict.fromkeys(page for page in pages if page.number in self._stored)
            self._gone += gone
            self._vhosts |= vhosts
            self._uncommitted = None
        return 0

    def _load(self, disk: Disk, kept_from_ms: int) -> int:
        serial = 0
        by_store: dict[bytes, list[bytes]] = {}
        try:
            for key in disk.keys(STORE_OWNER, Key.HISTORY, _CELLS_MAX):
                by_store.setdefault(key.partition(b"\0")[0] + b"\0", []).append(key)
            for key in by_store.pop(self._prefix, ()):
                serial = max(serial, self._load_cell(disk, key))
            for prefix, keys in by_store.items():
                _delete_if_old(disk, prefix, keys, kept_from_ms)
        except Damaged as damage:
            log.error("the history of failures is unreadable: %s; see `keepwhile check`", damage)
        self._book.count_missing()
        return serial

    def _load_cell(self, disk: Disk, key: bytes) -> int:
        try:
            if key.startswith(self._prefix + _LEDGER):
                ledger = disk.get(STORE_OWNER, key, Ledger)
                self._book.ledgers[ledger.vhost, ""] = ledger
                return 0
            place, events = disk.get(STORE_OWNER, key, tuple[Place, list[Event]])
        except (Damaged, msgspec.DecodeError) as damage:
            log.error("a part of the history is unreadable: %s; see `keepwhile check`", damage)
            return 0
        for event in events:
            self._book.file(place, event, on_new_page=event is events[0])
        self._stored.add(events[0].serial)
        return int(events[-1].serial)

    def changed(self, page: Page) -> None:
        self._pages[page] = None
        self._vhosts.add(page.events[0].vhost)

    def forgotten(self, pages: Iterable[Page]) -> None:
        for page in pages:
            self._pages.pop(page, None)
            self._vhosts.add(page.events[0].vhost)
            if page.number in self._stored:
                self._stored.remove(page.number)
                self._gone.append(page.number)

    def hurry(self) -> None:
        self._due_at = 0.0

    def close(self) -> None:
        """The store stops, or ends its term, so the next save is due now and writes all."""
        self._due_at, self._wary_until, self._closed = 0.0, 0.0, True

    def is_due(self, now: float) -> bool:
        return bool(self._pages or self._vhosts) and now >= max(self._due_at, self._wary_until)

    def save(self, disk: Disk, now: float) -> None:
        """Quiet sources go first, so that a flood delays only its own pages."""
        written, size, weight = [], 0, self._book.weight
        for page in sorted(self._pages, key=lambda each: (weight(each.place), -each.number)):
            if size > _SAVE_BYTES_MAX and not self._closed:
                break
            disk.put(STORE_OWNER, self._page_key(page.number), (page.place, page.events))
            self._stored.add(page.number)
            del self._pages[page]
            written.append(page)
            size += page.weight
        for number in self._gone:
            disk.delete(STORE_OWNER, self._page_key(number))
        for vhost in self._vhosts:
            key = self._prefix + _LEDGER + vhost.encode()
            if ledger := self._book.ledgers.get((vhost, "")):
                disk.put(STORE_OWNER, key, ledger)
            else:
                disk.delete(STORE_OWNER, key)
        self._uncommitted = (written, self._gone, self._vhosts)
        self._gone, self._vhosts, self._due_at = [], set(), now + _SAVE_SECONDS

    def committed(self) -> None:
        self._uncommitted, self._wary_until = None, 0.0

    def _page_key(self, number: int) -> bytes:
        return self._prefix + _PAGE + number.to_bytes(8)


def _delete_if_old(disk: Disk, prefix: bytes, keys: list[bytes], kept_from_ms: int) -> None:
    """A store that has left its cluster for good cannot clear its own history away."""
    ledgers = disk.scan(STORE_OWNER, prefix + _LEDGER, Ledger)
    if all(ledger.recorded_until_ms < kept_from_ms for _, ledger in ledgers):
        for key in keys:
            disk.delete(STORE_OWNER, key)
