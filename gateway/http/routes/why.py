"""The recent fate of messages that did not arrive, and of queues and exchanges that went."""

import base64
import re
import uuid
from contextlib import suppress
from typing import Annotated

from msgspec import Meta, Struct

from keepwhile.actors.link.commands import History
from keepwhile.actors.model.reports import Event
from keepwhile.gateway.core import encodings
from keepwhile.gateway.core.message import storable
from keepwhile.gateway.http import bodies, pacing
from keepwhile.gateway.http.context import DEFAULT_EXCHANGE, Context, exchange_name
from keepwhile.gateway.http.table import Json, Role, bad_request, route
from keepwhile.gateway.stomp import wire as stomp_wire

_SEARCHED_MAX = 1000
_ALL_EVENTS = 1 << 30  # A store's history has bounds of its own.
_SAMPLES_SHOWN = 5
_FATES = (
    "unroutable",
    "rejected",
    "duplicate",
    "expired",
    "overflowed",
    "dropped",
    "dead-lettered",
    "purged",
    "cancelled",
    "deleted",
)


class Recent(Struct):
    vhost: str | None = None
    fate: str | None = None
    limit: Annotated[int, Meta(ge=1, le=_SEARCHED_MAX)] = 100


class WhyQuery(Recent):
    message_id: str | None = None
    queue: str | None = None
    exchange: str | None = None


class _Sought:
    """A message id as events show it. Stores can search only for its bytes, in each spelling."""

    def __init__(self, text: str) -> None:
        self.ids: list[str | bytes] = [text]
        spellings = [text.encode(), stomp_wire.escape(text)]
        with suppress(ValueError):
            identifier = uuid.UUID(text)
            self.ids.append(identifier.urn)
            spellings += [identifier.bytes, str(identifier).encode()]
        if re.fullmatch("[0-9]{1,20}", text) and (number := int(text)) < 1 << 64:
            # AMQP 1.0's ulong, smallulong and ulong0.
            spellings.append(b"\x80" + number.to_bytes(8))
            spellings += [b"\x53%c" % number] if number < 256 else []
            spellings += [b"\x44"] if number == 0 else []
        with suppress(ValueError):
            if isinstance(binary := storable(base64.b64decode(text, validate=True)), bytes):
                self.ids.append(binary)
                spellings.append(binary)
        self.spellings = list(dict.fromkeys(spellings))


def _samples(event: Event, sought: _Sought | None) -> list[Json]:
    """The first few of the event's messages, or those with this id."""
    if event.sample is None:
        return []
    messages = event.sample.unpack()
    rows = []
    for index, properties in enumerate(messages.properties):
        if sought is None or any(each in properties for each in sought.spellings):
            found = storable(encodings.decode(messages.encoding, properties, b"").message_id)
            if sought is None or found in sought.ids:
                rows.append({"message_id": found} | bodies.route_of(messages, index))
        if len(rows) == _SAMPLES_SHOWN:
            break
    return rows


def _may_read(context: Context, event: Event) -> bool:
    name = event.name or DEFAULT_EXCHANGE
    rights = context.rights(event.vhost)
    return context.has(Role.MONITORING) or any(rights.allows(r, name) for r in ("read", "write"))


async def _search(
    context: Context, vhost: str | None, name: str | None, spellings: list[bytes], depth: int
) -> list[Event]:
    """Newest first, and each once, however many of the spellings it has."""
    events: list[Event] = []
    for number, spelling in enumerate(spellings):
        earlier = spellings[:number]
        for part in await context.core.ask_all(History(vhost, name, spelling, depth)):
            events += (
                event
                for event in part
                if not (event.sample and any(each in event.sample.head for each in earlier))
            )
    return sorted(events, key=lambda event: event.time_ms, reverse=True)


async def _explain(context: Context, query: WhyQuery, messages_only: bool) -> list[Json]:
    kind, name = None, None
    if query.queue is not None and query.exchange is not None:
        raise bad_request("give 'queue' or 'exchange', not both")
    if query.queue is not None:
        kind, name = "queue", query.queue
    elif query.exchange is not None:
        kind, name = "exchange", exchange_name(query.exchange)
    fate = query.fate and query.fate.lower().replace("_", "-")
    if fate not in (None, *_FATES):
        raise bad_request(f"unknown fate '{query.fate}'; known: {', '.join(_FATES)}")
    sought = None if query.message_id is None else _Sought(query.message_id)
    # Stores cannot tell these apart, so newer events of other kinds must not use the limit up.
    depth = _ALL_EVENTS if fate or sought else _SEARCHED_MAX
    events = await _search(context, query.vhost, name, sought.spellings if sought else [b""], depth)
    rows: list[Json] = []
    async for part in pacing.slices(events, 50):
        for event in part:
            if kind not in (None, event.kind) or fate not in (None, event.fate):
                continue
            if (messages_only and not event.count) or not _may_read(context, event):
                continue
            samples = _samples(event, sought)
            if samples or sought is None:
                fields = (each for each in event.__struct_fields__ if each != "sample")
                rows.append({each: getattr(event, each) for each in fields} | {"messages": samples})
            if len(rows) == query.limit:
                return rows
    return rows


@route("GET", "/api/why")
async def why(context: Context, query: WhyQuery) -> list[Json]:
    """Recent events, newest first: all, or those of a message id, a queue or an exchange."""
    return await _explain(context, query, False)


@route("GET", "/api/rejections")
async def list_rejections(context: Context, query: Recent) -> list[Json]:
    """Recent events in which messages were refused or discarded, newest first."""
    return await _explain(context, WhyQuery(query.vhost, query.fate, query.limit), True)
