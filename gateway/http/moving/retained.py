"""Moving retained MQTT messages."""

from msgspec.structs import replace

from keepwhile.actors.link.commands import ReadCells
from keepwhile.actors.model.records import CellWrite
from keepwhile.gateway.core.message import TOPIC_EXCHANGE
from keepwhile.gateway.core.session import Session
from keepwhile.gateway.http.moving.parcels import MESSAGES_MAX, Retained, Slip
from keepwhile.gateway.mqtt import cells


def _removal(session: Session, key: bytes, value: bytes) -> CellWrite:
    return cells.unretain(session.vhost_id, key.removeprefix(cells.RETAINED), value)


async def pack(session: Session) -> tuple[Retained, Slip] | None:
    session.rights.check("read", "exchange", TOPIC_EXCHANGE)
    page = await session.ask(ReadCells(session.vhost_id, cells.RETAINED, None, MESSAGES_MAX))
    if not page:
        return None
    starts = [(key, _removal(session, key, value).if_prefix) for key, value in page]
    return Retained(page), Slip("retained", keys=starts)


async def unpack(session: Session, parcel: Retained) -> None:
    """A will has no time, so what is here stays if either is one."""
    session.routes.check_exchange(TOPIC_EXCHANGE)
    reads = [session.ask(ReadCells(session.vhost_id, key, limit=1)) for key, _ in parcel.cells]
    writes: list[CellWrite] = []
    for (key, value), read in zip(parcel.cells, reads, strict=True):
        message = cells.unpack(value, cells.Retained)
        first, *rest = cells.retain(session.vhost_id, key.removeprefix(cells.RETAINED), message)
        if present := dict(await read).get(key):
            if not 0 < cells.unpack(present, cells.Retained).time_ms < message.time_ms:
                continue
            first = replace(first, if_prefix=_removal(session, key, present).if_prefix)
        writes += [first, *rest]
    await session.write_cells(writes)


async def remove(session: Session, slip: Slip) -> int:
    """One that was replaced meanwhile stays, for the next parcel."""
    session.routes.check_exchange(TOPIC_EXCHANGE)
    await session.write_cells([_removal(session, key, start) for key, start in slip.keys])
    return len(slip.keys)
