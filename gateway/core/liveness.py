"""When a connection owes its client a heartbeat, and when the client counts as gone."""

# Compiled by mypyc.

from keepwhile.gateway.core.turns import TICK_MS


class Liveness:
    """Its times are those of the tick before the event, so each may be a tick too early."""

    def __init__(self) -> None:
        self.heard_ms = 0
        self.spoke_ms = 0
        self._heartbeat_ms = 0
        self._silence_ms = 0
        self._period_ms = 0

    def restart(self, now_ms: int, heartbeat_ms: int, silence_ms: int) -> None:
        """0 switches either off."""
        self.heard_ms = self.spoke_ms = now_ms
        self._heartbeat_ms, self._silence_ms = heartbeat_ms, silence_ms
        shortest_ms = min(heartbeat_ms or silence_ms, silence_ms or heartbeat_ms)
        self._period_ms = (shortest_ms + 3) // 4

    def is_silent(self, now_ms: int) -> bool:
        return self._silence_ms > 0 and now_ms >= self.heard_ms + TICK_MS + self._silence_ms

    def is_beat_due(self, now_ms: int, deaf: bool) -> bool:
        """While we are `deaf`, a client that pings gets its answer without being heard."""
        interval_ms = self._heartbeat_ms or (self._silence_ms // 3 if deaf else 0)
        return interval_ms > 0 and now_ms - self.spoke_ms >= interval_ms - self._period_ms

    def next_check_ms(self, now_ms: int) -> int:
        """In how long to look again, or 0 for never."""
        if not self._silence_ms:
            return self._period_ms
        return max(min(self._period_ms, self.heard_ms + TICK_MS + self._silence_ms - now_ms), 1)
