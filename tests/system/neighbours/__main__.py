"""One client's heavy work must not stall a bystander, nor take memory or time beyond its share."""

import argparse
import math
import os
import resource
import sys

import psutil

from bench.cli import raise_descriptor_limit
from tests.harness.support import MIB
from tests.system.neighbours.scene import GROWTH, run
from tests.system.neighbours.shapes import SHAPES

_CONNECTIONS_MAX = 25_000  # One address has about 28,000 ports to connect from.
_SPARE_DESCRIPTORS = 500


def obstacle(shape, size):
    """Why this machine cannot run the shape at this size, if it cannot."""
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if size * shape.connections_each > min(descriptors - _SPARE_DESCRIPTORS, _CONNECTIONS_MAX):
        return "too many connections for this machine"
    if 3 * size * shape.bytes_each > psutil.virtual_memory().available:
        return "too much memory for this machine"
    return None


def soak(name, shape, sizes):
    """Prints a line for each size, and returns whether all passed."""
    passed, smaller = True, None
    for size in sizes:
        print(f"{name:20}{size:>11,} {shape.unit:12}", end="", flush=True)
        if reason := obstacle(shape, size):
            print(f"skipped: {reason}")
            continue
        try:
            result = run(shape, size)
        except Exception as error:
            print(f"\n    FAILED: {type(error).__name__}: {error}")
            return False
        print(
            f"longest wait {result.wait_seconds * 1000:6,.0f} ms, "
            f"peak {result.peak_bytes // MIB:5,} MiB, CPU {result.cpu_seconds:6.1f} s"
        )
        for problem in result.problems(smaller):
            print(f"    FAILED: {problem}")
            passed = False
        smaller = result
    return passed


def main():
    parser = argparse.ArgumentParser(
        prog="python -m tests.system.neighbours",
        description=__doc__,
        epilog="\n".join(f"{name:20}{shape.play.__doc__}" for name, shape in SHAPES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help="those below; all by default")
    parser.add_argument("--scale", type=float, default=1, help="multiplies each size")
    parser.add_argument("--no-growth", action="store_true", help="leave out ten times the size")
    options = parser.parse_args()
    if unknown := set(options.shapes) - set(SHAPES):
        parser.error(f"no shape is called {', '.join(sorted(unknown))}; --help lists them")
    if options.scale <= 0:
        parser.error("--scale must be above 0")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    raise_descriptor_limit()
    failed = []
    for name in options.shapes or SHAPES:
        shape = SHAPES[name]
        size = math.ceil(shape.size * options.scale)
        sizes = [size, size * GROWTH] if shape.grows and not options.no_growth else [size]
        if not soak(name, shape, sizes):
            failed.append(name)
    print(f"Failed: {', '.join(failed)}" if failed else "No shape failed.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
