"""All of a gateway's sessions, and what the tree's changes mean for them."""

# Compiled by mypyc.

from keepwhile.actors.model import records
from keepwhile.actors.model.vocabulary import Code, Refused
from keepwhile.gateway.core.access import Rights
from keepwhile.gateway.core.account import Client
from keepwhile.gateway.core.services import Services
from keepwhile.gateway.core.session import Session


class Sessions:
    def __init__(self, services: Services) -> None:
        self.by_number: dict[int, Session] = {}
        self.opened = 0
        self._services = services
        self._internal: dict[int, Session] = {}  # The broker's own, which are not listed.

    def open(self, client: Client, user: str, vhost: str, client_id: str = "") -> Session:
        """`user` comes from `Logins`. `client_id` fills `{client_id}` in topic permissions."""
        if self._services.pressure.stopping:
            raise Refused(Code.SHUTDOWN, "the gateway is shutting down")
        rights = Rights(self._services.replica, user, vhost, client_id)
        rights.check_vhost()
        self.opened += 1
        return Session(self._services, client, rights, self.by_number)

    def open_internal(self, client: Client, vhost: str) -> Session:
        """A session that no user owns, and that has no rights."""
        return self.open_with_rights(client, Rights(self._services.replica, "", vhost))

    def open_with_rights(self, client: Client, rights: Rights) -> Session:
        """A session that no user owns."""
        return Session(self._services, client, rights, self._internal)

    def connection_removed(self, connection: records.Connection, removal: records.Removal) -> None:
        session = self.by_number.get(connection.number)
        if session is not None and session.connection == connection:
            code = Code.TAKEN_OVER if removal.taken_over else Code.FORCED
            session.end(Refused(code, f"the connection was closed: {removal.why}"))

    def recheck_rights(self, users: dict[str, None]) -> None:
        affected = [session for session in self.by_number.values() if session.user in users]
        self._services.turns.spread(affected, _recheck_rights)

    def end_all(self, error: Refused) -> None:
        for session in [*self.by_number.values(), *self._internal.values()]:
            session.end(error)


def _recheck_rights(session: Session) -> None:
    try:
        session.recheck_rights()
    except Exception as error:
        session.fault(error)
