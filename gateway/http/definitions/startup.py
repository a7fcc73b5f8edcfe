"""The setting `definitions_file`."""

import logging
from pathlib import Path

from keepwhile.actors.host.settings import StartupError
from keepwhile.actors.link.commands import Put, Status
from keepwhile.actors.model.records import Parameter, User
from keepwhile.gateway.core.core import Core
from keepwhile.gateway.http.definitions import applying, importing

log = logging.getLogger(__name__)


async def import_at_start(core: Core) -> None:
    """Imports once for each boot of the broker, so that a new gateway undoes no later change."""
    done = Parameter("", "definitions", "imported", (await core.stores.tree.ask(Status())).boot)
    if core.replica.at(Parameter, *done.path) == done:
        return
    path = core.settings.definitions_file
    try:
        plan = await importing.plan(core, Path(path).expanduser().read_bytes(), None, False)
        await importing.apply(core, plan)
        await core.ask(Put(done))
    except OSError as error:
        raise StartupError(f"{path}: cannot read the definitions: {error.strerror}") from None
    except (importing.Rejected, applying.Interrupted) as error:
        raise StartupError(f"{path}: {error}") from None
    for warning in plan.warnings:
        log.warning("%s: %s", path, warning)
    log.info("imported the definitions in %s", path)
    _warn_of_default_user(core, plan)


def _warn_of_default_user(core: Core, plan: importing.Plan) -> None:
    """RabbitMQ makes no default user when it starts from definitions, so nobody expects one."""
    name = core.settings.default_user
    user = core.replica.at(User, "user", name)
    if name != "guest" or user is None or user in plan.command.records:
        return
    anonymous = core.settings.anonymous_user == name
    log.warning(
        "the user 'guest' exists although the definitions lack it%s; to be rid of it, delete it "
        'and set default_user and anonymous_user to ""',
        ", and clients on loopback without a login act as it" if anonymous else "",
    )
