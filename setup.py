"""What pyproject.toml cannot say: the optional compiled build."""

import importlib.util
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class CompileIfPossible(build_ext):
    """A failure leaves all interpreted. So does an editable install, where edits must show."""

    def run(self) -> None:
        if self.editable_mode:
            return
        for stale in Path(self.build_lib).rglob("*.so"):
            stale.unlink()
        with tempfile.TemporaryDirectory() as work:
            built = Path(work, "built")
            if subprocess.call([sys.executable, "buildtools/compiling.py", work, built]) == 0:
                shutil.copytree(built, self.build_lib, dirs_exist_ok=True)
            else:
                self.warn("compiling failed, so Keepwhile will run interpreted")

    def get_outputs(self) -> list[str]:
        return []

    def get_output_mapping(self) -> dict[str, str]:
        return {}


has_compiler = runpy.run_path("buildtools/backend.py")["has_compiler"]
compiles = importlib.util.find_spec("mypyc") is not None and has_compiler()

setup(
    # It stands for all that mypyc makes, and marks the wheel as one for this platform.
    ext_modules=[Extension("keepwhile.hot__mypyc", [])] if compiles else [],
    cmdclass={"build_ext": CompileIfPossible},
)
