"""`keepwhile migrate rabbitmq`."""

import json
import signal
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import BinaryIO

import click

from keepwhile.actors.model.vocabulary import Refused
from keepwhile.cli.admin import output
from keepwhile.cli.admin.api import Api, Exit, Failure, Json
from keepwhile.cli.admin.remote import remote
from keepwhile.cli.migrate import rabbitmq_conf
from keepwhile.cli.migrate.rabbitmq_mover import Mover
from keepwhile.cli.migrate.rabbitmq_plan import Plan, key_of, label
from keepwhile.cli.migrate.rabbitmq_sides import RabbitMq, Sides, queues_of
from keepwhile.cli.progress import progress_bar
from keepwhile.gateway.bridges.uris import Uri

_NEW_DEFINITIONS_SECONDS = 5
# RabbitMQ's API tells of a queue as it was up to 5 s ago.
_STATISTICS_SECONDS = 12

_warn = partial(output.say, err=True)


@click.command()
@remote
@click.argument("http_url")
@click.option("--amqp", metavar="AMQP_URL", help="[default: the host and login of HTTP_URL]")
@click.option("--plan", "only_plan", is_flag=True, help="Change nothing; say what would happen.")
@click.option("--follow", is_flag=True, help="Go on until interrupted, while applications move.")
@click.option("--back", is_flag=True, help="Move from Keepwhile to RabbitMQ.")
@click.option("--rabbitmq-conf", "conf", type=click.File("rb"), help="Print matching settings.")
@click.option("--rabbitmq-password", envvar="RABBITMQ_PASSWORD", help="Or set RABBITMQ_PASSWORD.")
@click.option("--rabbitmq-ca-file", metavar="FILE", help="For an HTTP_URL with https.")
def rabbitmq(
    api: Api,
    http_url: str,
    amqp: str | None,
    only_plan: bool,
    follow: bool,
    back: bool,
    conf: BinaryIO | None,
    rabbitmq_password: str | None,
    rabbitmq_ca_file: str | None,
) -> None:
    """Bring RabbitMQ's definitions and messages here.

    HTTP_URL is its management API, such as http://admin:secret@old-broker:15672.
    After an interruption, run the same command again.
    """
    report: Json = {} if back else _settings(conf)
    with closing(RabbitMq(http_url, rabbitmq_password, rabbitmq_ca_file)) as theirs:
        sides = Sides(api, theirs, back)
        plan = sides.plan()
        mover = Mover(api, _checked(amqp or theirs.amqp_url()), back, _warn)
        if not only_plan:
            mover.remove_shovels()
        report |= _summary(plan, sides.define(plan, dry_run=only_plan))
        if not api.as_json:
            _print_plan(report, only_plan)
        if not only_plan:
            report["queues"] = _move(sides, plan, mover, follow, back)
    if api.as_json:
        output.print_json(report)
    elif not only_plan:
        _print_counts(report["queues"], back)
    if stuck := [each for each in report["queues"] if each.get("error")]:
        text = f"{output.counted(len(stuck), 'queue')} could not be emptied; {stuck[0]['error']}"
        raise Failure(Exit.FAILED, text)


def _checked(amqp_url: str) -> str:
    try:
        if not Uri.parse(amqp_url, "amqp", "--amqp").host:
            raise click.UsageError("'--amqp' has no host")
    except Refused as error:
        raise click.UsageError(error.text) from None
    return amqp_url


def _settings(conf: BinaryIO | None) -> Json:
    try:
        matched = rabbitmq_conf.match(conf.read()) if conf else rabbitmq_conf.Matched()
    except rabbitmq_conf.Mistake as mistake:
        raise Failure(Exit.FAILED, f"{conf and conf.name}: {mistake}") from None
    return {
        "settings": matched.settings | rabbitmq_conf.WITHOUT_GUEST,
        "unmatched": matched.unmatched,
    }


def _summary(plan: Plan, notes: list[str]) -> Json:
    return {
        "definitions": {section: len(entries) for section, entries in plan.definitions.items()},
        "differences": [*map(str, plan.differences), *notes],
        "queues": [
            {"vhost": each["vhost"], "name": each["name"], "messages": each.get("messages")}
            for each in plan.queues
        ],
    }


