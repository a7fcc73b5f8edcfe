"""What the store has for one peer, until the turn's commit lets it leave."""

# Compiled by mypyc.

from keepwhile.actors.link.frames import Notice
from keepwhile.store.topic.entries import Run


class Outbox:
    def __init__(self) -> None:
        self.connected = False
        self.notices: list[Notice] = []
        # The large runs that this peer published in this turn, each with its command's sequence
        # number and its index there. The peer still has them, so they need not travel back.
        self.echoes: dict[Run, tuple[int, int]] = {}

    def notify(self, notice: Notice) -> None:
        if self.connected:
            self.notices.append(notice)

    def take(self) -> list[Notice]:
        notices, self.notices = self.notices, []
        self.echoes.clear()
        return notices
