"""The hub of a gateway: its link to the store, its replica of the tree, and its sessions."""

# Compiled by mypyc.

import asyncio
import inspect
import itertools
import logging
import resource
import secrets
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol, TypeVar, cast
from weakref import WeakValueDictionary

from msgspec.structs import replace

from keepwhile.actors.cluster.stores import Stores
from keepwhile.actors.host.clock import Clock
from keepwhile.actors.host.settings import Settings, StartupError
from keepwhile.actors.link import frames
from keepwhile.actors.link.commands import (
    Answer,
    Command,
    Condemn,
    Delete,
    Deleted,
    Describe,
    Resync,
)
from keepwhile.actors.link.link import Dial, Identity, Link
from keepwhile.actors.model import records
from keepwhile.actors.model.reports import TopicRow
from keepwhile.actors.model.vocabulary import TAKEN_OVER, Code, Refused, TopicState, not_found
from keepwhile.gateway.core.access import Logins, Rights
from keepwhile.gateway.core.appends import CLOSING_HOLD_SECONDS, Appends
from keepwhile.gateway.core.consumer import Consumer
from keepwhile.gateway.core.replica import Replica
from keepwhile.gateway.core.routes import Routes
from keepwhile.gateway.core.session import Client, Session

log = logging.getLogger(__name__)

R = TypeVar("R")

TICK_SECONDS = 0.25
# When thousands of clients leave at once, others' commands must not queue behind all the deletes.
_DEPARTURES_IN_FLIGHT_MAX = 64


class Ticking(Protocol):
    next_tick: float

    def tick(self, now: float) -> None: ...


