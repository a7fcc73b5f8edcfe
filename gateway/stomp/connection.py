"""A STOMP connection: a method for each command."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, ClassVar

from keepwhile import __version__
from keepwhile.actors.model.vocabulary import Code, Outcome, Refused
from keepwhile.gateway.core import addresses
from keepwhile.gateway.core.channels import describe_channel
from keepwhile.gateway.core.connection import Connection
from keepwhile.gateway.core.consumer import Consumer
from keepwhile.gateway.core.core import Core
from keepwhile.gateway.core.session import Session
from keepwhile.gateway.stomp import destinations, frames, login, runs
from keepwhile.gateway.stomp.answers import Answer, Answers, error_frame
from keepwhile.gateway.stomp.frames import Frame, Version
from keepwhile.gateway.stomp.sending import Sender
from keepwhile.gateway.stomp.subscription import (
    ACK_MODES,
    Subscription,
    consumer_arguments,
    declare_queue,
    queue_for,
)
from keepwhile.gateway.stomp.transactions import Transactions

_PREFETCH_MAX = (1 << 31) - 1

Work = Coroutine[Any, Any, None]


class StompConnection(Connection):
    # These exist from the login on.
    _session: Session
    _answers: Answers
    _sender: Sender
    _id: bytes

    def __init__(self, core: Core) -> None:
        super().__init__(core)
        self.version: Version = "1.0"
        self._mechanism = ""
        self._beat_ms = 0
        self._subscriptions: dict[str, Subscription] = {}  # By id or, without one, destination.
        self._by_prefix: dict[bytes, Subscription] = {}
        self._reply_queues: dict[str, str] = {}
        self._transactions = Transactions()
        self._receipt: bytes | None = None  # Of the frame in hand, as it is written.
        self._error_receipt: bytes | None = None
        self._dismissed_id: str | None = None
        self._ending = False
        # A frame without content-length whose end has not come, and its body so far.
        self._unfinished: tuple[Frame, bytearray] | None = None

    # Reading.

    def parse(self, data: bytes) -> int:
        at = 0
        try:
            while at < len(data) and not self.busy:
                if self._ending or (self.session is not None and self._sender.failed):
                    return len(data)
                before, at = at, self._read(data, at)
                if at == before:
                    break
        except Refused as error:
            self._refuse(error)
            return len(data)
        if self.session is not None:
            self._sender.flush()
        return at

    def _read(self, data: bytes, at: int) -> int:
        """Handles one frame or one run of them, and returns its end."""
        if self._unfinished is not None:
            return self._read_body(data, at, *self._unfinished)
        self._receipt = None
        start = frames.skip_line_ends(data, at)
        if start > at:
            return start
        if self.session is not None:
            if data.startswith(b"SEND\n", at):
                end = self._sender.read_run(data, at, self.version != "1.0")
                if end > at:
                    return end
            elif acks := runs.read_acks(data, at):
                self._acknowledge_run(acks[0], acks[1])
                return acks[2]
        head = frames.read_head(data, at, self.version if self.session else None)
        if head is None:
            return at
        frame, start = head
        if "receipt" in frame.headers:
            self._receipt = frames.escape(frame.headers["receipt"], self.version).encode()
        self._check_command(frame.command)
        length = frame.number("content-length")
        if length is None:
            return self._read_body(data, start, frame, bytearray())
        self._check_size(length)
        end = start + length
        if end >= len(data):
            self.wanted = end + 1 - at
            return at
        if data[end]:
            raise Refused(Code.MALFORMED, f"no NUL follows the {length} bytes of content-length")
        frame.body = data[start:end]
        self._dispatch(frame)
        return end + 1

    def _read_body(self, data: bytes, at: int, frame: Frame, body: bytearray) -> int:
        """Keeps what has come so far, so that a long body is not searched again on each read."""
        end = data.find(0, at)
        self._check_size(len(body) + (len(data) if end < 0 else end) - at)
        if end < 0:
            body += memoryview(data)[at:]
            self._unfinished = frame, body
            return len(data)
        self._unfinished = None
        frame.body = b"".join((body, memoryview(data)[at:end]))
        self._dispatch(frame)
        return end + 1

    def _check_size(self, body_bytes: int) -> None:
        if self.session is not None:
            self.session.check_size(body_bytes)
        elif body_bytes > frames.HEAD_BYTES_MAX:
            raise Refused(Code.TOO_LARGE, "the frame is too large to come before the login")

    def _check_command(self, command: str) -> None:
        logs_in = command in ("CONNECT", "STOMP")
        if self.session is None and not logs_in:
            raise Refused(Code.MALFORMED, "the first frame must be CONNECT or STOMP")
        if self.session is not None and logs_in:
            raise Refused(Code.MALFORMED, "already connected")
        if not logs_in and command not in self._COMMANDS:
            raise Refused(Code.MALFORMED, f"unknown command {command[:40]!r}")

    def _dispatch(self, frame: Frame) -> None:
        if self.session is None:
            self.run(self._connect(frame))
            return
        if frame.command != "SEND":
            self._sender.flush()
        if not self._sender.failed and not self.closed:
            work = self._COMMANDS[frame.command](self, frame)
            if work is not None:
                self.run(self._guarded(work))
                # A task that is cancelled before its first step never starts `work`.
                assert self._task is not None
                self._task.add_done_callback(lambda _: work.close())

    async def _guarded(self, work: Work) -> None:
        try:
            await work
        except Refused as error:
            self._refuse(error)

    # Answering.

    def _confirm(self) -> None:
        if self._receipt is not None:
            self._answers.add(runs.receipt_frames([self._receipt]))

    def _confirm_once_stored(self, last: bool = False) -> None:
        """The RECEIPT waits until the acknowledgements so far are on disk. Parsing does not."""
        written = runs.receipt_frames([self._receipt])
        answer = self._answers.reserve(len(written))
        answer.last = last

        def stored(task: "asyncio.Future[None]") -> None:
            if task.cancelled():
                return
            if task.exception() is not None:
                answer.error = Refused(Code.UNAVAILABLE, "the store did not confirm in time")
            self._answers.give(answer, b"" if answer.error else written)

        self.core.spawn(self._session.sync()).add_done_callback(stored)

    def _refuse(self, error: Refused) -> None:
        """Earlier frames get their answers first."""
        self._ending, self._unfinished = True, None
        if self.session is None:
            self._error_receipt = self._receipt
            self.close_with(error)
            return
        self._sender.flush()
        answer = self._answers.reserve(0)
        answer.error, answer.receipt = error, self._receipt
        self._answers.give(answer, b"")

    def _end(self, answer: Answer) -> None:
        if answer.error is None:
            self.close()
        else:
            self._error_receipt = answer.receipt
            self.close_with(answer.error)

    def dismissed(self, subscription: Subscription, error: Refused) -> None:
        if self._by_prefix.get(subscription.prefix) is subscription:
            self._dismissed_id = subscription.id
            self.close_with(error)

    def say_goodbye(self, error: Refused) -> None:
        headers = {} if self.session else {"version": ",".join(frames.VERSIONS)}
        if self._dismissed_id is not None:
            headers["subscription"] = self._dismissed_id
        self.write(error_frame(error, self._error_receipt, headers, self.version))

    def send_heartbeat(self) -> None:
        self.write(b"\n")

    def on_closed(self) -> None:
        self._unfinished = None
        self._transactions.open.clear()
        self._subscriptions.clear()
        self._by_prefix.clear()

    def describe(self) -> dict[str, Any]:
        subscriptions = self._subscriptions.values()
        consumers = [each.consumer for each in subscriptions if each.consumer is not None]
        channel = describe_channel(
            1,
            consumers,
            prefetch=max((consumer.prefetch for consumer in consumers), default=0),
            unacknowledged=sum(each.unsettled.tags.count() for each in subscriptions),
            unconfirmed=self._sender.unconfirmed if self.session else 0,
            transactional=bool(self._transactions.open),
        )
        return {
            "protocol": f"STOMP {self.version}",
            "client_properties": {"product": "STOMP client"},
            "auth_mechanism": self._mechanism,
            "timeout": self._beat_ms // 1000,
            "frame_max": 0,
            "channel_max": 0,
            "channels": [channel],
        }

    # The commands.

    async def _connect(self, frame: Frame) -> None:
        self.version = login.choose_version(frame)
        ours_ms, self._beat_ms = login.choose_heart_beats(frame)
        user, self._mechanism = await login.authenticate(self.core, frame, self.peer)
        session = self._session = self.open_session(user, login.choose_vhost(self.core, frame))
        self._answers = Answers(session, self.write, self._end)
        self._sender = Sender(session, self._answers)
        self._id = b"%b.%x" % (self.core.incarnation[:12].encode(), session.connection.number)
        self.set_heartbeats(ours_ms / 2000, self._beat_ms / 500)
        headers = {
            "version": self.version,
            "server": f"Keepwhile/{__version__}",
            "session": f"session-{self._id.decode()}",
            "heart-beat": f"{ours_ms},{self._beat_ms}",
        }
        self.write(frames.build("CONNECTED", headers, "1.0"))
        self._confirm()

    def _disconnect(self, frame: Frame) -> None:
        self._ending = True
        # No more may be delivered: with ack:auto it would be lost.
        for subscription in self._subscriptions.values():
            if subscription.consumer is not None:
                subscription.consumer.close()
        self._confirm_once_stored(last=True)

    def _send(self, frame: Frame) -> Work | None:
        queue = self._sender.queue_to_declare(frame)
        reply_to = frame.headers.get("reply-to", "")
        needs_reply_queue = (
            reply_to.startswith(addresses.TEMP_QUEUE) and reply_to not in self._reply_queues
        )
        if queue is None and not needs_reply_queue:
            self._add_send(frame)
            return None
        self._sender.flush()
        return None if self.closed else self._prepare_send(frame, queue, needs_reply_queue)

    async def _prepare_send(self, frame: Frame, queue: str | None, reply_queue: bool) -> None:
        if queue is not None:
            await declare_queue(self._session, queue, frame)
            self._sender.note_declared(queue)
        if reply_queue:
            name = frames.checked_id(frame.headers["reply-to"])
            self._check_id_is_free(name)
            declared = await self._session.topology.declare_queue(
                "", durable=False, exclusive=True, auto_delete=True
            )
            (await self._consume(name, name, declared.queue.name, "auto", {}, 0)).start()
            self._reply_queues[name] = f"/reply-queue/{declared.queue.name}"
        await self.core.leased()
        self._add_send(frame)
        self._sender.flush()

    def _add_send(self, frame: Frame) -> None:
        if reply_queue := self._reply_queues.get(frame.headers.get("reply-to", "")):
            frame.headers["reply-to"] = reply_queue
        self._sender.add(frame, self._receipt, self._transactions.join(frame, self._receipt))

    async def _subscribe(self, frame: Frame) -> None:
        text = frame.required("destination")
        destination = addresses.parse_destination(text)
        key = frames.checked_id(frame.headers.get("id", text))
        self._check_id_is_free(key)
        mode = frame.headers.get("ack", "auto")
        if mode not in ACK_MODES:
            raise Refused(Code.INVALID, f"header 'ack' must be one of {', '.join(ACK_MODES)}")
        prefetch = min(frame.number("prefetch-count") or 0, _PREFETCH_MAX)
        arguments = consumer_arguments(frame)
        queue = await queue_for(self._session, destination, frame)
        id = frame.headers.get("id")
        consumer = await self._consume(key, id, queue, mode, arguments, prefetch)
        if destination.exchange:
            consumer.subscribes = True
            # A queue that was there before may have bindings that this user may not read.
            self._session.topology.check_bindings(consumer.reader.topic)
        self._confirm()
        consumer.start()

    def _check_id_is_free(self, key: str) -> None:
        if key in self._subscriptions:
            raise Refused(Code.INVALID, f"there is a subscription '{key}' already")

    async def _consume(
        self,
        key: str,
        id: str | None,
        queue: str,
        mode: str,
        arguments: dict[str, Any],
        prefetch: int,
    ) -> Consumer:
        prefix = b"%b.%x" % (self._id, self.core.next_number())
        subscription = Subscription(self, prefix, id, mode)
        consumer = subscription.consumer = await self._session.consume(
            queue, subscription, arguments=arguments, auto_ack=mode == "auto", prefetch=prefetch
        )
        consumer.tag = key
        self._subscriptions[key] = self._by_prefix[prefix] = subscription
        return consumer

    async def _unsubscribe(self, frame: Frame) -> None:
        key = frame.headers.get("id", frame.headers.get("destination"))
        subscription = self._subscriptions.pop(frame.required("id") if key is None else key, None)
        if subscription is None or subscription.consumer is None:
            raise Refused(Code.NOT_FOUND, f"there is no subscription '{(key or '')[:300]}'")
        del self._by_prefix[subscription.prefix]
        self._reply_queues.pop(subscription.consumer.tag, None)
        await asyncio.shield(subscription.consumer.close())
        if subscription.consumer.subscribes and destinations.asks_for_durable(frame):
            await self._session.topology.delete_queue(subscription.consumer.queue.name)
        self._confirm()

    def _ack(self, frame: Frame) -> None:
        self._settle(frame, Outcome.ACK)

    def _nack(self, frame: Frame) -> None:
        self._settle(frame, Outcome.REQUEUE if frame.flag("requeue", True) else Outcome.REJECT)

    def _settle(self, frame: Frame, outcome: Outcome) -> None:
        id = frame.headers.get("id", frame.headers.get("message-id"))
        if id is None:
            id = frame.required("id" if self.version == "1.2" else "message-id")
        prefix, _, number = id.rpartition("-")
        tag = frames.whole_number(number) or 0
        subscription = self._issuer(prefix.encode(), tag, tag + 1)
        if subscription is None:
            if self._receipt is not None:
                text = f"message '{id[:300]}' was requeued when its subscription ended"
                raise Refused(Code.PRECONDITION_FAILED, text)
        elif transaction := self._transactions.join(frame, self._receipt):
            transaction.settlements.append((subscription, tag, outcome))
        else:
            subscription.settle(tag, tag + 1, outcome)
            if self._receipt is not None:
                self._confirm_once_stored()

    def _acknowledge_run(self, prefix: bytes, tags: list[int]) -> None:
        # A message that was sent on must not be acknowledged before it is published.
        self._sender.flush()
        for first, end in runs.as_ranges(tags):
            if not self._sender.failed and (subscription := self._issuer(prefix, first, end)):
                subscription.settle(first, end, Outcome.ACK)

    def _issuer(self, prefix: bytes, first_tag: int, end_tag: int) -> Subscription | None:
        """None if the subscription has ended: a handler may still have been at work then."""
        subscription = self._by_prefix.get(prefix)
        if subscription is None and prefix.rpartition(b".")[0] == self._id:
            return None
        if subscription is None or not subscription.issued(first_tag, end_tag):
            raise Refused(Code.PRECONDITION_FAILED, "this connection got no message with that id")
        return subscription

    def _begin(self, frame: Frame) -> None:
        self._transactions.begin(frame, self._session)
        self._confirm()

    async def _commit(self, frame: Frame) -> None:
        transaction = self._transactions.end(frame)
        await self.core.leased()
        if error := await transaction.commit():
            raise error
        self._answers.add(runs.receipt_frames([*transaction.receipts, self._receipt]))

    def _abort(self, frame: Frame) -> None:
        self._transactions.end(frame).work.rollback()
        self._confirm()

    # A command that must wait returns the work that remains.
    _COMMANDS: ClassVar[dict[str, Callable[["StompConnection", Frame], Work | None]]] = {
        "SEND": _send,
        "SUBSCRIBE": _subscribe,
        "UNSUBSCRIBE": _unsubscribe,
        "ACK": _ack,
        "NACK": _nack,
        "BEGIN": _begin,
        "COMMIT": _commit,
        "ABORT": _abort,
        "DISCONNECT": _disconnect,
    }
