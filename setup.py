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
from setuptools.command.build_py import build_py

# The checkout is not on the path while pip builds it.
compiler = runpy.run_path("buildtools/compiler.py")

obstacle = ""
if not compiler["has_compiler"]():
    obstacle = "the build found no C compiler with Python's headers"
elif importlib.util.find_spec("mypyc") is None:
    obstacle = "the build ran without mypyc, which pip adds unless it is told --no-build-isolation"


def leave_reason(build_lib: str, reason: str) -> None:
    Path(build_lib, compiler["REASON_FILE"]).write_text(reason, encoding="utf-8")


class CopySource(build_py):
    def run(self) -> None:
        if self.editable_mode:
            return
        # What an earlier build left here would go into the wheel, and hide the present source.
        shutil.rmtree(Path(self.build_lib, "keepwhile"), ignore_errors=True)
        super().run()
        if obstacle:
            leave_reason(self.build_lib, obstacle)


class CompileIfPossible(build_ext):
    """A failure leaves all interpreted. So does an editable install, where edits must show."""

    def run(self) -> None:
        if self.editable_mode:
            return
        with tempfile.TemporaryDirectory() as work:
            built = Path(work, "built")
            if subprocess.call([sys.executable, "buildtools/compiling.py", work, built]) == 0:
                shutil.copytree(built, self.build_lib, dirs_exist_ok=True)
            else:
                self.warn("compiling failed, so Keepwhile will run interpreted")
                leave_reason(self.build_lib, "compiling failed; `pip install -v .` shows the error")

    def get_outputs(self) -> list[str]:
        return []

    def get_output_mapping(self) -> dict[str, str]:
        return {}


setup(
    # It stands for all that mypyc makes, and marks the wheel as one for this platform.
    ext_modules=[] if obstacle else [Extension("keepwhile.hot__mypyc", [])],
    cmdclass={"build_py": CopySource, "build_ext": CompileIfPossible},
)
