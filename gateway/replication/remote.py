"""A remote cluster, and what a replicator needs of a client to it."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from keepwhile.actors.model.messages import Messages
from keepwhile.actors.model.records import Topic


class Fate(Protocol):
    def __bool__(self) -> bool:
        """Whether the message was accepted."""

    @property
    def rejections(self) -> tuple[Any, ...]: ...

    def check(self) -> Any:
        """Raises unless it was accepted."""


class Fates(Protocol):
    @property
    def problems(self) -> Mapping[int, Fate]: ...


class RemoteClient(Protocol):
    """The part of `keepwhile.client.AsyncClient` that replication uses."""

    async def declare_queue(self, queue: str, **options: Any) -> Any: ...

    async def inspect_queue(self, queue: str) -> Any: ...

    async def ping(self) -> None: ...

    async def close(self) -> None: ...

    async def _replicate(
        self, queue: str, origin: str, messages: Messages
    ) -> "asyncio.Future[Fates]": ...


# Takes the arguments of `AsyncClient`. The command line hands it in, as gateways import no client.
MakeClient = Callable[..., RemoteClient]

_HEARTBEAT_SECONDS = 5


def dial(make_client: MakeClient, cluster: dict[str, Any], topic: Topic, name: str) -> RemoteClient:
    """`cluster` is the value of the remote cluster's parameter."""
    return make_client(
        cluster["url"],
        **{option: cluster[option] for option in ("user", "password") if option in cluster},
        key=cluster.get("key_file"),
        server_key=cluster.get("server_key"),
        vhost=topic.vhost,
        name=name,
        heartbeat_seconds=_HEARTBEAT_SECONDS,
        # A client that mends itself would also follow a redirect, perhaps back to this cluster.
        reconnect_seconds=0,
    )
