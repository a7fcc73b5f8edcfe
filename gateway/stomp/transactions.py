"""A connection's open transactions."""

from keepwhile.actors.model.vocabulary import Code, Outcome, Refused
from keepwhile.gateway.core.session import Session
from keepwhile.gateway.core.transaction import Transaction
from keepwhile.gateway.stomp.answers import first_failure
from keepwhile.gateway.stomp.frames import Frame, checked_id
from keepwhile.gateway.stomp.subscription import Subscription

TRANSACTIONS_MAX = 1000
# For their acknowledgements and receipts. The core bounds their messages.
_WEIGHT_MAX = 64 * 1024 * 1024
_WEIGHT_PER_FRAME = 128


class OpenTransaction:
    """What came between BEGIN and now."""

    def __init__(self, session: Session) -> None:
        self.work = Transaction(session)
        self.receipts: list[bytes | None] = []
        self.settlements: list[tuple[Subscription, int, Outcome]] = []
        self.weight = 0  # Of those two lists.

    async def commit(self) -> Refused | None:
        for subscription, tag, outcome in self.settlements:
            self.work.settle(subscription.take(tag, tag + 1), outcome)
        failures = filter(None, map(first_failure, await self.work.commit()))
        return next((error for _, error in failures), None)


class Transactions:
    __slots__ = ("_weight", "open")

    def __init__(self) -> None:
        self.open: dict[str, OpenTransaction] = {}
        self._weight = 0

    def begin(self, frame: Frame, session: Session) -> None:
        name = checked_id(frame.required("transaction"))
        if name in self.open:
            raise Refused(Code.PRECONDITION_FAILED, f"transaction '{name}' has begun already")
        if len(self.open) >= TRANSACTIONS_MAX:
            raise Refused(Code.LIMIT, f"more than {TRANSACTIONS_MAX} open transactions")
        self.open[name] = OpenTransaction(session)

    def join(self, frame: Frame, receipt: bytes | None) -> OpenTransaction | None:
        """The frame's transaction, if it names one.

        A RECEIPT promises that a frame took effect, so this one waits for the COMMIT.
        """
        if "transaction" not in frame.headers:
            return None
        transaction = self._find(frame)
        weight = _WEIGHT_PER_FRAME + len(receipt or b"")
        transaction.weight += weight
        self._weight += weight
        if self._weight > _WEIGHT_MAX:
            raise Refused(Code.LIMIT, "open transactions hold too many frames")
        transaction.receipts.append(receipt)
        return transaction

    def end(self, frame: Frame) -> OpenTransaction:
        transaction = self._find(frame)
        del self.open[frame.headers["transaction"]]
        self._weight -= transaction.weight
        return transaction

    def _find(self, frame: Frame) -> OpenTransaction:
        name = checked_id(frame.required("transaction"))
        transaction = self.open.get(name)
        if transaction is None:
            raise Refused(Code.PRECONDITION_FAILED, f"there is no transaction '{name}'")
        return transaction
