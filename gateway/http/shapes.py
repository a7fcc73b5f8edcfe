"""Records in the shapes that RabbitMQ's API and its definitions files share."""

from keepwhile.actors.host.settings import Settings
from keepwhile.actors.model import records
from keepwhile.actors.model.nodes import Nodes
from keepwhile.gateway.core.replica import Replica
from keepwhile.gateway.http.table import Json

# Users set only the parameters of these two components directly.
CLUSTER = "cluster"
GLOBAL = "global"
_DECLARED = ("name", "vhost", "type", "durable", "auto_delete")


def split_tags(tags: str | list[str]) -> tuple[str, ...]:
    words = tags.split(",") if isinstance(tags, str) else tags
    return tuple(word.strip() for word in words if word.strip())


def _fields(record: records.Record, *names: str) -> Json:
    return {name: getattr(record, name) for name in names}


def vhost(record: records.Vhost) -> Json:
    metadata = _fields(record, "description", "tags", "default_queue_type")
    return {"name": record.name, **metadata, "metadata": metadata}


def permission(record: records.Permission) -> Json:
    return _fields(record, "user", "vhost", "configure", "write", "read")


def topic_permission(record: records.TopicPermission) -> Json:
    return _fields(record, "user", "vhost", "exchange", "write", "read")


def policy(record: records.Policy) -> Json:
    scope = _fields(record, "vhost", "name", "pattern") | {"apply-to": record.apply_to}
    return scope | _fields(record, "definition", "priority")


def cluster(record: records.Parameter) -> Json:
    """A cluster's password is never shown."""
    return {"name": record.name} | {k: v for k, v in record.value.items() if k != "password"}


def exchange(record: records.Exchange) -> Json:
    return _fields(record, *_DECLARED, "internal", "arguments")


def queue(record: records.Topic) -> Json:
    return _fields(record, *_DECLARED, "arguments")


def binding(replica: Replica, record: records.Binding) -> Json | None:
    """Returns None if one of its ends has gone meanwhile."""
    source = replica.get(records.Exchange, record.source)
    to_queue = replica.get(records.Topic, record.destination)
    destination = to_queue or replica.get(records.Exchange, record.destination)
    if source is None or destination is None:
        return None
    return {
        "source": source.name,
        "vhost": source.vhost,
        "destination": destination.name,
        "destination_type": "queue" if to_queue else "exchange",
        "routing_key": record.key,
        "arguments": record.arguments,
    }


def default_policy(definition: Json) -> records.Parameter:
    vhost, component, name = map(str, records.DEFAULT_POLICY_PATH[1:])
    return records.Parameter(vhost, component, name, definition)


def parameters(replica: Nodes, component: str) -> list[records.Parameter]:
    found = (each for _, each in replica.all(records.Parameter) if each.component == component)
    return sorted(found, key=lambda each: each.name)


def cluster_name(replica: Replica, settings: Settings) -> str:
    given = replica.at(records.Parameter, "parameter", "", GLOBAL, "cluster_name")
    return str(given.value) if given else settings.cluster_name
