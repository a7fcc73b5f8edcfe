"""What a CONNECT frame asks for: a version, a vhost and heart-beats."""

import ipaddress
import socket

from keepwhile.actors.model.vocabulary import Code, Refused
from keepwhile.gateway.core.front import Front
from keepwhile.gateway.stomp.errors import StompError
from keepwhile.gateway.stomp.wire import VERSIONS, Frame, whole_number

_BEAT_MS_MIN = 1000
_BEAT_MS_MAX = 24 * 3_600_000


def choose_version(frame: Frame) -> str:
    offered = [each.strip() for each in frame.text(b"accept-version", "1.0").split(",")]
    for version in reversed(VERSIONS):
        if version in offered:
            return version
    text = f"supported protocol versions are {', '.join(VERSIONS)}"
    raise StompError(Code.NOT_IMPLEMENTED, text, "Version mismatch")


def choose_heart_beats(frame: Frame) -> tuple[int, int]:
    """Returns the milliseconds between our beats, and between the client's. 0 means none."""
    match [whole_number(each) for each in frame.headers.get(b"heart-beat", b"0,0").split(b",", 2)]:
        case [int(theirs), int(ours)]:
            return _bounded(ours), _bounded(theirs)
    raise Refused(Code.INVALID, "header 'heart-beat' must be two numbers, as in 10000,10000")


def _bounded(beat_ms: int) -> int:
    return beat_ms and min(max(beat_ms, _BEAT_MS_MIN), _BEAT_MS_MAX)


def choose_vhost(front: Front, frame: Frame) -> str:
    """Many clients fill `host` with the address that they dialled, which means the default."""
    host = frame.text(b"host") or "/"
    return host if front.has_vhost(host) or not _is_address(host) else "/"


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return host in ("localhost", socket.gethostname())
    return True
