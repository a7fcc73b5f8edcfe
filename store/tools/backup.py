"""A copy of a SQLite broker's data as of one commit, taken while the broker goes on."""

import contextlib
from pathlib import Path

import apsw

from keepwhile.actors.host.files import sync
from keepwhile.actors.host.settings import StartupError
from keepwhile.store.tools import Progress
from keepwhile.store.tools.sqlite import database_in, open_snapshot

_PAGES_PER_STEP = 1024


def back_up(data_dir: Path, folder: Path, progress: Progress) -> int:
    """Returns the size of the copy. One that was cut short never has the database's name."""
    source = database_in(data_dir)
    partial = folder / f"{source.name}.partial"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise StartupError(f"{folder} is not empty; a backup needs a new folder")
        folder.chmod(0o700)
        partial.touch(mode=0o600, exist_ok=False)
        try:
            _copy(source, partial, progress)
            sync(partial)
            copy = partial.rename(folder / source.name)
        finally:
            partial.unlink(missing_ok=True)
        sync(folder)
        with contextlib.suppress(PermissionError):  # A parent may be writable, yet not readable.
            sync(folder.parent)
        return copy.stat().st_size
    except (OSError, apsw.Error) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise StartupError(f"cannot back up to {folder}: {cause}") from None


def _copy(source: Path, target: Path, progress: Progress) -> None:
    # Without the open snapshot, each of the store's commits would make the copy start over.
    with (
        contextlib.closing(open_snapshot(source)) as snapshot,
        contextlib.closing(apsw.Connection(str(target))) as copy,
    ):
        copy.pragma("journal_mode", "OFF")
        with copy.backup("main", snapshot, "main") as backup:
            while not backup.step(_PAGES_PER_STEP):
                progress("Copying", backup.page_count - backup.remaining, backup.page_count)
