"""A message's way through exchanges and bindings, in words."""

from keepwhile.cli.admin import output
from keepwhile.cli.admin.api import Api, Json
from keepwhile.cli.admin.routing import DEFAULT_EXCHANGE


def hop_text(hop: Json) -> str:
    conditions = [f"{name}={value}" for name, value in hop["arguments"].items()]
    by = "alternate" if hop["alternate"] else " ".join([hop["routing_key"], *conditions]).strip()
    source = hop["source"] or DEFAULT_EXCHANGE
    return f"{source} -> {hop['destination_type']} {hop['destination']}" + (by and f" ({by})")


_COLUMNS: output.Columns = {
    "BINDING": hop_text,
    "MATCHES": lambda hop: "yes" if hop["matched"] else f"no: {hop['why']}",
}


def print_dry_run(api: Api, answer: Json) -> None:
    if api.as_json:
        output.print_json(answer)
        return
    if answer["path"]:
        output.table(answer["path"], _COLUMNS)
    for field, verb in (("queues", "go to"), ("delayed_by", "be delayed by")):
        if names := ", ".join(f"'{name}'" for name in answer[field]):
            output.say(f"It would {verb} {names}.")
    for notice in answer["notices"]:
        output.say(notice)
