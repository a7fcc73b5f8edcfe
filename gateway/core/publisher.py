"""Publishing: routes runs of messages, and answers each of them exactly once, in order."""

# Compiled by mypyc.

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, cast

from keepwhile.actors.model.messages import Messages
from keepwhile.actors.model.routing import Targets
from keepwhile.actors.model.vocabulary import Refused, Rejection
from keepwhile.gateway.core.routes import Routes

if TYPE_CHECKING:
    from keepwhile.gateway.core.session import Session

# An entry is read and delivered as a whole, so it must stay small.
_ENTRY_MESSAGES_MAX = 4096
_ENTRY_BYTES_MAX = 1024 * 1024


@dataclass(slots=True)
class Problem:
    """Why a message was not simply accepted. Queues that are not named here have it."""

    unroutable: bool = False
    rejections: list[Rejection] = field(default_factory=list)
    error: Refused | None = None  # It was not routed at all, as its exchange is missing, say.
    duplicate: bool = False  # A queue had it already, which counts as accepted.
    targets_gone: int = 0


class Receipt:
    """The answers to one `publish`. A message with no entry in `problems` was accepted."""

    __slots__ = ("messages", "problems", "publisher", "targets", "token", "waiting", "weight")

    def __init__(self, publisher: "Publisher", messages: Messages, token: Any) -> None:
        self.publisher = publisher
        self.messages = messages
        self.token = token
        self.problems: dict[int, Problem] = {}
        self.targets: list[Targets] = []  # For each message, or just one for all.
        self.waiting = 1
        self.weight = 0

    def problem(self, index: int) -> Problem:
        problem = self.problems.get(index)
        if problem is None:
            problem = self.problems[index] = Problem()
        return problem

    def target_gone(self, indexes: Iterable[int]) -> None:
        """A queue deleted in flight is as if it had never existed."""
        for index in indexes:
            problem = self.problem(index)
            problem.targets_gone += 1
            targets = self.targets[index if len(self.targets) > 1 else 0]
            problem.unroutable = problem.targets_gone == len(targets)

    def part_done(self) -> None:
        self.waiting -= 1
        if not self.waiting:
            self.publisher.answer_finished()


class Publisher:
    """One ordered stream of publishes: a channel, a link or a connection."""

    __slots__ = ("_answering", "_on_receipt", "_receipts", "_routes", "_stop_at_error", "session")

    def __init__(
        self,
        session: "Session",
        routes: Routes,
        on_receipt: Callable[[Receipt], None] | None,
        stop_at_error: bool,
    ) -> None:
        self.session = session
        self._routes = routes
        self._on_receipt = on_receipt
        self._stop_at_error = stop_at_error
        self._receipts: deque[Receipt] = deque()
        self._answering = False

    @property
    def idle(self) -> bool:
        return not self._receipts

    def close(self) -> None:
        """No more receipts are wanted. What was published still goes to its queues."""
        self._on_receipt = None

    def publish(self, messages: Messages, token: Any = None) -> Refused | None:
        """Publishes one or more messages, whose lists the caller must not change afterwards.

        Their receipt, which carries `token`, may come before this returns. With `stop_at_error`,
        a message that cannot be routed and all after it are dropped, and the error is returned.
        """
        receipt = Receipt(self, messages, token)
        routes = messages.routes
        cached = self._routes.cached()
        error = None
        # The common case, in two C loops: one route for all, and seen before.
        targets = cached.get(routes[0])
        if targets and routes.count(routes[0]) == len(routes) and not _reroutes(messages):
            receipt.targets = [targets]
            self._send(receipt, targets, None)
        else:
            error = self._route_each(receipt, cached)
        self._await_answers(receipt)
        return error

    def publish_to(self, queue_id: int, messages: Messages, token: Any = None) -> None:
        """Publishes to one queue, whatever the routes say. The caller checks permissions."""
        receipt = Receipt(self, messages, token)
        receipt.targets = [(queue_id,)]
        self._send(receipt, (queue_id,), None)
        self._await_answers(receipt)

    def _await_answers(self, receipt: Receipt) -> None:
        self.session.published += len(receipt.messages.routes)
        self._receipts.append(receipt)
        self.session.charge(receipt.weight)
        receipt.part_done()

    def _route_each(self, receipt: Receipt, cached: dict[bytes, Targets]) -> Refused | None:
        messages = receipt.messages
        found: list[Targets | None] = (
            [None] * len(messages)
            if _reroutes(messages)
            else list(map(cached.get, messages.routes))
        )
        stopped_by = None
        unroutable = []
        by_topic: dict[int, list[int]] = {}
        for index, targets in enumerate(found):
            if targets is None:
                try:
                    targets = found[index] = self._routes.resolve(messages, index)
                except Refused as error:
                    if self._stop_at_error:
                        stopped_by = error
                        receipt.messages = messages.slice(0, index)
                        break
                    receipt.problem(index).error = error
                    continue
            if not targets:
                unroutable.append(index)
                receipt.problems[index] = Problem(unroutable=True)
            for topic in targets:
                indexes = by_topic.get(topic)
                if indexes is None:
                    by_topic[topic] = [index]
                else:
                    indexes.append(index)
        receipt.targets = cast(list[Targets], found)
        # Topics that get the same messages share one batch, which crosses the link once.
        together: dict[tuple[int, ...], list[int]] = {}
        for topic, indexes in by_topic.items():
            together.setdefault(tuple(indexes), []).append(topic)
        for shared, topics in together.items():
            whole = len(shared) == len(receipt.messages)
            self._send(receipt, tuple(topics), None if whole else shared)
        if unroutable:
            self.session.core.appends.note_unroutable(self.session.vhost, messages, unroutable)
        return stopped_by

    def _send(self, receipt: Receipt, targets: Targets, indexes: tuple[int, ...] | None) -> None:
        messages = receipt.messages if indexes is None else receipt.messages.select(indexes)
        batch = messages.pack()
        count, weight = batch.count, batch.weight
        if count > _ENTRY_MESSAGES_MAX or (count > 1 and weight > _ENTRY_BYTES_MAX):
            indexes = indexes or tuple(range(count))
            self._send(receipt, targets, indexes[: count // 2])
            self._send(receipt, targets, indexes[count // 2 :])
            return
        receipt.weight += weight
        self.session.core.appends.send(receipt, targets, indexes or range(count), batch)

    def answer_finished(self) -> None:
        receipts = self._receipts
        if self._answering:
            return
        self._answering = True
        try:
            while receipts and not receipts[0].waiting:
                receipt = receipts.popleft()
                self.session.charge(-receipt.weight)
                if self._on_receipt is not None and receipt.messages.routes:
                    self._on_receipt(receipt)
        except Exception as error:
            self.session.fault(error)
        finally:
            self._answering = False


def _reroutes(messages: Messages) -> bool:
    facts = messages.facts
    return facts is not None and any(f and (f.cc or f.bcc or f.delay_ms) for f in facts)
