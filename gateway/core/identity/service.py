"""A web service that checks logins, as for RabbitMQ's HTTP authentication back end."""

import asyncio
from collections.abc import Mapping
from itertools import islice

from keepwhile.actors.host.settings import Settings
from keepwhile.actors.model.nodes import Nodes
from keepwhile.actors.model.records import Vhost
from keepwhile.actors.model.vocabulary import Code, Refused
from keepwhile.gateway.core.identity.provider import Provider, unavailable
from keepwhile.gateway.core.identity.scopes import ScopedVisitor
from keepwhile.gateway.core.identity.visitor import Visitor

_VHOSTS_MAX = 50


class LoginService:
    """It answers `deny`, or `allow` and then the user's tags and scopes.

    Everything is asked during the login, so that no check of a right ever has to wait.
    """

    def __init__(self, settings: Settings, tree: Nodes) -> None:
        self._settings = settings
        self._tree = tree
        self._provider = Provider(settings)

    async def check(self, name: str, password: bytes, host: str) -> Visitor:
        fields: dict[str, str | bytes] = {"username": name, "password": password}
        words = await self._ask(self._settings.auth_http_url, fields)
        if words is None:
            raise Refused(Code.LOGIN_FAILED, f"login refused for user '{name}'")
        scopes = [word if ":" in word else f"tag:{word.lower()}" for word in words]
        user = ScopedVisitor(name, [*scopes, *self._settings.auth_http_scopes], {"username": name})
        if self._settings.auth_http_vhost_url:
            user.confine_to(await self._open_vhosts(user, host))
        return user

    async def _open_vhosts(self, user: Visitor, host: str) -> list[str]:
        """AMQP names its vhost only after the login, and one HTTP request may span them all."""
        in_scope = (each.name for _, each in self._tree.all(Vhost) if user.rights_in(each.name))
        vhosts = list(islice(in_scope, _VHOSTS_MAX + 1))
        if len(vhosts) > _VHOSTS_MAX:
            why = f"its scopes cover over {_VHOSTS_MAX} vhosts, too many for auth_http_vhost_url"
            raise Refused(Code.LOGIN_FAILED, f"login refused for user '{user.name}': {why}")
        url = self._settings.auth_http_vhost_url
        fields = {"username": user.name, "ip": host, "tags": " ".join(user.tags)}
        asked = [asyncio.create_task(self._ask(url, fields | {"vhost": each})) for each in vhosts]
        try:
            answers = await asyncio.gather(*asked)
        finally:
            for task in asked:
                task.cancel()
        return [vhost for vhost, words in zip(vhosts, answers, strict=True) if words is not None]

    async def _ask(self, url: str, fields: Mapping[str, str | bytes]) -> list[str] | None:
        """Returns the words after `allow`, or None for `deny`."""
        answer = await self._provider.ask(self._settings.auth_http_method.upper(), url, fields)
        verdict, *words = answer.decode(errors="replace").split() or [""]
        if verdict.lower() not in ("allow", "deny"):
            raise unavailable(url, "it answered neither allow nor deny")
        return words if verdict.lower() == "allow" else None
