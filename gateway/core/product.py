"""What the broker calls itself."""

from keepwhile import __version__
from keepwhile.actors.host.settings import Settings

# Clients and tools choose features by it. RabbitMQ's AMQP 1.0 client wants at least this one
# before it tells a consumer whether it is the active one.
RABBITMQ_VERSION = "4.3.0"


def product_and_version(settings: Settings) -> dict[str, str]:
    if settings.identify_as_rabbitmq:
        return {"product": "RabbitMQ", "version": RABBITMQ_VERSION}
    return {"product": "Keepwhile", "version": __version__}
