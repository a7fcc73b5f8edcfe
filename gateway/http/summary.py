"""A message's story in a sentence, which claims only what its steps and whereabouts show."""

from keepwhile.gateway.http.notices import moment, subject
from keepwhile.gateway.http.table import Json

_ON_ITS_WAY = ("published", "queued", "delivered", "returned")
_REJECTIONS = {"maxlen": "the queue was full", "unavailable": "the queue was unavailable"}
_CLAUSES_MAX = 6


def cause(step: Json) -> str:
    """What happened in a step, where, and why."""
    detail: str = step["detail"]
    detail = _REJECTIONS.get(detail, detail) if step["fate"] == "rejected" else detail
    fate = "a duplicate" if step["fate"] == "duplicate" else step["fate"]
    return f"{fate} at {subject(step['kind'], step['name'])}" + (detail and f" ({detail})")


def _state(place: Json) -> str:
    if place["state"] == "delayed":
        return f"is delayed by exchange '{place['exchange']}' until {moment(place['due_ms'])}"
    where = f"queue '{place['queue']}'"
    if place["subscription"] not in (None, "default"):
        where += f" for subscription '{place['subscription']}'"
    if place["state"] != "held":
        return f"waits in {where}" if place["state"] == "waiting" else f"is retained in {where}"
    client = place["client"]
    holder = f"user '{client['user']}' on {client['connection']}" if client else "a consumer"
    return f"is held, unacknowledged, from {where} by {holder}"


def summary(steps: list[Json], now: list[Json]) -> str:
    if not steps and not now:
        return "No such message is on record. That does not tell whether it was delivered."
    ends = [step for step in steps if step["fate"] not in _ON_ITS_WAY]
    accounted = {step["name"] for step in ends if step["kind"] == "queue"}
    accounted |= {place["queue"] for place in now}
    reached = [step["name"] for step in steps if step["kind"] == "queue"]
    reached += [
        hop.destination for step in steps for hop in step["path"] if hop.destination_type == "queue"
    ]
    clauses = [
        *map(_state, now),
        *(f"was {cause(step)}" for step in ends),
        *(f"has no known end at queue '{name}'" for name in reached if name not in accounted),
    ]
    clauses = list(dict.fromkeys(clauses)) or ["was published, and no more is known"]
    text = "; ".join(clauses[:_CLAUSES_MAX]) + ("; and more" if clauses[_CLAUSES_MAX:] else "")
    return (
        f"Several messages match. One or more: {text}." if _several(steps, now) else f"It {text}."
    )


def _several(steps: list[Json], now: list[Json]) -> bool:
    ids = {each["message_id"] for each in now + [m for step in steps for m in step["messages"]]}
    publishes = sum(step["fate"] == "published" for step in steps)
    is_crowded = len({(place["queue"], place["subscription"]) for place in now}) < len(now)
    return len(ids) > 1 or publishes > 1 or is_crowded or any(s["messages"][1:] for s in steps)
