"""Publishing, fetching and replaying messages."""

import base64
from typing import Annotated, Literal

from msgspec import Meta, Struct

from keepwhile.actors.host.settings import MIB
from keepwhile.actors.model.vocabulary import Code, Outcome, Reason, Refused
from keepwhile.gateway.core.outcomes import Failed, Rejected
from keepwhile.gateway.core.session import Session
from keepwhile.gateway.http import bodies
from keepwhile.gateway.http.context import Context, exchange_name
from keepwhile.gateway.http.replay import Replay
from keepwhile.gateway.http.table import HttpError, Json, bad_request, route

_FETCHED_BYTES_MAX = 64 * MIB
_FETCHED_AT_ONCE = 100
# The outcome of each ackmode. RabbitMQ marks what either requeueing mode returns as redelivered.
_OUTCOMES = {
    "ack_requeue_true": Outcome.REQUEUE,
    "reject_requeue_true": Outcome.REQUEUE,
    "ack_requeue_false": Outcome.ACK,
    "reject_requeue_false": Outcome.REJECT,
}


class PublishBody(Struct):
    routing_key: str
    payload: str
    payload_encoding: Literal["string", "base64"] = "string"
    # Erlang's tools write an empty table as an empty list.
    properties: bodies.Properties | Annotated[list[None], Meta(max_length=0)] | None = None


class GetBody(Struct):
    ackmode: Literal[
        "ack_requeue_true", "reject_requeue_true", "ack_requeue_false", "reject_requeue_false"
    ]
    count: Annotated[int, Meta(ge=1, le=10_000)] = 1
    encoding: Literal["auto", "base64"] = "auto"
    truncate: Annotated[int, Meta(ge=0, le=1 << 62)] | None = None
    subscription: str | None = None


class ReplayBody(Struct, forbid_unknown_fields=True):
    count: Annotated[int, Meta(ge=1)] | None = None
    to: Annotated[str, Meta(min_length=1)] | None = None


def _publishing_session(context: Context, vhost: str) -> Session:
    session = context.session(vhost)
    if context.core.alarms:
        raise Refused(Code.UNAVAILABLE, f"publishers are blocked: {'; '.join(context.core.alarms)}")
    return session


@route("POST", "/api/exchanges/{vhost}/{name}/publish", 200, 409, body_bytes_max=32 * MIB)
async def publish(context: Context, vhost: str, name: str, body: PublishBody) -> Json:
    """Publish one message, and wait until it is confirmed."""
    session = _publishing_session(context, vhost)
    try:
        as_base64 = body.payload_encoding == "base64"
        packed = "".join(body.payload.split()) if as_base64 else ""
        payload = base64.b64decode(packed, validate=True) if as_base64 else body.payload.encode()
    except ValueError:
        raise bad_request("'payload' is not base 64") from None
    session.check_size(len(payload))
    given = body.properties
    properties = given if isinstance(given, bodies.Properties) else bodies.Properties()
    if properties.user_id is not None:
        session.check_user_id(properties.user_id)
    message = bodies.from_json(properties, payload)
    messages = bodies.publishable(exchange_name(name), body.routing_key, message)
    problem = (await session.publish(messages)).problems.get(0)
    if isinstance(problem, Failed):
        raise problem.error
    if isinstance(problem, Rejected):
        rejections = problem.rejections
        retry = all(each.reason is Reason.UNAVAILABLE for each in rejections)
        causes = [each.description for each in rejections]
        if moved := context.client.moved:
            causes.append(moved.text)
        raise HttpError(
            503 if retry else 409,
            "rejected",
            "; ".join(causes),
            rejections=[each._asdict() for each in rejections],
        )
    return {"routed": problem is None}


@route("POST", "/api/queues/{vhost}/{name}/get")
async def get(context: Context, vhost: str, name: str, body: GetBody) -> list[Json]:
    """Fetch messages as a consumer would, then requeue, acknowledge or reject them."""
    session = context.session(vhost)
    getter = session.getter(name, body.subscription)
    rows: list[Json] = []
    size = 0
    while len(rows) < body.count and size < _FETCHED_BYTES_MAX:
        # Slowly at first, as the messages may be huge.
        wanted = min(body.count - len(rows), len(rows) + 1, _FETCHED_AT_ONCE)
        deliveries, remaining = await session.get(getter, wanted)
        remaining += sum(len(delivery.messages) for delivery in deliveries)
        for delivery in deliveries:
            size += sum(map(len, delivery.messages.bodies))
            for index in range(len(delivery.messages)):
                remaining -= 1
                row = bodies.to_json(
                    delivery.messages, index, body.truncate, body.encoding == "base64"
                )
                rows.append(row | {"redelivered": delivery.redelivered, "message_count": remaining})
        if not deliveries:
            break
    getter.settle(0, 1 << 63, _OUTCOMES[body.ackmode])
    await session.sync()
    return rows


@route("POST", "/api/queues/{vhost}/{name}/replay", slow=True)
async def replay(context: Context, vhost: str, name: str, body: ReplayBody) -> Json:
    """Move dead letters back to the queues in which they died, or to the queue `to`."""
    report = await Replay(_publishing_session(context, vhost), name, body.to).run(body.count)
    if moved := context.client.moved:
        raise Refused(Code.UNAVAILABLE, f"the replay stopped: {moved.text}")
    return report
