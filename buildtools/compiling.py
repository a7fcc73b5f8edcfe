"""Compiles the hot modules with mypyc, from the same source that is otherwise interpreted.

Usage: python buildtools/compiling.py WORK_FOLDER DESTINATION
"""

import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from mypyc.build import mypycify
from setuptools import setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent.parent

# A module asks to be compiled with this line. docs/contributing.md has the rules for those that do.
_MARK = b"\n# Compiled by mypyc.\n"
_MYPY_OPTIONS = [
    "--config-file=",
    "--follow-imports=silent",
    "--ignore-missing-imports",
    "--warn-unreachable",  # What mypy wrongly takes for dead code would be compiled wrongly.
]


class BuildOnAllCores(build_ext):
    """Unless it is told otherwise, setuptools compiles one file after another."""

    def build_extensions(self) -> None:
        cores = min(os.cpu_count() or 1, 8)
        self.parallel = cores  # Beside the one library, each module has a small extension.
        compile_files = self.compiler.compile

        def compile_each(sources: list[str], **options: Any) -> list[str]:
            largest_first = sorted(sources, key=os.path.getsize, reverse=True)
            with ThreadPoolExecutor(cores) as pool:
                return list(pool.map(lambda c: compile_files([c], **options)[0], largest_first))

        self.compiler.compile = compile_each
        super().build_extensions()


def compile_marked_modules(package: str, work: Path, destination: Path) -> None:
    """Compile a package's marked modules into one library. It changes the current folder."""
    top = package.partition(".")[0]
    bytecode = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / top, work / top, ignore=bytecode, dirs_exist_ok=True)
    os.chdir(work)
    folder = Path(*package.split("."))
    paths = [str(path) for path in sorted(folder.rglob("*.py")) if _MARK in path.read_bytes()]
    extensions: list[Any] = mypycify(
        [*_MYPY_OPTIONS, *paths],
        opt_level="1",  # Higher levels build more slowly, and gain a parser under a tenth.
        debug_level="0",
        multi_file=True,
        group_name=f"{package}.hot",
    )
    for extension in extensions:
        extension.include_dirs.append(f"build/{folder}")
        extension.extra_compile_args.append("-w")  # Else a newer compiler's warning is an error.
        if sys.platform == "linux":
            # Calls within the library, and into Python, then need no detour through the linker.
            extension.extra_compile_args += ["-fno-semantic-interposition", "-fno-plt"]
            extension.extra_link_args.append("-Wl,-Bsymbolic")
    setup(
        name=top,
        packages=[],
        ext_modules=extensions,
        cmdclass={"build_ext": BuildOnAllCores},
        script_args=["--quiet", "build_ext", "--build-lib", str(destination)],
    )


if __name__ == "__main__":
    compile_marked_modules("keepwhile", *(Path(argument).resolve() for argument in sys.argv[1:]))
