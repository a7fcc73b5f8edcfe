"""`keepwhile keygen`: a CURVE key for a broker or a client."""

from pathlib import Path

import click

from keepwhile.actors.link.curve import create_key_file, read_key_file


@click.command()
@click.argument("file", type=click.Path(path_type=Path, readable=False))
def keygen(file: Path) -> None:
    """Write a secret CURVE key to FILE, and print its public key.

    If FILE exists it is left as it is, and its public key is printed.
    """
    try:
        click.echo(read_key_file(file).public if file.exists() else create_key_file(file))
    except OSError as error:
        raise click.ClickException(f"cannot use {file}: {error.strerror}") from None
    except ValueError as error:
        raise click.ClickException(f"{file} exists, and is not a key file: {error}") from None
