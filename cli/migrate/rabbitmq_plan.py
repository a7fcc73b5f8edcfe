"""What a move takes along in each direction, and what will behave differently. No I/O."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from keepwhile.actors.model.vocabulary import MQTT_SESSION_PREFIX
from keepwhile.cli.admin.api import Json
from keepwhile.cli.admin.broker import locked_out

SECTIONS = (
    *("vhosts", "users", "permissions", "topic_permissions", "parameters", "global_parameters"),
    *("policies", "exchanges", "queues", "bindings"),
)
_NAMES_SHOWN_MAX = 8
_MQTT_SESSION = "mqtt-subscription-"
_SUBSCRIBE_AGAIN = "Let their clients fetch what waits, and subscribe again after the move."
_POLICY_KEYS_OF_RABBITMQ = {
    *("alternate-exchange", "consumer-timeout", "dead-letter-exchange", "dead-letter-routing-key"),
    *("dead-letter-strategy", "delivery-limit", "expires", "max-age", "max-length"),
    *("max-length-bytes", "message-ttl", "overflow", "queue-leader-locator", "queue-mode"),
    *("queue-version", "federation-upstream", "federation-upstream-set", "target-group-size"),
    *("federation-upstream-pattern", "stream-filter-size-bytes", "stream-max-segment-size-bytes"),
}


class Difference(NamedTuple):
    what: str
    names: list[str]
    remedy: str

    def __str__(self) -> str:
        more = len(self.names) - _NAMES_SHOWN_MAX
        names = ", ".join(self.names[:_NAMES_SHOWN_MAX]) + (f" and {more:,} more" * (more > 0))
        return f"{self.what}: {names}. {self.remedy}"


@dataclass
class Plan:
    definitions: Json
    queues: list[Json] = field(default_factory=list)  # Those whose messages move.
    differences: list[Difference] = field(default_factory=list)

    def note(self, what: str, entries: Iterable[Json], remedy: str) -> None:
        if names := [label(each) for each in entries]:
            self.differences.append(Difference(what, names, remedy))

    def leave_out(self, section: str, entries: list[Json]) -> None:
        """The bindings of a queue go with it."""
        gone = {key_of(each) for each in entries}
        sections = self.definitions
        sections[section] = [each for each in sections[section] if key_of(each) not in gone]
        if section == "queues":
            sections["bindings"] = [
                each
                for each in sections["bindings"]
                if each["destination_type"] != "queue"
                or (each["vhost"], each["destination"]) not in gone
            ]


def key_of(entry: Json) -> tuple[str, str]:
    return entry.get("vhost", ""), entry["name"]


def label(entry: Json) -> str:
    vhost, name = key_of(entry)
    return f"'{name}'" if vhost in ("", "/") else f"'{name}' in vhost '{vhost}'"


def _start(exported: Json, login: str) -> Plan:
    plan = Plan({section: list(exported.get(section) or ()) for section in SECTIONS})
    own = [user for user in plan.definitions["users"] if user["name"] == login]
    plan.leave_out("users", own)
    remedy = "Set its password and tags yourself, if they differ."
    plan.note("The user that this command logs in as is not replaced", own, remedy)
    return plan


def moving_in(exported: Json, queues: list[Json], users_here: list[Json], login: str) -> Plan:
    """`exported` and `queues` are RabbitMQ's, and `login` is the user here."""
    plan = _start(exported, login)
    sections = plan.definitions
    # RabbitMQ lists only the queues of vhosts in which the user has permissions.
    listed = {key_of(each) for each in queues}
    queues = queues + [
        {"type": each["arguments"].get("x-queue-type", "classic")} | each
        for each in sections["queues"]
        if key_of(each) not in listed
    ]
    sessions = [each for each in queues if each["name"].startswith(_MQTT_SESSION)]
    plan.leave_out("queues", sessions)
    plan.note("MQTT sessions and retained messages stay behind", sessions, _SUBSCRIBE_AGAIN)
    _choose_queues(plan, [each for each in queues if not each["name"].startswith(_MQTT_SESSION)])
    _note_queues(plan)
    remedy = "Let them fall due there, and run this again."
    delaying = (each for each in sections["exchanges"] if each["type"] == "x-delayed-message")
    plan.note("Messages that an exchange still delays stay behind", delaying, remedy)
    hashing = (each for each in sections["exchanges"] if each["type"].endswith("-hash"))
    remedy = "Where order by key matters, drain its queues before publishers move."
    plan.note("A hashing exchange picks other queues here", hashing, remedy)
    kinds = ("shovel", "federation-upstream")
    bridges = (each for each in sections["parameters"] if each["component"] in kinds)
    remedy = "Check their URIs, and delete them there, or what they fetch can arrive twice."
    plan.note("Shovels and upstreams start here while they still run there", bridges, remedy)
    guests = (each for each in users_here if each["name"] == "guest")
    what = "An administrator stays on loopback, and clients without a login act as it"
    remedy = "Use the settings below, and run `keepwhile users delete guest` as another user."
    plan.note(what, guests, remedy)
    return plan


