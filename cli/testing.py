"""A real broker on free ports in a temporary folder. Users import it from `keepwhile.testing`."""

import base64
import http.client
import json
import shutil
import signal
import socket
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

from keepwhile.actors.host.runtime import data_path, forget_broker
from keepwhile.actors.host.settings import Settings, StartupError
from keepwhile.actors.host.settings_file import listening_ports, load_settings
from keepwhile.cli.children import BrokerError, Children
from keepwhile.cli.processes import ROLES, wanted_processes

__all__ = ["Broker", "BrokerError", "Response"]

_FREE = "free"
_HTTP_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class Response:
    """An HTTP answer. `json` is None unless the body is JSON; header names ignore case."""

    status: int
    headers: http.client.HTTPMessage = field(repr=False)
    json: Any = field(repr=False)
    body: bytes

    @property
    def text(self) -> str:
        return self.body.decode()


class Broker:
    """Use it as `with Broker() as broker:`. Keyword arguments are settings.

    A port that is on by default, or given as "free", gets a free number. `environ` adds
    variables to the environment of the broker's processes.
    """

    settings: Settings
    data_dir: Path
    host: str
    amqp_port: int
    mqtt_port: int
    stomp_port: int
    http_port: int
    zmq_port: int

    def __init__(self, *, environ: Mapping[str, str] | None = None, **settings: Any) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="keepwhile-test-")).resolve()
        self._reservations: list[socket.socket] = []
        self._given: dict[str, Any] = {"data_dir": self._folder / "data", "test_clock": True}
        try:
            self._configure(dict.fromkeys(listening_ports(Settings()), _FREE) | settings)
        except BaseException:
            self._release()
            raise
        self._children = Children(self.settings, self._folder, environ or {})

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def amqp_url(self) -> str:
        return self.amqp_url_for("/")

    def amqp_url_for(self, vhost: str) -> str:
        user, password = self.settings.default_user, self.settings.default_password
        login = f"{quote(user, safe='')}:{quote(password, safe='')}"
        return f"amqp://{login}@{self._address(self.amqp_port)}/{quote(vhost, safe='')}"

    @property
    def mqtt_url(self) -> str:
        return f"mqtt://{self._address(self.mqtt_port)}"

    @property
    def stomp_url(self) -> str:
        return f"stomp://{self._address(self.stomp_port)}"

    @property
    def http_url(self) -> str:
        return f"http://{self._address(self.http_port)}"

    @property
    def zmq_url(self) -> str:
        return f"tcp://{self._address(self.zmq_port)}"

    def http(
        self,
        method: str,
        path: str,
        body: Any = None,
        *,
        auth: tuple[str, str] | bool = True,
        headers: Mapping[str, str] | None = None,
    ) -> Response:
        """Call the HTTP API as the default user, as `auth=(user, password)`, or as nobody (False).

        Bytes are sent as they are, and any other body as JSON.
        """
        sent = {}
        if auth is True:
            auth = (self.settings.default_user, self.settings.default_password)
        if auth:
            sent["Authorization"] = "Basic " + base64.b64encode(":".join(auth).encode()).decode()
        if body is not None:
            sent["Content-Type"] = "application/json"
            body = body if isinstance(body, bytes) else json.dumps(body).encode()
        connection = http.client.HTTPConnection(self.host, self.http_port, _HTTP_TIMEOUT_SECONDS)
        try:
            connection.request(method, path, body, {**sent, **(headers or {})})
            answer = connection.getresponse()
            content = answer.read()
        finally:
            connection.close()
        is_json = content and answer.headers.get_content_type() == "application/json"
        parsed = json.loads(content) if is_json else None
        return Response(answer.status, answer.headers, parsed, content)

    def fence(self, queue: str, vhost: str = "/") -> None:
        """Make a queue reject publishes as unavailable, until `unfence`."""
        self._post(f"{_topic_path(vhost, queue)}/fence")

    def unfence(self, queue: str, vhost: str = "/") -> None:
        self._post(f"{_topic_path(vhost, queue)}/unfence")

    def advance_clock(self, seconds: float) -> None:
        """Move the broker's clock forward, and return once the jobs that fell due have run."""
        self._post("/api/test/clock", {"advance_seconds": seconds})

    def processes(self) -> dict[str, int]:
        """The pid of each running process, by name: store-0, gateway-0, scheduler-0."""
        return self._children.pids()

    def pid(self, name: str) -> int:
        running = self.processes()
        if _full_name(name) not in running:
            raise BrokerError(f"{name} is not running; these are: {', '.join(running) or 'none'}")
        return running[_full_name(name)]

    def logs(self) -> str:
        """All that the broker's processes have logged."""
        return self._children.logs()

    def start(self, *names: str, wait: bool = True) -> None:
        """Start the named processes, or all that are missing, and wait until they are ready.

        Each takes the lowest free name of its role. Without a store nothing gets ready, so then,
        and with `wait=False`, this waits only until they have their names.
        """
        running = self.processes()
        wanted = [_full_name(name) for name in names]
        for name in wanted:
            if name in running:
                raise BrokerError(f"{name} is running already")
        if not names:
            counts = wanted_processes(self.settings).items()
            wanted = [f"{role}-{number}" for role, count in counts for number in range(count)]
        roles = [_role(name) for name in wanted if name not in running]
        has_store = "store" in [*roles, *map(_role, running)]
        self._children.start(roles, wait and has_store)

    def kill(self, *names: str) -> None:
        """Crash the named processes, or all, with SIGKILL. They stay down until `start`."""
        self._children.end(self._running(names), signal.SIGKILL)

    def stop(self, *names: str) -> None:
        """Stop the named processes, or all, cleanly. The data and the ports are kept."""
        stopping = self._running(names)
        for role in ROLES:
            self._children.end([name for name in stopping if _role(name) == role], signal.SIGTERM)

    def restart(self, **settings: Any) -> None:
        """Stop whatever runs and start everything, on the same data, with any changed settings."""
        self.stop()
        self._configure(settings)
        self._children.settings = self.settings
        self.start()

    def close(self) -> None:
        """End the broker and remove its temporary folder."""
        try:
            if self.settings.storage != "sqlite" or self._folder not in self.data_dir.parents:
                self.stop()  # The data outlives us.
        finally:
            self.kill()
            forget_broker(self.settings)
            self._release()

    def _configure(self, changes: Mapping[str, Any]) -> None:
        given = self._given | {
            name: self._free_port() if name.endswith("_port") and value == _FREE else value
            for name, value in changes.items()
        }
        try:
            self.settings = load_settings(None, given, environ={})
        except StartupError as error:
            raise BrokerError(str(error)) from None
        self._given = given
        self.data_dir = data_path(self.settings)
        wildcards = {"0.0.0.0": "127.0.0.1", "::": "::1"}
        self.host = wildcards.get(self.settings.host, self.settings.host)
        for name in Settings.__struct_fields__:
            if name.endswith("_port"):
                setattr(self, name, getattr(self.settings, name))

    def _free_port(self) -> int:
        """Find a port, and keep it bound so that no parallel test is given the same one.

        It is made shareable only after the bind, and never listens, so it takes no clients.
        """
        reservation = socket.socket()
        reservation.bind(("127.0.0.1", 0))
        port: int = reservation.getsockname()[1]
        if sys.platform == "linux":
            reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            self._reservations.append(reservation)
        else:
            reservation.close()  # Elsewhere even a silent holder looks like another program.
        return port

    def _release(self) -> None:
        for reservation in self._reservations:
            reservation.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _running(self, names: tuple[str, ...]) -> list[str]:
        for name in names:
            self.pid(name)
        return list(dict.fromkeys(map(_full_name, names))) or list(self.processes())

    def _address(self, port: int) -> str:
        return f"[{self.host}]:{port}" if ":" in self.host else f"{self.host}:{port}"

    def _post(self, path: str, body: Any = None) -> None:
        answer = self.http("POST", path, body)
        if answer.status >= 300:
            raise BrokerError(f"POST {path} gave {answer.status}: {answer.text}")


def _topic_path(vhost: str, name: str) -> str:
    return f"/api/topics/{quote(vhost, safe='')}/{quote(name, safe='')}"


def _full_name(name: str) -> str:
    if _role(name) not in ROLES:
        raise BrokerError(f"unknown process {name!r}; names look like store-0 or gateway-1")
    return name if "-" in name else f"{name}-0"


def _role(name: str) -> str:
    return name.partition("-")[0]
