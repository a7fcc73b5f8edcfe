"""The public ZeroMQ protocol's messages, as docs/zeromq-protocol.md describes them.

Each is one frame holding one msgpack map. Names and meanings are fixed within a version.
"""

from typing import Annotated, Any, ClassVar, Generic, Literal, TypeVar

from msgspec import Meta, Raw, Struct, field

from keepwhile.actors.model.messages import Facts
from keepwhile.actors.model.vocabulary import Code, Encoding, Reason, Refused, SubscriptionType

VERSION = 1
MESSAGES_PER_PUBLISH_MAX = 65_536
PROPERTIES_BYTES_MAX = 128 * 1024
PROPERTIES_BYTES_PER_PUBLISH_MAX = 4 * 1024 * 1024
# Free-form values take up to 72 times their wire size once decoded, so only publishes, which
# have none, may be larger than this.
REQUEST_BYTES_MAX = 256 * 1024
# A publish takes this much credit beyond its frame's size, for the broker's records of it.
PUBLISH_COST_BYTES = 1024

R = TypeVar("R")

Name = Annotated[str, Meta(max_length=255)]
Number = Annotated[int, Meta(ge=0, le=1 << 62)]
Some = Annotated[int, Meta(ge=1, le=10_000)]
Column = Annotated[list[bytes], Meta(max_length=MESSAGES_PER_PUBLISH_MAX)]
Settlement = Literal["ack", "nack", "reject", "release"]


