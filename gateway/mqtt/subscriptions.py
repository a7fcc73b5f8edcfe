"""Subscribing and unsubscribing: bindings for ordinary filters, memberships for shared ones."""

import asyncio
from typing import TYPE_CHECKING, Any

from keepwhile.actors.link.commands import Delete, Put
from keepwhile.actors.model.matchers import MQTT_FILTER
from keepwhile.actors.model.records import Membership
from keepwhile.actors.model.vocabulary import Code, Refused
from keepwhile.gateway.core.consumer import Consumer
from keepwhile.gateway.mqtt import cells, queues, wire
from keepwhile.gateway.mqtt.grants import grant_of
from keepwhile.gateway.mqtt.names import EXCHANGE, check_filter, is_shared, without_share
from keepwhile.gateway.mqtt.packets import QOS, RETAINED_IF_NEW, RETAINED_NEVER, Subscription
from keepwhile.gateway.mqtt.queues import binding_arguments
from keepwhile.gateway.mqtt.retained import RetainedReader
from keepwhile.gateway.mqtt.wire import V5, ReasonCode

if TYPE_CHECKING:
    from keepwhile.gateway.mqtt.state import SessionState

SUBSCRIPTIONS_MAX = 10_000

# What waits at one member of a group is kept from the others.
_SHARED_PREFETCH_MAX = 256
_JOIN_ATTEMPTS = 3


