"""The hot path of input: transfers, dispositions and flows whose shape is known."""

import re
from struct import Struct
from typing import TYPE_CHECKING, Any, TypeVar

from keepwhile.actors.model.messages import Facts
from keepwhile.actors.model.vocabulary import Refused
from keepwhile.gateway.amqp10 import sections
from keepwhile.gateway.amqp10.codec import Decoder, entries_at, items_at, span
from keepwhile.gateway.amqp10.composites import Disposition, Flow, Properties
from keepwhile.gateway.amqp10.incoming import PRESETTLED, PublisherLink, Run
from keepwhile.gateway.amqp10.sections import Head
from keepwhile.gateway.amqp10.shapes import Outline, Shape, unpacker

if TYPE_CHECKING:
    from keepwhile.gateway.amqp10.session import Channel

S = TypeVar("S", bound=Shape)

SHAPE_BYTES_MAX = 2048
_SHAPES_MAX = 128
_SHAPES_PER_LENGTH_MAX = 8
# A client whose frames never repeat must not pay for a new shape each time.
_LESSONS_BEFORE_THRIFT, _THRIFTY_EVERY = 128, 8
_BULK_MIN, _BULK_MAX = 24, 2048

_FLOW, _TRANSFER, _DISPOSITION = 0x13, 0x14, 0x15
_FRAME_START = Struct(">I6xB")
_FRAME_START_BYTES = 11
_size_and_code = _FRAME_START.unpack_from
# Only a guess at where the body starts, to choose among shapes.
_find_body = re.compile(b"\0S[uw][\xa0\xa1\xb0\xb1]").search
_from_bytes = int.from_bytes
_USER_ID = Properties._fields.index("user_id")


class TransferShape(Shape):
    """A transfer of one whole message with a plain body, up to that body's content."""

    __slots__ = (
        "durable",
        "facts",
        "header",
        "id_place",
        "is_text",
        "link",
        "numbers",
        "route",
        "sections_at",
        "settled",
        "varying",
    )

    def __init__(self, frame: bytes, link: PublisherLink, settled: bool, head: Head) -> None:
        self.sections_at = sections_at = span(frame, 8)[1]
        outline = Outline(frame[: sections_at + head.cut])
        _, (id_at, _), (tag_at, _), *_ = items_at(frame, 8)
        body_size = (sections_at + head.end + 4, sections_at + head.cut)
        self.id_place = span(frame, id_at)
        outline.free(id_at)
        outline.free(tag_at)
        outline.free_bytes(0, 4)
        outline.free_bytes(*body_size)
        # The values that decide a message's route and facts, which each message has its own of.
        self.varying: list[tuple[str, int]] = []
        deciding = link.deciding_values(head)
        for code in (sections.APPLICATION_PROPERTIES, sections.MESSAGE_ANNOTATIONS):
            if code in head.places:
                outline.free(sections_at + head.places[code])
                for key, _, value_at, _ in entries_at(frame, sections_at + head.places[code]):
                    name = key.decode(errors="replace")
                    if name.startswith("x-") and name in deciding:
                        self.varying.append((name, value_at))
        if sections.PROPERTIES in head.places:
            fields = items_at(frame, sections_at + head.places[sections.PROPERTIES])
            for index, (name, (at, _)) in enumerate(zip(Properties._fields, fields, strict=False)):
                if index != _USER_ID:
                    outline.free(at)
                if name in deciding:
                    self.varying.append((name, at))
        super().__init__(outline, [3, 2, 1, 0, *range(*body_size)])
        self.numbers = unpacker([self.id_place, body_size]).unpack_from
        self.link = link
        self.settled = settled
        self.header = head.header
        self.durable = head.header.durable
        self.is_text = head.kind == "text"
        self.route, self.facts = link.classify(head.header, deciding)

    def classify(self, data: bytes, at: int) -> tuple[bytes, Facts | None]:
        values = {}
        for name, offset in self.varying:
            offset += at
            if data[offset] == 0xA1:
                values[name] = data[offset + 2 : offset + 2 + data[offset + 1]].decode()
            else:
                values[name] = Decoder(data, offset).read()
        return self.link.classify(self.header, values)

    def take_run(self, run: Run, data: bytes, at: int, size: int, count: int) -> bool:
        """Takes `count` frames that `run_length` has vouched for."""
        first, end = self.id_place
        rows = Struct(
            f">{first}x{'B' if end - first == 1 else 'I'}{self.sections_at - end}x"
            f"{self.length - self.sections_at}s{size - self.length}s"
        )
        table = memoryview(data)[at : at + count * size]
        ids, properties, bodies = zip(*rows.iter_unpack(table), strict=True)
        if self.is_text and not sections.is_utf8(b" ".join(bodies)):
            return False
        run.ids += (PRESETTLED,) * count if self.settled else ids
        run.properties += properties
        run.bodies += bodies
        run.routes += (self.route,) * count
        run.facts += (self.facts,) * count
        return True


