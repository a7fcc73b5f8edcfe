"""SQLite's disk space: when to checkpoint, when to give it back, and a reserve for a full disk."""

import contextlib
import os
import shutil
import time
from pathlib import Path

import apsw

from keepwhile.actors.host.settings import MIB

BUSY_TIMEOUT_MS = 2000

# An fsync takes half as long where it overwrites as where it extends the file. So the write-ahead
# log starts over as soon as enough commits share the checkpoint's cost, and keeps its length.
_LOG_BYTES_MIN = 4 * MIB
_COMMITS_PER_CHECKPOINT = 150
# What is consumed before a checkpoint is written only once. What is not, it must copy, and
# nothing is served meanwhile. So it comes before there is more than the disk takes in this time.
_CHECKPOINT_SECONDS = 0.04
_LOG_BYTES_MAX = 96 * MIB
_BYTES_TO_COPY_MAX = 24 * MIB
_KEEP_SPACE_SECONDS = 5.0
_VACUUM_STEP_BYTES = 2 * MIB
# A checkpoint also cuts off what was vacuumed, which takes time in proportion.
_VACUUM_STEPS_PER_CHECKPOINT = 16
_FREE_BYTES_KEPT = 1 * MIB
_FREE_BYTES_KEPT_WHILE_BUSY = 512 * MIB
# Held back, and given up when the disk is full, so that acks and deletes can still be written.
_RESERVE_BYTES = 8 * MIB


class Space:
    """The files of a database. Without a path there are none."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._reserve_held = False
        # On a full disk SQLite needs the reserve even to open.
        self._set_reserve((self.free_bytes() or 0) > 2 * _RESERVE_BYTES)

    def free_bytes(self) -> int | None:
        return shutil.disk_usage(self._path.parent).free if self._path else None

    def file_bytes(self, suffix: str) -> int:
        try:
            return Path(f"{self._path}{suffix}").stat().st_size
        except OSError:
            return 0

    def give_up_reserve(self) -> None:
        self._set_reserve(False)

    def restore_reserve(self) -> None:
        if not self._reserve_held and (self.free_bytes() or 0) > 4 * _RESERVE_BYTES:
            self._set_reserve(True)

    def _set_reserve(self, held: bool) -> None:
        self._reserve_held = held
        if self._path is None:
            return
        reserve = self._path.with_name("reserve")
        with contextlib.suppress(OSError, AttributeError):
            if not held:
                reserve.unlink()
                return
            with reserve.open("ab") as file:
                os.posix_fallocate(file.fileno(), 0, _RESERVE_BYTES)


class Upkeep:
    """Does every checkpoint and vacuum step, between transactions, and keeps each one short."""

    def __init__(self, db: apsw.Connection, space: Space) -> None:
        self._db = db
        self._space = space
        self._page_bytes: int = db.pragma("page_size")
        self._log_bytes = self._commits = self._vacuum_steps = 0
        self._bytes_to_copy_max = _BYTES_TO_COPY_MAX / 2
        self._log_bytes_max = self._affordable_log_bytes()
        self._tidy = False
        self._keep_space_until = 0.0
        # Of the payloads written since the last checkpoint: the first's id, and the bytes freed.
        self._first_payload: int | None = None
        self._bytes_freed = 0
        # The hook also ends automatic checkpoints, which would delay the commit that triggers one.
        db.set_wal_hook(self._committed)
        db.pragma("journal_size_limit", _LOG_BYTES_MAX + _BYTES_TO_COPY_MAX)

    def _committed(self, _db: apsw.Connection, _name: str, pages: int) -> int:
        self._log_bytes = pages * self._page_bytes
        self._commits += 1
        self._tidy = False
        return apsw.SQLITE_OK

    def payload_written(self, payload: int) -> None:
        if self._first_payload is None:
            self._first_payload = payload

    def payloads_freed(self, sizes: dict[int, int]) -> None:
        if (first := self._first_payload) is not None:
            self._bytes_freed += sum(size for payload, size in sizes.items() if payload >= first)

    def _affordable_log_bytes(self) -> int:
        return min(max((self._space.free_bytes() or 0) // 16, _LOG_BYTES_MIN), _LOG_BYTES_MAX)

    def step(self, idle: bool) -> bool:
        """Returns whether more is due."""
        if self._log_bytes >= _LOG_BYTES_MIN and (
            self._commits >= _COMMITS_PER_CHECKPOINT
            or self._log_bytes >= self._log_bytes_max
            or self._log_bytes - self._bytes_freed >= self._bytes_to_copy_max
        ):
            self._checkpoint(apsw.SQLITE_CHECKPOINT_PASSIVE)
            self._keep_space_until = time.monotonic() + _KEEP_SPACE_SECONDS
            if self._unused_bytes() > _FREE_BYTES_KEPT_WHILE_BUSY:
                self._vacuum_step()
        if not idle or self._tidy:
            return False
        roomy = self._affordable_log_bytes() == _LOG_BYTES_MAX
        if roomy and time.monotonic() < self._keep_space_until:
            return False  # A pause between bursts.
        if self._unused_bytes() > _FREE_BYTES_KEPT:
            self._vacuum_step()
            return True
        self._shrink_files(roomy)
        return False

    def _shrink_files(self, roomy: bool) -> None:
        keep_log = roomy and self._space.file_bytes("-wal") < 2 * _LOG_BYTES_MIN
        self._db.set_busy_timeout(0)  # A backup may be reading.
        try:
            self._checkpoint(
                apsw.SQLITE_CHECKPOINT_PASSIVE if keep_log else apsw.SQLITE_CHECKPOINT_TRUNCATE
            )
        finally:
            self._db.set_busy_timeout(BUSY_TIMEOUT_MS)
        self._tidy = True
        self._space.restore_reserve()

    def _checkpoint(self, mode: int) -> None:
        to_copy, started = self._log_bytes - self._bytes_freed, time.perf_counter()
        self._log_bytes = self._commits = self._bytes_freed = self._vacuum_steps = 0
        self._first_payload = None
        self._db.wal_checkpoint(mode=mode)
        if to_copy >= self._bytes_to_copy_max:
            fitting = to_copy * _CHECKPOINT_SECONDS / (time.perf_counter() - started)
            limit = min(fitting, 1.25 * self._bytes_to_copy_max, _BYTES_TO_COPY_MAX)
            self._bytes_to_copy_max = max(limit, _LOG_BYTES_MIN)
        self._log_bytes_max = self._affordable_log_bytes()

    def _vacuum_step(self) -> None:
        pages = _VACUUM_STEP_BYTES // self._page_bytes
        self._db.execute(f"PRAGMA incremental_vacuum({pages})").fetchall()
        self._vacuum_steps += 1
        if self._vacuum_steps >= _VACUUM_STEPS_PER_CHECKPOINT:
            self._checkpoint(apsw.SQLITE_CHECKPOINT_PASSIVE)

    def _unused_bytes(self) -> int:
        return int(self._db.pragma("freelist_count")) * self._page_bytes
