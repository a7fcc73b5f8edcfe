"""setuptools' build backend, except that a wheel asks for mypyc where it can be compiled."""

import runpy
import tomllib
from pathlib import Path
from typing import Any

from setuptools import build_meta
from setuptools.build_meta import *  # noqa: F403

# What mypyc generates changes from release to release, so this is the one that CI tests.
_MYPYC = "mypy~=2.5.0"


def get_requires_for_build_wheel(  # type: ignore[no-redef]
    config_settings: dict[str, Any] | None = None,
) -> list[str]:
    usual = build_meta.get_requires_for_build_wheel(config_settings)
    if not runpy.run_path("buildtools/compiler.py")["has_compiler"]():
        return usual
    # The C that mypyc writes depends on the types of the libraries that the source calls.
    project = tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))["project"]
    return [*usual, _MYPYC, *project["dependencies"]]
