"""Reads all that is stored, and plans how to mend what is not as it was written."""

import contextlib
from functools import partial

from keepwhile.actors.model.records import Topic
from keepwhile.store.disk import STORE_OWNER
from keepwhile.store.storage import Damaged
from keepwhile.store.tools import Inspected, Progress
from keepwhile.store.tools.check_data import DataCheck, entries_of, entry_bytes
from keepwhile.store.tools.check_tree import TreeCheck, label
from keepwhile.store.tools.findings import Finding, Plan

REBUILD = "all that can be read is copied into a new file"


def check(storage: Inspected, progress: Progress, in_doubt: range = range(0)) -> Plan:
    """The topics with ids `in_doubt` may have had entries that are no longer there."""
    plan = Plan(storage.name)
    progress("Checking the database", 0, 1)
    for problem in storage.integrity_problems():
        plan.add(Finding("file", "the database", problem, REBUILD, None))
    try:
        _check_rows(storage, plan, progress, in_doubt)
    except Damaged as damage:
        plan.add(Finding("file", "the database", f"{damage}; the check ends here", REBUILD, None))
    return plan


def _check_rows(storage: Inspected, plan: Plan, progress: Progress, in_doubt: range) -> None:
    owners, counts = set(storage.owners()), storage.entry_counts()
    checked = TreeCheck(storage, plan, owners | counts.keys())
    checked.run()
    tree, total = checked.tree, sum(counts.values())
    for owner in sorted(owners | counts.keys()):
        is_topic = tree.get(Topic, owner) is not None
        if owner != STORE_OWNER and owner not in tree.by_id and owner in owners:
            plan.report.deletes_under_way += 1  # The store finishes them.
            continue
        where = "the store" if owner == STORE_OWNER else label(tree, owner)
        try:
            for _ in DataCheck(storage, plan, owner, where).run(is_topic, owner in in_doubt):
                if plan.report.entries % 256 == 1:
                    progress("Checking entries", plan.report.entries, total)
            if not is_topic and owner in counts:
                _drop_orphan_entries(storage, plan, owner)
        except Damaged as damage:
            plan.add(Finding("file", where, str(damage), REBUILD, None))
    with contextlib.suppress(Damaged):  # Then the engine's own check has reported it.
        plan.dropped_payloads = storage.orphan_payloads()
    for payload_id in plan.dropped_payloads:
        finding = Finding("orphan", f"payload {payload_id}", "no entry has it", "it is removed")
        plan.add(finding, f"payload-{payload_id}", partial(storage.payload, payload_id))


def _drop_orphan_entries(storage: Inspected, plan: Plan, owner: int) -> None:
    for row in entries_of(storage, owner):
        plan.writes.dropped_entries.append((owner, row.end))
        problem = f"the entry that ends at position {row.end} belongs to no queue"
        plan.add(
            Finding("orphan", f"node {owner}", problem, "it is removed, with its messages", None),
            f"entry-{owner}-{row.end}",
            partial(entry_bytes, storage, owner, row.end),
        )