class Properties(Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """What a message carries beside its body."""

    headers: dict[str, Any] = field(default_factory=dict)
    # Text or bytes. msgspec cannot decode a union of the two, so the gateway checks them.
    message_id: Any = None
    correlation_id: Any = None
    reply_to: str | None = None
    reply_topic: str | None = None
    content_type: str | None = None
    content_encoding: str | None = None
    type: str | None = None
    app_id: str | None = None
    user_id: str | None = None
    timestamp_ms: Annotated[int, Meta(ge=0, le=253_402_300_799_999)] | None = None
    priority: Annotated[int, Meta(ge=0, le=255)] | None = None
    ttl_ms: int | None = None


# What the broker sends. A client ignores fields that it does not know.


class Fault(Struct, omit_defaults=True):
    code: Code
    text: str
    location: dict[str, str] | None = None

    @classmethod
    def of(cls, error: Refused) -> "Fault":
        return cls(error.code, error.text, error.location)

    def exception(self) -> Refused:
        return Refused(self.code, self.text, location=self.location)


class _Notice(Struct, tag_field="op"):
    pass


class Ok(_Notice, tag="ok"):
    re: int
    result: Raw


class Error(_Notice, tag="error"):
    re: int
    error: Fault


class Goodbye(_Notice, tag="goodbye"):
    error: Fault


class Beat(_Notice, tag="beat"):
    pass


class Blocked(_Notice, tag="blocked"):
    reason: str | None


class Run(Struct):
    """Consecutive messages of one queue. A column of one name holds for all of them."""

    position: int
    time_ms: int
    persistent: bool
    redelivered: bool
    delivery_count: int
    exchanges: list[str]
    routing_keys: list[str]
    properties: list[bytes]  # It is empty if no message has any.
    bodies: list[bytes]


class Deliver(_Notice, tag="deliver"):
    consumer: int
    run: Run


class Activity(_Notice, tag="activity"):
    consumer: int
    active: bool


class Cancelled(_Notice, tag="cancelled"):
    consumer: int
    error: Fault


Notice = Ok | Error | Goodbye | Beat | Blocked | Deliver | Activity | Cancelled


class Welcome(Struct):
    version: int
    cluster: str
    credit_bytes: int
    message_bytes_max: int
    frame_bytes_max: int


class QueueInfo(Struct, frozen=True):
    """A queue, with how many messages are ready in it and how many consumers it has."""

    name: str
    type: str
    created: bool
    messages: int
    consumers: int


class Refusal(Struct):
    queue: str
    reason: Reason


class Problem(Struct):
    """What became of those messages of a publish that were not simply accepted."""

    indexes: list[int]
    unroutable: bool = False
    duplicate: bool = False
    rejections: list[Refusal] = field(default_factory=list)
    error: Fault | None = None


class Attached(Struct):
    subscription: str | None  # A private cursor has none.
    position: int
    active: bool


class Fetched(Struct):
    runs: list[Run]
    remaining: int


# What a client sends.


class Request(
    Struct, Generic[R], tag_field="op", kw_only=True, omit_defaults=True, forbid_unknown_fields=True
):
    # A repeatable request may be sent again when its outcome is unknown.
    repeatable: ClassVar[bool] = True
    n: int = 0


class Hello(Request[Welcome], tag="hello"):
    version: int
    user: Name | None = None
    password: str = ""
    vhost: Name = "/"
    name: Name = ""
    heartbeat_seconds: Annotated[float, Meta(ge=0, le=65535)] | None = None


class Ping(Request[None], tag="ping"):
    pass


class Sync(Request[None], tag="sync"):
    repeatable: ClassVar[bool] = False


class Close(Request[None], tag="close"):
    repeatable: ClassVar[bool] = False


class DeclareQueue(Request[QueueInfo], tag="declare_queue"):
    queue: Name
    durable: bool = True
    exclusive: bool = False
    auto_delete: bool = False
    arguments: dict[str, Any] = field(default_factory=dict)


class InspectQueue(Request[QueueInfo], tag="inspect_queue"):
    queue: Name


class DeleteQueue(Request[int], tag="delete_queue"):
    repeatable: ClassVar[bool] = False
    queue: Name
    if_unused: bool = False
    if_empty: bool = False


class Purge(Request[int], tag="purge"):
    repeatable: ClassVar[bool] = False
    queue: Name


class DeclareExchange(Request[bool], tag="declare_exchange"):
    exchange: Name
    type: Name = "direct"
    durable: bool = True
    auto_delete: bool = False
    internal: bool = False
    arguments: dict[str, Any] = field(default_factory=dict)


class DeleteExchange(Request[None], tag="delete_exchange"):
    repeatable: ClassVar[bool] = False
    exchange: Name
    if_unused: bool = False


class Binding(Request[None]):
    exchange: Name
    destination: Name
    routing_key: Name = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    to_exchange: bool = False


class Bind(Binding, tag="bind"):
    pass


class Unbind(Binding, tag="unbind"):
    pass


class Publish(Request[list[Problem]], tag="publish"):
    routing_keys: Annotated[list[str], Meta(max_length=MESSAGES_PER_PUBLISH_MAX)]
    bodies: Column
    properties: Column = field(default_factory=list)
    exchange: Name = ""
    persistent: bool = True


class Replicate(Request[list[Problem]], tag="replicate"):
    """Messages as another cluster stores them."""

    queue: Name
    origin: Annotated[str, Meta(min_length=1, max_length=255)]
    encoding: Encoding
    persistent: bool
    routes: Column
    properties: Column
    bodies: Column
    facts: Annotated[list[Facts | None], Meta(max_length=MESSAGES_PER_PUBLISH_MAX)] | None = None


class Consume(Request[Attached], tag="consume"):
    consumer: Number
    queue: Name
    prefetch: Number = 256
    credit: Number | None = None
    auto_ack: bool = False
    subscription: Name | None = None
    subscription_type: SubscriptionType = "shared"
    start: Any = None
    compacted: bool = False
    priority: int = 0
    timeout_ms: Number | None = None


class Credit(Request[None], tag="credit"):
    consumer: Number
    messages: Number


class Cancel(Request[None], tag="cancel"):
    consumer: Number


class Get(Request[Fetched], tag="get"):
    consumer: Number
    queue: Name
    count: Some = 1
    subscription: Name | None = None


class Settle(Request[None], tag="settle"):
    consumer: Number
    ranges: list[tuple[Number, Number]]
    outcome: Settlement = "ack"
    delay_ms: Number | None = None  # After a nack.


class Subscribe(Request[bool], tag="subscribe"):
    queue: Name
    subscription: Name
    start: Any = "first"
    compacted: bool = False


class Unsubscribe(Request[None], tag="unsubscribe"):
    repeatable: ClassVar[bool] = False
    queue: Name
    subscription: Name
    force: bool = False


class Seek(Request[None], tag="seek"):
    repeatable: ClassVar[bool] = False
    queue: Name
    subscription: Name
    to: Any


class Skip(Request[int], tag="skip"):
    repeatable: ClassVar[bool] = False
    queue: Name
    subscription: Name
    count: Number | None


class Peek(Request[list[Run]], tag="peek"):
    queue: Name
    subscription: Name | None = None
    start: Any = None
    count: Some = 10


AnyRequest = (
    Hello
    | Ping
    | Sync
    | Close
    | DeclareQueue
    | InspectQueue
    | DeleteQueue
    | Purge
    | DeclareExchange
    | DeleteExchange
    | Bind
    | Unbind
    | Publish
    | Replicate
    | Consume
    | Credit
    | Cancel
    | Get
    | Settle
    | Subscribe
    | Unsubscribe
    | Seek
    | Skip
    | Peek
)
