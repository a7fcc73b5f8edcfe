"""What a client publishes: routing it, retaining it, and acknowledging it in order."""

from collections import deque
from functools import partial
from typing import TYPE_CHECKING

from keepwhile.actors.model.messages import Facts, Messages, mqtt_name
from keepwhile.actors.model.records import CellWrite
from keepwhile.actors.model.vocabulary import Code, Encoding, Refused
from keepwhile.gateway.core.publisher import Problem, Receipt
from keepwhile.gateway.mqtt import cells, content, wire
from keepwhile.gateway.mqtt.names import ROUTES
from keepwhile.gateway.mqtt.properties import OF_PUBLISH, P, parse_properties
from keepwhile.gateway.mqtt.replies import failure
from keepwhile.gateway.mqtt.runs import Publishes, read_publishes
from keepwhile.gateway.mqtt.wire import V5, ReasonCode, Violation, malformed, protocol_error

if TYPE_CHECKING:
    from keepwhile.gateway.mqtt.state import SessionState

TOPIC_ALIASES_MAX = 128
# For all of a packet but a message's payload.
HEADER_BYTES_MAX = 1024 * 1024

_REMEMBERED_PROPERTIES_BYTES_MAX = 1024


class _Answer:
    """Acknowledgements that may leave once nothing is `waiting` and all before them have left."""

    __slots__ = ("first", "indexes", "packet_ids", "problems", "receipted", "recorded", "waiting")

    def __init__(self, first: int, packet_ids: list[bytes]) -> None:
        self.first = first
        self.packet_ids = packet_ids
        self.indexes: list[int] | None = None  # Of the packets that were published, if not all.
        self.problems: dict[int, Problem] = {}
        self.receipted = False
        self.recorded = False  # Whether the identifiers of QoS 2 are saved with their messages.
        self.waiting = 1