class ControlShape(Shape):
    """A whole flow or disposition, in which only uints vary."""

    __slots__ = ("channel", "fields", "indexes", "numbers")

    def __init__(self, frame: bytes, channel: "Channel", sample: Flow | Disposition) -> None:
        outline = Outline(frame)
        places = {}
        for index, (at, _) in zip(range(len(sample)), items_at(frame, 8), strict=False):
            if place := outline.uint_at(at):
                places[index] = place
        super().__init__(outline, [])
        self.channel = channel
        self.fields: list[Any] = list(sample)
        self.indexes = list(places)
        self.numbers = unpacker(list(places.values()), len(frame))


class Intake:
    """One connection's shapes. They name its links and sessions, and go when one of those does."""

    __slots__ = ("_controls", "_last", "_lessons", "_size_max", "_transfers")

    def __init__(self, size_max: int) -> None:
        self._size_max = size_max
        self._transfers: dict[int, list[TransferShape]] = {}
        self._controls: dict[int, list[ControlShape]] = {}
        self._last: TransferShape | None = None
        self._lessons = 0

    def forget(self) -> None:
        self._transfers.clear()
        self._controls.clear()
        self._last = None

    def learn_transfer(self, frame: bytes, link: PublisherLink, settled: bool, head: Head) -> None:
        """From a frame that held one whole message, which the link has accepted."""
        if head.kind == "sections" or head.cut > SHAPE_BYTES_MAX or not self._worth_it(frame):
            return
        _, (id_at, _), *rest = items_at(frame, 8)
        body_at = span(frame, 8)[1] + head.end
        has_string_keys = any(type(key) is str for key in head.annotations)
        usual = rest and frame[id_at] in (0x52, 0x70) and _find_body(frame, body_at, body_at + 4)
        if usual and body_at <= 2 * SHAPE_BYTES_MAX and not has_string_keys:
            self._last = _remember(self._transfers, TransferShape(frame, link, settled, head))

    def learn_control(self, frame: bytes, channel: "Channel", sample: Flow | Disposition) -> None:
        """From a flow, or from a disposition that accepts and settles."""
        if len(frame) <= SHAPE_BYTES_MAX and self._worth_it(frame):
            shape = ControlShape(frame, channel, sample)
            # A disposition's first must be among the numbers, and so its last, if it has one.
            if isinstance(sample, Flow) or shape.indexes == [1, 2][: 2 - (sample.last is None)]:
                _remember(self._controls, shape)

    def _worth_it(self, frame: bytes) -> bool:
        self._lessons += 1
        due = self._lessons < _LESSONS_BEFORE_THRIFT or not self._lessons % _THRIFTY_EVERY
        return due and frame[4] == 2 and frame[8:10] == b"\0\x53"

    def read(self, data: bytes, at: int) -> int:
        """Handles frames from `at` on, and returns where the first that it cannot handle starts."""
        while at + _FRAME_START_BYTES <= len(data):
            code = data[at + _FRAME_START_BYTES - 1]
            if code == _TRANSFER:
                reached = self._read_transfers(data, at)
            elif code == _DISPOSITION:
                reached = self._read_dispositions(data, at)
            else:
                reached = self._read_flow(data, at) if code == _FLOW else at
            if reached == at:
                break
            at = reached
        return at

    def _read_transfers(self, data: bytes, at: int) -> int:
        limit, size_max, shape = len(data), self._size_max, self._last
        previous_size = bulk_from = 0
        while shape is not None and at + _FRAME_START_BYTES <= limit:
            size, code = _size_and_code(data, at)
            end = at + size
            if code != _TRANSFER or end > limit or size > size_max:
                break
            if _from_bytes(data[at : at + shape.length]) & shape.mask != shape.pattern:
                found = _find_body(data, at, end)
                length = found.end() + (1 if found[0][3] < 0xB0 else 4) - at if found else 0
                shape = _matching(self._transfers.get(length), data, at)
                if shape is None:
                    break
                self._last, previous_size = shape, 0
            if size < shape.length:
                break
            delivery_id, body_size = shape.numbers(data, at)
            if body_size != size - shape.length:
                break
            run = shape.link.run
            if run is None or run.durable != shape.durable:
                run = shape.link.begin_run(shape.durable)
                if run is None:
                    break
            route, facts = shape.route, shape.facts
            if shape.varying:
                try:
                    route, facts = shape.classify(data, at)
                except Refused:
                    break
            elif size == previous_size and at >= bulk_from and limit - at >= _BULK_MIN * size:
                count = shape.run_length(data, at, size, min((limit - at) // size, _BULK_MAX))
                if count >= _BULK_MIN and shape.take_run(run, data, at, size, count):
                    at += count * size
                    continue
                bulk_from = at + max(count, 4 * _BULK_MIN) * size
            body = data[end - body_size : end]
            if shape.is_text and not sections.is_utf8(body):
                break
            run.ids.append(PRESETTLED if shape.settled else delivery_id)
            run.properties.append(data[at + shape.sections_at : end - body_size])
            run.bodies.append(body)
            run.routes.append(route)
            run.facts.append(facts)
            at, previous_size = end, size
        return at

    def _control_at(self, data: bytes, at: int) -> ControlShape | None:
        size = _size_and_code(data, at)[0]
        return _matching(self._controls.get(size), data, at) if at + size <= len(data) else None

    def _read_dispositions(self, data: bytes, at: int) -> int:
        shape = self._control_at(data, at)
        if shape is None:
            return at
        size, mask, pattern = shape.length, shape.mask, shape.pattern
        most = min((len(data) - at) // size, _BULK_MAX)
        # A few are cheaper to check one by one, and a short run is over by then.
        count = 1
        while count < most and count < _BULK_MIN:
            if _from_bytes(data[at + count * size : at + count * size + size]) & mask != pattern:
                most = count
            else:
                count += 1
        if count < most:
            count = shape.run_length(data, at, size, most)
        columns = list(zip(*shape.numbers.iter_unpack(data[at : at + count * size]), strict=True))
        shape.channel.accept(columns[0], columns[-1])
        return at + count * size

    def _read_flow(self, data: bytes, at: int) -> int:
        shape = self._control_at(data, at)
        if shape is None:
            return at
        fields = shape.fields
        for index, number in zip(shape.indexes, shape.numbers.unpack_from(data, at), strict=True):
            fields[index] = number
        shape.channel.on_flow(Flow(*fields))
        return at + shape.length


def _matching(shapes: list[S] | None, data: bytes, at: int) -> S | None:
    if shapes:
        bits = _from_bytes(data[at : at + shapes[0].length])
        for shape in shapes:
            if bits & shape.mask == shape.pattern:
                return shape
    return None


def _remember(known: dict[int, list[S]], shape: S) -> S:
    if sum(map(len, known.values())) >= _SHAPES_MAX:
        known.clear()
    alike = known.get(shape.length, [])
    known[shape.length] = [shape, *alike[: _SHAPES_PER_LENGTH_MAX - 1]]
    return shape
