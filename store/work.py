"""The store's one queue of pending work. Each item is a bounded step for one node."""

# Compiled by mypyc.

import heapq
import math
from enum import IntEnum
from typing import Final

# Work for many nodes goes to the back of the queue after this many, so that it delays no other.
_SHARE_OF_A_ROUND: Final = 100


class Work(IntEnum):
    DISPATCH = 1  # Load a topic, bring it within its limits, and deliver what it can.
    SETTLE = 2  # Go on with a settlement that was too long for one step.
    TIDY = 3  # Delete the rows that are released, and drop what the cache no longer needs.
    CHECKPOINT = 4  # Move a topic's changes from the journal to its own rows.
    TRIM = 5  # Delete the journal's records that no topic needs. It concerns no node.
    REOPEN = 6  # End a fence or a close whose time has come.
    APPLY_POLICY = 7
    RECLAIM = 8  # Delete the rows of a node that has gone.
    COUNT = 9  # Go on with a census. It concerns no node.


Item = tuple[Work, int]


class WorkQueue:
    """Items name their node by id, so a delete removes none: they find the node gone."""

    def __init__(self) -> None:
        # When it is due, a serial that keeps equal times in order, and the items, last one first.
        self._heap: list[tuple[float, int, list[Item]]] = []
        self._serial = 0
        self._due: dict[Item, float] = {}  # Of single items, so that each stands once.

    @property
    def next_due(self) -> float:
        return self._heap[0][0] if self._heap else math.inf

    def add(self, work: Work, node_id: int, due: float) -> None:
        item = (work, node_id)
        if due < self._due.get(item, math.inf):
            self._due[item] = due
            self._push(due, [item])

    def add_in_order(self, items: list[Item], due: float) -> None:
        if items:
            self._push(due, items[::-1])

    def _push(self, due: float, items: list[Item]) -> None:
        self._serial += 1
        heapq.heappush(self._heap, (due, self._serial, items))

    def take(self, now: float, count_max: int) -> list[Item]:
        """Some of what is due. What the caller adds meanwhile waits for the next round."""
        taken: list[Item] = []
        while self._heap and self._heap[0][0] <= now and len(taken) < count_max:
            due, _, items = heapq.heappop(self._heap)
            for _ in range(min(len(items), _SHARE_OF_A_ROUND, count_max - len(taken))):
                item = items.pop()
                self._due.pop(item, None)
                taken.append(item)
            if items:
                self._push(due if due == -math.inf else now, items)
        return taken

    def put_back(self, items: list[Item]) -> None:
        """What was taken and not done stays ahead of all else, and so keeps its order."""
        self._due.update(dict.fromkeys(items, -math.inf))
        self.add_in_order(items, -math.inf)

    def take_all(self, work: Work) -> list[int]:
        """The nodes that wait for this work. Their items stay, and will find nothing to do."""
        items = [item for item in self._due if item[0] is work]
        for item in items:
            del self._due[item]
        return [node_id for _, node_id in items]
