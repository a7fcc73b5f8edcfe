"""The note that `copy-storage` leaves, so that nothing takes the old SQLite file for the data."""

from pathlib import Path

from keepwhile.actors.host.files import sync
from keepwhile.actors.host.settings import StartupError

_NOTE = "moved-to-postgresql"


def note_move(folder: Path, database: str) -> None:
    """`database` is shown in errors, so it must hold no password."""
    (folder / _NOTE).write_text(database + "\n", encoding="utf-8")
    sync(folder / _NOTE)
    sync(folder)


def refuse_if_moved(folder: Path, unless_to: str | None = None) -> None:
    try:
        database = (folder / _NOTE).read_text(encoding="utf-8", errors="replace").strip()
    except OSError:
        return  # Whoever opens the folder next says what is wrong with it.
    if database != unless_to:
        raise StartupError(
            f"the data in {folder} has moved to PostgreSQL ({database}), and its SQLite file is "
            "stale: set storage to that database, and back it up with pg_dump; to go back to the "
            f"data as it was at the copy, delete {folder / _NOTE}"
        )
