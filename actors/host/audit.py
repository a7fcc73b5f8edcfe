"""The audit log: who logged in, and who changed what, from where. It is part of the log."""

import logging
from typing import NamedTuple

_changes = logging.getLogger("keepwhile.audit")
_logins = logging.getLogger("keepwhile.audit.logins")


class Actor(NamedTuple):
    user: str
    host: str
    protocol: str


def choose(level: str) -> None:
    """Applies the setting `audit_log`, which does not depend on `log_level`."""
    _changes.setLevel(logging.WARNING if level == "off" else logging.INFO)
    _logins.setLevel(logging.INFO if level == "all" else logging.WARNING)


def wants_logins() -> bool:
    return _logins.isEnabledFor(logging.INFO)


def logged_in(actor: Actor, vhost: str | None) -> None:
    _write(_logins, actor, "logged in", vhost)


def refused_login(actor: Actor, why: str) -> None:
    _write(_changes, actor, why, None)


def did(actor: Actor, action: str, vhost: str | None = None) -> None:
    _write(_changes, actor, action, vhost)


def _write(log: logging.Logger, actor: Actor, action: str, vhost: str | None) -> None:
    fields = {**actor._asdict(), "vhost": vhost, "action": action}
    place = "" if vhost is None else f" in vhost {vhost!r}"
    who = f"user {actor.user!r}" if actor.user else "a client"
    text = "audit: %s at %s over %s%s: %s"
    log.info(text, who, actor.host, actor.protocol, place, action, extra={"audit": fields})