class Subscriptions:
    __slots__ = ("_by_filter", "_members", "_retained", "_session", "_state")

    def __init__(self, state: "SessionState") -> None:
        self._state = state
        self._session = state.session
        self._by_filter = state.grants.by_filter
        self._members: dict[str, Consumer] = {}
        self._retained = RetainedReader(state)

    async def restore(self) -> None:
        state, replica = self._state, self._session.core.replica
        for binding in replica.router.bindings_to(state.queue_id).values():
            if subscription := queues.subscription_of(binding):
                self._by_filter[subscription.filter] = subscription
        for membership in replica.memberships_of(state.queue_id):
            subscription = cells.unpack(membership.data, Subscription)
            self._by_filter[subscription.filter] = subscription
            await self._consume_shared(subscription)
        state.grants.refresh()

    def close(self) -> None:
        self._retained.close()

    async def subscribe(self, packet_id: int, wanted: list[Subscription]) -> None:
        state, connection = self._state, self._state.connection
        self._check_syntax([each.filter for each in wanted])
        state.outbound.hold()
        results: list[int | Refused] = [each.options & QOS for each in wanted]
        retained = []
        try:
            await state.declare_queue()
            retained = await self._subscribe_all(wanted, results)
        except Refused as error:
            if error.code is not Code.ACCESS_REFUSED:
                raise
            results = [error] * len(wanted)
        state.grants.refresh()
        letters = await self._retained.begin(retained)
        connection.write(connection.replies.filter_ack(wire.SUBACK, packet_id, results))
        self._retained.carry_on(letters)
        state.outbound.resume()

    async def _subscribe_all(
        self, wanted: list[Subscription], results: list[int | Refused]
    ) -> list[Subscription]:
        """Notes failures in `results`, and returns the subscriptions that get retained messages."""
        self._session.rights.check("read", "queue", self._state.queue_name)
        retained, changes = [], []
        for index, subscription in enumerate(wanted):
            earlier = self._by_filter.get(subscription.filter)
            try:
                check_filter(subscription.filter)
                if earlier is None and len(self._by_filter) >= SUBSCRIPTIONS_MAX:
                    text = f"a session may have {SUBSCRIPTIONS_MAX} subscriptions at most"
                    raise Refused(Code.LIMIT, text)
                if is_shared(subscription.filter):
                    await self._join(subscription)
                else:
                    changes += self._bind(subscription, earlier)
                    unwanted = RETAINED_NEVER | (RETAINED_IF_NEW if earlier else 0)
                    if not subscription.options & unwanted:
                        retained.append(subscription)
                self._by_filter[subscription.filter] = subscription
            except Refused as error:
                results[index] = error
        # All of it shares one commit and one round trip.
        await self._state.consume()
        for change in changes:
            await change
        return retained

    def _bind(
        self, subscription: Subscription, earlier: Subscription | None
    ) -> "list[asyncio.Future[Any]]":
        """The new binding comes before the old one goes, so no message is lost [MQTT-3.8.4-4]."""
        arguments = binding_arguments(subscription)
        name = self._state.queue_name
        bound = self._session.topology.bind(EXCHANGE, name, subscription.filter, arguments)
        changes = [self._session.core.quietly(bound)]
        if earlier is not None and binding_arguments(earlier) != arguments:
            changes.append(self._unbind(earlier))
        return changes

    def _unbind(self, subscription: Subscription) -> "asyncio.Future[Any]":
        arguments = binding_arguments(subscription)
        name = self._state.queue_name
        unbound = self._session.topology.unbind(EXCHANGE, name, subscription.filter, arguments)
        return self._session.core.quietly(unbound)

    async def _join(self, subscription: Subscription) -> None:
        session, name = self._session, queues.shared_queue(subscription.filter)
        key, arguments = without_share(subscription.filter), {MQTT_FILTER: True}
        # Checked first, so that a refusal leaves no queue behind.
        session.rights.check("write", "queue", name)
        session.rights.check("read", "queue", name)
        session.topology.check_may_read(EXCHANGE, key, arguments)
        for attempt in range(1, _JOIN_ATTEMPTS + 1):
            try:
                group = await session.topology.declare_queue(
                    name, auto_delete=True, arguments=queues.queue_arguments()
                )
                membership = Membership(self._state.queue_id, group.id, cells.pack(subscription))
                joined = session.core.quietly(session.core.ask(Put(membership)))
                await session.topology.bind(EXCHANGE, name, key, arguments)
                await joined
                await self._consume_shared(subscription)
                return
            except Refused as error:
                # The last member may have left meanwhile, and taken the queue along.
                if error.code is not Code.NOT_FOUND or attempt == _JOIN_ATTEMPTS:
                    raise

    async def _consume_shared(self, subscription: Subscription) -> None:
        outbound = self._state.outbound
        consumer = self._members.get(subscription.filter)
        if consumer is None:
            prefetch = min(self._state.receive_maximum, _SHARED_PREFETCH_MAX)
            name = queues.shared_queue(subscription.filter)
            consumer = await self._session.consume(name, outbound, prefetch=prefetch)
            consumer.tag = self._state.client_id
            self._members[subscription.filter] = consumer
        outbound.shared[consumer] = grant_of(subscription)
        consumer.start()

    async def unsubscribe(self, packet_id: int, filters: list[str]) -> None:
        self._check_syntax(filters)
        results: list[int | Refused] = []
        changes = []
        for topic_filter in filters:
            try:
                check_filter(topic_filter)
                subscription = self._by_filter.get(topic_filter)
                if subscription is None:
                    results.append(ReasonCode.NO_SUBSCRIPTION_EXISTED)
                    continue
                shared = is_shared(topic_filter)
                changes.append(self._leave(topic_filter) if shared else self._unbind(subscription))
                del self._by_filter[topic_filter]
                self._retained.forget(topic_filter)
                results.append(ReasonCode.SUCCESS)
            except Refused as error:
                if self._state.connection.replies.version != V5:
                    raise  # Its UNSUBACK cannot say that the subscription stays.
                results.append(error)
        for change in changes:
            await change
        self._state.grants.refresh()
        connection = self._state.connection
        connection.write(connection.replies.filter_ack(wire.UNSUBACK, packet_id, results))
        self._state.outbound.pump()

    def _leave(self, topic_filter: str) -> "asyncio.Future[Any]":
        consumer, outbound = self._members.pop(topic_filter), self._state.outbound
        consumer.cancel()
        outbound.give_back(consumer)
        del outbound.shared[consumer]
        membership = Membership(self._state.queue_id, consumer.reader.topic)
        core = self._session.core
        return core.quietly(core.ask(Delete(membership.path, "the client unsubscribed")))

    def _check_syntax(self, filters: list[str]) -> None:
        """MQTT 5 has a reason code for one bad filter. In MQTT 3 it ends the connection."""
        if self._state.connection.replies.version != V5:
            for topic_filter in filters:
                check_filter(topic_filter)
