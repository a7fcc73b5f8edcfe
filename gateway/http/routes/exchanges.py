"""Exchanges, and the messages that delayed ones hold."""

from functools import partial
from operator import attrgetter
from typing import Annotated, Any

from msgspec import Meta, Struct

from keepwhile.actors.link.commands import ListDelayed, Reschedule
from keepwhile.actors.model.matchers import DELAYED
from keepwhile.actors.model.policy import TTL_MS_MAX
from keepwhile.actors.model.records import Exchange
from keepwhile.actors.model.vocabulary import Code, Refused
from keepwhile.gateway.core.access import Right
from keepwhile.gateway.http import bodies, shapes
from keepwhile.gateway.http.context import Context, exchange_name
from keepwhile.gateway.http.filters import Filter, Sought
from keepwhile.gateway.http.listing import Listing, each, listed
from keepwhile.gateway.http.removals import Deletion, remove
from keepwhile.gateway.http.table import Answer, Json, LooseTable, bad_request, created, route

X = "/api/exchanges/{vhost}/{name}"

# A page of a search ends here even if it is empty, so that each request is short.
_EXAMINED_PER_PAGE = 5000


class ExchangeBody(Struct):
    type: str = "direct"
    durable: bool = True
    auto_delete: bool = False
    internal: bool = False
    arguments: LooseTable = None


class ExchangeDeletion(Deletion, rename={"if_unused": "if-unused"}):
    if_unused: bool = False


class ExchangeListing(Listing):
    type: str = ""


class DelayedQuery(Filter):
    after: str = ""
    limit: Annotated[int, Meta(ge=1, le=1000)] = 100
    truncate: Annotated[int, Meta(ge=0, le=1 << 62)] = 4096


class NewTime(Struct, forbid_unknown_fields=True):
    due_ms: Annotated[int, Meta(ge=0, le=1 << 46)] | None = None
    delay_ms: Annotated[int, Meta(ge=0, le=TTL_MS_MAX)] | None = None


def _row(context: Context, exchange: Exchange) -> Json:
    policy = context.replica.policies.matching(exchange)
    return shapes.exchange(exchange) | {"policy": policy and policy.name}


@route("GET", "/api/exchanges")
@route("GET", "/api/exchanges/{vhost}")
async def list_exchanges(context: Context, query: ExchangeListing, vhost: str | None = None) -> Any:
    """Exchanges, of any type or of the one named."""
    exchanges = await context.catalogue.of(Exchange, context.vhosts(vhost))
    if query.type:
        exchanges = [exchange for exchange in exchanges if exchange.type == query.type]
    render = each(partial(_row, context))
    return await listed(query, exchanges, attrgetter("name"), render, vhost is not None)


@route("GET", X)
async def get_exchange(context: Context, vhost: str, name: str) -> Json:
    """One exchange. The default exchange is called `amq.default`."""
    return _row(context, context.exchange(vhost, name)[1])


@route("PUT", X, 201, 204)
async def put_exchange(context: Context, vhost: str, name: str, body: ExchangeBody) -> Answer:
    """Declare an exchange."""
    is_new = await context.session(vhost).topology.declare_exchange(
        exchange_name(name),
        body.type,
        durable=body.durable,
        auto_delete=body.auto_delete,
        internal=body.internal,
        arguments=body.arguments or None,
    )
    return created(is_new)


@route("DELETE", X, 204, 200)
async def delete_exchange(
    context: Context, vhost: str, name: str, query: ExchangeDeletion
) -> Answer:
    """Delete an exchange."""
    exchange_id, exchange = context.exchange(vhost, name, "configure")
    if not query.dry_run:
        await context.session(vhost).topology.delete_exchange(exchange.name, query.if_unused)
        return Answer(204)
    if not exchange.name or exchange.name.startswith("amq."):
        raise Refused(Code.ACCESS_REFUSED, f"system exchange '{name}' cannot be deleted")
    return await remove(context, exchange_id, True, query.if_unused)


def _delaying(context: Context, vhost: str, name: str, right: Right) -> int:
    exchange_id, exchange = context.exchange(vhost, name, right)
    if exchange.type != DELAYED:
        raise bad_request(f"exchange '{name}' is of type '{exchange.type}', not '{DELAYED}'")
    return exchange_id


@route("GET", X + "/delayed")
async def list_delayed(context: Context, vhost: str, name: str, query: DelayedQuery) -> Json:
    """The messages that an exchange delays, soonest first. `after` takes the last page's `next`."""
    exchange_id = _delaying(context, vhost, name, "read")
    sought, after = Sought(query), query.after
    items: list[Json] = []
    examined, more = 0, True
    while more and len(items) < query.limit and examined < _EXAMINED_PER_PAGE:
        total, page = await context.core.ask(ListDelayed(exchange_id, after, query.limit + 1))
        for one in page:
            if len(items) == query.limit:
                break
            after, messages = one.id, one.batch.unpack()
            if sought.among(messages):
                row = bodies.to_json(messages, 0, query.truncate)
                items.append({"id": one.id, "due_ms": one.due_ms} | row)
        examined += len(page)
        more = bool(page)
    if more:
        more = bool((await context.core.ask(ListDelayed(exchange_id, after, 1)))[1])
    return {"total_count": total, "items": items, "next": after if more else None}


@route("PUT", X + "/delayed/{id}")
async def reschedule_delayed(
    context: Context, vhost: str, name: str, id: str, body: NewTime
) -> Json:
    """Give a delayed message a new time, and with it a new id."""
    exchange_id = _delaying(context, vhost, name, "configure")
    if (body.due_ms is None) == (body.delay_ms is None):
        raise bad_request("give either 'due_ms' or 'delay_ms'")
    due_ms = body.due_ms or context.core.clock.now_ms() + (body.delay_ms or 0)
    return {"id": await context.core.ask(Reschedule(exchange_id, id, due_ms)), "due_ms": due_ms}


@route("DELETE", X + "/delayed/{id}", 204)
async def cancel_delayed(context: Context, vhost: str, name: str, id: str) -> None:
    """Discard a delayed message."""
    await context.core.ask(Reschedule(_delaying(context, vhost, name, "configure"), id, None))
