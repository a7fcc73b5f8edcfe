"""Totals over all of a store's topics, added up in bounded steps."""

# Compiled by mypyc.

from collections.abc import Callable
from typing import Final

from keepwhile.actors.model.vocabulary import TopicState
from keepwhile.store.topic import describe
from keepwhile.store.topic.info import Tally
from keepwhile.store.topic.topic import Topic

_TOPICS_PER_STEP: Final = 2000


class Census:
    """It counts the topics that existed when it began.

    One that is deleted meanwhile keeps its tally, so each message is counted exactly once.
    """

    def __init__(self, topics: list[Topic], tally_of_deleted: Tally) -> None:
        self.ready = 0
        self.ready_bytes = 0
        self.held = 0
        self.held_bytes = 0
        self.tally = Tally()
        self.tally.add(tally_of_deleted)
        self.states: dict[str, int] = {state.value: 0 for state in TopicState}
        self.on_done: Callable[[], None] | None = None
        self._uncounted = topics

    def step(self) -> bool:
        """Returns whether it has finished."""
        active = 0
        for _ in range(min(len(self._uncounted), _TOPICS_PER_STEP)):
            topic = self._uncounted.pop()
            self.tally.add(topic.info.tally)
            if topic.info.active:
                active += 1
            else:
                self.states[topic.info.state.value] += 1
            if topic.data is not None:
                ready, ready_bytes, held = describe.backlog(topic)
                self.ready += ready
                self.ready_bytes += ready_bytes
                self.held += held
                self.held_bytes += describe.held_bytes(topic)
        self.states[TopicState.ACTIVE.value] += active
        return not self._uncounted
