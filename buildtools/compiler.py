"""Whether this machine can compile the broker, and where a build says why it did not."""

import os
import shlex
import subprocess
import sysconfig

# The broker reads this file of its package at start-up. It holds one phrase.
REASON_FILE = "keepwhile/interpreted.txt"


def has_compiler() -> bool:
    """Whether there is a C compiler that finds Python's headers."""
    compiler = os.environ.get("CC") or sysconfig.get_config_var("CC") or "cc"
    command = [*shlex.split(compiler), "-I", sysconfig.get_path("include"), "-E", "-x", "c", "-"]
    try:
        tried = subprocess.run(command, input=b"#include <Python.h>\n", capture_output=True)
    except OSError:
        return False
    return tried.returncode == 0
