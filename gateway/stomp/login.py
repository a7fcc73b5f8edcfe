"""What a CONNECT frame asks for: a version, a user, a vhost and heart-beats."""

import ipaddress
import socket

from keepwhile.actors.model.vocabulary import Code, Refused
from keepwhile.gateway.core.access import Peer
from keepwhile.gateway.core.core import Core
from keepwhile.gateway.stomp.frames import VERSIONS, Frame, Version, whole_number

_BEAT_MS_MIN = 1000
_BEAT_MS_MAX = 24 * 3_600_000


def choose_version(frame: Frame) -> Version:
    offered = [each.strip() for each in frame.headers.get("accept-version", "1.0").split(",")]
    for version in reversed(VERSIONS):
        if version in offered:
            return version
    raise Refused(Code.NOT_IMPLEMENTED, f"supported protocol versions are {', '.join(VERSIONS)}")


def choose_heart_beats(frame: Frame) -> tuple[int, int]:
    """The milliseconds between our beats, and between the client's. 0 is none."""
    numbers = [whole_number(each) for each in frame.headers.get("heart-beat", "0,0").split(",", 2)]
    match numbers:
        case [int(theirs), int(ours)]:
            return _bounded(ours), _bounded(theirs)
    raise Refused(Code.INVALID, "header 'heart-beat' must be two numbers, as in 10000,10000")


def _bounded(beat_ms: int) -> int:
    return beat_ms and min(max(beat_ms, _BEAT_MS_MIN), _BEAT_MS_MAX)


async def authenticate(core: Core, frame: Frame, peer: Peer) -> tuple[str, str]:
    """The user, and the mechanism under its SASL name."""
    login, passcode = frame.headers.get("login", ""), frame.headers.get("passcode", "")
    return await core.logins.by_credentials(login, passcode.encode(), peer)


def choose_vhost(core: Core, frame: Frame) -> str:
    """Many clients fill `host` with the address that they dialled, which means the default."""
    host = frame.headers.get("host") or "/"
    return host if core.replica.id_at("vhost", host) or not _is_address(host) else "/"


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return host in ("localhost", socket.gethostname())
    return True
