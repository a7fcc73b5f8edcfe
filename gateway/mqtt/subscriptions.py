"""Subscribing and unsubscribing: bindings for ordinary filters, memberships for shared ones."""

import asyncio
from typing import Any

from keepwhile.actors.link.commands import Delete, Put
from keepwhile.actors.model.matchers import MQTT_FILTER
from keepwhile.actors.model.records import Membership
from keepwhile.actors.model.vocabulary import Code, Refused
from keepwhile.gateway.core.consumer import Consumer
from keepwhile.gateway.core.message import TOPIC_EXCHANGE
from keepwhile.gateway.core.output import Output
from keepwhile.gateway.core.session import Session
from keepwhile.gateway.mqtt import cells, queues, wire
from keepwhile.gateway.mqtt.consuming import Consuming
from keepwhile.gateway.mqtt.errors import ReasonCode
from keepwhile.gateway.mqtt.filters import Filters, Options
from keepwhile.gateway.mqtt.names import check_filter, is_shared, without_share
from keepwhile.gateway.mqtt.packets import QOS, RETAINED_IF_NEW, RETAINED_NEVER, Subscription
from keepwhile.gateway.mqtt.queues import SessionQueue, binding_arguments
from keepwhile.gateway.mqtt.replies import Replies
from keepwhile.gateway.mqtt.retained import FIRST_READS, RetainedSender

SUBSCRIPTIONS_MAX = 10_000

# What waits at one member of a group is kept from the others.
_SHARED_PREFETCH_MAX = 256
_JOIN_ATTEMPTS = 3
_FILTERS_PER_STEP = 100
_AS_FILTER = {MQTT_FILTER: True}


