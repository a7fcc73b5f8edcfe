"""The handshake that turns an HTTP request into MQTT or STOMP over WebSocket."""

import re
from collections.abc import Iterable
from urllib.parse import urlsplit

from aiohttp import web
from wsproto.connection import SERVER
from wsproto.events import AcceptConnection
from wsproto.handshake import H11Handshake
from wsproto.utilities import RemoteProtocolError

from keepwhile.gateway.core.core import Core
from keepwhile.gateway.http import guards
from keepwhile.gateway.http.accepting import socket_of
from keepwhile.gateway.http.table import missing
from keepwhile.gateway.http.websocket import WebSocket
from keepwhile.gateway.mqtt.connection import MqttConnection
from keepwhile.gateway.stomp.connection import StompConnection
from keepwhile.gateway.stomp.wire import split_written

PATHS = ("/ws", "/mqtt", "/stomp")

# Each subprotocol has a path of its own beside /ws. We prefer them in this order.
_SUBPROTOCOLS = {
    **dict.fromkeys(("mqtt", "mqttv3.1"), "/mqtt"),
    **dict.fromkeys(("v12.stomp", "v11.stomp", "v10.stomp", "stomp"), "/stomp"),
}
_HANDSHAKE_HEADERS = ("Connection", "Upgrade", "Sec-WebSocket-Key", "Sec-WebSocket-Version")
# A key is 16 bytes in base 64, which wsproto does not check.
_KEY = re.compile(r"[A-Za-z0-9+/]{22}==")


async def upgrade(core: Core, request: web.Request, only_path: str = "") -> web.StreamResponse:
    """This needs no HTTP authentication: the client logs in inside its protocol."""
    if request.method != "GET":
        raise missing("such route")
    if not _origin_allowed(request, core.settings.websocket_origins):
        raise web.HTTPForbidden(text="this Origin is not in the setting websocket_origins")
    path = only_path or request.path
    subprotocol = _choose_subprotocol(request, path)
    acceptance = _accept(request, subprotocol)
    peer = guards.peer(core, request)[:2]
    if socket_of(request).is_closing():
        raise ConnectionResetError
    socket = socket_of(request).take_back()
    socket.write(acceptance)
    # MQTT clients must name their subprotocol, but STOMP clients often name none.
    mqtt = _SUBPROTOCOLS.get(subprotocol or "", path) == "/mqtt"
    engine = MqttConnection(core.front) if mqtt else StompConnection(core.front)
    websocket = WebSocket(socket, core.transport(engine), None if mqtt else split_written, peer)
    socket.set_protocol(websocket)
    websocket.connection_made(socket)
    return web.Response(status=101)


def _header(request: web.Request, name: str) -> str:
    """Several lines of one header mean the same as one line with commas."""
    return ",".join(request.headers.getall(name, ()))


def _choose_subprotocol(request: web.Request, asked: str) -> str | None:
    offered = [each.strip() for each in _header(request, "Sec-WebSocket-Protocol").split(",")]
    for name, path in _SUBPROTOCOLS.items():
        if name in offered and asked in ("/ws", path):
            return name
    if any(offered):
        raise web.HTTPBadRequest(text=f"no subprotocol that {request.path} speaks was offered")
    return None


def _accept(request: web.Request, subprotocol: str | None) -> bytes:
    """Returns the response that completes the handshake."""
    refusal = "this path takes only WebSocket connections"
    given = {name: _header(request, name).strip() for name in _HANDSHAKE_HEADERS}
    # wsproto gets only printable ASCII, since it has no clean error for anything else.
    printable = re.fullmatch(r"[\t -~]*", "".join(given.values()))
    if not printable or not _KEY.fullmatch(given["Sec-WebSocket-Key"]):
        raise web.HTTPBadRequest(text=refusal)
    given |= {"Host": "keepwhile", "Sec-WebSocket-Protocol": subprotocol or ""}
    handshake = H11Handshake(SERVER)
    try:
        handshake.initiate_upgrade_connection(
            [(name.encode(), value.encode()) for name, value in given.items()], "/"
        )
    except RemoteProtocolError as error:
        if getattr(error.event_hint, "status_code", None) == web.HTTPUpgradeRequired.status_code:
            supported = {"Sec-WebSocket-Version": "13"}
            raise web.HTTPUpgradeRequired(headers=supported, text="use version 13") from None
        raise web.HTTPBadRequest(text=refusal) from None
    return handshake.send(AcceptConnection(subprotocol))


def _origin_allowed(request: web.Request, allowed: Iterable[str]) -> bool:
    """Without this, any page in a browser on this machine could log in as guest."""
    origin = request.headers.get("Origin")
    if origin is None:
        return True
    if any(each == "*" or each.rstrip("/").lower() == origin.lower() for each in allowed):
        return True
    try:
        page, own = urlsplit(origin), urlsplit(f"//{request.host}")
        default_port = 443 if page.scheme == "https" else 80
        same_port = (page.port or default_port) == (own.port or default_port)
    except ValueError:
        return False
    return same_port and page.hostname is not None and page.hostname == own.hostname
