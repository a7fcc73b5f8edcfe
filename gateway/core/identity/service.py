"""A web service that checks passwords, as for RabbitMQ's HTTP authentication back end."""

from keepwhile.actors.host.settings import Settings
from keepwhile.actors.model.vocabulary import Code, Refused
from keepwhile.gateway.core.identity.provider import Provider, unavailable
from keepwhile.gateway.core.identity.scopes import ScopedVisitor
from keepwhile.gateway.core.identity.visitor import Visitor


class LoginService:
    """It answers `deny`, or `allow` and then the user's tags and scopes."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._provider = Provider(settings)

    async def check(self, name: str, password: bytes) -> Visitor:
        url, method = self._settings.auth_http_url, self._settings.auth_http_method.upper()
        answer = await self._provider.ask(method, url, {"username": name, "password": password})
        verdict, *words = answer.decode(errors="replace").split() or [""]
        if verdict.lower() == "deny":
            raise Refused(Code.LOGIN_FAILED, f"login refused for user '{name}'")
        if verdict.lower() != "allow":
            raise unavailable(url, "it answered neither allow nor deny")
        scopes = [word if ":" in word else f"tag:{word.lower()}" for word in words]
        return ScopedVisitor(name, [*scopes, *self._settings.auth_http_scopes], {"username": name})
