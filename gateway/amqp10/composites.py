"""The specification's described lists, as named tuples whose annotations drive their codec.

They set connections, sessions and links up, and end them. What each message needs is in `wire`.
"""

from collections.abc import Callable
from types import NoneType
from typing import Annotated, Any, NamedTuple, TypeVar, cast, get_args, get_origin

from keepwhile.gateway.amqp10.codec import UINT_MAX, encode, malformed
from keepwhile.gateway.amqp10.values import Array, Described, Symbol, UByte, UInt, ULong, UShort

T = TypeVar("T")

SENDER, RECEIVER = False, True
UNSETTLED, SETTLED, MIXED = range(3)

ubyte = Annotated[int, UByte]
ushort = Annotated[int, UShort]
uint = Annotated[int, UInt]
ulong = Annotated[int, ULong]
symbol = Annotated[str, Symbol]
Fields = dict[Any, Any]
Symbols = str | Array | list[Any]

_BITS = {UByte: 8, UShort: 16, UInt: 32, ULong: 64}


class _Field(NamedTuple):
    name: str
    kinds: tuple[type, ...]
    wire_type: type | None
    mandatory: bool


class _Layout(NamedTuple):
    code: int
    name: str
    fields: list[_Field]
    defaults: list[Any]


_LAYOUTS: dict[type, _Layout] = {}
_BY_DESCRIPTOR: dict[int | str, type] = {}


def _field(name: str, annotation: Any, has_default: bool) -> _Field:
    """A field is mandatory if it has no default and cannot be None."""
    is_union = get_origin(annotation) not in (None, Annotated, dict)
    kinds, wire_type = [], None
    for choice in get_args(annotation) if is_union else (annotation,):
        if get_origin(choice) is Annotated:
            choice, wire_type = get_args(choice)
        if choice is not NoneType:
            kinds.append(get_origin(choice) or choice)
    mandatory = not has_default and NoneType not in get_args(annotation)
    return _Field(name.replace("_", "-"), tuple(kinds), wire_type, mandatory)


def composite(code: int, name: str) -> Callable[[type[T]], type[T]]:
    def register(kind: type[T]) -> type[T]:
        defaults = cast(Any, kind)._field_defaults
        annotations = kind.__annotations__
        fields = [_field(each, annotations[each], each in defaults) for each in annotations]
        _LAYOUTS[kind] = _Layout(code, name, fields, [defaults.get(each) for each in annotations])
        _BY_DESCRIPTOR[code] = _BY_DESCRIPTOR[f"amqp:{name}:list"] = kind
        return kind

    return register


@composite(0x1D, "error")
class Error(NamedTuple):
    condition: symbol
    description: str | None = None
    info: Fields | None = None


@composite(0x24, "accepted")
class Accepted(NamedTuple):
    pass


@composite(0x25, "rejected")
class Rejected(NamedTuple):
    error: Error | None = None


@composite(0x26, "released")
class Released(NamedTuple):
    pass


@composite(0x27, "modified")
class Modified(NamedTuple):
    delivery_failed: bool = False
    undeliverable_here: bool = False
    message_annotations: Fields | None = None


Terminal = Accepted | Rejected | Released | Modified


@composite(0x28, "source")
class Source(NamedTuple):
    address: str | None = None
    durable: uint = 0
    expiry_policy: symbol = "session-end"
    timeout: uint = 0
    dynamic: bool = False
    dynamic_node_properties: Fields | None = None
    distribution_mode: symbol | None = None
    filter: Fields | None = None
    default_outcome: Terminal | None = None
    outcomes: Symbols | None = None
    capabilities: Symbols | None = None


@composite(0x29, "target")
class Target(NamedTuple):
    address: str | None = None
    durable: uint = 0
    expiry_policy: symbol = "session-end"
    timeout: uint = 0
    dynamic: bool = False
    dynamic_node_properties: Fields | None = None
    capabilities: Symbols | None = None


@composite(0x30, "coordinator")
class Coordinator(NamedTuple):
    capabilities: Symbols | None = None


