"""What `keepwhile migrate keepwhile` carries from one cluster to another."""

import base64
from typing import Literal

from msgspec import Struct, msgpack

from keepwhile.actors.host.settings import MIB
from keepwhile.actors.model.records import Gateway
from keepwhile.actors.model.vocabulary import MQTT_SESSION_PREFIX
from keepwhile.gateway.http.context import Context
from keepwhile.gateway.http.moving import delayed, parcels, retained, sessions
from keepwhile.gateway.http.table import Json, Role, bad_request, route

_PATH = "/api/moving/{vhost}/"
_REMOVERS = {"delayed": delayed.remove, "retained": retained.remove, "session": sessions.remove}


class PackBody(Struct, forbid_unknown_fields=True):
    """`name` is that of the exchange, or of the session as it is listed."""

    kind: Literal["delayed", "retained", "session"]
    name: str = ""


class ParcelBody(Struct, forbid_unknown_fields=True):
    parcel: bytes


class SlipBody(Struct, forbid_unknown_fields=True):
    slip: bytes


def _text(value: Struct) -> str:
    return base64.b64encode(msgpack.encode(value)).decode()


@route("POST", _PATH + "pack", 200, 409, role=Role.ADMINISTRATOR, slow=True)
async def pack_parcel(context: Context, vhost: str, body: PackBody) -> Json:
    """Copy the next delayed or retained messages, or an MQTT session. Null if none is left."""
    session = context.session(vhost)
    packed: tuple[parcels.Content, parcels.Slip] | None
    if body.kind == "delayed":
        packed = await delayed.pack(session, body.name)
    elif body.kind == "retained":
        packed = await retained.pack(session)
    else:
        packed = await sessions.pack(session, MQTT_SESSION_PREFIX + body.name)
    return {"parcel": packed and _text(parcels.Parcel(session.connection.gateway, *packed))}


@route(
    "POST", _PATH + "unpack", 200, 409, role=Role.ADMINISTRATOR, slow=True, body_bytes_max=256 * MIB
)
async def unpack_parcel(context: Context, vhost: str, body: ParcelBody) -> Json:
    """Store what another cluster has packed. Answers with a slip once that is on disk."""
    session, parcel = context.session(vhost), parcels.opened(body.parcel, parcels.Parcel)
    if any(each.incarnation == parcel.gateway for _, each in context.replica.all(Gateway)):
        raise bad_request("the old cluster and the new one are the same")
    if isinstance(parcel.content, parcels.Delayed):
        await delayed.unpack(session, parcel.content)
    elif isinstance(parcel.content, parcels.Retained):
        await retained.unpack(session, parcel.content)
    else:
        await sessions.unpack(session, parcel.content)
    return {"slip": _text(parcel.slip)}


@route(
    "POST", _PATH + "remove", 200, 409, role=Role.ADMINISTRATOR, slow=True, body_bytes_max=64 * MIB
)
async def remove_parcel(context: Context, vhost: str, body: SlipBody) -> Json:
    """Remove what another cluster has confirmed with this slip."""
    slip = parcels.opened(body.slip, parcels.Slip)
    return {"messages": await _REMOVERS[slip.kind](context.session(vhost), slip)}
