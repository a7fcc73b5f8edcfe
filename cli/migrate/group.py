"""The `migrate` commands."""

import click

from keepwhile.cli.migrate.cluster import cluster
from keepwhile.cli.migrate.mosquitto import mosquitto
from keepwhile.cli.migrate.rabbitmq import rabbitmq


@click.group()
def migrate() -> None:
    """Move in from another broker."""


migrate.add_command(cluster)
migrate.add_command(mosquitto)
migrate.add_command(rabbitmq)
