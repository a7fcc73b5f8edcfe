"""`keepwhile backup`."""

from pathlib import Path

import click

from keepwhile.actors.cluster.map import is_clustered
from keepwhile.actors.host.moved import refuse_if_moved
from keepwhile.actors.host.runtime import data_path
from keepwhile.actors.host.settings import MIB, Settings
from keepwhile.cli.options import with_settings
from keepwhile.cli.progress import progress_bar


@click.command()
@with_settings("data_dir")
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path, readable=False))
def backup(settings: Settings, folder: Path) -> None:
    """Copy a broker's data into the new folder DIR, while it runs.

    The copy has all that was confirmed before this command began. `keepwhile restore` puts it
    back.
    """
    from keepwhile.store.storage import Damaged
    from keepwhile.store.tools.backup import back_up

    if is_clustered(settings):
        raise click.ClickException(
            "the data is in PostgreSQL: back it up with pg_dump or pg_basebackup"
        )
    refuse_if_moved(data_path(settings))
    try:
        with progress_bar() as progress:
            size = back_up(data_path(settings), folder, progress)
    except Damaged as damage:
        raise click.ClickException(f"{damage}; see `keepwhile check`") from None
    click.echo(f"backed up {size / MIB:.1f} MiB to {folder}")
