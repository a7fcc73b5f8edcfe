"""The wheel and an install from git each work far from the checkout: `make test-install`."""

import os
import subprocess
import sys
from contextlib import closing

import pytest

from tests.harness.launching import Shell, assert_round_trips, names
from tests.harness.support import FOLDERS, ROOT

pytestmark = [pytest.mark.install, pytest.mark.timeout(1200)]

# It finds the headers, but compiles nothing.
FAILING_COMPILER = """sh -c 'case "$*" in *" -E "*) exit 0;; esac; exit 1' cc"""
USERS_TEST = """
def test_fixture(keepwhile_broker):
    assert keepwhile_broker.http("GET", "/api/whoami").json["name"] == "guest"
"""


def run(*command, **options):
    return subprocess.check_output(command, text=True, **options)


@pytest.mark.parametrize(
    ("source", "compiler", "reason"),
    [
        ("wheel", "false", None),
        ("git", "false", "no C compiler"),
        ("git", FAILING_COMPILER, "compiling failed"),
    ],
    ids=["compiled wheel", "git without a compiler", "git with a compiler that fails"],
)
def test_an_installed_broker_works(source, compiler, reason, tmp_path, public_authorities):
    if source == "wheel":
        run("git", "clone", "--quiet", ROOT, tmp_path / "clone")
        run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", tmp_path / "clone")
        (package,) = (tmp_path / "dist").glob("*.whl")
    else:
        package = f"git+{ROOT.as_uri()}"
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    programs = tmp_path / "venv/bin"
    run(
        programs / "pip", "install", "--quiet", package, "pytest", env=os.environ | {"CC": compiler}
    )

    (installed,) = (tmp_path / "venv/lib").glob("*/site-packages/keepwhile")
    committed = run("git", "ls-tree", "-r", "--name-only", "HEAD", *FOLDERS, cwd=ROOT).split()
    assert [path for path in [*committed, "py.typed"] if not (installed / path).exists()] == []
    assert [folder for folder in FOLDERS if (installed.parent / folder).exists()] == []

    home = tmp_path / "home"
    home.mkdir()
    (home / "test_mine.py").write_text(USERS_TEST)
    (home / "zmq.py").write_text("raise SystemExit('a module of the user reached the broker')")
    with closing(Shell(home, programs)) as shell:
        up = shell.up()
        builds = {name: process["build"] for name, process in shell.status().items()}
        assert builds == dict.fromkeys(names(1), "interpreted" if reason else "compiled")
        assert shell.log().count(reason or "interpreted") == bool(reason)
        assert_round_trips(shell.connect)
        assert "Unavailable" not in shell.run("--help").stdout
        up.terminate()
        assert up.wait(30) == 0
    assert "1 passed" in run(programs / "pytest", "-q", cwd=home)