class Core:
    def __init__(self, settings: Settings, name: str, dial: Dial | None, clock: Clock) -> None:
        self.settings = settings
        self.name = name
        self.clock = clock
        self.loop = asyncio.get_running_loop()
        self.replica = Replica(settings)
        self.logins = Logins(settings, self.replica)
        self.appends = Appends(self)
        self.sessions: dict[int, Session] = {}
        self.inner_sessions: dict[Session, None] = {}  # The broker's own, which are not listed.
        self.sessions_opened = 0
        self.claims: WeakValueDictionary[records.Path, Session] = WeakValueDictionary()
        self.connections: dict[Ticking, None] = {}
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self.connections_max = settings.connections_max or max(descriptors - 200, 100)
        self.alarms: list[str] = []
        # What other processes may call through `Call`. A method may be async.
        self.methods: dict[str, Callable[[Any], Any]] = {}
        self.timed_consumers: dict[Consumer, None] = {}
        self.tick_ms = clock.now_ms()
        self.done: asyncio.Future[Any] = self.loop.create_future()
        self.done.set_result(None)
        # Done once the replica is loaded; `refused` if the store will not have this gateway.
        self.ready: asyncio.Future[None] = self.loop.create_future()
        self.refused: asyncio.Future[StartupError] = self.loop.create_future()
        self.stopping = False
        self.next_number = itertools.count(1).__next__
        self._dial = dial
        self._alarms: dict[Link, list[str]] = {}
        self._consumers: dict[int, Consumer] = {}
        self._consumers_by_topic: dict[int, dict[int, Consumer]] = {}
        self._acks_waiting: list[Consumer] = []
        self._turn_enders: list[Callable[[], None]] = []
        self._routes: WeakValueDictionary[tuple[str, str, str], Routes] = WeakValueDictionary()
        self._held_sessions: dict[Session, None] = {}
        self._lease_waiters: dict[Callable[[], None], None] = {}
        self._departures: deque[tuple[records.Connection, asyncio.Future[Any]]] = deque()
        self._departures_in_flight = 0
        self._tasks: set[asyncio.Task[Any]] = set()
        self._incarnate()
        self._timer = self.loop.call_later(TICK_SECONDS, self._tick)

    def _incarnate(self) -> None:
        self.incarnation = secrets.token_hex(8)
        self.stores = Stores(self, Identity("gateway", self.name, self.incarnation), self._dial)

    # For protocols.

    def open_session(self, client: Client, user: str, vhost: str, client_id: str = "") -> Session:
        """`user` comes from `logins`. `client_id` fills `{client_id}` in topic permissions."""
        if self.stopping:
            raise Refused(Code.SHUTDOWN, "the gateway is shutting down")
        rights = Rights(self.replica, user, vhost, client_id)
        rights.check_vhost()
        session = Session(self, client, rights)
        self.sessions[session.connection.number] = session
        self.sessions_opened += 1
        return session

    def ask(self, command: Command[R]) -> "asyncio.Future[R]":
        """Sends a command to the store that it concerns, at once, with no permission check."""
        if isinstance(command, Delete) and len(self.stores.links) > 1:
            target = command.target
            node_id = target if isinstance(target, int) else self.replica.id_at(*target)
            elsewhere = self.stores.owner_of(node_id) is not self.stores.tree
            if elsewhere and self.replica.get(records.Topic, node_id):
                return cast(
                    "asyncio.Future[R]", self.spawn(self._delete_elsewhere(node_id, command))
                )
        return self.stores.ask(command)

    async def _delete_elsewhere(self, topic_id: int, command: Delete) -> Deleted:
        """Only the topic's owner can judge the conditions, and only the tree's free the name."""
        messages = await self.stores.ask(Condemn(topic_id, command))
        deleted = await self.stores.ask(
            replace(command, target=topic_id, if_unused=False, if_empty=False)
        )
        return replace(deleted, messages=messages)

    async def ask_all(self, command: Command[R]) -> list[R]:
        """Asks every store."""
        return list(await asyncio.gather(*(link.ask(command) for link in self.stores.links)))

    async def describe(self, topics: list[int]) -> list[TopicRow]:
        """The rows of those among these topics that exist, in the same order."""
        rows = {row.id: row for row in await self.stores.ask(Describe(topics))}
        return [rows[topic] for topic in topics if topic in rows]

    async def ask_patiently(
        self, command: Command[R], on_result: Callable[[R], None] | None = None
    ) -> R:
        """Waits a CLOSING topic out. `on_result` runs in order with the store's other notices."""
        deadline = self.loop.time() + CLOSING_HOLD_SECONDS
        while True:
            try:
                return await self.stores.ask(command, on_result)
            except Refused as error:
                if error.state is not TopicState.CLOSING or self.loop.time() > deadline:
                    raise
            await asyncio.sleep(0.05)

    def when_leased(self, callback: Callable[[], None]) -> None:
        """Nothing may be routed unless `stores.leased`. This calls back once that holds again."""
        self._lease_waiters[callback] = None

    async def leased(self) -> None:
        while not self.stores.leased:
            renewed = asyncio.Event()
            self.when_leased(renewed.set)
            try:
                await renewed.wait()
            finally:
                self._lease_waiters.pop(renewed.set, None)

    @staticmethod
    def quietly(future: "asyncio.Future[R]") -> "asyncio.Future[R]":
        """Marks a future as one that nobody has to await."""
        future.add_done_callback(lambda done: done.cancelled() or done.exception())
        return future

    def spawn(self, work: Any) -> "asyncio.Task[Any]":
        """Runs a coroutine, and keeps it from being collected meanwhile."""
        task = self.loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def moved(self, topic: records.Topic) -> Refused:
        cluster = self.replica.policies.of(topic).migrate_to or ""
        known = self.replica.at(records.Parameter, "parameter", "", "cluster", cluster)
        location = dict(known.value.get("advertise", {})) if known else {}
        text = f"queue '{topic.name}' has moved to cluster '{cluster}'"
        return Refused(Code.MOVED, text, location=location)

    # For sessions and consumers.

    def routes_for(self, rights: Rights) -> Routes:
        key = (rights.user, rights.vhost, rights.client_id)
        routes = self._routes.get(key)
        if routes is None:
            routes = self._routes[key] = Routes(self.replica, rights)
        return routes

    def session_held(self, session: Session, held: bool) -> None:
        if held:
            self._held_sessions[session] = None
        else:
            self._held_sessions.pop(session, None)

    def credit_returned(self) -> None:
        for session in list(self._held_sessions):
            session.update_hold()

    def session_closed(self, session: Session, owns: bool) -> "asyncio.Future[Any]":
        del self.sessions[session.connection.number]
        self._held_sessions.pop(session, None)
        if not owns or self.stopping:
            return self.done
        gone = self.loop.create_future()
        self._departures.append((session.connection, gone))
        self._report_departures()
        return gone

    def _report_departures(self) -> None:
        while self._departures and self._departures_in_flight < _DEPARTURES_IN_FLIGHT_MAX:
            connection, gone = self._departures.popleft()

            def reported(_result: Any, gone: "asyncio.Future[Any]" = gone) -> None:
                self._departures_in_flight -= 1
                if not gone.done():
                    gone.set_result(None)
                self._report_departures()

            self._departures_in_flight += 1
            self.stores.tree.send(Delete(connection.path, "it closed"), reported)

    def consumer_added(self, consumer: Consumer) -> None:
        reader = consumer.reader
        self._consumers[reader.number] = consumer
        self._consumers_by_topic.setdefault(reader.topic, {})[reader.number] = consumer

    def consumer_removed(self, consumer: Consumer) -> None:
        reader = consumer.reader
        del self._consumers[reader.number]
        self.timed_consumers.pop(consumer, None)
        siblings = self._consumers_by_topic[reader.topic]
        del siblings[reader.number]
        if not siblings:
            del self._consumers_by_topic[reader.topic]

    def acks_waiting(self, consumer: Consumer, link: Link) -> None:
        self._acks_waiting.append(consumer)
        link.flush_soon()

    def at_end_of_turn(self, callback: Callable[[], None]) -> None:
        """Like `call_soon`, but hundreds of connections share one handle."""
        if not self._turn_enders:
            self.loop.call_soon(self._end_turn)
        self._turn_enders.append(callback)

    def _end_turn(self) -> None:
        callbacks, self._turn_enders = self._turn_enders, []
        for callback in callbacks:
            try:
                callback()
            except Exception:
                log.exception("a fault at the end of a turn")

    def flush_acks(self) -> None:
        waiting, self._acks_waiting = self._acks_waiting, []
        for consumer in waiting:
            consumer.flush_acks()

    # For the link.

    @property
    def revision(self) -> int:
        return self.replica.revision

    def before_send(self, link: Link) -> None:
        if self._acks_waiting:
            self.flush_acks()

    def on_attached(self, link: Link) -> list[Command[Any]]:
        owner_of = self.stores.owner_of
        waiting = [topic for topic in self.appends.waiting_topics if owner_of(topic) is link]
        reports = (
            consumer.report()
            for consumer in self._consumers.values()
            if consumer.known_to_store and owner_of(consumer.reader.topic) is link
        )
        return [Resync(waiting), *reports]

    def on_leased(self, link: Link) -> None:
        if link is not self.stores.tree:
            return
        if not self.ready.done():
            self.ready.set_result(None)
        waiters, self._lease_waiters = self._lease_waiters, {}
        for callback in waiters:
            callback()

    def on_evicted(self, link: Link, reason: str) -> None:
        if self.stopping:
            return
        if not link.was_attached:
            self.refused.set_result(StartupError(f"the store refused this gateway: {reason}"))
            return
        log.warning("the store evicted this gateway, which starts afresh: %s", reason)
        error = Refused(Code.UNAVAILABLE, f"the store evicted this gateway: {reason}")
        self.end_sessions(error)
        evicted = self.stores
        self._incarnate()
        evicted.close(error)

    def on_notice(self, link: Link, notice: frames.Notice) -> None:
        if isinstance(notice, (frames.Deliver, frames.Dismiss, frames.Activity)):
            consumer = self._consumers.get(notice.consumer)
            if consumer is not None:
                try:
                    self._tell_consumer(consumer, notice)
                except Exception as error:
                    consumer.session.fault(error)
        elif isinstance(notice, frames.Delta):
            self._apply(notice)
            if notice.awaited:
                link.flush_soon()
        elif isinstance(notice, frames.Alarms):
            self.clock.offset_ms = notice.clock_offset_ms
            self.tick_ms = self.clock.now_ms()  # Else the next delivery would look that much older.
            self._alarms = {each: self._alarms.get(each, []) for each in self.stores.links}
            self._alarms[link] = notice.reasons
            self.alarms = sorted({reason for each in self._alarms.values() for reason in each})
            if not self.alarms:
                self.appends.alarms_cleared()
            self.credit_returned()
        elif isinstance(notice, frames.Called):
            self.spawn(self._answer(link, notice))

    def _tell_consumer(
        self, consumer: Consumer, notice: frames.Deliver | frames.Dismiss | frames.Activity
    ) -> None:
        if isinstance(notice, frames.Deliver):
            consumer.on_deliver(notice)
        elif isinstance(notice, frames.Activity):
            consumer.active = notice.active
            if consumer.on_activity is not None:
                consumer.on_activity(notice.active)
        elif notice.code is Code.MOVED:
            self._drained(consumer)
        else:
            consumer.dismiss(Refused(notice.code, notice.text))

    def _drained(self, consumer: Consumer) -> None:
        """A connection is sent away once it has drained all its queues that are moving."""
        consumer.drained_at = consumer.received
        for each in consumer.session.consumers.values():
            if each.drained_at != each.received and self._moving(each):
                return
        if topic := self._moving(consumer):
            consumer.session.end(self.moved(topic))

    def _moving(self, consumer: Consumer) -> records.Topic | None:
        topic = self.replica.get(records.Topic, consumer.reader.topic)
        return topic if topic and self.replica.policies.of(topic).migrate_to else None

    def _apply(self, delta: frames.Delta) -> None:
        access_version = self.replica.access_version
        removals = self.replica.apply(delta)
        for removal in removals:
            record = removal.node.record
            if isinstance(record, records.Connection) and record.gateway == self.incarnation:
                if session := self.sessions.get(record.number):
                    code = Code.TAKEN_OVER if removal.why == TAKEN_OVER else Code.FORCED
                    session.end(Refused(code, f"the connection was closed: {removal.why}"))
            elif consumers := self._consumers_by_topic.get(removal.node.id):
                for consumer in list(consumers.values()):
                    error = not_found("queue", consumer.queue.name, consumer.queue.vhost)
                    self._tell_safely(consumer, error)
        if access_version != self.replica.access_version:
            for session in list(self.sessions.values()):
                session.recheck_rights()

    @staticmethod
    def _tell_safely(consumer: Consumer, error: Refused) -> None:
        try:
            consumer.dismiss(error)
        except Exception as fault:
            consumer.session.fault(fault)

    async def _answer(self, link: Link, call: frames.Called) -> None:
        try:
            result = self.methods[call.method](call.argument)
            link.send(Answer(call.call, await result if inspect.isawaitable(result) else result))
        except Exception:
            log.exception("method %s failed", call.method)
            link.send(Answer(call.call, None))

    # Time, and the end.

    def _tick(self) -> None:
        self._timer = self.loop.call_later(TICK_SECONDS, self._tick)
        now = self.loop.time()
        self.tick_ms = self.clock.now_ms()
        for connection in [each for each in self.connections if each.next_tick <= now]:
            connection.tick(now)
        for consumer in list(self.timed_consumers):
            if not consumer.check_timeout(self.tick_ms):
                self.timed_consumers.pop(consumer, None)
        limit = self.settings.store_timeout_seconds
        if self.sessions and any(now - link.heard_at > limit for link in self.stores.links):
            text = f"the store has been unreachable for {limit:g} s"
            log.warning("closing all connections: %s", text)
            self.end_sessions(Refused(Code.UNAVAILABLE, text))

    def end_sessions(self, error: Refused) -> None:
        for session in [*self.sessions.values(), *self.inner_sessions]:
            session.end(error)

    async def stop(self, patience_seconds: float = 1.5) -> None:
        """Lets publishes in flight be answered, sends clients away, and leaves the tree."""
        self.stopping = True
        deadline = self.loop.time() + patience_seconds
        for session in self.sessions.values():
            session.client.hold_input(True)
        while self.loop.time() < deadline - 0.5 and self.stores.leased:
            if not any(session.unanswered_bytes for session in self.sessions.values()):
                break
            await asyncio.sleep(0.01)
        self.end_sessions(Refused(Code.SHUTDOWN, "the gateway is shutting down"))
        if self.stores.tree.attached:
            left = self.stores.tree.ask(Delete(("gateway", self.incarnation), "it shut down"))
            await asyncio.wait([self.quietly(left)], timeout=max(deadline - self.loop.time(), 0.1))
        self._timer.cancel()
        self.stores.close()
