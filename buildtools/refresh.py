"""Keeps a folder holding what `pip install .` would give, for the Makefile to put on the path.

Usage: python -m buildtools.refresh FOLDER
"""

import hashlib
import shutil
import subprocess
import sys
import time
from collections.abc import Iterable
from pathlib import Path

from buildtools.compiler import REASON_FILE, has_compiler

ROOT = Path(__file__).resolve().parent.parent

_PROGRESS_SECONDS = 20
_STAMP_FILE = "built-from"


def digest_of(paths: Iterable[Path]) -> str:
    """Changes with the name or content of any file at or below these paths, and with Python."""
    digest = hashlib.sha256(sys.version.encode())
    for path in sorted(paths):
        if path.is_dir():
            if path.name != "__pycache__":
                digest.update(f"{path.name}/{digest_of(path.iterdir())}".encode())
        elif path.is_file() and not path.name.startswith("."):
            digest.update(path.name.encode() + hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()[:16]


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _install(folder: Path, log: Path) -> bool:
    options = ["--verbose", "--disable-pip-version-check", "--no-deps", "--target", str(folder)]
    command = [sys.executable, "-m", "pip", "install", *options, str(ROOT)]
    started = time.monotonic()
    with log.open("wb") as output, subprocess.Popen(command, stdout=output, stderr=output) as pip:
        while True:
            try:
                return pip.wait(_PROGRESS_SECONDS) == 0
            except subprocess.TimeoutExpired:
                _say(f"  still building after {time.monotonic() - started:.0f} s")


def refresh(folder: Path) -> None:
    can_compile = has_compiler()
    inputs = [ROOT / name for name in ("keepwhile", "buildtools", "setup.py", "pyproject.toml")]
    wanted = f"{digest_of(inputs)} {'with' if can_compile else 'without'} a compiler"
    stamp, log = folder / _STAMP_FILE, folder.with_suffix(".log")
    if stamp.exists() and stamp.read_text() == wanted:
        return
    if can_compile:
        _say("Compiling the broker. This takes a few minutes, and again only after a change.")
        _say("To do without, at some cost in speed, add CC=false to the make command.")
    shutil.rmtree(folder, ignore_errors=True)
    folder.parent.mkdir(parents=True, exist_ok=True)
    if _install(folder, log):
        stamp.write_text(wanted)
    else:
        # pip may merely be offline. The source runs as it is, and the next call tries again.
        shutil.copytree(ROOT / "keepwhile", folder / "keepwhile", dirs_exist_ok=True)
        (folder / REASON_FILE).write_text(f"the build failed; see {log}", encoding="utf-8")
    if can_compile:
        _say(f"Compiling failed; see {log}." if (folder / REASON_FILE).exists() else "Compiled.")


if __name__ == "__main__":
    refresh(Path(sys.argv[1]).resolve())
