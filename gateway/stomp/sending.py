"""SEND frames, gathered into runs."""

from keepwhile.actors.model.messages import Facts, Messages
from keepwhile.actors.model.vocabulary import Encoding, Refused
from keepwhile.gateway.core.addresses import parse_destination
from keepwhile.gateway.core.message import TEXT_FACT_HEADERS, facts_of
from keepwhile.gateway.core.publisher import Receipt
from keepwhile.gateway.core.session import Session
from keepwhile.gateway.stomp import content, runs
from keepwhile.gateway.stomp.answers import Answer, Answers, first_failure
from keepwhile.gateway.stomp.destinations import describes_queue
from keepwhile.gateway.stomp.frames import Frame
from keepwhile.gateway.stomp.transactions import OpenTransaction

_DESTINATIONS_CACHED_MAX = 10_000


class Sender:
    """One connection's publishes. Nothing leaves until `flush`."""

    def __init__(self, session: Session, answers: Answers) -> None:
        self._session = session
        self._answers = answers
        self._publisher = session.publisher(self._on_receipt, stop_at_error=True)
        self._sends = runs.Sends(False)
        self._facts: dict[int, Facts] = {}
        # By destination. A queue that is deleted must be declared again, hence the version.
        self._routes: dict[bytes, bytes] = {}
        self._routing_version = -1
        self._declared: set[str] = set()
        self.unconfirmed = 0
        self.failed = False

    def read_run(self, data: bytes, at: int, escapes: bool) -> int:
        body_bytes_max = self._session.core.settings.message_bytes_max
        return runs.read_sends(data, at, escapes, self._known_routes(), body_bytes_max, self._sends)

    def _known_routes(self) -> dict[bytes, bytes]:
        version = self._session.core.replica.routing_version
        if version != self._routing_version or len(self._routes) > _DESTINATIONS_CACHED_MAX:
            self._routing_version = version
            self._routes.clear()
        return self._routes

    def queue_to_declare(self, frame: Frame) -> str | None:
        """The queue that this SEND must create, or compare with its headers, before it goes."""
        text = frame.required("destination")
        if text.encode() in self._known_routes():
            return None
        destination = parse_destination(text)
        name, session = destination.key, self._session
        if destination.declares:
            exists = session.core.replica.id_at("topic", session.vhost, name)
            if not exists or (name not in self._declared and describes_queue(frame)):
                session.routes.check_exchange("")
                return name
        self._routes[text.encode()] = destination.route
        return None

    def note_declared(self, name: str) -> None:
        if len(self._declared) > _DESTINATIONS_CACHED_MAX:
            self._declared.clear()
        self._declared.add(name)

    def add(self, frame: Frame, receipt: bytes | None, within: OpenTransaction | None) -> None:
        headers = frame.headers
        text = headers["destination"]
        route = self._routes.get(text.encode()) or parse_destination(text).route
        if "user-id" in headers:
            self._session.check_user_id(headers["user-id"])
        if "message-id" in headers:
            headers.setdefault("amqp-message-id", headers["message-id"])
        facts = facts_of(
            {name: headers[name] for name in TEXT_FACT_HEADERS if name in headers},
            frame.number("priority"),
            frame.number("expiration"),
        )
        persistent, properties = frame.flag("persistent"), content.write(headers)
        if within is not None:
            columns = [route], [properties], [frame.body]
            within.work.publish(Messages(Encoding.STOMP, persistent, *columns, [facts]))
            return
        if persistent != self._sends.persistent:
            self.flush()
            self._sends.persistent = persistent
        sends = self._sends
        if facts is not None:
            self._facts[len(sends.routes)] = facts
        sends.routes.append(route)
        sends.heads.append(properties)
        sends.bodies.append(frame.body)
        sends.receipts.append(receipt)

    def flush(self) -> None:
        sends = self._sends
        if not sends.routes:
            return
        facts = list(map(self._facts.get, range(len(sends.routes)))) if self._facts else None
        self._sends, self._facts = runs.Sends(sends.persistent), {}
        if self.failed or self._session.closed:
            return
        messages = Messages(
            Encoding.STOMP, sends.persistent, sends.routes, sends.properties(), sends.bodies, facts
        )
        frames = runs.receipt_frames(sends.receipts)
        answer = self._answers.reserve(2 * len(frames), for_publish=True)
        self.unconfirmed += len(messages)
        published = self._session.published
        error = self._publisher.publish(messages, (answer, frames, sends.receipts))
        if error is not None:
            self._refuse_rest(answer, error, sends, self._session.published - published)

    def _refuse_rest(self, answer: Answer, error: Refused, sends: runs.Sends, taken: int) -> None:
        """The message at `taken` could not be routed, so it and all after it were dropped."""
        self.failed = True
        self.unconfirmed -= len(sends.routes) - taken
        if taken:
            answer = self._answers.reserve(0)
        answer.error, answer.receipt = error, sends.receipts[taken]
        self._answers.give(answer, b"")

    def _on_receipt(self, receipt: Receipt) -> None:
        answer, frames, receipts = receipt.token
        accepted = len(receipt.messages)
        self.unconfirmed -= accepted
        if receipt.problems and (failure := first_failure(receipt)):
            self.failed = True
            accepted, answer.error = failure
            answer.receipt = receipts[accepted]
        if accepted < len(receipts):
            frames = runs.receipt_frames(receipts[:accepted])
        self._answers.give(answer, frames)
