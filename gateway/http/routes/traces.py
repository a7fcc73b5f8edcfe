"""Switching traces on and off."""

from operator import attrgetter
from typing import Annotated

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from keepwhile.actors.host.settings import MIB
from keepwhile.actors.link.commands import Delete, Put
from keepwhile.actors.model.traces import Trace, traces_in
from keepwhile.gateway.http import notices, sight
from keepwhile.gateway.http.context import Context, exchange_name
from keepwhile.gateway.http.table import HttpError, Json, Role, bad_request, missing, route

_TRACES_PER_VHOST_MAX = 8


class TraceSubject(Struct, forbid_unknown_fields=True):
    """Without either, it is the whole vhost."""

    queue: str | None = None
    exchange: str | None = None


class TraceBody(TraceSubject, forbid_unknown_fields=True):
    seconds: Annotated[float, Meta(gt=0, le=24 * 3600)] = 600
    bytes_max: Annotated[int, Meta(ge=MIB // 4, le=16 * MIB)] = 4 * MIB


def _row(context: Context, trace: Trace) -> Json:
    return msgspec.structs.asdict(trace) | {"on": trace.until_ms > context.core.clock.now_ms()}


def _of_vhost(context: Context, vhost: str) -> dict[str, Trace]:
    return {each.id: each for each in traces_in(context.replica) if each.vhost == vhost}


def _permitted(context: Context, vhost: str, subject: TraceSubject) -> Trace:
    """A trace of this subject that begins and ends now, if the user may have one."""
    context.vhost(vhost)
    now_ms = context.core.clock.now_ms()
    trace = Trace(vhost, "vhost", vhost, context.user.name, now_ms, now_ms, 0)
    if subject.queue is not None and subject.exchange is not None:
        raise bad_request("give 'queue' or 'exchange', not both")
    if subject.queue is not None:
        trace = replace(trace, kind="queue", name=subject.queue)
    elif subject.exchange is not None:
        trace = replace(trace, kind="exchange", name=exchange_name(subject.exchange))
    if context.has(Role.MONITORING):
        return trace
    if trace.kind == "vhost":
        context.require(Role.POLICYMAKER)
    else:
        context.rights(vhost).check("read", trace.kind, trace.name)
    return trace


@route("GET", "/api/traces")
@route("GET", "/api/traces/{vhost}")
async def list_traces(context: Context, vhost: str | None = None) -> list[Json]:
    """The traces that are on, and those that have ended and whose steps are still kept."""
    vhosts = context.vhosts(vhost)
    traces = (each for each in traces_in(context.replica) if each.vhost in vhosts)
    return [_row(context, each) for each in traces if sight.sees_trace(context, each)]


@route("POST", "/api/traces/{vhost}/start", 200, 409)
async def start_trace(context: Context, vhost: str, body: TraceBody) -> Json:
    """Record every step of the messages of a queue, an exchange or the vhost, for a while."""
    trace = _permitted(context, vhost, body)
    if trace.kind == "queue":
        context.topic(vhost, trace.name)
    elif trace.kind == "exchange":
        context.exchange(vhost, trace.name)
    now_ms, others = trace.started_ms, _of_vhost(context, vhost)
    earlier = others.pop(trace.id, None)
    if earlier is not None and earlier.until_ms > now_ms:
        trace = replace(trace, started_ms=earlier.started_ms)
    if len(others) >= _TRACES_PER_VHOST_MAX:
        oldest = min(others.values(), key=attrgetter("until_ms"))
        if oldest.until_ms > now_ms:
            reason = f"vhost '{vhost}' has {len(others)} traces on already; stop one first"
            raise HttpError(409, "too_many_traces", reason)
        await context.core.ask(Delete(oldest.record().path))
    trace = replace(trace, until_ms=now_ms + round(body.seconds * 1000), bytes_max=body.bytes_max)
    await context.core.ask(Put(trace.record()))
    return _row(context, trace)


@route("POST", "/api/traces/{vhost}/stop")
async def stop_trace(context: Context, vhost: str, body: TraceSubject) -> Json:
    """End a trace. What it has recorded can still be searched."""
    ended = _permitted(context, vhost, body)
    trace = _of_vhost(context, vhost).get(ended.id)
    if trace is None:
        raise missing(f"trace of {notices.subject(ended.kind, ended.name)}")
    trace = replace(trace, until_ms=min(trace.until_ms, ended.until_ms))
    await context.core.ask(Put(trace.record()))
    return _row(context, trace)
