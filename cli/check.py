"""`keepwhile check`."""

import os
from typing import TYPE_CHECKING

import click
import msgspec

from keepwhile.actors.cluster.map import is_clustered
from keepwhile.actors.host.logs import one_line
from keepwhile.actors.host.moved import refuse_if_moved
from keepwhile.actors.host.runtime import data_path
from keepwhile.actors.host.settings import Settings
from keepwhile.cli.options import with_settings
from keepwhile.cli.progress import progress_bar

if TYPE_CHECKING:
    from keepwhile.store.tools.findings import Report

_SOUND, _DAMAGED, _REPAIRED = 0, 3, 4
_FINDINGS_SHOWN = 100


class _BeyondRepair(click.ClickException):
    exit_code = _DAMAGED


@click.command()
@with_settings("data_dir", "storage")
@click.option("--repair", is_flag=True, help="Mend the damage. The broker must be stopped.")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
def check(settings: Settings, repair: bool, as_json: bool) -> int:
    """Look for damage in the stored data, and say what a repair would lose.

    Without --repair it changes nothing, and the broker may be running. The exit status is 0 if
    all is sound, 1 if it could not check, 3 if there is damage, and 4 if damage was repaired.
    """
    import apsw

    from keepwhile.store.storage import Damaged, OutcomeUnknown, WriteFailed
    from keepwhile.store.tools import repair as tool

    if not is_clustered(settings):
        refuse_if_moved(data_path(settings))
    os.umask(0o077)
    try:
        with progress_bar() as progress:
            report = (tool.repair if repair else tool.examine)(settings, progress)
    except Damaged as damage:
        raise _BeyondRepair(f"{damage}; that is beyond repair, so restore a backup") from None
    except (OSError, OutcomeUnknown, WriteFailed, apsw.Error) as error:
        raise click.ClickException(f"cannot {'repair' if repair else 'check'}: {error}") from None
    click.echo(msgspec.json.encode(report) if as_json else "\n".join(map(one_line, _lines(report))))
    return _REPAIRED if report.repaired else _DAMAGED if report.findings else _SOUND


def _lines(report: "Report") -> list[str]:
    lines, findings = [], report.findings
    for finding in findings[:_FINDINGS_SHOWN]:
        lines.append(f"{finding.where}: {finding.problem}")
        lines.append(f"  {'repaired' if report.repaired else 'with --repair'}: {finding.repair}")
    if len(findings) > _FINDINGS_SHOWN:
        lines.append(f"and {len(findings) - _FINDINGS_SHOWN:,} more, which --json lists")
    read = (
        f"{report.nodes:,} nodes, {report.cells:,} cells, {report.entries:,} entries and "
        f"{report.journal_records:,} journal records, with {report.messages:,} sound messages"
    )
    if not findings:
        return [f"sound: {read}"]
    counts = [finding.messages_lost for finding in findings]
    lost = f"{sum(filter(None, counts)):,}{' and an unknown number' if None in counts else ''}"
    lines.append(f"checked {read}")
    if report.repaired:
        lines.append(f"repaired; messages lost: {lost}; the old bytes are in {report.copies}")
    else:
        lines.append(f"damaged; messages that a repair would lose: {lost}")
        lines.append("to mend it, stop the broker and run this again with --repair")
    return lines
