"""What a check found, and the writes that would mend it."""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct, field

from keepwhile.actors.model.checksums import seal
from keepwhile.actors.model.messages import Messages, pack
from keepwhile.store.disk import cell_place
from keepwhile.store.storage import Writes

# A lost counter starts again this far above its last known value, which it cannot have reached.
MARGIN = 1 << 32

Kind = Literal["file", "node", "cell", "entry", "journal", "orphan"]


class Finding(Struct, omit_defaults=True):
    kind: Kind
    where: str
    problem: str
    repair: str  # What a repair does about it, and what that loses.
    messages_lost: int | None = 0  # None where the number is unknown.
    positions: tuple[int, int] | None = None  # The first that is lost, and one past the last.
    copy: str = ""  # The name of the file in which a repair keeps its bytes.


class Report(Struct):
    storage: str
    nodes: int = 0
    cells: int = 0
    entries: int = 0
    journal_records: int = 0
    messages: int = 0
    body_bytes: int = 0
    deletes_under_way: int = 0
    findings: list[Finding] = field(default_factory=list)
    repaired: bool = False
    copies: str | None = None  # The folder.


class Plan:
    """A report, and all that a repair would write. Making a plan changes nothing."""

    def __init__(self, storage: str) -> None:
        self.report = Report(storage)
        self.writes = Writes()
        self.added_entries: list[tuple[int, int, int, Messages]] = []  # Topic, position, time.
        self.dropped_payloads: list[int] = []
        self.emptied_shards: set[int] = set()
        # By file name. They are read only for a repair, and one at a time.
        self.originals: dict[str, Callable[[], bytes]] = {}

    def add(self, finding: Finding, name: str = "", read: Callable[[], bytes] = bytes) -> None:
        if name:
            finding.copy = f"{len(self.originals) + 1}-{name}.bin"
            self.originals[finding.copy] = read
        self.report.findings.append(finding)

    def put_cell(self, owner: int, key: bytes, value: object) -> None:
        self.writes.cells[owner, key] = seal(pack(value), cell_place(owner, key))

    def delete_cell(self, owner: int, key: bytes) -> None:
        self.writes.cells[owner, key] = None


def as_bytes(value: object) -> bytes:
    """In SQLite, damage can change a value's type."""
    return bytes(value) if isinstance(value, bytes | memoryview) else str(value).encode()
