"""What the tree says of a session, for those who look at one without its connection."""

from keepwhile.gateway.core.replica import Replica
from keepwhile.gateway.mqtt import cells
from keepwhile.gateway.mqtt.packets import Subscription
from keepwhile.gateway.mqtt.queues import subscription_of


def subscriptions_of(replica: Replica, queue_id: int) -> list[Subscription]:
    own = map(subscription_of, replica.router.bindings_to(queue_id).values())
    shared = (cells.unpack(each.data, Subscription) for each in replica.memberships_of(queue_id))
    return [each for each in (*own, *shared) if each is not None]
