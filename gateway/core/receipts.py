"""The answers to publishes: each is given exactly once, and in the order of publishing."""

# Compiled by mypyc.

from collections.abc import Callable
from typing import Any, Final

from mypy_extensions import mypyc_attr

from keepwhile.actors.model.messages import Messages
from keepwhile.actors.model.vocabulary import Rejection
from keepwhile.gateway.core.account import Account
from keepwhile.gateway.core.outcomes import Problem, Rejected, Unroutable

UNROUTABLE: Final = Unroutable()
# Shared by all receipts that have none, and never changed.
_NO_PROBLEMS: Final[dict[int, Problem]] = {}
_NO_DUPLICATES: Final[list[int]] = []


class Receipt:
    """The answer to one `publish`. A message with no entry in `problems` was accepted.

    `waiting` gates the confirm. It counts one for each pair of a span of these messages and a
    topic that has yet to take or refuse it, wherever that span is: gathered, on a link, or
    deferred. It counts one more while `publish` is still routing. Passing a span on leaves the
    count alone, so it reaches 0 only once, when every store has committed or refused its part.
    """

    def __init__(self, queue: "Receipts", messages: Messages, token: Any) -> None:
        self.messages = messages
        self.token = token
        self.problems = _NO_PROBLEMS  # By index, in rising order.
        self.duplicates = _NO_DUPLICATES  # A queue had these already, which counts as accepted.
        self.queue = queue
        # A Struct's fields are slow to read from compiled code.
        self.routes = messages.routes
        self.properties = messages.properties
        self.bodies = messages.bodies
        self.facts = messages.facts
        self.count = len(self.routes)
        self.weight = 0
        self.waiting = 1
        self.next: Receipt | None = None  # The one that its publisher got next.
        self._targets_gone: dict[int, int] | None = None

    def set_problem(self, index: int, problem: Problem) -> None:
        if self.problems is _NO_PROBLEMS:
            self.problems = {}
        self.problems[index] = problem

    def rejected(self, index: int, rejection: Rejection) -> None:
        problem = self.problems.get(index)
        if problem is None:
            self.set_problem(index, Rejected([rejection]))
        elif isinstance(problem, Rejected):
            problem.rejections.append(rejection)

    def duplicate(self, index: int) -> None:
        if self.duplicates is _NO_DUPLICATES:
            self.duplicates = []
        self.duplicates.append(index)

    def target_gone(self, index: int, targets: int) -> None:
        """One of a message's `targets` queues was deleted, which is as if it had never existed."""
        if self._targets_gone is None:
            self._targets_gone = {}
        gone = self._targets_gone[index] = self._targets_gone.get(index, 0) + 1
        if gone == targets:
            self.set_problem(index, UNROUTABLE)

    def answered(self, count: int) -> None:
        self.waiting -= count
        if not self.waiting:
            if len(self.problems) > 1:
                self.problems = {index: self.problems[index] for index in sorted(self.problems)}
            if len(self.duplicates) > 1:
                self.duplicates = sorted(set(self.duplicates))
            self.queue.hand_over_finished()


@mypyc_attr(weakrefs=True)
class Receipts:
    """One publisher's open receipts, oldest first. They are charged to its account."""

    def __init__(self, account: Account, on_receipt: Callable[[Receipt], None] | None) -> None:
        self.account = account
        self.on_receipt = on_receipt
        self.oldest: Receipt | None = None
        self._newest: Receipt | None = None
        self._handing_over = False

    def add(self, receipt: Receipt) -> None:
        """Takes a receipt whose messages have all been routed."""
        if self._newest is None:
            self.oldest = receipt
        else:
            self._newest.next = receipt
        self._newest = receipt
        self.account.published += receipt.count
        self.account.charge(receipt.weight)
        receipt.answered(1)

    def hand_over_finished(self) -> None:
        if self._handing_over:
            return
        self._handing_over = True
        try:
            while (receipt := self.oldest) is not None and not receipt.waiting:
                self.oldest, receipt.next = receipt.next, None
                if self.oldest is None:
                    self._newest = None
                self.account.charge(-receipt.weight)
                if self.on_receipt is not None and receipt.count:
                    self._tell(self.on_receipt, receipt)
        finally:
            self._handing_over = False
        self.release_if_over()

    def _tell(self, on_receipt: Callable[[Receipt], None], receipt: Receipt) -> None:
        try:
            on_receipt(receipt)
        except Exception as error:
            self.account.fault(error)

    def release_if_over(self) -> None:
        """The callback's owner refers to this, and a cycle would wait for the collector."""
        if self.account.closed and self.oldest is None:
            self.on_receipt = None
