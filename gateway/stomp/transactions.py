"""A connection's open transactions."""

from keepwhile.actors.model.vocabulary import Code, Outcome, Refused
from keepwhile.gateway.core.session import Session
from keepwhile.gateway.core.transaction import Transaction
from keepwhile.gateway.stomp.consuming import Subscription
from keepwhile.gateway.stomp.errors import StompError, error_of
from keepwhile.gateway.stomp.wire import Frame, checked_id

_TRANSACTIONS_MAX = 1000
# This bounds their acknowledgements and receipts. The core bounds their messages.
_WEIGHT_MAX = 64 * 1024 * 1024
_WEIGHT_PER_FRAME = 128


class OpenTransaction:
    """Holds what came since BEGIN. A RECEIPT promises an effect, so those wait for COMMIT too."""

    def __init__(self, session: Session) -> None:
        self.work = Transaction(session)
        self.receipts: list[bytes | None] = []
        self.settlements: list[tuple[Subscription, int, Outcome]] = []
        self.weight = 0

    async def commit(self) -> None:
        for subscription, tag, outcome in self.settlements:
            self.work.settle(subscription.take(tag), outcome)
        for receipt in await self.work.commit():
            for problem in receipt.problems.values():
                if error := error_of(problem):
                    raise error


class Transactions:
    def __init__(self, session: Session) -> None:
        self._session = session
        self.open: dict[str, OpenTransaction] = {}
        self._weight = 0

    def begin(self, frame: Frame) -> None:
        name = _name(frame)
        if name in self.open:
            raise _bad_transaction(f"transaction '{name}' has begun already")
        if len(self.open) >= _TRANSACTIONS_MAX:
            raise Refused(Code.LIMIT, f"more than {_TRANSACTIONS_MAX} open transactions")
        self.open[name] = OpenTransaction(self._session)

    def join(self, frame: Frame) -> OpenTransaction:
        transaction, receipt = self._find(frame), frame.headers.get(b"receipt")
        weight = _WEIGHT_PER_FRAME + len(receipt or b"")
        transaction.weight += weight
        self._weight += weight
        if self._weight > _WEIGHT_MAX:
            raise Refused(Code.LIMIT, "open transactions hold too many frames")
        transaction.receipts.append(receipt)
        return transaction

    def end(self, frame: Frame) -> OpenTransaction:
        self._weight -= self._find(frame).weight
        return self.open.pop(_name(frame))

    def _find(self, frame: Frame) -> OpenTransaction:
        if (transaction := self.open.get(_name(frame))) is None:
            raise _bad_transaction(f"there is no transaction '{_name(frame)}'")
        return transaction


def _name(frame: Frame) -> str:
    return checked_id(frame.required(b"transaction", "Missing transaction"))


def _bad_transaction(text: str) -> Refused:
    return StompError(Code.PRECONDITION_FAILED, text, "Bad transaction")
