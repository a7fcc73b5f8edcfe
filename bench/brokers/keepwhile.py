"""Keepwhile as a user runs it: `keepwhile up`, with default settings unless a row needs others."""

import base64
import http.client
import json
import os
import re
import subprocess
import sys
import time
from typing import Any

import psutil

from bench.brokers.base import Broker
from bench.brokers.postgres import Postgres
from bench.errors import BenchError
from bench.generator.link import LOOPBACK
from buildtools.refresh import ROOT

_COMMAND = [sys.executable, "-P", "-m", "keepwhile"]


class Keepwhile(Broker):
    name = "Keepwhile"

    def __init__(self, **settings: str) -> None:
        super().__init__()
        self.launched_at = 0.0
        self.ready_at = 0.0
        self._roles: dict[str, list[psutil.Process]] = {}
        self._settings = {
            "data_dir": str(self.folder / "data"),
            "zmq_port": str(self.ports["own"]),
            **{f"{name}_port": str(self.ports[name]) for name in ("amqp", "mqtt", "stomp", "http")},
            **settings,
        }

    def _environment(self) -> dict[str, str]:
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("KEEPWHILE_")}
        return inherited | {f"KEEPWHILE_{k.upper()}": v for k, v in self._settings.items()}

    def start(self) -> None:
        from keepwhile import __version__

        self._roles = {}
        self.launched_at = time.perf_counter()
        self.spawn([*_COMMAND, "up"], self._environment())
        self.wait_until(lambda: bool(re.search("^ready", self.output(), re.MULTILINE)), 0.005)
        self.ready_at = time.perf_counter()
        if not self.version:
            self.version = f"{__version__} ({self.command('status')['processes'][0]['build']})"
        if self._settings.get("feature_flags") == "":
            flags = self.api("GET", "/api/feature-flags")
            if any(
                flag["state"] == "enabled" and flag["stability"] != "required" for flag in flags
            ):
                raise BenchError("Keepwhile enabled a feature flag that it was told to leave off")

    def restart(self) -> None:
        self.stop()
        self.start()

    def command(self, *arguments: str) -> Any:
        """Run a `keepwhile` command against this broker, and return its JSON."""
        done = subprocess.run(
            [*_COMMAND, *arguments, "--json"],
            env=self._environment(),
            cwd=self.folder,
            capture_output=True,
            text=True,
            timeout=300,
            check=False,
        )
        if done.returncode:
            cause = (done.stderr or done.stdout).strip()[-300:]
            raise BenchError(f"keepwhile {arguments[0]} failed: {cause}")
        return json.loads(done.stdout)

    def api(self, method: str, path: str) -> Any:
        connection = http.client.HTTPConnection(LOOPBACK, self.ports["http"], timeout=300)
        try:
            login = "Basic " + base64.b64encode(b"guest:guest").decode()
            connection.request(method, path, headers={"Authorization": login})
            response = connection.getresponse()
            text = response.read()
        finally:
            connection.close()
        if response.status >= 300:
            raise BenchError(f"{method} {path} answered {response.status} {text[:200]!r}")
        return json.loads(text) if text else None

    def processes(self) -> dict[str, list[psutil.Process]]:
        if not self._roles:
            roles = {entry["pid"]: entry["role"] for entry in self.command("status")["processes"]}
            for process in super().processes()["broker"]:
                self._roles.setdefault(roles.get(process.pid, "supervisor"), []).append(process)
        if not all(process.is_running() for group in self._roles.values() for process in group):
            raise BenchError(f"a Keepwhile process died: {self.output().strip()[-300:]}")
        return self._roles


class KeepwhileInterpreted(Keepwhile):
    """The checkout itself, without the compiled build that `make bench` puts ahead of it."""

    def _environment(self) -> dict[str, str]:
        return super()._environment() | {"PYTHONPATH": str(ROOT)}


class KeepwhileOnPostgres(Keepwhile):
    def __init__(self) -> None:
        self._database = Postgres()
        super().__init__(storage=self._database.url)

    def start(self) -> None:
        self._database.start()
        super().start()
        if not self._database.has_tables():
            raise BenchError("Keepwhile started, but keeps nothing in PostgreSQL")
        self.version += f" on PostgreSQL {self._database.version}"

    def processes(self) -> dict[str, list[psutil.Process]]:
        return {**super().processes(), "PostgreSQL": self._database.processes()["broker"]}

    def destroy(self) -> None:
        super().destroy()
        self._database.destroy()
