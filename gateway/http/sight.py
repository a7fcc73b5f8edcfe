"""What one user may learn about the ways of messages."""

from keepwhile.actors.model.reports import Hop
from keepwhile.gateway.http.context import DEFAULT_EXCHANGE, Context
from keepwhile.gateway.http.table import Role


def sees_subject(context: Context, vhost: str, name: str) -> bool:
    """Whether the user may read or write a queue or an exchange, or monitors the broker."""
    rights, name = context.rights(vhost), name or DEFAULT_EXCHANGE
    return context.has(Role.MONITORING) or any(rights.allows(r, name) for r in ("read", "write"))


def seen_hops(context: Context, vhost: str, hops: list[Hop]) -> list[Hop]:
    return [
        hop
        for hop in hops
        if all(sees_subject(context, vhost, name) for name in (hop.source, hop.destination))
    ]
