"""One channel: its modes, its end, and which code handles which of its methods."""

# Compiled by mypyc.

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any

from keepwhile.actors.model.vocabulary import Code, Refused
from keepwhile.gateway.amqp091 import declaring
from keepwhile.gateway.amqp091.codec import encode
from keepwhile.gateway.amqp091.consuming import Consuming
from keepwhile.gateway.amqp091.deliveries import Framer
from keepwhile.gateway.amqp091.methods import FRAME_OVERHEAD_BYTES, Method
from keepwhile.gateway.amqp091.publishing import Publishing
from keepwhile.gateway.amqp091.replies import Reply, Violation, channel_close
from keepwhile.gateway.core.channels import describe_channel
from keepwhile.gateway.core.session import Session
from keepwhile.gateway.core.transaction import Transaction

if TYPE_CHECKING:
    from keepwhile.gateway.amqp091.connection import Amqp091Connection

log = logging.getLogger(__name__)

Work = Coroutine[Any, Any, None]

# A close waits for its effects, so that a client's next connection sees them on any gateway.
# It does not wait for ever, since a quota can hold a publish back.
CLOSE_PATIENCE_SECONDS = 5.0


class Channel:
    def __init__(self, connection: "Amqp091Connection", session: Session, number: int) -> None:
        self.connection = connection
        self.session = session
        self.number = number
        self.open = True  # False from either side's channel.close on.
        self.last_queue = ""
        self.transaction: Transaction | None = None
        self.framer = Framer(number, connection.handshake.frame_max - FRAME_OVERHEAD_BYTES)
        # Most channels only publish or only consume, so each half is made on first use.
        self._publishing: Publishing | None = None
        self._consuming: Consuming | None = None

    @property
    def publishing(self) -> Publishing:
        if self._publishing is None:
            self._publishing = Publishing(self)
        return self._publishing

    @property
    def consuming(self) -> Consuming:
        if self._consuming is None:
            self._consuming = Consuming(self)
        return self._consuming

    def send(self, method: Method, *arguments: Any) -> None:
        if self.open:
            self.connection.write(encode(self.number, method, *arguments))

    def queue_or_last(self, name: str) -> str:
        if not name and not self.last_queue:
            raise Refused(Code.NOT_FOUND, "no previously declared queue")
        return name or self.last_queue

    def handle(self, method: Method, arguments: list[Any]) -> None:
        try:
            if handler := _CONSUMING_HANDLERS.get(method):
                work = handler(self.consuming, *arguments)
            elif handler := _HANDLERS.get(method):
                work = handler(self, *arguments)
            else:
                raise Violation(Reply.COMMAND_INVALID, f"unexpected method {method.label}")
        except Refused as error:
            self.fail(error, method)
            return
        if work is not None:
            self.connection.run(self._finish(work, method))

    async def _finish(self, work: Work, method: Method) -> None:
        try:
            await work
        except Refused as error:
            self.fail(error, method)

    def fail(self, error: Refused, cause: int) -> None:
        """Closes the channel or, if the error is of that kind, the connection."""
        close = channel_close(self.number, error, cause)
        if close is None:
            self.connection.fail(error, cause)
        elif self.open:
            log.info("closing a channel of %s:%d: %s", *self.connection.peer[:2], error.text)
            self.connection.write(close)
            self.release()

    def release(self) -> "list[asyncio.Future[Any]]":
        """Requeues deliveries and drops a transaction. The futures are what is still under way."""
        self.open = False
        self.connection.assembler.forget(self.number)
        if self.transaction is not None:
            self.transaction.rollback()
        pending: list[asyncio.Future[Any]] = []
        if self._consuming:
            pending += self.consuming.close()
        if self._publishing and (answered := self.publishing.when_answered()):
            pending.append(answered)
        return pending

    async def wind_up(self) -> None:
        """Releases the channel, and waits until the store has all that it did."""
        pending = [future for future in self.release() if not future.done()]
        if self._consuming and self.consuming.unsettled.next_tag > 1:
            core = self.session.core
            pending.append(core.quietly(core.spawn(self.session.sync())))
        if pending:
            await asyncio.wait(pending, timeout=CLOSE_PATIENCE_SECONDS)

    def describe(self) -> dict[str, Any]:
        consuming, publishing = self._consuming, self._publishing
        return describe_channel(
            self.number,
            consuming.consumers.values() if consuming else (),
            prefetch=consuming.prefetch if consuming else 0,
            shared_prefetch=consuming.pool.prefetch if consuming else 0,
            unacknowledged=consuming.unsettled.tags.count() if consuming else 0,
            unconfirmed=publishing.unconfirmed if publishing else 0,
            confirming=bool(publishing and publishing.confirming),
            transactional=self.transaction is not None,
        )

    # Methods.

    async def _close(self, *_reason: Any) -> None:
        await self.wind_up()
        del self.connection.channels[self.number]
        self.connection.write(encode(self.number, Method.CHANNEL_CLOSE_OK))

    def _flow(self, active: bool) -> None:
        if not active:
            raise Refused(Code.NOT_IMPLEMENTED, "active=false")
        self.send(Method.CHANNEL_FLOW_OK, True)

    def _request_access(self, *_realm_and_rights: Any) -> None:
        self.send(Method.ACCESS_REQUEST_OK, 1)

    def _select_confirms(self, nowait: bool) -> None:
        if self.transaction is not None:
            raise Refused(Code.PRECONDITION_FAILED, "cannot switch from tx to confirm mode")
        self.publishing.confirming = True
        if not nowait:
            self.send(Method.CONFIRM_SELECT_OK)

    def _select_transactions(self) -> None:
        if self.publishing.confirming:
            raise Refused(Code.PRECONDITION_FAILED, "cannot switch from confirm to tx mode")
        self.transaction = self.transaction or Transaction(self.session)
        self.send(Method.TX_SELECT_OK)

    def _open_transaction(self) -> Transaction:
        if self.transaction is None:
            raise Refused(Code.PRECONDITION_FAILED, "channel is not transactional")
        return self.transaction

    async def _commit(self) -> None:
        transaction = self._open_transaction()
        self.consuming.commit(transaction)
        receipts = await transaction.commit()
        if not self.open:
            return
        for receipt in receipts:
            self.publishing.answer(receipt)
        for problem in (each for receipt in receipts for each in receipt.problems.values()):
            if problem.rejections or problem.error:
                why = problem.error.text if problem.error else problem.rejections[0].description
                raise Refused(Code.PRECONDITION_FAILED, f"partial tx completion: {why}")
        self.send(Method.TX_COMMIT_OK)

    def _rollback(self) -> None:
        self._open_transaction().rollback()
        self.consuming.rollback()
        self.send(Method.TX_ROLLBACK_OK)


