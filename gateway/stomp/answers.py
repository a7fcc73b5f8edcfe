"""RECEIPT and ERROR frames, which leave in the order of the frames that they answer."""

# Compiled by mypyc.

import asyncio
from collections import deque
from typing import Final

from librt.strings import BytesWriter

from keepwhile.actors.model.vocabulary import Code, Refused
from keepwhile.gateway.core.output import Output
from keepwhile.gateway.core.session import Session
from keepwhile.gateway.stomp.errors import worded
from keepwhile.gateway.stomp.wire import in_version, text_of

_BYTES_PER_ID: Final = 100


class Answer:
    """The answer to consecutive frames. `ids` has each one's `receipt` header, or None.

    Once it is given, the first `succeeded` frames get their RECEIPTs, and the next gets `error`.
    """

    def __init__(self, ids: list[bytes | None], weight: int) -> None:
        self.ids = ids
        self.weight = weight
        self.succeeded = -1
        self.error: Refused | None = None


class Answers:
    """Owns a connection's answers. One that is not given yet holds up all later ones.

    `failed` is set as soon as an ERROR is certain. No further frame may take effect then.
    """

    def __init__(self, session: Session, output: Output, version: str) -> None:
        self._session = session
        self._output = output
        self._version = version
        self._waiting: deque[Answer] = deque()
        self._all_written: asyncio.Event | None = None
        self.failed = False

    def reserve(self, ids: list[bytes | None], for_publish: bool = False) -> Answer:
        weight = 0
        # What waits for a publish counts against the publisher's credit, which bounds it.
        if for_publish or self._session.unanswered_bytes > 0:
            weight = _BYTES_PER_ID
            for id in ids:
                weight += 0 if id is None else _BYTES_PER_ID + len(id)
            self._session.charge(weight)
        answer = Answer(ids, weight)
        self._waiting.append(answer)
        return answer

    def give(self, answer: Answer, succeeded: int, error: Refused | None = None) -> None:
        answer.succeeded, answer.error = succeeded, error
        self.failed = self.failed or error is not None
        while self._waiting and self._waiting[0].succeeded >= 0:
            self._write(self._waiting.popleft())
        if self._all_written is not None and not self._waiting:
            self._all_written.set()

    def _write(self, answer: Answer) -> None:
        out = BytesWriter()
        for index in range(answer.succeeded):
            if (id := answer.ids[index]) is not None:
                out.write(b"RECEIPT\nreceipt-id:")
                out.write(in_version(id, self._version))
                out.write(b"\n\n\0")
        if len(out):
            self._output.write(out.getvalue())
        self._session.charge(-answer.weight)
        if answer.error is not None:
            self._waiting.clear()
            self._session.end(blamed(answer.error, answer.ids[answer.succeeded]))

    def confirm(self, ids: list[bytes | None]) -> None:
        self.give(self.reserve(ids), len(ids))

    def refuse(self, id: bytes | None, error: Refused) -> None:
        self.give(self.reserve([id]), 0, error)

    def confirm_once_stored(self, ids: list[bytes | None]) -> None:
        """The RECEIPTs wait until the acknowledgements so far are on disk. Parsing does not."""
        answer = self.reserve(ids)

        def stored(sync: "asyncio.Future[None]") -> None:
            if sync.cancelled() or sync.exception() is not None:
                self.give(answer, 0, Refused(Code.UNAVAILABLE, "the store did not confirm in time"))
            else:
                self.give(answer, len(ids))

        self._session.sync().add_done_callback(stored)

    async def all_written(self) -> None:
        if self._waiting:
            self._all_written = asyncio.Event()
            await self._all_written.wait()


def blamed(error: Refused, receipt: bytes | None) -> Refused:
    """Makes the ERROR name the frame at fault, by its `receipt` header."""
    stomp_error = worded(error)
    if receipt is not None:
        stomp_error.headers["receipt-id"] = text_of(receipt)
    return stomp_error
