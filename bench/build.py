"""Compiles the load generator, once for each state of its source: `python -m bench.build`."""

import shutil
import tempfile
from pathlib import Path

from buildtools.refresh import ROOT, digest_of

_BUILDS = ROOT / "build" / "generator"
GENERATOR = _BUILDS / digest_of([ROOT / "bench" / "generator"])


def main() -> None:
    from buildtools.compiling import compile_marked_modules  # It takes a second to import.

    shutil.rmtree(_BUILDS, ignore_errors=True)
    _BUILDS.mkdir(parents=True)
    with tempfile.TemporaryDirectory(dir=_BUILDS) as work:
        built = Path(work, "built")
        compile_marked_modules("bench.generator", Path(work), built)
        (built / "bench" / "generator").rename(GENERATOR)


if __name__ == "__main__":
    main()