@composite(0x10, "open")
class Open(NamedTuple):
    container_id: str = ""
    hostname: str | None = None
    max_frame_size: uint = UINT_MAX
    channel_max: ushort = 0xFFFF
    idle_time_out: uint = 0
    outgoing_locales: Symbols | None = None
    incoming_locales: Symbols | None = None
    offered_capabilities: Symbols | None = None
    desired_capabilities: Symbols | None = None
    properties: Fields | None = None


@composite(0x11, "begin")
class Begin(NamedTuple):
    remote_channel: ushort | None
    next_outgoing_id: uint
    incoming_window: uint
    outgoing_window: uint
    handle_max: uint = UINT_MAX


@composite(0x12, "attach")
class Attach(NamedTuple):
    name: str
    handle: uint
    role: bool
    snd_settle_mode: ubyte = MIXED
    rcv_settle_mode: ubyte = 0
    source: Source | None = None
    target: Target | Coordinator | None = None
    unsettled: Fields | None = None
    incomplete_unsettled: bool = False
    initial_delivery_count: uint | None = None
    max_message_size: ulong = 0
    offered_capabilities: Symbols | None = None
    desired_capabilities: Symbols | None = None
    properties: Fields | None = None


@composite(0x16, "detach")
class Detach(NamedTuple):
    handle: uint
    closed: bool = False
    error: Error | None = None


@composite(0x17, "end")
class End(NamedTuple):
    error: Error | None = None


@composite(0x18, "close")
class Close(NamedTuple):
    error: Error | None = None


@composite(0x40, "sasl-mechanisms")
class SaslMechanisms(NamedTuple):
    mechanisms: Symbols


@composite(0x41, "sasl-init")
class SaslInit(NamedTuple):
    mechanism: symbol
    initial_response: bytes | None = None
    hostname: str | None = None


@composite(0x42, "sasl-challenge")
class SaslChallenge(NamedTuple):
    challenge: bytes


@composite(0x43, "sasl-response")
class SaslResponse(NamedTuple):
    response: bytes


@composite(0x44, "sasl-outcome")
class SaslOutcome(NamedTuple):
    code: ubyte


def name_of(instance: object) -> str:
    return _LAYOUTS[type(instance)].name


def _from_fields(kind: type[T], values: Any) -> T:
    """Checks a decoded list against a composite. Fields beyond the known ones are dropped."""
    layout = _LAYOUTS[kind]
    if not isinstance(values, list):
        raise malformed(f"{layout.name} is not a list")
    checked = layout.defaults.copy()
    for index, field in enumerate(layout.fields):
        value = values[index] if index < len(values) else None
        if value is None:
            if field.mandatory:
                raise malformed(f"{layout.name} lacks its field {field.name}")
            continue
        if isinstance(value, Described):
            value = recognise(value)
        bits = _BITS.get(field.wire_type) if field.wire_type else None
        if not isinstance(value, field.kinds) or (bits and cast(int, value) >> bits):
            raise malformed(f"field {field.name} of {layout.name} has the wrong type")
        if field.kinds == (str,) and field.wire_type is None:
            value = str(value)  # A symbol in place of a string must not travel on as one.
        checked[index] = value
    return kind(*checked)


def recognise(value: Any) -> Any:
    """The composite that a decoded value stands for."""
    descriptor = value.descriptor if isinstance(value, Described) else None
    kind = _BY_DESCRIPTOR.get(descriptor) if isinstance(descriptor, int | str) else None
    if kind is None:
        raise malformed(f"unknown descriptor {descriptor!r:.60}")
    return _from_fields(kind, value.value)


def described(instance: Any) -> Described:
    layout = _LAYOUTS[type(instance)]
    fields: list[Any] = []
    for value, field, default in zip(instance, layout.fields, layout.defaults, strict=True):
        if value is None or value == default:
            fields.append(None)
        elif type(value) in _LAYOUTS:
            fields.append(described(value))
        else:
            fields.append(field.wire_type(value) if field.wire_type else value)
    while fields and fields[-1] is None:
        fields.pop()
    return Described(ULong(layout.code), fields)


def encoded(instance: Any) -> bytes:
    return encode(described(instance))


def names_in(field: Symbols | None) -> list[Any]:
    """The symbols of a field that may hold one, or several."""
    if isinstance(field, Array):
        return field.items
    return [field] if isinstance(field, str) else field or []
