"""Looking for messages where they are now: in queues, with consumers, or under a delay."""

from keepwhile.actors.host.settings import MIB
from keepwhile.actors.link.commands import ListDelayed, Locate, Peek
from keepwhile.actors.model.matchers import DELAYED
from keepwhile.actors.model.records import Exchange, Topic
from keepwhile.actors.model.reports import Party
from keepwhile.actors.model.vocabulary import Refused
from keepwhile.gateway.http import events, pacing, sight
from keepwhile.gateway.http.context import Context
from keepwhile.gateway.http.filters import Sought
from keepwhile.gateway.http.table import Json

_QUEUES_MAX = 200
_EXAMINED_MAX = 50_000
_EXAMINED_BYTES_MAX = 128 * MIB
_EXAMINED_AT_ONCE = 2000
_DELAYED_MAX = 1000
_FOUND_MAX = 50
_NAMED_MAX = 5


class Whereabouts:
    """One bounded search. Wherever it does not look to the end, a notice says so."""

    def __init__(self, context: Context, vhost: str, sought: Sought) -> None:
        self._context = context
        self._vhost = vhost
        self._sought = sought
        self._examined = self._examined_bytes = 0
        self._unfinished: list[str] = []
        self.found: list[Json] = []
        self.saw_all = True  # Whether the user's permissions kept it out of no queue.

    @property
    def notices(self) -> list[str]:
        if not self._unfinished:
            return []
        names = ", ".join(f"'{name}'" for name in self._unfinished[:_NAMED_MAX])
        others = len(self._unfinished) - _NAMED_MAX
        more = f" and {others:,} more" if others > 0 else ""
        return [f"The search did not get through {names}{more}. A peek searches a whole queue."]

    @property
    def _spent(self) -> bool:
        too_much = self._examined >= _EXAMINED_MAX or self._examined_bytes >= _EXAMINED_BYTES_MAX
        return too_much or len(self.found) >= _FOUND_MAX

    async def in_queues(self, only: str | None, likely: set[str]) -> None:
        """The `likely` queues are searched first, and then the shortest."""
        context, vhost = self._context, self._vhost
        everything = await context.catalogue.of(Topic, [vhost])
        named = await pacing.select(everything, lambda topic: only in (None, topic.name))
        topics = await pacing.select(named, lambda topic: sight.sees_contents(context, topic))
        self.saw_all = len(topics) == len(named)
        topics.sort(key=lambda topic: topic.name not in likely)
        self._unfinished += (topic.name for topic in topics[_QUEUES_MAX:])
        ids = [context.replica.id_at(*topic.path) for topic in topics[:_QUEUES_MAX]]
        rows = await context.core.describe(ids)
        for row in sorted(rows, key=lambda row: (row.name not in likely, row.ready)):
            try:
                finished = await self._in_queue(row.id, row.name)
            except Refused:  # It is FENCED or CLOSING, or has just gone.
                finished = False
            if not finished:
                self._unfinished.append(row.name)

    async def _in_queue(self, topic_id: int, name: str) -> bool:
        after = None
        while not self._spent:
            peek = Peek(topic_id, count=_EXAMINED_AT_ONCE, after=after, with_bodies=False)
            runs = await self._context.core.ask(peek)
            if not runs:
                return True
            matches: dict[int, Json] = {}
            for run in runs:
                messages = run.batch.unpack()
                for index in self._sought.among(messages)[: _FOUND_MAX - len(matches)]:
                    matches[run.position + index] = events.names_of(messages, index)
                after = run.position + len(messages) - 1
                self._examined += len(messages)
                self._examined_bytes += run.batch.weight + run.batch.size
            if matches:
                await self._locate(topic_id, name, matches)
        return False

    async def _locate(self, topic_id: int, name: str, matches: dict[int, Json]) -> None:
        context = self._context
        places = await context.core.ask(Locate(topic_id, list(matches)))
        holders: dict[str, Party] = {}
        if any(place.holder for place in places):
            for each in await context.from_gateways("connections", {"topic": topic_id}):
                holders[each["owner_id"]] = Party(each["user"], each["protocol"], each["name"])
        for place in places[: _FOUND_MAX - len(self.found)]:
            client = sight.seen_party(context, holders.get(place.holder))
            where = {"queue": name, "subscription": place.subscription, "state": place.state}
            more = {"position": str(place.position), "client": client}
            self.found.append(matches[place.position] | where | more)

    async def under_delay(self) -> None:
        context, vhost = self._context, self._vhost
        for exchange in await context.catalogue.of(Exchange, [vhost]):
            if exchange.type != DELAYED or not context.rights(vhost).allows("read", exchange.name):
                continue
            if self._spent:
                self._unfinished.append(exchange.name)
                continue
            listing = ListDelayed(context.replica.id_at(*exchange.path), limit=_DELAYED_MAX)
            total, page = await context.core.ask(listing)
            if total > len(page):
                self._unfinished.append(exchange.name)
            self._examined += len(page)
            for each in page:
                self._examined_bytes += each.batch.weight
                if not self._spent and self._sought.among(message := each.batch.unpack()):
                    nowhere = dict.fromkeys(("queue", "subscription", "position", "client"))
                    delay = {"state": "delayed", "exchange": exchange.name, "due_ms": each.due_ms}
                    self.found.append(events.names_of(message, 0) | nowhere | delay)