def _choose_queues(plan: Plan, queues: list[Json]) -> None:
    private = [each for each in queues if each.get("exclusive") or each["name"].startswith("amq.")]
    plan.leave_out("queues", private)
    remedy = "Their clients declare new ones when they connect."
    plan.note("Exclusive and server-named queues stay behind", private, remedy)
    defined = {key_of(each) for each in plan.definitions["queues"]}
    plan.queues = [each for each in queues if key_of(each) in defined]
    consumed = (each for each in plan.queues if each.get("consumers"))
    remedy = "What they hold does not move. Point them at the other broker first."
    plan.note("Queues still have consumers", consumed, remedy)


def _note_queues(plan: Plan) -> None:
    def has(queue: Json, key: str) -> bool:
        policy = queue.get("effective_policy_definition") or ()
        return f"x-{key}" in queue["arguments"] or key in policy

    quorum = [each for each in plan.queues if each["type"] == "quorum"]
    streams = [each for each in plan.queues if each["type"] == "stream"]
    plan.note(
        "Quorum queues lose their default limit of 20 deliveries",
        (each for each in quorum if not has(each, "delivery-limit")),
        'Add "delivery-limit": 20 to their policy.',
    )
    plan.note(
        "Quorum queues and streams lose their replicas",
        quorum + streams,
        "SQLite keeps one copy. For more, store in a replicated PostgreSQL.",
    )
    plan.note(
        "Streams are copied, with new offsets and times, and have no protocol of their own",
        streams,
        "Read them over AMQP, and do not reuse stored offsets.",
    )
    plan.note(
        "A message's time to live starts again",
        (each for each in plan.queues if has(each, "message-ttl")),
        "Let what must not arrive late expire there first.",
    )


def moving_back(exported: Json, queues: list[Json], theirs: Json, login: str) -> Plan:
    """`exported` and `queues` are this broker's. `theirs` and `login` are RabbitMQ's."""
    plan = _start(exported, login)
    sections = plan.definitions
    _spare_passwords(plan, {user["name"] for user in theirs["users"]})
    remedy = "Define them there, if they are missing."
    plan.note("Bridges and other parameters stay behind", sections["parameters"], remedy)
    sections["parameters"] = sections["global_parameters"] = []
    logs = [each for each in sections["queues"] if each["arguments"]["x-queue-type"] == "log"]
    plan.leave_out("queues", logs)
    plan.note("RabbitMQ has no topics of type log", logs, "Drain them here.")
    ruled = (each for each in sections["queues"] if "keepwhile_policy" in each)
    plan.note("RabbitMQ has no policies of a queue's own", ruled, "Use a pattern policy.")
    policies = sections["policies"]
    ours = (each for each in policies if each["definition"].keys() - _POLICY_KEYS_OF_RABBITMQ)
    plan.note("Policies lose the keys that RabbitMQ lacks", ours, "Check what remains.")
    sections["policies"] = [
        policy | {"definition": kept}
        for policy in policies
        if (
            kept := {k: v for k, v in policy["definition"].items() if k in _POLICY_KEYS_OF_RABBITMQ}
        )
    ]
    sessions = (each for each in queues if each["name"].startswith(MQTT_SESSION_PREFIX))
    plan.note("MQTT sessions and retained messages stay behind", sessions, _SUBSCRIBE_AGAIN)
    streams = [each for each in queues if each["type"] == "stream"]
    remedy = "RabbitMQ keeps what it had. Let their readers catch up here."
    plan.note("The messages of streams stay behind", streams, remedy)
    _choose_queues(plan, [each for each in queues if each["type"] != "stream"])
    plan.note(
        "Messages arrive through the default exchange",
        (each for each in plan.queues if each.get("messages")),
        "Their routes are in x-original-exchange and x-original-routing-key. "
        f"If any has a user_id, '{login}' needs the tag impersonator there.",
    )
    return plan


def _spare_passwords(plan: Plan, known_there: set[str]) -> None:
    users = locked_out(plan.definitions)
    plan.leave_out("users", users)
    new = [user for user in users if user["name"] not in known_there]
    plan.definitions["users"] += [
        {"name": user["name"], "password_hash": "", "tags": user["tags"]} for user in new
    ]
    what = "RabbitMQ cannot check a password that was set here, so these"
    known = (user for user in users if user["name"] in known_there)
    plan.note(f"{what} keep the one that they have there", known, "Set it there, if it changed.")
    plan.note(f"{what} arrive without one", new, "Set it there.")
