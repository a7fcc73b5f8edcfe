"""`python -m bench`: compiles the generator if need be, and only then imports it."""

import subprocess
import sys

from bench.build import GENERATOR
from buildtools.refresh import ROOT

if not GENERATOR.exists():
    print("Compiling the load generator.", file=sys.stderr)
    if subprocess.call([sys.executable, "-m", "bench.build"], cwd=ROOT):
        sys.exit("The load generator did not compile. It needs a C compiler and Python's headers.")

from bench.cli import main

main(prog_name="python -m bench")
