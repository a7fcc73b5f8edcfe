"""The progress bar of every command that takes a while."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar(
    doing: str = "", wanted: bool = True
) -> Iterator[Callable[[str, int, int | None], None]]:
    """Shows a bar on a terminal's standard error.

    Yields a function of the present stage's name, its part that is done, and its total.
    """
    if not wanted or not sys.stderr.isatty():
        yield lambda stage, done, total: None
        return
    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TextColumn("{task.fields[count]}"),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task(doing, total=None, count="")
        yield lambda stage, done, total: bar.update(
            task, description=stage, completed=done, total=total, count=f"{done:,}"
        )
