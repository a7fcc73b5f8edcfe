"""RECEIPT and ERROR frames leave in the order of the frames that they answer."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from keepwhile.actors.model.vocabulary import Code, Refused, Rejection
from keepwhile.gateway.core.publisher import Receipt
from keepwhile.gateway.core.session import Session
from keepwhile.gateway.stomp.frames import Version, build


class Rejected(Refused):
    """A queue refused a message."""

    def __init__(self, rejections: list[Rejection]) -> None:
        super().__init__(Code.PRECONDITION_FAILED, rejections[0].description)
        self.rejections = rejections


def first_failure(receipt: Receipt) -> tuple[int, Refused] | None:
    """An unroutable message is no failure: like RabbitMQ, we send its RECEIPT."""
    for index in sorted(receipt.problems):
        problem = receipt.problems[index]
        if problem.error is not None:
            return index, problem.error
        if problem.rejections:
            return index, Rejected(problem.rejections)
    return None


def error_frame(
    error: Refused, receipt: bytes | None, extra: dict[str, str], version: Version
) -> bytes:
    headers = {"message": error.text, "x-code": error.code.value, "content-type": "text/plain"}
    detail = f"{error.code.name} - {error.text}"
    if isinstance(error, Rejected):
        first = error.rejections[0]
        headers |= {"x-code": "rejected", "x-queue": first.queue, "x-reason": first.reason.value}
        detail = "\n".join(rejection.description for rejection in error.rejections)
    elif location := (error.location or {}).get("stomp"):
        headers |= {"message": f"{error.text}: connect to {location}", "x-location": location}
    frame = build("ERROR", headers | extra, version, detail.encode(errors="replace"))
    if receipt is None:
        return frame
    return b"ERROR\nreceipt-id:%b%b" % (receipt, frame.removeprefix(b"ERROR"))


@dataclass(slots=True)
class Answer:
    """A place in the order. It holds up all later ones until it is given."""

    weight: int
    frames: bytes | None = None
    # Follows the frames. STOMP ends a connection after any ERROR.
    error: Refused | None = None
    receipt: bytes | None = None
    last: bool = False


class Answers:
    __slots__ = ("_end", "_session", "_waiting", "_write")

    def __init__(
        self, session: Session, write: Callable[[bytes], None], end: Callable[[Answer], None]
    ) -> None:
        self._session = session
        self._write = write
        self._end = end
        self._waiting: deque[Answer] = deque()

    def reserve(self, size: int, for_publish: bool = False) -> Answer:
        # What waits for a publish counts against the publisher's credit, which bounds it.
        charged = for_publish or self._session.unanswered_bytes > 0
        answer = Answer(size + 200 if charged else 0)
        self._waiting.append(answer)
        self._session.charge(answer.weight)
        return answer

    def give(self, answer: Answer, frames: bytes) -> None:
        answer.frames = frames
        waiting = self._waiting
        while waiting and waiting[0].frames is not None:
            first = waiting.popleft()
            self._session.charge(-first.weight)
            if first.frames:
                self._write(first.frames)
            if first.error is not None or first.last:
                waiting.clear()
                self._end(first)

    def add(self, frames: bytes) -> None:
        self.give(self.reserve(len(frames)), frames)
