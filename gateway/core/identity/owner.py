"""Whoever comes through the owner's socket. It can change the data folder, so it may do all."""

from typing import get_args

from keepwhile.gateway.core.identity.visitor import Right, Visitor


class _Owner(Visitor):
    def rights_in(self, vhost: str) -> set[str]:
        return set(get_args(Right))

    def allows(self, vhost: str, right: Right, name: str) -> bool:
        return True

    def key_pattern(self, vhost: str, right: Right, exchange: str) -> None:
        return None


OWNER = _Owner("(owner)", ("administrator",))
