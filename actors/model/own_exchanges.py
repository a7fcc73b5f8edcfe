"""The exchanges on which the broker itself publishes. Each is made when it is first bound."""

from keepwhile.actors.model.records import Exchange, Parameter

EVENT = "amq.rabbitmq.event"
TRACE = "amq.rabbitmq.trace"
EVENT_VHOST = "/"
TRACING = "vhost-tracing"


def own_exchange(vhost: str, name: str) -> Exchange | None:
    if name == TRACE or (name == EVENT and vhost == EVENT_VHOST):
        return Exchange(vhost, name, "topic", internal=True)
    return None


def tracing(vhost: str) -> Parameter:
    """While this record exists, the vhost's messages are copied to its trace exchange."""
    return Parameter(vhost, TRACING, "firehose", True)
