"""What `amq.rabbitmq.event` tells: changes to the tree, and connections that come and go."""

from typing import Any

from keepwhile.actors.host.clock import Clock
from keepwhile.actors.model import records
from keepwhile.actors.model.own_exchanges import EVENT, EVENT_VHOST
from keepwhile.gateway.core.announcer import Announcer
from keepwhile.gateway.core.message import Message
from keepwhile.gateway.core.replica import Replica

_DECLARED = ("vhost", "name", "type", "durable", "auto_delete", "arguments")
# The first words of the routing key, its last for a put and for a removal, and the headers.
# Parameters are left out, since their values may hold passwords.
_KINDS: dict[type, tuple[str, str, str, tuple[str, ...]]] = {
    records.Topic: ("queue", "created", "deleted", _DECLARED),
    records.Exchange: ("exchange", "created", "deleted", (*_DECLARED, "internal")),
    records.Binding: ("binding", "created", "deleted", ("arguments",)),
    records.Vhost: ("vhost", "created", "deleted", ("name",)),
    records.User: ("user", "created", "deleted", ("name",)),
    records.Permission: ("permission", "created", "deleted", ("user", "vhost")),
    records.TopicPermission: ("topic.permission", "created", "deleted", ("user", "vhost")),
    records.Policy: ("policy", "set", "cleared", ("vhost", "name", "pattern", "definition")),
}


class Events:
    def __init__(self, replica: Replica, announcer: Announcer, clock: Clock) -> None:
        self._replica = replica
        self._announcer = announcer
        self._clock = clock

    @property
    def wanted(self) -> bool:
        return self._announcer.is_heard(EVENT_VHOST, EVENT)

    def tell(self, key: str, headers: dict[str, Any]) -> None:
        now_ms = self._clock.now_ms()
        headers = headers | {"timestamp_in_ms": now_ms}
        message = Message(headers=headers, persistent=True, timestamp_ms=now_ms)
        self._announcer.announce(EVENT_VHOST, EVENT, key, message)

    def tree_changed(
        self,
        gateway: str,
        put: list[records.Node],
        removals: list[records.Removal],
        known: set[int],
    ) -> None:
        """`known` has the ids that `put` replaced. All gateways hear, and the oldest one tells."""
        oldest = min(self._replica.all(records.Gateway), key=lambda each: each[0], default=None)
        if oldest is None or oldest[1].incarnation != gateway:
            return
        gone = {each.node.id: each.node for each in removals}
        for removal in removals:
            self._tell_of(removal.node, gone, {"reason": removal.why})
        for node in put:
            if node.id not in known or isinstance(node.record, records.Policy | records.Permission):
                self._tell_of(node, gone, {})

    def _tell_of(
        self, node: records.Node, gone: dict[int, records.Node], headers: dict[str, Any]
    ) -> None:
        record = node.record
        if type(record) not in _KINDS:
            return
        subject, on_put, on_removal, fields = _KINDS[type(record)]
        headers |= {name: getattr(record, name) for name in fields}
        if isinstance(record, records.Binding):
            headers["routing_key"] = record.key
            for end, end_id in (("source", record.source), ("destination", record.destination)):
                found = gone.get(end_id) or self._replica.by_id.get(end_id)
                if found and isinstance(found.record, records.Topic | records.Exchange):
                    headers[f"{end}_kind"] = _KINDS[type(found.record)][0]
                    headers[f"{end}_name"], headers["vhost"] = found.record.name, found.record.vhost
        self.tell(f"{subject}.{on_removal if node.id in gone else on_put}", headers)
