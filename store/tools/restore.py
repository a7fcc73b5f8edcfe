"""Putting a backup in the place of a SQLite broker's data."""

import tempfile
import time
from pathlib import Path

from keepwhile.actors.host.files import sync
from keepwhile.actors.host.settings import StartupError
from keepwhile.store.storage.sqlite import FILE_NAME
from keepwhile.store.tools import Progress
from keepwhile.store.tools.backup import back_up


def put_back(backup: Path, data_dir: Path, replacing: bool, progress: Progress) -> Path | None:
    """The caller holds the data folder's lock. Returns where the earlier data now is, if any.

    Nothing is removed before the copy is whole and the earlier files are safe in their new place.
    """
    database = data_dir / FILE_NAME
    if database.exists() and not replacing:
        raise StartupError(f"{data_dir} has a broker's data; add --replace to set that aside")
    try:
        with tempfile.TemporaryDirectory(prefix="restoring-", dir=data_dir) as draft:
            back_up(backup, Path(draft), progress)
            earlier = sorted(data_dir.glob(f"{FILE_NAME}*"))
            aside = _set_aside(earlier, data_dir) if earlier else None
            # SQLite would apply an earlier write-ahead log to the new file.
            for path in earlier:
                if path != database:
                    path.unlink()
            sync(data_dir)
            (Path(draft) / FILE_NAME).replace(database)
            sync(data_dir)
    except OSError as error:
        raise StartupError(f"cannot restore to {data_dir}: {error.strerror}") from None
    return aside


def _set_aside(files: list[Path], data_dir: Path) -> Path:
    folder = Path(tempfile.mkdtemp(prefix=time.strftime("replaced-%Y-%m-%d-"), dir=data_dir))
    for path in files:
        (folder / path.name).hardlink_to(path)
    sync(folder)
    sync(data_dir)
    return folder
