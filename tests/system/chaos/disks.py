"""A data folder whose writes can be made to fail in the kernel."""

import contextlib
import errno
import os
import resource
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.harness.support import MIB


class SmallDisk:
    """A tmpfs where this user may mount one. Elsewhere, a limit on the store's file size."""

    def __init__(self, size_bytes):
        self.folder = Path(tempfile.mkdtemp(prefix="keepwhile-disk-"))
        self.data_dir = self.folder / "data"
        self._ballast = self.folder / "ballast"
        mount = ["mount", "-t", "tmpfs", "-o", f"size={size_bytes},mode=700", "tmpfs", self.folder]
        self.mounted = bool(shutil.which("mount")) and not subprocess.call(
            mount, stderr=subprocess.DEVNULL
        )
        self.works = self.mounted or hasattr(resource, "prlimit")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.mounted:
            subprocess.run(["umount", "--lazy", self.folder], check=True)
        shutil.rmtree(self.folder)

    def fill(self, broker, leave_bytes=0):
        """Takes all the space that is free now. Call it again to take what the store gives up."""
        if not self.mounted:
            # The log is a file too, and must go on.
            self._limit(broker, len(broker.logs()) + MIB)
            return
        with self._ballast.open("ab") as ballast:
            while (wanted := shutil.disk_usage(self.folder).free - leave_bytes) > 0:
                try:
                    os.posix_fallocate(ballast.fileno(), self._ballast.stat().st_size, wanted)
                except OSError as error:
                    if error.errno != errno.ENOSPC:  # The store took some meanwhile.
                        raise

    def free(self, broker):
        if self.mounted:
            self._ballast.unlink()
        else:
            self._limit(broker, resource.RLIM_INFINITY)

    @staticmethod
    def _limit(broker, size_bytes):
        if pid := broker.processes().get("store-0"):
            with contextlib.suppress(ProcessLookupError):
                resource.prlimit(pid, resource.RLIMIT_FSIZE, (size_bytes, resource.RLIM_INFINITY))