class Inbound:
    def __init__(self, state: "SessionState", unreleased: set[bytes]) -> None:
        self._state = state
        self._session = state.session
        self._replies = state.connection.replies
        self._publisher = state.session.publisher(self._on_receipt)
        self._answers: deque[_Answer] = deque()
        self._unreleased = unreleased  # The packet identifiers of QoS 2 that await PUBREL.
        self._aliases: dict[int, bytes] = {}
        self._flags = 0
        self._origin = b""
        # The last MQTT 5 properties, and the alias, stored form and facts that they came to.
        self._last_properties = b""
        self._last_described: tuple[int | None, bytes, Facts | None] = (None, b"", None)

    @property
    def unconfirmed(self) -> int:
        return sum(len(answer.packet_ids) for answer in self._answers)

    def read(self, data: bytes, at: int) -> int:
        """Publishes the run of PUBLISH packets at `at`, and returns where it ends."""
        first = data[at]
        if first & 6 == 6 or first & 14 == wire.DUP:
            raise malformed("PUBLISH has QoS 3, or DUP at QoS 0")
        origin = self._state.origin if self._state.grants.no_local else b""
        if first & 7 != self._flags or origin != self._origin:
            self._flags, self._origin, self._last_properties = first & 7, origin, b""
        run = Publishes()
        v5, limit = self._replies.version == V5, self._session.core.settings.message_bytes_max
        try:
            return read_publishes(data, at, v5, limit, self._describe, run)
        finally:
            if run.routes:
                self._publish(run)

    def _describe(self, name: bytes, properties: bytes) -> tuple[bytes, bytes, Facts | None]:
        if properties and properties == self._last_properties:
            alias, stored, facts = self._last_described
        else:
            alias, stored, facts = described = self._read_properties(properties)
            if len(properties) <= _REMEMBERED_PROPERTIES_BYTES_MAX:
                self._last_properties, self._last_described = properties, described
        if alias is None:
            return ROUTES[name], stored, facts
        if name:
            self._aliases[alias] = ROUTES[name]
        elif alias not in self._aliases:
            raise protocol_error(f"topic alias {alias} has not been set")
        return self._aliases[alias], stored, facts

    def _read_properties(self, properties: bytes) -> tuple[int | None, bytes, Facts | None]:
        if len(properties) > HEADER_BYTES_MAX:
            raise Refused(Code.TOO_LARGE, f"properties of more than {HEADER_BYTES_MAX} bytes")
        given = parse_properties(properties, OF_PUBLISH)
        if P.SUBSCRIPTION_ID in given:
            raise protocol_error("a client's PUBLISH has a subscription identifier")
        alias = given.pop(P.TOPIC_ALIAS, None)
        if alias is not None and not 1 <= alias <= TOPIC_ALIASES_MAX:
            text = f"topic alias {alias} is not within 1 to {TOPIC_ALIASES_MAX}"
            raise Violation(ReasonCode.TOPIC_ALIAS_INVALID, text)
        return alias, *content.store(self._flags, self._origin, given)

    def _publish(self, run: Publishes) -> None:
        flags, count = self._flags, len(run.routes)
        plain = content.Stored(flags, None, self._origin).pack() if self._origin else b"%c" % flags
        messages = Messages(Encoding.MQTT, flags > 1, run.routes, [plain] * count, run.bodies)
        for index, (properties, facts) in run.described.items():
            messages.properties[index] = properties
            if facts is not None:
                messages.facts = messages.facts or [None] * count
                messages.facts[index] = facts
        answer = _Answer(wire.PUBREC if flags & 4 else wire.PUBACK, run.packet_ids)
        if flags > 1:
            self._answers.append(answer)
        if flags & 4:
            messages = self._without_repeats(messages, answer)
        if flags & wire.RETAIN and (writes := self._retained(messages)):
            self._save(answer, writes)
        if not messages.routes:
            self._part_done(answer)
            return
        self._publisher.publish(messages, answer)
        if flags & 4 and not answer.receipted and self._shares_a_commit(messages):
            self._record_with_messages(answer)

    def _without_repeats(self, messages: Messages, answer: _Answer) -> Messages:
        """Until its PUBREL, a QoS 2 identifier stands for the same message [MQTT-4.3.3-10]."""
        answer.indexes = []
        for index, packet_id in enumerate(answer.packet_ids):
            if packet_id not in self._unreleased:
                self._unreleased.add(packet_id)
                answer.indexes.append(index)
        return messages.select(answer.indexes)

    def _shares_a_commit(self, messages: Messages) -> bool:
        """Whether all these messages have just been sent, so that their store can judge them.

        If not, identifiers wait for the receipt. Saved first, a crash would make a message that
        was never stored look received.
        """
        core = self._session.core
        if core.alarms or core.appends.waiting_topics:
            return False
        try:
            self._session.routes.check(messages)
        except Refused:
            return False
        return True

    def _record_with_messages(self, answer: _Answer) -> None:
        if not (writes := self._accepted(answer)):
            return

        def record_later() -> None:
            answer.recorded = False
            if answer.receipted and (accepted := self._accepted(answer)):
                self._save(answer, accepted)
            self._part_done(answer)

        answer.recorded = True
        answer.waiting += 1
        self._state.save(writes, partial(self._part_done, answer), record_later)

    def _accepted(self, answer: _Answer) -> list[CellWrite]:
        if self._session.closed:
            return []  # Its successor may have released these identifiers, and used them again.
        published = (answer.packet_ids[index] for index in answer.indexes or ())
        return self._records([each for each in published if each in self._unreleased], True)

    def _records(self, packet_ids: list[bytes], awaited: bool) -> list[CellWrite]:
        if not self._state.durable:
            return []
        return [cells.incoming(self._state.queue_id, each, awaited) for each in packet_ids]

    def _retained(self, messages: Messages) -> list[CellWrite]:
        routes, now_ms = self._session.routes, self._session.core.clock.now_ms()
        latest = {}
        for index, route in enumerate(messages.routes):
            try:
                routes.resolve(messages, index)
            except Refused:
                continue  # The receipt reports it.
            message = cells.Retained(now_ms, messages.properties[index], messages.bodies[index])
            latest[route] = message
        vhost_id = self._state.vhost_id
        return [cells.retain(vhost_id, mqtt_name(route), each) for route, each in latest.items()]

    def _save(self, answer: _Answer, writes: list[CellWrite]) -> None:
        answer.waiting += 1
        self._state.save(writes, partial(self._part_done, answer))

    def _on_receipt(self, receipt: Receipt) -> None:
        answer: _Answer = receipt.token
        problems, indexes = receipt.problems, answer.indexes
        if not answer.packet_ids:
            # QoS 0 has no answer. The history records what a queue refused.
            error = next((each.error for each in problems.values() if each.error), None)
            if error is not None:
                self._state.connection.close_with(error)
            return
        answer.problems, answer.receipted = problems, True
        if indexes is not None:
            answer.problems = {indexes[index]: problem for index, problem in problems.items()}
            self._record_outcomes(answer)
        self._part_done(answer)

    def _record_outcomes(self, answer: _Answer) -> None:
        """The identifier of a refused QoS 2 message is free again [MQTT-4.3.3-9]."""
        packet_ids = answer.packet_ids
        refused = {packet_ids[i] for i, problem in answer.problems.items() if failure(problem)}
        self._unreleased -= refused
        writes = (
            self._records(sorted(refused), False) if answer.recorded else self._accepted(answer)
        )
        if writes:
            self._save(answer, writes)

    def release(self, packet_id: int) -> None:
        """Answers a PUBREL."""
        key = packet_id.to_bytes(2)
        answer = _Answer(wire.PUBCOMP, [key])
        self._answers.append(answer)
        if key not in self._unreleased:
            answer.problems[0] = Problem()
        elif writes := self._records([key], False):
            self._save(answer, writes)
        self._unreleased.discard(key)
        self._part_done(answer)

    def _part_done(self, answer: _Answer) -> None:
        answer.waiting -= 1
        answers = self._answers
        while answers and not answers[0].waiting:
            answer = answers.popleft()
            if answer.problems:
                self._answer_each(answer)
            else:
                head = b"%c\x02" % answer.first
                self._state.connection.write(head + head.join(answer.packet_ids))

    def _answer_each(self, answer: _Answer) -> None:
        connection, replies = self._state.connection, self._replies
        if answer.first == wire.PUBCOMP:
            unknown = int.from_bytes(answer.packet_ids[0])
            connection.write(replies.ack(wire.PUBCOMP, unknown, ReasonCode.PACKET_ID_NOT_FOUND))
            return
        acks: list[bytes] = []
        for index, packet_id in enumerate(answer.packet_ids):
            problem = answer.problems.get(index)
            if replies.version != V5 and problem is not None and (error := failure(problem)):
                connection.write(b"".join(acks))
                reasons = "".join(f" ({each.reason})" for each in problem.rejections[:1])
                text = f"MQTT 3 cannot be told that a publish failed: {error.text}{reasons}"
                connection.close_with(Refused(error.code, text))
                return
            acks.append(replies.publish_ack(answer.first, packet_id, problem))
        connection.write(b"".join(acks))
