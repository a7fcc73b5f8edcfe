"""Counts of what this process's clients have done, for metrics and the overview."""

# Compiled by mypyc.

from typing import Final


class ExchangeTally:
    """What clients have published to one exchange. Of the unroutable, some went back to them."""

    def __init__(self) -> None:
        self.published = 0
        self.returned = 0
        self.dropped = 0


class Traffic:
    """Each count only rises. Those of confirms, gets and channels are AMQP 0-9-1's."""

    def __init__(self) -> None:
        self.received = 0
        self.routed = 0  # A message counts once for each of its targets.
        self.returned = 0
        self.dropped = 0
        self.received_to_confirm = 0
        self.confirmed = 0
        self.delivered_auto_ack = 0
        self.delivered_manual_ack = 0
        self.got_auto_ack = 0
        self.got_manual_ack = 0
        self.got_nothing = 0
        self.channels_opened = 0
        self.channels_closed = 0
        self.queues_declared = 0

    def counts(self) -> dict[str, int]:
        return {
            "received": self.received,
            "routed": self.routed,
            "returned": self.returned,
            "dropped": self.dropped,
            "received_to_confirm": self.received_to_confirm,
            "confirmed": self.confirmed,
            "delivered_auto_ack": self.delivered_auto_ack,
            "delivered_manual_ack": self.delivered_manual_ack,
            "got_auto_ack": self.got_auto_ack,
            "got_manual_ack": self.got_manual_ack,
            "got_nothing": self.got_nothing,
            "channels_opened": self.channels_opened,
            "channels_closed": self.channels_closed,
            "queues_declared": self.queues_declared,
        }


TRAFFIC: Final = Traffic()
