"""Sends an import to the store, a large one in steps so that no other client waits for it."""

import itertools
from collections.abc import Iterator, Mapping

from keepwhile.actors.link.commands import Import
from keepwhile.actors.model.records import Path, Record
from keepwhile.actors.model.vocabulary import Code, Refused
from keepwhile.gateway.core.core import Core

STEP_ENTRIES = 250


class Interrupted(Refused):
    """A step failed that had passed its trial, because something else changed meanwhile."""

    def __init__(self, cause: Refused, done: int, total: int) -> None:
        text = f"only the first {done} of {total} entries were imported: {cause.text}"
        super().__init__(cause.code, f"{text}; importing them again is safe")


def _steps(whole: Import) -> Iterator[Import]:
    for first in range(0, len(whole.records), STEP_ENTRIES):
        yield Import(whole.records[first : first + STEP_ENTRIES])
    for first in range(0, len(whole.bindings), STEP_ENTRIES):
        yield Import([], whole.bindings[first : first + STEP_ENTRIES])


def _needs(step: Import) -> Iterator[Path]:
    """The paths that a step depends on, each after those that it depends on itself."""
    for record in step.records:
        yield "vhost", getattr(record, "vhost", "")
        yield "user", getattr(record, "user", "")
    for each in step.bindings:
        yield "vhost", each.vhost
        yield "exchange", each.vhost, each.source
        yield "exchange" if each.to_exchange else "topic", each.vhost, each.destination


def _trial(step: Import, planned: Mapping[Path, Record]) -> Import:
    """The store keeps nothing of a trial, so each brings what earlier steps would have made."""
    needed = (planned[path] for path in dict.fromkeys(_needs(step)) if path in planned)
    return Import(list(itertools.chain(needed, step.records)), step.bindings, dry_run=True)


async def send(core: Core, whole: Import, planned: Mapping[Path, Record]) -> None:
    """Nothing is kept unless every step passes its trial. `planned` has the records by path."""
    total, done = len(whole.records) + len(whole.bindings), 0
    if total <= STEP_ENTRIES:
        await core.ask(whole)
        return
    for step in _steps(whole):
        await core.ask(_trial(step, planned))
    for step in _steps(whole):
        try:
            await core.ask(step)
        except Refused as error:
            if not done and error.code is not Code.UNAVAILABLE:
                raise
            raise Interrupted(error, done, total) from None
        done += len(step.records) + len(step.bindings)
