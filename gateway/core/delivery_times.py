"""When a consumer got the deliveries that it has yet to settle."""

# Compiled by mypyc.

from keepwhile.actors.model.ranges import RangeSet


class DeliveryTimes:
    """One item for each tick, not for each delivery, as long as positions only rise."""

    def __init__(self) -> None:
        self._items: list[int] = []  # Three numbers each: time, first position, end.

    def add(self, now_ms: int, first: int, end: int) -> None:
        items = self._items
        if items and items[-3] == now_ms and items[-1] <= first:
            items[-1] = end
        else:
            items.append(now_ms)
            items.append(first)
            items.append(end)

    def clear(self) -> None:
        self._items.clear()

    def oldest_among(self, held: RangeSet) -> int | None:
        """The time of the oldest delivery that is still held. It forgets those before it."""
        items, at = self._items, 0
        while at < len(items):
            is_held, until = held.run_at(items[at + 1])
            if is_held or until < items[at + 2]:
                break
            at += 3
        del items[:at]
        return items[0] if items else None