def _ignore(_channel: Channel, *_arguments: Any) -> None:
    """A client's answer to a notice of ours, which needs none."""


_HANDLERS: dict[Method, Callable[..., Work | None]] = {
    Method.CHANNEL_CLOSE: Channel._close,
    Method.CHANNEL_FLOW: Channel._flow,
    Method.CHANNEL_FLOW_OK: _ignore,
    Method.BASIC_CANCEL_OK: _ignore,
    Method.ACCESS_REQUEST: Channel._request_access,
    Method.CONFIRM_SELECT: Channel._select_confirms,
    Method.TX_SELECT: Channel._select_transactions,
    Method.TX_COMMIT: Channel._commit,
    Method.TX_ROLLBACK: Channel._rollback,
    Method.EXCHANGE_DECLARE: declaring.declare_exchange,
    Method.EXCHANGE_DELETE: declaring.delete_exchange,
    Method.QUEUE_DECLARE: declaring.declare_queue,
    Method.QUEUE_PURGE: declaring.purge_queue,
    Method.QUEUE_DELETE: declaring.delete_queue,
}
_CONSUMING_HANDLERS: dict[Method, Callable[..., Work | None]] = {
    Method.BASIC_QOS: Consuming.qos,
    Method.BASIC_CONSUME: Consuming.consume,
    Method.BASIC_CANCEL: Consuming.cancel,
    Method.BASIC_GET: Consuming.get,
    Method.BASIC_ACK: Consuming.ack,
    Method.BASIC_NACK: Consuming.nack,
    Method.BASIC_REJECT: Consuming.reject,
    Method.BASIC_RECOVER: Consuming.recover,
    Method.BASIC_RECOVER_ASYNC: Consuming.recover_async,
}
