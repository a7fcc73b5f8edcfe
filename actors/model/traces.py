"""Traces, as the tree holds them, and which of them cover a message."""

from collections.abc import Container
from typing import Literal

import msgspec

from keepwhile.actors.model.nodes import Nodes
from keepwhile.actors.model.records import Parameter

_COMPONENT = "trace"


class Trace(msgspec.Struct, frozen=True):
    """It stays in the tree after `until_ms`, so that answers can say what it covered."""

    vhost: str
    kind: Literal["vhost", "exchange", "queue"]
    name: str
    user: str  # Who switched it on.
    started_ms: int
    until_ms: int
    bytes_max: int

    @property
    def id(self) -> str:
        """It is unique within the vhost."""
        return f"{self.kind}:{self.name}"

    def record(self) -> Parameter:
        return Parameter(self.vhost, _COMPONENT, self.id, msgspec.to_builtins(self))

    def covers(self, exchanges: Container[str], queues: Container[str]) -> bool:
        """`exchanges` are those that a message was published to, and `queues` where it is."""
        return self.kind == "vhost" or self.name in (queues if self.kind == "queue" else exchanges)


def traces_in(nodes: Nodes) -> list[Trace]:
    found = (each for _, each in nodes.all(Parameter) if each.component == _COMPONENT)
    return [msgspec.convert(each.value, Trace) for each in found]


class RunningTraces:
    """The traces that are on. It is false once it has seen the last of them end."""

    def __init__(self, traces: list[Trace], now_ms: int) -> None:
        self._keep(traces, now_ms)

    def __bool__(self) -> bool:
        return bool(self._traces)

    def of(self, vhost: str, now_ms: int) -> list[Trace]:
        if now_ms >= self._first_end_ms:
            self._keep(self._traces, now_ms)
        return self._by_vhost.get(vhost, [])

    def _keep(self, traces: list[Trace], now_ms: int) -> None:
        self._traces = [each for each in traces if each.until_ms > now_ms]
        self._first_end_ms = min((each.until_ms for each in self._traces), default=0)
        self._by_vhost: dict[str, list[Trace]] = {}
        for each in self._traces:
            self._by_vhost.setdefault(each.vhost, []).append(each)
