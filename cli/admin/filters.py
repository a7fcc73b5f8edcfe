"""The options by which `why`, `peek` and `replay` pick messages."""

from collections.abc import Callable
from typing import TypeVar

import click

_Command = TypeVar("_Command", bound=Callable[..., None])

_OPTIONS = (
    click.option("--message-id", metavar="ID", help="Only messages with this id."),
    click.option("--correlation-id", metavar="ID", help="Only those with this correlation id."),
    click.option("--header", "-H", metavar="NAME=VALUE", help="Only those with this header."),
    click.option("--routing-key", metavar="KEY", help="Only those with this key or MQTT topic."),
)


def filters(command: _Command) -> _Command:
    """They arrive under the names that the HTTP API has for them."""
    for option in reversed(_OPTIONS):
        command = option(command)
    return command
