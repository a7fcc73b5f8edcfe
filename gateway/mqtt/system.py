"""`$SYS`. Its values pass through no exchange or queue, so they cost nothing until subscribed."""

import asyncio

from keepwhile.actors.model.matchers import PatternTrie
from keepwhile.actors.model.vocabulary import Refused
from keepwhile.gateway.core.session import Session
from keepwhile.gateway.mqtt.consuming import Consuming
from keepwhile.gateway.mqtt.filters import Filters, Options
from keepwhile.gateway.mqtt.names import route_of
from keepwhile.gateway.mqtt.outgoing import NEVER, OutgoingPublish
from keepwhile.gateway.mqtt.packets import Subscription
from keepwhile.gateway.mqtt.queues import SessionQueue
from keepwhile.gateway.mqtt.statistics import Values, tally_of
from keepwhile.gateway.mqtt.wire import RETAIN

ROOT = "$SYS/"


class SystemTopics:
    """Sends one client the values that it subscribes to: first as retained, then each change."""

    def __init__(
        self, session: Session, queue: SessionQueue, filters: Filters, consuming: Consuming
    ) -> None:
        self._session = session
        self._queue = queue
        self._filters = filters
        self._consuming = consuming
        self._owed: dict[str, Subscription] = {}  # These have yet to get the retained values.
        self._last: Values = {}
        self._task: asyncio.Future[None] | None = None

    def watch(self, new: list[Subscription]) -> None:
        self._owed.update((each.filter, each) for each in new)
        self.close()
        self._task = self._session.spawn(self._run())

    def close(self) -> None:
        if self._task is not None:
            self._task.cancel()
            self._task = None

    def _subscriptions(self) -> list[Subscription]:
        return [each for name, each in self._filters.subscriptions.items() if name.startswith(ROOT)]

    async def _run(self) -> None:
        session = self._session
        try:
            while self._subscriptions():
                try:
                    values = await tally_of(session.vhost_id).reading(session)
                except Refused:
                    pass  # The store is away, and the next reading makes up for this one.
                else:
                    if not self._consuming.has_retained():  # A slow client skips a reading.
                        self._send(values)
                await asyncio.sleep(session.settings.mqtt_sys_interval_seconds)
        except Exception as error:
            session.fault(error)

    def _send(self, values: Values) -> None:
        subscriptions, trie = self._subscriptions(), PatternTrie(b"+")
        for number, each in enumerate(subscriptions):
            trie.add(each.filter.encode().split(b"/"), number, number)
        publishes = []
        for short_name, value in values.items():
            name = f"{ROOT}broker/{short_name}".encode()
            matching = [subscriptions[number] for number in trie.match(name.split(b"/"), True)]
            is_owed = any(each.filter in self._owed for each in matching)
            is_due = is_owed or (matching and self._last.get(short_name) != value)
            if is_due and self._queue.may_read(route_of(name)):
                options = Options(matching)
                flags = RETAIN if is_owed or options.retain_as_published else 0
                payload = value.encode()
                publishes.append(OutgoingPublish(flags, name, options.identifiers, NEVER, payload))
        self._owed, self._last = {}, values
        self._consuming.send_retained(publishes)