def _move(sides: Sides, plan: Plan, mover: Mover, follow: bool, back: bool) -> list[Json]:
    before = _counts(sides.destination)
    mover.add(plan.queues)
    mover.resume_streams(before)
    former = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with progress_bar("Moving") as show:
            (_follow if follow else _drain)(sides, mover, partial(_show, show, mover))
    except KeyboardInterrupt:
        if not follow:
            raise
        sides.source.close()  # The interruption may have cut a request short.
        sides.destination.close()
        mover.look(follow)
    finally:
        signal.signal(signal.SIGTERM, former)
        sides.source.close()
        sides.destination.close()
        mover.remove_shovels()
        mover.save_offsets()
    return _compared(sides, mover, before, back)


def _show(show: Callable[[str, int, int | None], None], mover: Mover) -> None:
    moves = mover.moves.values()
    moved = sum(move.moved for move in moves)
    left = sum(m.queue.get("messages") or 0 if m.left is None else m.left for m in moves)
    show("Moving", moved, moved + left)


def _drain(sides: Sides, mover: Mover, show: Callable[[], None]) -> None:
    """A queue can fill again while others are emptied, with their dead letters for example."""
    moved = 0
    while mover.busy:
        while mover.busy:
            mover.step(follow=False)
            show()
        earlier, moved = moved, sum(move.moved for move in mover.moves.values())
        if moved == earlier:
            return
        queues = (each for each in queues_of(sides.source) if key_of(each) in mover.moves)
        mover.add(
            [each for each in queues if each["type"] != "stream" and each.get("messages_ready")]
        )


def _follow(sides: Sides, mover: Mover, show: Callable[[], None]) -> None:
    _warn("Following. Press Ctrl-C once all applications have moved.")
    defined_at = time.monotonic()
    while mover.busy or not mover.moves:
        mover.step(follow=True)
        show()
        if time.monotonic() - defined_at > _NEW_DEFINITIONS_SECONDS:
            try:
                plan = sides.plan()
                for note in sides.define(plan):
                    _warn(note)
                mover.add(plan.queues)
            except Failure as failure:
                _warn(f"cannot bring new definitions: {failure.message}")
            defined_at = time.monotonic()


def _counts(api: Api) -> dict[tuple[str, str], int]:
    return {key_of(each): each.get("messages") or 0 for each in queues_of(api)}


def _compared(
    sides: Sides, mover: Mover, before: dict[tuple[str, str], int], back: bool
) -> list[Json]:
    deadline = time.monotonic() + (_STATISTICS_SECONDS if back else 0)
    while True:
        after = _counts(sides.destination)
        rows = [
            {"vhost": key[0], "name": key[1], "found": move.found, "moved": move.moved}
            | {"left": move.left, "before": before.get(key, 0), "after": after.get(key, 0)}
            | {"error": move.error}
            for key, move in sorted(mover.moves.items())
        ]
        if time.monotonic() >= deadline or not any(map(_is_short, rows)):
            return rows
        time.sleep(1)


def _is_short(row: Json) -> bool:
    return bool(row["after"] < row["moved"])


def _print_plan(report: Json, only_plan: bool) -> None:
    counts = (f"{kind.replace('_', ' ')} ({n:,})" for kind, n in report["definitions"].items() if n)
    output.say(f"{'Would import' if only_plan else 'Imported'} {', '.join(counts) or 'nothing'}.")
    if only_plan and report["queues"]:
        output.say("Would move these messages:")
        output.table(report["queues"], {"VHOST": "vhost", "QUEUE": "name", "MESSAGES": "messages"})
    if report["differences"]:
        click.echo("\nWhat will be different:")
        for difference in report["differences"]:
            output.say(f"- {difference}")
    if "settings" in report:
        click.echo("\n# Settings for Keepwhile's --config file:")
        for name, value in report["settings"].items():
            output.say(f"{name} = {json.dumps(value, ensure_ascii=False)}")
        for line in report["unmatched"]:
            output.say(f"# No match for {line}")
    click.echo()


def _print_counts(rows: list[Json], back: bool) -> None:
    source, destination = ("HERE", "THERE") if back else ("THERE", "HERE")
    columns = {"VHOST": "vhost", "QUEUE": "name", f"FOUND {source}": "found", "MOVED": "moved"}
    columns |= {f"LEFT {source}": "left", f"WAS {destination}": "before"}
    if rows:
        output.table(rows, columns | {f"NOW {destination}": "after"})
    for row in rows:
        if row["error"]:
            output.say(f"Queue {label(row)} was not emptied: {row['error']}")
        elif _is_short(row):
            text = (
                "holds fewer than were moved. Has it consumers, a time to live or a length limit?"
            )
            output.say(f"Queue {label(row)} {text}")
    moved = output.counted(sum(row["moved"] for row in rows), "message")
    output.say(f"Moved {moved}, and left {sum(row['left'] or 0 for row in rows):,}.")
