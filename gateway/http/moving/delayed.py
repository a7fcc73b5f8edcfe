"""Moving the messages that an exchange delays."""

from msgspec.structs import replace

from keepwhile.actors.link.commands import ListDelayed, Reschedule
from keepwhile.actors.model.matchers import DELAYED
from keepwhile.actors.model.vocabulary import Code, Refused
from keepwhile.gateway.core.session import Session
from keepwhile.gateway.http.moving.parcels import MESSAGES_MAX, Delayed, Slip, stays, store


def _exchange_id(session: Session, name: str) -> int:
    session.rights.check("configure", "exchange", name)
    exchange_id, exchange = session.replica.exchange(session.vhost, name)
    if exchange.type != DELAYED:
        raise stays(f"exchange '{name}' is not of type {DELAYED}")
    return exchange_id


async def pack(session: Session, name: str) -> tuple[Delayed, Slip] | None:
    exchange_id = _exchange_id(session, name)
    _, page = await session.ask(ListDelayed(exchange_id, "", MESSAGES_MAX))
    if not page:
        return None
    return Delayed(name, page), Slip("delayed", name, ids=[each.id for each in page])


async def unpack(session: Session, parcel: Delayed) -> None:
    exchange_id, now_ms = _exchange_id(session, parcel.exchange), session.now_ms()
    runs = []
    for each in parcel.messages:
        one = each.batch.unpack()
        one.facts = [replace(one.facts_at(0), delay_ms=max(each.due_ms - now_ms, 1))]
        runs.append(one)
    await store(session, exchange_id, runs)


async def remove(session: Session, slip: Slip) -> int:
    exchange_id = _exchange_id(session, slip.name)
    removed = 0
    for answer in [session.ask(Reschedule(exchange_id, each, None)) for each in slip.ids]:
        try:
            await answer
            removed += 1
        except Refused as error:
            if error.code is not Code.NOT_FOUND:  # It fell due meanwhile.
                raise
    return removed
