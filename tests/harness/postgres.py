"""Real, temporary PostgreSQL servers. Import the fixtures `postgres` and `database` to use one."""

import functools
import itertools
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.harness.support import eventually

USER = "keepwhile"
_serials = itertools.count(1)


@functools.cache
def programs():
    """The folder of the server's programs, or None."""
    folders = [Path(found).resolve().parent for found in [shutil.which("initdb")] if found]
    if shutil.which("pg_config"):
        asked = subprocess.run(["pg_config", "--bindir"], capture_output=True, text=True)
        folders.append(Path(asked.stdout.strip()))
    folders += sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    return next((folder for folder in folders if (folder / "postgres").is_file()), None)


def require_postgres():
    pytest.importorskip("psycopg", reason="PostgreSQL tests need the extra 'postgres'")
    if programs() is None:
        pytest.skip("PostgreSQL is not installed (no initdb on PATH or in pg_config --bindir)")


class Postgres:
    """Use it in a `with`. With `standby_of` it follows that one; `namespace` is a network's."""

    def __init__(self, host="127.0.0.1", namespace=None, standby_of=None, parent=None):
        self.host = host
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self._folder = Path(tempfile.mkdtemp(prefix="keepwhile-postgres-", dir=parent))
        self._data = self._folder / "data"
        self._standby_of = standby_of
        self._server = None
        self._prefix = ["ip", "netns", "exec", namespace] if namespace else []
        if os.geteuid() == 0:  # It refuses to run as root.
            shutil.chown(self._folder, "postgres")
            self._prefix += ["setpriv", "--reuid=postgres", "--regid=postgres", "--clear-groups"]

    def __enter__(self):
        try:
            if self._standby_of:
                self.follow(self._standby_of)
            else:
                self._run("initdb", "-D", self._data, "-U", "postgres", "-A", "trust", "--no-sync")
                with (self._data / "pg_hba.conf").open("a") as rules:
                    for kind in ("all", "replication"):
                        rules.write(f"host {kind} all samenet trust\n")
                self.start()
                self.sql(f"CREATE ROLE {USER} LOGIN")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.crash()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _command(self, program, *arguments):
        return [*self._prefix, programs() / program, *arguments]

    def _run(self, *arguments):
        done = subprocess.run(self._command(*arguments), cwd="/", capture_output=True, text=True)
        assert done.returncode == 0, done.stderr + self.logs()[-2000:]
        return done.stdout.strip()

    @property
    def pid(self):
        return self._server.pid

    def logs(self):
        log = self._folder / "log"
        return log.read_text() if log.exists() else ""

    def start(self):
        where = ["-D", self._data, "-h", self.host, "-p", str(self.port), "-k", self._folder]
        with (self._folder / "log").open("ab") as log:
            command = self._command("postgres", *where)
            self._server = subprocess.Popen(command, cwd="/", stdout=log, stderr=log)
        eventually(lambda: self.sql("SELECT 1"), 60, 0.05)

    def crash(self):
        """No checkpoint and no goodbye, but unlike a kill this frees its shared memory."""
        if self._server is not None:
            self._server.send_signal(signal.SIGQUIT)
            self._server.wait()
            self._server = None

    def follow(self, primary):
        """Drops its own data, and starts as a standby."""
        self.crash()
        shutil.rmtree(self._data, ignore_errors=True)
        source = f"host={primary.host} port={primary.port} user=postgres application_name=standby"
        self._run("pg_basebackup", "-D", self._data, "-d", source, "-R", "-c", "fast", "--no-sync")
        self.start()

    def promote(self):
        assert self.sql("SELECT pg_promote()") == "t"

    def sql(self, statement, database="postgres"):
        """As the superuser, through the server's own socket, which no partition affects."""
        where = ["-h", self._folder, "-p", str(self.port), "-U", "postgres", "-d", database]
        return self._run("psql", "-XAtq", *where, "-c", statement)

    def configure(self, name, value):
        self.sql(f"ALTER SYSTEM SET {name} = '{value}'")
        self.sql("SELECT pg_reload_conf()")
        eventually(lambda: self.sql(f"SHOW {name}") == value)

    def create_database(self):
        """Returns its URL. Its user is no superuser."""
        name = f"test_{next(_serials)}"
        self.sql(f"CREATE DATABASE {name} OWNER {USER}")
        return f"postgresql://{USER}@{self.host}:{self.port}/{name}"


@pytest.fixture(scope="session")
def postgres():
    """One server for all tests of this worker."""
    require_postgres()
    # No test cuts the power, and a disk can take many seconds to delete all those databases.
    memory = Path("/dev/shm")
    roomy = memory.is_dir() and shutil.disk_usage(memory).free > 2**31
    with Postgres(parent=memory if roomy else None) as server:
        yield server


@pytest.fixture
def database(postgres):
    """The URL of an empty database."""
    return postgres.create_database()