class Subscriptions:
    """Keeps a session's `Filters` in step with the bindings and memberships in the store."""

    def __init__(
        self,
        session: Session,
        queue: SessionQueue,
        filters: Filters,
        consuming: Consuming,
        output: Output,
        replies: Replies,
        receive_maximum: int,
    ) -> None:
        self._session = session
        self._queue = queue
        self._filters = filters
        self._consuming = consuming
        self._output = output
        self._replies = replies
        self._shared_prefetch = min(receive_maximum, _SHARED_PREFETCH_MAX)
        self._members: dict[str, Consumer] = {}
        self._retained = RetainedSender(session, queue, consuming)

    async def restore(self) -> None:
        replica, known = self._session.replica, self._filters.subscriptions
        for binding in replica.router.bindings_to(self._queue.id).values():
            if subscription := queues.subscription_of(binding):
                known[subscription.filter] = subscription
        for membership in replica.memberships_of(self._queue.id):
            subscription = cells.unpack(membership.data, Subscription)
            known[subscription.filter] = subscription
            await self._consume_shared(subscription)
        self._filters.refresh()

    def close(self) -> None:
        self._retained.close()

    async def subscribe(self, packet_id: int, wanted: list[Subscription]) -> None:
        self._check_syntax([each.filter for each in wanted])
        self._consuming.pause()
        results: list[int | Refused] = []
        retained: list[Subscription] = []
        for at in range(0, len(wanted), _FILTERS_PER_STEP):
            results += await self._subscribe_some(wanted[at : at + _FILTERS_PER_STEP], retained)
        self._filters.refresh()
        suback = self._replies.filter_ack(wire.SUBACK, packet_id, results)
        # What is published in answer to SUBACK must not come as a retained message as well. So
        # SUBACK waits for the reads, unless such a publish could only follow them on one link.
        at_once = self._session.is_only_gateway and len(retained) <= FIRST_READS
        if at_once:
            self._output.write(suback)
        attached = self._session.spawn(self._consuming.attach())
        first_part = await self._retained.begin(retained)
        await attached
        if not at_once:
            self._output.write(suback)
        self._retained.carry_on(first_part)
        self._consuming.resume()

    async def _subscribe_some(
        self, wanted: list[Subscription], retained: list[Subscription]
    ) -> list[int | Refused]:
        """Returns each one's result, and adds to `retained` those that get retained messages."""
        known = self._filters.subscriptions
        results: list[int | Refused] = []
        replaced: dict[str, Subscription | None] = {}
        for subscription in wanted:
            earlier = known.get(subscription.filter)
            try:
                self._check_allowed(subscription.filter)
                if is_shared(subscription.filter):
                    await self._join(subscription)
                else:
                    replaced.setdefault(subscription.filter, earlier)
                    unwanted = RETAINED_NEVER | (RETAINED_IF_NEW if earlier else 0)
                    if not subscription.options & unwanted:
                        retained.append(subscription)
                known[subscription.filter] = subscription
                results.append(subscription.options & QOS)
            except Refused as error:
                results.append(error)
        if replaced and not self._queue.id:
            await self._queue.declare([known[topic_filter] for topic_filter in replaced])
        else:
            await _all_of([c for f, old in replaced.items() for c in self._bind(known[f], old)])
        return results

    def _check_allowed(self, topic_filter: str) -> None:
        """This comes before any change, so that a refusal leaves no queue behind."""
        rights, known = self._session.rights, self._filters.subscriptions
        if not self._queue.id:
            rights.check("configure", "queue", self._queue.name)
        rights.check("read", "queue", self._queue.name)
        check_filter(topic_filter)
        if topic_filter not in known and len(known) >= SUBSCRIPTIONS_MAX:
            text = f"a session may have {SUBSCRIPTIONS_MAX} subscriptions at most"
            raise Refused(Code.LIMIT, text)
        if is_shared(topic_filter):
            rights.check("write", "queue", queues.shared_queue(topic_filter))
            rights.check("read", "queue", queues.shared_queue(topic_filter))
        else:
            rights.check("write", "queue", self._queue.name)
        key = without_share(topic_filter)
        self._session.topology.check_may_read(TOPIC_EXCHANGE, key, _AS_FILTER)

    def _bind(self, new: Subscription, old: Subscription | None) -> "list[asyncio.Future[Any]]":
        """The new binding comes before the old one goes, so no message is lost [MQTT-3.8.4-4]."""
        topology, arguments = self._session.topology, binding_arguments(new)
        changes = [topology.bind(TOPIC_EXCHANGE, self._queue.name, new.filter, arguments)]
        if old is not None and binding_arguments(old) != arguments:
            changes.append(self._unbind(old))
        return changes

    def _unbind(self, old: Subscription) -> "asyncio.Future[Any]":
        topology, arguments = self._session.topology, binding_arguments(old)
        return topology.unbind(TOPIC_EXCHANGE, self._queue.name, old.filter, arguments)

    async def _join(self, subscription: Subscription) -> None:
        session, name = self._session, queues.shared_queue(subscription.filter)
        if not self._queue.id:
            await self._queue.declare([])
        for attempt in range(1, _JOIN_ATTEMPTS + 1):
            try:
                group = await session.topology.declare_queue(
                    name, auto_delete=True, arguments=queues.queue_arguments()
                )
                membership = Membership(self._queue.id, group.id, cells.pack(subscription))
                joined = session.ask(Put(membership))
                key = without_share(subscription.filter)
                await session.topology.bind(TOPIC_EXCHANGE, name, key, _AS_FILTER)
                await joined
                await self._consume_shared(subscription)
                return
            except Refused as error:
                # The last member may have left meanwhile, and taken the queue along.
                if error.code is not Code.NOT_FOUND or attempt == _JOIN_ATTEMPTS:
                    raise

    async def _consume_shared(self, subscription: Subscription) -> None:
        consumer = self._members.get(subscription.filter)
        if consumer is None:
            name, prefetch = queues.shared_queue(subscription.filter), self._shared_prefetch
            consumer = await self._session.consume(name, self._consuming, prefetch=prefetch)
            consumer.tag = self._queue.client_id
            self._members[subscription.filter] = consumer
        self._consuming.shared[consumer] = Options([subscription])
        consumer.start()

    async def unsubscribe(self, packet_id: int, filters: list[str]) -> None:
        self._check_syntax(filters)
        results: list[int | Refused] = []
        for at in range(0, len(filters), _FILTERS_PER_STEP):
            changes: list[asyncio.Future[Any]] = []
            results += [self._remove(f, changes) for f in filters[at : at + _FILTERS_PER_STEP]]
            await _all_of(changes)
        self._filters.refresh()
        self._output.write(self._replies.filter_ack(wire.UNSUBACK, packet_id, results))
        self._consuming.pump()

    def _remove(self, topic_filter: str, changes: "list[asyncio.Future[Any]]") -> int | Refused:
        try:
            check_filter(topic_filter)
            old = self._filters.subscriptions.get(topic_filter)
            if old is None:
                return ReasonCode.NO_SUBSCRIPTION_EXISTED
            changes.append(self._leave(old) if is_shared(topic_filter) else self._unbind(old))
        except Refused as error:
            if self._replies.version != wire.V5:
                raise  # Its UNSUBACK cannot say that the subscription stays.
            return error
        del self._filters.subscriptions[topic_filter]
        self._retained.forget(topic_filter)
        return ReasonCode.SUCCESS

    def _leave(self, old: Subscription) -> "asyncio.Future[Any]":
        consumer = self._members.pop(old.filter)
        consumer.cancel()
        self._consuming.give_back(consumer)
        del self._consuming.shared[consumer]
        membership = Membership(self._queue.id, consumer.reader.topic)
        return self._session.ask(Delete(membership.path, "the client unsubscribed"))

    def _check_syntax(self, filters: list[str]) -> None:
        """MQTT 5 has a reason code for one bad filter. In MQTT 3 it ends the connection."""
        if self._replies.version != wire.V5:
            for topic_filter in filters:
                check_filter(topic_filter)


async def _all_of(changes: "list[asyncio.Future[Any]]") -> None:
    if not changes:
        await asyncio.sleep(0)  # Other clients get a turn all the same.
    for change in changes:
        await change
